// `<tex-formula [display]>`: LaTeX, typeset as MathML. A formula that cannot be typeset shows its source.

import { element } from "../dom.js";
import { library } from "./library.js";

const withTemml = library("temml.js", "temml.css");

/** @type {[number, number]} The most that a formula may ask for as a rule or a space, in ems and in points. */
const MOST_SIZE = [20, 200];

class TexFormula extends HTMLElement {
  #source = "";

  /** @param {string} source */
  set source(source) {
    if (source === this.#source) return;
    this.#source = source;
    this.replaceChildren(element("code", {}, source));
    withTemml(() => this.#typeset());
  }

  #typeset() {
    const displayMode = this.hasAttribute("display") || this.#source.includes("\\begin{align");
    const holder = element("span");
    try {
      temml.render(this.#source, holder, { displayMode, throwOnError: true, annotate: true, maxSize: MOST_SIZE });
    } catch {
      return;
    }
    // `\label` makes an id, which could stand in for one of the page's own.
    for (const node of holder.querySelectorAll("[id]")) node.removeAttribute("id");
    this.replaceChildren(...holder.childNodes);
  }
}

customElements.define("tex-formula", TexFormula);
