// What the page tells the user outside a conversation: lasting problems above the view, and passing news in a toast.

import { button, byId, element, fill, iconButton } from "./dom.js";

const TOAST_MILLISECONDS = 12_000;

/** @param {unknown} error */
export const reason = (error) => (error instanceof Error ? error.message || error.name : String(error));

/**
 * Shows a problem until it is set to "".
 * @param {"server" | "storage" | "saving"} topic
 * @param {string} text
 */
export function setProblem(topic, text) {
  const node = byId(`${topic}-problem`);
  // Screen readers would announce the same text again.
  if (node.textContent !== text) Object.assign(node, { textContent: text, hidden: !text });
}

/**
 * @param {string} text
 * @param {() => unknown} [undo]
 */
export function toast(text, undo) {
  const toasts = byId("toasts");
  const node = element("p", { className: "toast" });
  const close = () => node.remove();
  const undoAndClose = () => {
    undo?.();
    close();
  };
  fill(
    node,
    element("span", {}, text),
    undo && button("Undo", undoAndClose, { className: "undo" }),
    iconButton("close", "Dismiss", close),
  );
  for (const other of [...toasts.children]) if (!undo && other.textContent === text) other.remove();
  toasts.append(node);
  setTimeout(close, TOAST_MILLISECONDS);
}
