// Which conversation and which of its branches this tab shows, and what the user can do to it.

import { toast } from "../notices.js";
import { checkSettings } from "../settings/dialog.js";
import { Signal } from "../signal.js";
import { changed, commit, headerOf, load, treeOf } from "../store/conversations.js";
import { session } from "../store/shelves.js";
import { isBlank, newId, newTurn, ROOT, titleFrom } from "../store/turns.js";
import { answer, runningChanged } from "./answers.js";

/**
 * @import { Draft } from "../store/drafts.js"
 * @import { Turn } from "../store/turns.js"
 */

/** Stands for a conversation that has no turn yet. */
export const NEW = "";

/** @type {Signal<void>} Another conversation is shown. */
export const opened = new Signal();
/** @type {Signal<void>} The shown turns may have changed. */
export const threadChanged = new Signal();
/** @type {Signal<void>} The user has asked for an answer. */
export const asked = new Signal();

let id = NEW;
let wanted = NEW;
/** The shown branch passes through this turn. */
let through = ROOT;

export const currentId = () => id;

/** The shown turns. */
export function thread() {
  const path = treeOf(id).thread(through);
  // The branch grows with what any tab adds to its end, and stays when one is started beside it.
  through = path.at(-1)?.id ?? ROOT;
  return path;
}

/** @param {string} next */
export async function open(next) {
  wanted = next;
  if (next !== NEW) await load(next);
  if (wanted !== next) return;
  id = next;
  through = headerOf(id)?.shown ?? ROOT;
  session.set("open", id);
  opened.emit();
  threadChanged.emit();
}

/** @param {string} turn The id of any turn in the branch to show. */
export function show(turn) {
  through = turn;
  commit({ id, header: { shown: turn } });
}

/**
 * Adds a running answer after a question, which is added too if it is new, and shows that branch.
 * @param {Turn} question
 */
function addAnswer(question) {
  const blank = newTurn(question, { role: "assistant", state: "running" });
  const isFirst = id === NEW;
  if (isFirst) id = wanted = newId();
  through = blank.id;
  const header = { updated: Date.now(), shown: blank.id, ...(isFirst && { title: titleFrom(question) }) };
  commit({ id, header, turns: [question, blank] });
  if (isFirst) {
    session.set("open", id);
    opened.emit();
  }
  asked.emit();
  return answer(id, blank);
}

/**
 * Asks a question after a turn. If that has one after it already, this starts a branch.
 * @param {string} parent
 * @param {Draft} draft
 */
export const ask = (parent, { text, attachments }) =>
  addAnswer(newTurn(treeOf(id).get(parent), { text: text.trimEnd(), attachments }));

/**
 * Answers again beside an answer. If not a word comes, the branch that was shown comes back.
 * @param {Turn} earlier
 */
export async function retry(earlier) {
  const [question, conversation, before] = [treeOf(id).get(earlier.parent), id, through];
  if (!question || !checkSettings()) return;
  const turn = await addAnswer(question);
  if (!isBlank(turn) || treeOf(conversation).branches(question.id).includes(turn)) return;
  if (turn.error) toast(`The retry failed. ${turn.error}`);
  if (id === conversation && through === turn.id) show(before);
}

changed.on((change) => {
  if (change.id !== id) return;
  if (headerOf(id)?.deleted) open(NEW);
  else threadChanged.emit();
});
runningChanged.on(() => threadChanged.emit());
