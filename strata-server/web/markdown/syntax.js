// Markdown as a model writes it: GitHub's, with LaTeX, and without the rules that would swallow characters of plain text.

import { Marked, Tokenizer } from "../vendor/marked.js";
import { DISPLAY_ON_NEW_LINE, FORMULAS, formulaRules } from "./formulas.js";
import { hideBars, showBars } from "./tables.js";

/** @import { Token, TokenizerExtension } from "../vendor/marked.js" */

/** Where a product's factor can start or end. Scripts without spaces are left out, since emphasis touches their words. */
const FACTOR = String.raw`[\p{Script=Latin}\p{Script=Greek}\p{N}()[\]√-]`;
const ENDS_IN_FACTOR = new RegExp(`${FACTOR}(?<![([-])$`, "u");
const STARS_BEFORE_FACTOR = new RegExp(String.raw`^\*+(?=${FACTOR})`, "u");
const PRODUCT_SIGNS = new RegExp(String.raw`(?<=${FACTOR})(?:\*(?=${FACTOR})(?![)\]-])|\*\*(?=\d))`, "gu");
/** After a slash, these stars are part of a path. */
const STARS_IN_PATH = /^\*+(?=[./])/;
/** One tilde, a run of dollars, a name such as `__init__`, a glob, or a backslash that escapes no markup. */
const NOT_MARKUP = /^(?:~(?!~)|\$\$+|__\w+|\*\*\/\*|\*\.(?=\w)|\\[\\()[\]{}.,;:%&"'/?=@^])/;
/** A longer paragraph stays plain, since a run of unmatched marks takes quadratic time to parse. */
const MOST_PARAGRAPH_CHARACTERS = 100_000;

/**
 * Keeps `2*3*4`, `x**2`, `5~10 or 20~30`, `src/*.js` and `C:\Users\.ssh` as they are.
 * @type {TokenizerExtension}
 */
const literalRule = {
  name: "literal",
  level: "inline",
  tokenizer(source, before) {
    if (source.length > MOST_PARAGRAPH_CHARACTERS) return { type: "literal", raw: source };
    const last = before.at(-1);
    const beforeStar = source[0] === "*" && last?.type === "text" ? last.raw.slice(-2) : "";
    const outsidePath = ENDS_IN_FACTOR.test(beforeStar) ? STARS_BEFORE_FACTOR : NOT_MARKUP;
    const raw = (beforeStar.endsWith("/") ? STARS_IN_PATH : outsidePath).exec(source)?.[0];
    return raw ? { type: "literal", raw } : undefined;
  },
};

const BOLD = /^\*\*(?!\s)((?:[^*`\n]|`[^`\n]*`)+)(?<!\s)\*\*(?!\*)/;
const UNSPACED_SCRIPT = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}]/u;

/**
 * Markdown wants a space beside bold text that starts or ends in punctuation. Chinese, Japanese and Korean put none
 * there, as in `**注意：**这是`, and a model may leave it out after `**Note:**`.
 * @type {TokenizerExtension}
 */
const unspacedBoldRule = {
  name: "unspacedBold",
  level: "inline",
  tokenizer(source, before) {
    const [raw, text] = BOLD.exec(source) ?? [];
    if (!raw) return undefined;
    const withNeighbours = (before.at(-1)?.raw.slice(-1) ?? "") + source.slice(0, raw.length + 1);
    // Powers and Python's keyword arguments, as in `x**2` and `f(**a)`, have ASCII on both sides of their stars.
    const isBold =
      text.endsWith(":") || (UNSPACED_SCRIPT.test(withNeighbours) && !/[\w(/]\*\*[\w(/]/.test(withNeighbours));
    return isBold ? { type: "strong", raw, text, tokens: this.lexer.inlineTokens(text) } : undefined;
  },
};

/** @param {string} text */
const hideMarks = (text) => text.replace(/[*_~]/g, "a");

const marked = new Marked({
  breaks: true,
  // Later rules are tried first.
  extensions: [unspacedBoldRule, literalRule, ...formulaRules],
  // This is the text in which the end of an emphasis is looked for.
  hooks: { emStrongMask: (source) => source.replace(FORMULAS, hideMarks).replace(PRODUCT_SIGNS, hideMarks) },
  tokenizer: {
    // With no rule for tags, they are ordinary text.
    html: () => undefined,
    tag: () => undefined,
    lheading(source) {
      // A line of "=" in a formula underlines nothing.
      const token = Tokenizer.prototype.lheading.call(this, source);
      return token && !DISPLAY_ON_NEW_LINE.test(token.raw) ? token : undefined;
    },
    table(source) {
      const table = this.rules.block.table.exec(source)?.[0];
      const token = table ? Tokenizer.prototype.table.call(this, hideBars(table)) : undefined;
      return token && { ...token, raw: showBars(token.raw) };
    },
  },
});

/**
 * @param {string} text
 * @returns {Token[]} Its blocks.
 */
export const lex = (text) => marked.lexer(text);
