// Takes in what version 0.1.0 stored under `strata.v1`. Its conversations stay there too, until the user erases them.

import { openDB } from "../vendor/idb.js";
import { commit, headerOf } from "./conversations.js";
import { isAvailable } from "./database.js";
import { local, session } from "./shelves.js";
import { newTurn, titleFrom } from "./turns.js";

/**
 * @import { Turn } from "./turns.js"
 * @typedef {Pick<Turn, "role"> & Partial<Pick<Turn, "text" | "reasoning" | "status" | "error">>} Fields
 * @typedef {{id: string, updated: number, messages: (Fields & {pictures?: string[]})[]}} Conversation
 */

const [DATABASE, STORE] = ["strata.v1", "conversations"];
const SETTINGS = "strata.v1.settings";

/** @returns {Record<string, string>} */
export function v1Settings() {
  try {
    return JSON.parse(local.storage?.getItem(SETTINGS) ?? "") ?? {};
  } catch {
    return {};
  }
}

export const eraseV1Settings = () => local.storage?.removeItem(SETTINGS);

/** The conversation that this tab had open. */
export const v1Open = () => session.storage?.getItem("strata.v1.open") ?? undefined;

/** @param {(database: import("../vendor/idb.js").IDBPDatabase) => Promise<unknown>} use */
async function withDatabase(use) {
  if (!isAvailable || !(await indexedDB.databases()).some(({ name }) => name === DATABASE)) return;
  const database = await openDB(DATABASE);
  try {
    if (database.objectStoreNames.contains(STORE)) await use(database);
  } finally {
    database.close();
  }
}

/**
 * The ids depend only on the record, so two tabs that migrate at once add the same turns. If a tab with the old page
 * writes the record again, that becomes another branch.
 * @param {Conversation} conversation
 */
function toTurns({ updated, messages }) {
  /** @type {Turn[]} */
  const turns = [];
  for (const { role, text = "", reasoning = "", status = "", error = "", pictures = [] } of messages) {
    const place = { id: `${updated}-${turns.length}`, created: updated - messages.length + turns.length };
    const attachments = pictures.map((url) => ({ kind: /** @type {const} */ ("picture"), name: "Picture", url }));
    // That version left every failed question out of later requests.
    const state = error ? "refused" : "done";
    turns.push(newTurn(turns.at(-1), { ...place, role, text, reasoning, status, error, attachments, state }));
  }
  return turns;
}

export const migrateConversations = () =>
  withDatabase(async (database) => {
    for (const key of await database.getAllKeys(STORE)) {
      /** @type {Conversation | undefined} */
      const conversation = await database.get(STORE, key);
      if (!conversation) continue;
      const { id, updated } = conversation;
      const known = headerOf(id);
      // The page may have closed before `eraseV1` ended.
      if (known?.erased) await database.delete(STORE, key);
      if (known?.erased || known?.migrated === updated) continue;
      const turns = toTurns(conversation);
      const header = known ? { updated: Math.max(updated, known.updated) } : { updated, title: titleFrom(turns[0]) };
      await commit({ id, header: { ...header, migrated: updated }, turns });
    }
  });

/** @param {string} id */
export const eraseV1 = (id) => withDatabase((database) => database.delete(STORE, id));
