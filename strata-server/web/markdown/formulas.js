// Finds LaTeX in Markdown, and tells it from prices and shell variables.

/** @import { Token, TokenizerExtension } from "../vendor/marked.js" */

/** @param {RegExp[]} patterns */
const anyOf = (...patterns) => patterns.map(({ source }) => source).join("|");

// The words between the price ranges "$$" and "$$$" are no formula.
const DOUBLE_DOLLARS = /\$\$(?!\$)((?:[^$]|\$(?!\$))+?)\$\$(?!\$(?!\$))/;
// Backslashes are taken with the character after them, so the `\\[2pt]` that ends a row opens nothing.
const BRACKETS = /\\\[((?:[^\\]|\\[^[\]])+)\\\]/;
const PARENTHESES = /\\\(((?:[^\\]|\\[^()])+)\\\)/;
const ENVIRONMENT = /(\\begin\{(?<name>\w+\*?)\}(?:(?!\\(?:begin|end)\{\k<name>\})[\s\S])+\\end\{\k<name>\})/;
// Between single dollars, a formula has no space at its ends and does not start with a number and plain words. No digit
// or word follows it, other than an ending such as that of "$n$th". The brackets of "($)", "${a}${b}" and
// "$HOME/$(date)" also show that these dollars are no pair.
const DOLLARS =
  /\$(?![\s)]|[\d.,]+ [a-z]{2,} [^$\\^_=]*\$)((?:\\.|[^\\$`\n])+?)(?<!\s)\$(?!\{|(?<=[/:]\$)\()(?=(?:th|st|s)\b|\W|$)/;
// Or it has a space at both ends, and then it must be free of words or have a sign of LaTeX. In "$ 5 + $ 6",
// each dollar belongs to the number after it.
const SPACED_DOLLARS = /\$ (?!\d[^$\n\\^_]*\$ \d)(?=[^$\n]*[\\^_=]|(?![^$\n]*[a-z]{3}))((?:\\.|[^\\$`\n])+?) \$(?!\w)/;

const DISPLAY = anyOf(DOUBLE_DOLLARS, BRACKETS, ENVIRONMENT);
const INLINE = anyOf(PARENTHESES, DOLLARS, SPACED_DOLLARS);
const DISPLAY_BLOCK = new RegExp(`^ {0,3}(?:${DISPLAY})[ \\t]*(?:\\n|$)`);
const DISPLAY_AT_START = new RegExp(`^(?:${DISPLAY})`);
const INLINE_AT_START = new RegExp(`^(?:${INLINE})`);

export const FORMULAS = new RegExp(`${DISPLAY}|${INLINE}`, "g");
/** Those that cannot be the dollar signs of two cells of a table. */
export const TIGHT_FORMULAS = new RegExp(anyOf(PARENTHESES, DOLLARS), "g");
export const DISPLAY_ON_NEW_LINE = /\n {0,3}(?:\$\$|\\\[|\\begin\{)/;

/** @type {(match: RegExpExecArray | null, display: boolean) => Token | undefined} */
const token = (match, display) =>
  match ? { type: "formula", raw: match[0], text: match.slice(1).find(Boolean), display } : undefined;

/** @type {TokenizerExtension[]} */
export const formulaRules = [
  {
    name: "formula",
    level: "block",
    start(source) {
      const end = source.indexOf("\n\n");
      const at = (end < 0 ? source : source.slice(0, end)).search(DISPLAY_ON_NEW_LINE);
      return at >= 0 && DISPLAY_BLOCK.test(source.slice(at + 1)) ? at + 1 : undefined;
    },
    tokenizer: (source) => token(DISPLAY_BLOCK.exec(source), true),
  },
  {
    name: "formula",
    level: "inline",
    // Text ends at a backslash anyway. Stopping at the line's end keeps the search short.
    start: (source) => /[$\n]/.exec(source)?.index,
    tokenizer(source, before) {
      const endsPrice = /^\$[\s/,.)]/.test(source) && /\d ?$/.test(before.at(-1)?.raw.slice(-2) ?? "");
      if (endsPrice && !/^\$ [^$]*[\\^_=]/.test(source)) return undefined;
      return token(DISPLAY_AT_START.exec(source), true) ?? token(INLINE_AT_START.exec(source), false);
    },
  },
];
