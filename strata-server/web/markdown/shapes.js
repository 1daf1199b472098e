// Turns Markdown's tokens into shapes: descriptions of the nodes that show them. No text of the model's is ever parsed
// as HTML, and its pictures become links, so nothing runs and nothing loads.

import { showBars } from "./tables.js";

/**
 * @import { MarkedToken, Token, Tokens } from "../vendor/marked.js"
 * @typedef {{tag: string, attributes?: Record<string, string>, children?: Shape[], source?: string}} ElementShape
 *   `source` is for the elements that draw themselves, from code or LaTeX.
 * @typedef {string | ElementShape} Shape
 * @typedef {{type: "formula", raw: string, text: string, display: boolean} | {type: "literal", raw: string}} OwnToken
 */

const SAFE_LINK = /^(?:https?:|mailto:)/i;

/** @param {string} text */
const decodeEntities = (text) =>
  text.replace(/&#?\w+;/g, (entity) => new DOMParser().parseFromString(`<p>${entity}`, "text/html").body.textContent);

/** @type {(tag: string, tokens: Token[], attributes?: Record<string, string>) => Shape} */
const wrap = (tag, tokens, attributes) => ({ tag, attributes, children: shapes(tokens) });

/**
 * A cell has no other way to start a line than `<br>`.
 * @type {(cell: Tokens.TableCell) => Shape}
 */
function cell({ header, tokens, align }) {
  const children = shapes(tokens).flatMap((child) =>
    typeof child === "string" ? child.split(/(<br ?\/?>)/).map((part, at) => (at % 2 ? { tag: "br" } : part)) : child,
  );
  return { tag: header ? "th" : "td", attributes: { class: align ?? "left" }, children };
}

/** @type {(cells: Tokens.TableCell[]) => Shape} */
const row = (cells) => ({ tag: "tr", children: cells.map(cell) });

/**
 * Items keep the numbers that they were written with, as in a countdown or a ranking with ties. Only a list that
 * repeats its first number is counted up.
 * @type {(token: Tokens.List) => Shape}
 */
function list({ ordered, start, items }) {
  if (!ordered) return { tag: "ul", children: items.map((item) => wrap("li", item.tokens)) };
  const numbers = items.map(({ raw }) => Number.parseInt(raw, 10));
  const repeats = numbers.every((number) => number === start);
  const children = items.map((item, at) =>
    wrap(
      "li",
      item.tokens,
      repeats || numbers[at] === numbers[at - 1] + 1 || at === 0 ? {} : { value: `${numbers[at]}` },
    ),
  );
  return { tag: "ol", attributes: { start: `${start}` }, children };
}

/** @type {(token: Tokens.Link | Tokens.Image) => Shape} */
function link({ href, title, raw, text, tokens }) {
  // A call such as `handlers[0](event)` looks like a link too.
  if (!SAFE_LINK.test(href)) return showBars(raw);
  const attributes = { href, title: title ?? href, target: "_blank", rel: "noreferrer" };
  return { tag: "a", attributes, children: text ? shapes(tokens) : [href] };
}

/** @type {(token: MarkedToken | OwnToken) => Shape | Shape[]} */
function shape(token) {
  switch (token.type) {
    case "space":
      return [];
    case "text":
      return token.tokens ? shapes(token.tokens) : decodeEntities(showBars(token.raw));
    case "escape":
      return token.text;
    case "checkbox":
      return token.checked ? "☑ " : "☐ ";
    case "br":
    case "hr":
      return { tag: token.type };
    case "blockquote":
    case "del":
    case "em":
    case "strong":
      return wrap(token.type, token.tokens);
    case "paragraph":
      return wrap("p", token.tokens);
    case "heading":
      return wrap(`h${token.depth}`, token.tokens);
    case "def":
      return { tag: "p", children: [token.raw] };
    case "link":
    case "image":
      return link(token);
    case "list":
      return list(token);
    case "table":
      return { tag: "table", children: [token.header, ...token.rows].map(row) };
    case "codespan":
      return { tag: "code", children: [showBars(token.text)] };
    case "code":
      return { tag: "code-block", attributes: { language: token.lang ?? "" }, source: token.text };
    case "formula":
      return { tag: "tex-formula", attributes: token.display ? { display: "" } : {}, source: showBars(token.text) };
    default:
      return token.raw;
  }
}

/** @type {(tokens: Token[]) => Shape[]} */
export const shapes = (tokens) => tokens.flatMap((token) => shape(/** @type {MarkedToken} */ (token)));
