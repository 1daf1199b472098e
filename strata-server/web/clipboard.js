// Copy buttons, which also work where the page is served over plain HTTP.

import { button, element } from "./dom.js";

/**
 * Browsers offer `navigator.clipboard` only on localhost and over HTTPS, but will copy a selection anywhere.
 * @param {string} text
 */
function copyBySelecting(text) {
  const area = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(area);
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  return copied;
}

/** @param {() => string} read Gives the text as it is at the click. */
export function copyButton(read) {
  const node = button("Copy", async () => {
    let copied = true;
    try {
      await navigator.clipboard.writeText(read());
    } catch {
      copied = copyBySelecting(read());
      node.focus({ preventScroll: true });
    }
    node.textContent = copied ? "Copied" : "Not allowed to copy";
    setTimeout(() => node.replaceChildren("Copy"), 1500);
  });
  return node;
}
