// Shows Markdown that may still be growing. Only its last blocks are parsed again, and nodes are changed in place, so
// a long answer costs no more at its end than at its start, and what the user selects or clicks stays where it is.

import { element, setText } from "../dom.js";
import "./code.js";
import "./maths.js";
import { shapes } from "./shapes.js";
import { lex } from "./syntax.js";

/**
 * @import { Token } from "../vendor/marked.js"
 * @import { Shape } from "./shapes.js"
 */

/** @type {WeakMap<Node, string>} */
const kinds = new WeakMap();

/** @param {Shape} shape */
const kindOf = (shape) => (typeof shape === "string" ? "" : shape.tag + JSON.stringify(shape.attributes ?? 0));

/** @param {Shape} shape */
function create(shape) {
  if (typeof shape === "string") return new Text();
  const node = document.createElement(shape.tag);
  for (const [name, value] of Object.entries(shape.attributes ?? {})) node.setAttribute(name, value);
  return node;
}

/**
 * Makes the children of `parent` from the `first` on match the shapes.
 * @param {Node} parent
 * @param {Shape[]} wanted
 */
function patch(parent, wanted, first = 0) {
  /** @type {ChildNode | null} */
  let next = parent.childNodes[first] ?? null;
  for (const shape of wanted) {
    const kind = kindOf(shape);
    /** @type {ChildNode} */
    const node = next && kinds.get(next) === kind ? next : create(shape);
    if (node !== next) {
      kinds.set(node, kind);
      if (next) next.replaceWith(node);
      else parent.appendChild(node);
    }
    if (typeof shape === "string") setText(/** @type {Text} */ (node), shape);
    else if (shape.source === undefined) patch(node, shape.children ?? []);
    else Object.assign(node, { source: shape.source });
    next = node.nextSibling;
  }
  while (next?.parentNode) parent.lastChild?.remove();
}

/**
 * The leading blocks that more text cannot change. The last block can still turn out to continue the one before, as
 * "2" does when it becomes "2. Item", and lines with no blank one between them can still become one formula.
 * @param {Token[]} blocks
 */
function closedBlocks(blocks) {
  const starts = blocks.flatMap(({ type }, at) => (type !== "space" && blocks[at - 1]?.type === "space" ? [at] : []));
  return blocks.slice(0, starts.at(-2) ?? 0);
}

export class MarkdownView {
  /** How much of the text, and how many nodes, will not change as the text grows. */
  #settled = { characters: 0, nodes: 0 };

  /** @param {"answer" | "thoughts"} kind */
  constructor(kind) {
    this.node = element("div", { className: `markdown ${kind}` });
  }

  /**
   * @param {string} text It starts with what was shown before.
   * @param {boolean} isGrowing
   */
  show(text, isGrowing) {
    // The end can change the start, by defining a link or closing a formula.
    if (!isGrowing) this.#settled = { characters: 0, nodes: 0 };
    const settled = this.#settled;
    const tail = text.replace(/\r\n?/g, "\n").slice(settled.characters);
    try {
      const blocks = lex(tail);
      patch(this.node, shapes(blocks), settled.nodes);
      const closed = isGrowing ? closedBlocks(blocks) : [];
      const source = closed.map(({ raw }) => raw).join("");
      if (tail.startsWith(source)) {
        settled.characters += source.length;
        settled.nodes += shapes(closed).length;
      }
    } catch {
      // Thousands of nested quotes or lists overflow the stack.
      patch(this.node, [{ tag: "p", attributes: { class: "plain" }, children: [tail] }], settled.nodes);
    }
  }
}
