// In a table every bar ends a cell, and cells beyond the header's are dropped. Models write `|x|` and `P(A|B)` in cells,
// so such bars are hidden behind another character while the table is parsed.

import { TIGHT_FORMULAS } from "./formulas.js";

const HIDDEN = "\uE07C";
const CODE = /`[^`\n]+`/g;
const BARS = /(?<!\\)\|/g;
const INNER_BARS = /\|(?<!\\\||^\s*\|)(?!\s*$)/g;
const UNSPACED_BARS = /(?<=[^\s\\])\|(?=\S)/g;

/** @param {string} row */
const countCells = (row) => (row.match(INNER_BARS)?.length ?? 0) + 1;

/**
 * @param {string} row
 * @param {number} columns
 */
function fit(row, columns) {
  if (countCells(row) <= columns) return row;
  let cells = 1;
  return row.replace(UNSPACED_BARS, HIDDEN).replace(INNER_BARS, (bar) => (++cells <= columns ? bar : HIDDEN));
}

/** @param {string} table */
export function hideBars(table) {
  const rows = table
    .split("\n")
    .map((row) =>
      row
        .replace(CODE, (code) => code.replace(BARS, HIDDEN))
        .replace(TIGHT_FORMULAS, (tex) => tex.replaceAll("|", HIDDEN)),
    );
  const columns = countCells(rows[1]);
  return rows.map((row) => fit(row, columns)).join("\n");
}

/** @param {string} text */
export const showBars = (text) => text.replaceAll(HIDDEN, "|");
