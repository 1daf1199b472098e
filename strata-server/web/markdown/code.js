// `<code-block language="…">`: highlighted code with a Copy button.

import { copyButton } from "../clipboard.js";
import { element } from "../dom.js";
import { library } from "./library.js";

const withHighlighter = library("highlight.js");

const ALIASES = new Map(Object.entries({ cuda: "cpp", cu: "cpp", glsl: "c", vue: "xml", svelte: "xml" }));
/** Longer code stays plain. */
const MOST_CHARACTERS = 200_000;
/** Growing code is highlighted again when it has grown by this share, which keeps the total work linear. */
const GROWTH = 0.15;
/** Or when it has stood still for this long. */
const PAUSE_MILLISECONDS = 400;

class CodeBlock extends HTMLElement {
  #code = element("code");
  #source = "";
  #highlightedLength = 0;
  #timer = 0;

  /** @param {string} source */
  set source(source) {
    if (!this.hasChildNodes()) {
      const copy = copyButton(() => this.#source);
      const caption = element("figcaption", {}, element("span", {}, this.getAttribute("language")), copy);
      this.append(element("figure", {}, caption, element("pre", { tabIndex: 0 }, this.#code)));
    }
    if (source === this.#source) return;
    if (source.startsWith(this.#source)) {
      this.#code.append(source.slice(this.#source.length));
    } else {
      this.#code.textContent = source;
    }
    this.#source = source;
    clearTimeout(this.#timer);
    if (source.length > this.#highlightedLength * (1 + GROWTH)) this.#highlight();
    else this.#timer = setTimeout(() => this.#highlight(), PAUSE_MILLISECONDS);
  }

  #highlight() {
    this.#highlightedLength = this.#source.length;
    const name = this.getAttribute("language")
      ?.split(/[\s,:]/)[0]
      .toLowerCase();
    if (!name || this.#source.length > MOST_CHARACTERS) return;
    const language = ALIASES.get(name) ?? name;
    withHighlighter(() => {
      // The library escapes the code, and adds only spans with classes.
      if (hljs.getLanguage(language)) this.#code.innerHTML = hljs.highlight(this.#source, { language }).value;
    });
  }
}

customElements.define("code-block", CodeBlock);
