// Small helpers for building the page. Strings given to them stay text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function copyButton(text) {
  // Browsers offer the clipboard only on localhost and over HTTPS.
  if (!navigator.clipboard) return "";
  return button("Copy", async ({ target }) => {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}

/** Shows a problem above the view, or hides it if there is none. */
export function notice(text) {
  Object.assign(byId("notice"), { textContent: text ?? "", hidden: !text });
}

/** Makes Enter submit a text area's form. It may instead end an input method's composition, or a line on a phone. */
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}
