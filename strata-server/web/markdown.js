// Renders a model's Markdown. Its HTML is shown as text and its pictures as links, so nothing runs and nothing loads.

import { copyButton, element } from "./dom.js";

const parser = new marked.Marked({
  breaks: true,
  // With no rule for tags, they are ordinary text.
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image({ href, text }) {
      return this.link({ href, tokens: [{ type: "text", text: text || href }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const TAGS = "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["href", "class", "start", "align"],
  RETURN_DOM_FRAGMENT: true,
};

export function markdown(text) {
  const fragment = DOMPurify.sanitize(parser.parse(text), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of fragment.querySelectorAll("pre > code")) {
    const language = code.className.replace("language-", "");
    const caption = element("figcaption", {}, element("span", {}, language), copyButton(code.textContent));
    code.parentNode.replaceWith(element("figure", {}, caption, element("pre", { tabIndex: 0 }, code.cloneNode(true))));
  }
  return fragment;
}
