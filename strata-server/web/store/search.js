// Finds the conversations that hold some words, in their title or in any branch.

import { load } from "./conversations.js";

/** @import { Header } from "./database.js" */

const CHARACTERS_BEFORE = 12;
const EXCERPT_CHARACTERS = 80;

/**
 * @param {Header[]} headers
 * @param {string} query
 * @returns {Promise<Map<string, string>>} By id, the text around the first word, or "" if that is in the title.
 */
export async function search(headers, query) {
  const words = query.trim().split(/\s+/);
  const patterns = words.map((word) => new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu"));
  const found = new Map();
  const look = async (/** @type {Header} */ { id, title }) => {
    const turns = (await load(id)).all();
    const files = turns
      .flatMap((turn) => turn.attachments)
      .flatMap((file) => [file.name, "text" in file ? file.text : ""]);
    const texts = [title, ...turns.map((turn) => turn.text), ...turns.map((turn) => turn.reasoning), ...files];
    const holders = patterns.map((pattern) => texts.find((text) => pattern.test(text)));
    if (holders.includes(undefined)) return;
    const text = holders[0] ?? "";
    const start = Math.max(0, text.search(patterns[0]) - CHARACTERS_BEFORE);
    found.set(id, text === title ? "" : (start > 0 ? "…" : "") + text.slice(start, start + EXCERPT_CHARACTERS));
  };
  await Promise.all(headers.map(look));
  return found;
}
