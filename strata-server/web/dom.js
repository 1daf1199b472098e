// Small helpers for building the page. Strings given to them stay text.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * The element of index.html with this id.
 * @template {Element} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type]
 */
export function byId(id, type) {
  const node = /** @type {Element | null} */ (document.getElementById(id));
  if (!(node instanceof (type ?? HTMLElement))) throw new TypeError(`the page has no fitting #${id}`);
  return /** @type {T} */ (node);
}

/**
 * Replaces a node's children with those that are present.
 * @param {Element} node
 * @param {Child[]} children
 */
export function fill(node, ...children) {
  node.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
}

/**
 * Makes `nodes` the children of `parent`. Those already in place stay, and so keep their focus and selection.
 * @param {Element} parent
 * @param {Element[]} nodes
 */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = node.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  fill(node, ...children);
  return node;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {Node[]} children
 */
export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/**
 * @param {Child} label
 * @param {(event: MouseEvent) => unknown} onclick
 * @param {Partial<HTMLButtonElement>} [properties]
 */
export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

/**
 * @param {string} icon One of the symbols in index.html.
 * @param {string} label
 * @param {(event: MouseEvent) => unknown} onclick
 */
export function iconButton(icon, label, onclick) {
  const drawing = svg("svg", { "aria-hidden": "true" }, svg("use", { href: `#icon-${icon}` }));
  return button(drawing, onclick, { className: "icon", ariaLabel: label, title: label });
}

/**
 * Sets a text node's data. If it only grew, what is selected in it stays selected.
 * @param {Text} node
 * @param {string} text
 */
export function setText(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

/**
 * Makes Esc inside `node` call `cancel`, and do nothing else.
 * @param {HTMLElement} node
 * @param {() => void} cancel
 */
export function onEscape(node, cancel) {
  node.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    event.stopPropagation();
    cancel();
  });
}

/**
 * Asks the user for files.
 * @param {HTMLInputElement} input
 * @param {(files: File[]) => unknown} take
 */
export function onFiles(input, take) {
  input.onchange = () => {
    take([...(input.files ?? [])]);
    // Otherwise choosing the same file again would be no change.
    input.value = "";
  };
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
