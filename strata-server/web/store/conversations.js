// The conversations as this tab knows them. Every change goes through `commit`, which applies it here, writes it to the
// database and tells the other tabs.

import { reason, setProblem } from "../notices.js";
import { Signal } from "../signal.js";
import { changedHeader, readHeaders, readTurns, write } from "./database.js";
import { local } from "./shelves.js";
import { betweenTabs } from "./tabs.js";
import { newId, Tree } from "./turns.js";

/** @import { Change, Header } from "./database.js" */

const JOURNAL = "journal.";

/** @type {Signal<Change>} */
export const changed = new Signal();
/** @type {Signal<void>} The page is closing. What is committed now is still kept. */
export const closing = new Signal();

/** @type {Map<string, Header>} */
const headers = new Map();
/** @type {Map<string, Tree>} */
const trees = new Map();
/** The conversations whose stored turns have been read. */
const loaded = new Set();
/**
 * For each conversation, all that the database has not confirmed. It is written again with the next change.
 * @type {Map<string, Change>}
 */
const unsaved = new Map();
/**
 * What other tabs changed while this one was reading the headers.
 * @type {Change[] | undefined}
 */
let early = [];
const tell = betweenTabs("changes", (/** @type {Change} */ change) => (early ? early.push(change) : apply(change)));

/** @param {string} id */
export const headerOf = (id) => headers.get(id);

/** All that are not erased, latest first. */
export const allHeaders = () =>
  [...headers.values()].filter(({ erased }) => !erased).sort((a, b) => b.updated - a.updated);

/**
 * The turns that are in memory, which are all of them once `load` has ended.
 * @param {string} id
 */
export function treeOf(id) {
  const tree = trees.get(id) ?? new Tree();
  trees.set(id, tree);
  return tree;
}

/** @param {string} id */
export async function load(id) {
  if (!loaded.has(id)) for (const turn of await readTurns(id)) treeOf(id).add(turn);
  loaded.add(id);
  return treeOf(id);
}

/**
 * Makes a change in this tab alone.
 * @param {Change} change
 */
export function apply(change) {
  const header = changedHeader(headers.get(change.id), change);
  headers.set(change.id, header);
  if (header.erased) trees.delete(change.id);
  else for (const turn of change.turns ?? []) treeOf(change.id).add(turn);
  changed.emit(change);
}

/**
 * @param {Change} change
 * @returns {Promise<void>} Ends when the change is saved, or the user has been told that it is not.
 */
export async function commit(change) {
  const { id } = change;
  const earlier = unsaved.get(id);
  const turns = new Map([...(earlier?.turns ?? []), ...(change.turns ?? [])].map((turn) => [turn.id, turn]));
  const owed = { id, header: { ...earlier?.header, ...change.header }, turns: [...turns.values()] };
  unsaved.set(id, owed);
  // The transaction starts first, so a tab that opens too late for the message reads the change instead.
  const writing = write(owed);
  tell(change);
  apply(change);
  try {
    await writing;
    if (unsaved.get(id) === owed) unsaved.delete(id);
    if (unsaved.size === 0) setProblem("saving", "");
  } catch (error) {
    const cure = "Export the conversation before you close this page, or erase others to make room.";
    setProblem("saving", `The browser did not save the latest changes (${reason(error)}). ${cure}`);
  }
}

// A page that is closing cannot wait for the database, but it can still write to local storage.
addEventListener("pagehide", () => {
  closing.emit();
  for (const change of unsaved.values()) local.set(JOURNAL + newId(), JSON.stringify(change));
});

for (const header of await readHeaders()) headers.set(header.id, header);
for (const change of early) apply(change);
early = undefined;

for (const key of local.keys(JOURNAL)) {
  const entry = local.get(key);
  if (entry) commit(JSON.parse(entry));
  local.remove(key);
}
