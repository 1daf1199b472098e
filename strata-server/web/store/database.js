// Conversations in IndexedDB, with a record for each turn. A write merges with what is there inside its transaction, so
// no tab undoes another's work.

import { reason, setProblem } from "../notices.js";
import { openDB } from "../vendor/idb.js";
import { supersedes } from "./turns.js";

/** @import { Attachment, Turn } from "./turns.js" */

/**
 * All that is known of a conversation but its turns. Times are in milliseconds.
 * @typedef {object} Header
 * @property {string} id
 * @property {string} title
 * @property {number} updated When a turn was last added.
 * @property {string} shown A turn of the branch that was last looked at.
 * @property {number} deleted When it was deleted, or 0. It can still be restored.
 * @property {boolean} erased Whether its turns are gone for good. The header stays, so that no tab brings them back.
 * @property {number} migrated The time of the `strata.v1` record that it took in, or 0.
 *
 * @typedef {{id: string, header?: Partial<Header>, turns?: Turn[]}} Change Fields to set and turns to add.
 */

/**
 * @param {Header | undefined} header
 * @param {Change} change
 * @returns {Header}
 */
export function changedHeader(header, change) {
  const blank = { id: change.id, title: "", updated: 0, shown: "", deleted: 0, erased: false, migrated: 0 };
  return { ...blank, ...header, ...change.header };
}

async function open() {
  return openDB("strata.v2", 1, {
    upgrade(database) {
      for (const name of ["headers", "turns", "attachments"]) database.createObjectStore(name);
    },
    // A later version of the page is waiting to upgrade the database.
    blocking: () => database?.close(),
  });
}

/** @type {import("../vendor/idb.js").IDBPDatabase | undefined} */
const database = await open().catch(() => undefined);

/** If the browser's storage is blocked, reads find nothing and writes do nothing. */
export const isAvailable = database !== undefined;

/**
 * A turn's key is its conversation's id and its own. Arrays sort after all strings.
 * @param {string} id
 */
const turnKeys = (id) => IDBKeyRange.bound([id], [id, []]);

/**
 * A damaged database must not keep the user from chatting.
 * @param {string} store
 * @param {IDBKeyRange} [keys]
 */
async function readAll(store, keys) {
  try {
    return (await database?.getAll(store, keys)) ?? [];
  } catch (error) {
    setProblem("storage", `The browser could not read what it has stored, so some of it is missing: ${reason(error)}`);
    return [];
  }
}

/** @type {() => Promise<Header[]>} */
export const readHeaders = () => readAll("headers");

/** @type {(id: string) => Promise<Turn[]>} */
export const readTurns = (id) => readAll("turns", turnKeys(id));

/** @param {Change} change */
export async function write(change) {
  if (!database) return;
  const { id } = change;
  const transaction = database.transaction(["headers", "turns"], "readwrite");
  const [headers, turns] = [transaction.objectStore("headers"), transaction.objectStore("turns")];
  /** @param {Turn} turn */
  const add = async (turn) => supersedes(turn, await turns.get([id, turn.id])) && turns.put(turn, [id, turn.id]);
  const merge = async () => {
    const header = changedHeader(await headers.get(id), change);
    await headers.put(header, id);
    await (header.erased ? turns.delete(turnKeys(id)) : Promise.all((change.turns ?? []).map(add)));
  };
  await Promise.all([merge(), transaction.done]);
}

/**
 * The files of unsent messages, by their draft's key.
 * @returns {Promise<Map<string, Attachment[]>>}
 */
export async function readAttachments() {
  const records = await readAll("attachments");
  return new Map(records.map(({ key, attachments }) => [key, attachments]));
}

/** @type {(key: string, attachments: Attachment[]) => Promise<unknown>} */
export const writeAttachments = async (key, attachments) =>
  attachments.length > 0
    ? database?.put("attachments", { key, attachments }, key)
    : database?.delete("attachments", key);
