// Exports conversations to a JSON file, with all their branches and attachments, and imports such files.

import { commit, headerOf, load } from "./conversations.js";
import { newTurn, ROOT, STATES } from "./turns.js";

/**
 * @import { Header } from "./database.js"
 * @import { Attachment, Turn } from "./turns.js"
 * @typedef {Pick<Header, "id" | "title" | "updated" | "shown"> & {turns: Turn[]}} Entry
 */

const FORMAT = "strata.conversations";
const VERSION = 1;
/** Browsers cannot hold a much longer string. */
const MOST_MEBIBYTES = 500;

/** @param {Header[]} headers */
export async function exportConversations(headers) {
  const parts = [];
  for (const { id, title, updated, shown } of headers) {
    const turns = (await load(id)).all();
    parts.push(parts.length > 0 ? ",\n" : "\n", JSON.stringify({ id, title, updated, shown, turns }, null, 1));
  }
  const opening = `{"format": "${FORMAT}", "version": ${VERSION}, "conversations": [`;
  return new Blob([opening, ...parts, "\n]}\n"], { type: "application/json" });
}

/**
 * Copies the fields that `example` has, after checking that they are of the same types.
 * @template {object} T
 * @param {any} value
 * @param {T} example
 * @param {string} place
 * @returns {T}
 */
function like(value, example, place) {
  const kind = (/** @type {unknown} */ field) => (Array.isArray(field) ? "list" : typeof field);
  const fields = Object.entries(example).map(([name, field]) => {
    if (kind(value?.[name]) !== kind(field)) throw new Error(`${place} needs a ${kind(field)} as "${name}".`);
    return [name, value[name]];
  });
  return Object.fromEntries(fields);
}

/** @type {(value: any, place: string) => Attachment} */
function readAttachment(value, place) {
  if (value?.kind === "text") return like(value, { kind: "text", name: "", text: "" }, place);
  if (value?.kind === "picture" && /^data:image\/[\w.+-]+;base64,/.test(value.url)) {
    return like(value, { kind: "picture", name: "", url: "" }, place);
  }
  throw new Error(`${place} is neither a text file nor a picture's data.`);
}

/** @type {(value: unknown, place: string) => Entry} */
function readEntry(value, place) {
  const entry = like(value, /** @type {Entry} */ ({ id: "", title: "", updated: 0, shown: "", turns: [] }), place);
  if (!entry.id) throw new Error(`${place} has no id.`);
  const example = newTurn(undefined, {});
  /** @type {Map<string, Turn>} */
  const turns = new Map();
  for (const value of entry.turns) {
    const at = `${place}, turn ${turns.size + 1}`;
    const turn = like(value, example, at);
    const parentCreated = turn.parent === ROOT ? -1 : (turns.get(turn.parent)?.created ?? Number.POSITIVE_INFINITY);
    if (turn.id === ROOT || turns.has(turn.id)) throw new Error(`${at} has no id of its own.`);
    if (turn.created <= parentCreated) throw new Error(`${at} does not come after its parent.`);
    if (!["user", "assistant"].includes(turn.role)) throw new Error(`${at} has an unknown role.`);
    if (!STATES.includes(turn.state)) throw new Error(`${at} has an unknown state.`);
    if (turn.state === "running") turn.state = "interrupted";
    turn.attachments = turn.attachments.map((attachment) => readAttachment(attachment, `${at}, an attachment`));
    turns.set(turn.id, turn);
  }
  return { ...entry, turns: [...turns.values()] };
}

/**
 * Adds a file's conversations, or none if any is damaged. One that is already here gains the turns that it lacks.
 * @param {File} file
 * @returns {Promise<number>} How many the file holds.
 */
export async function importConversations(file) {
  if (file.size > MOST_MEBIBYTES * 2 ** 20) throw new Error(`It is over ${MOST_MEBIBYTES} MiB. Export fewer at once.`);
  const archive = JSON.parse(await file.text());
  if (archive?.format !== FORMAT) throw new Error("It was not exported from this page.");
  if (archive.version !== VERSION) throw new Error(`It has version ${archive.version} of the format. Update Strata.`);
  const { conversations } = like(archive, { conversations: [] }, "It");
  const entries = conversations.map((entry, index) => readEntry(entry, `Conversation ${index + 1}`));
  for (const { id, turns, title, updated, shown } of entries) {
    const known = headerOf(id);
    const header = known && !known.erased ? { updated: Math.max(updated, known.updated) } : { title, updated, shown };
    await commit({ id, header: { ...header, deleted: 0, erased: false }, turns });
  }
  return entries.length;
}
