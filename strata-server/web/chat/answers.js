// The answers that are running, in this tab or another. Any number can run at once, whatever is on the screen.

import { reason } from "../notices.js";
import { complete, isRefusal } from "../server/api.js";
import { askForKey } from "../settings/dialog.js";
import { Signal } from "../signal.js";
import { apply, changed, closing, commit, headerOf, treeOf } from "../store/conversations.js";
import { betweenTabs } from "../store/tabs.js";
import { requestFor } from "./request.js";

/**
 * @import { Timings } from "../server/api.js"
 * @import { Turn } from "../store/turns.js"
 */

const SAVE_MILLISECONDS = 500;
/** Another tab's answer counts as running until it has not been heard of for this long, as when that tab crashes. */
const SILENCE_MILLISECONDS = 12_000;

/** @type {Signal<void>} */
export const runningChanged = new Signal();

/** @type {Map<string, (state: Turn["state"]) => void>} How to end each of this tab's answers. */
const own = new Map();
/** @type {Map<string, {conversation: string, timer: number}>} */
const running = new Map();
/** @param {string} id */
const stopOwn = (id) => own.get(id)?.("stopped");
const stopElsewhere = betweenTabs("stops", stopOwn);

/** @param {Turn | undefined} turn */
export const isRunning = (turn) => turn !== undefined && running.has(turn.id);

export const busyConversations = () => new Set([...running.values()].map(({ conversation }) => conversation));

/** @param {Turn} turn */
export const stop = ({ id }) => (own.has(id) ? stopOwn(id) : stopElsewhere(id));

/** @type {(timings: Timings, wasCutOff: boolean) => Partial<Turn>} */
function figures(timings, wasCutOff) {
  const { cache_n, prompt_n, predicted_n, predicted_per_second, draft_n, draft_n_accepted } = timings;
  const parts = [`${predicted_n} tokens`, `${predicted_per_second.toFixed(1)} tokens/s`];
  if (draft_n) parts.push(`${Math.round((100 * draft_n_accepted) / draft_n)}% of drafts accepted`);
  if (wasCutOff) parts.push("cut off at the token limit");
  return { status: parts.join(" · "), tokens: cache_n + prompt_n + predicted_n };
}

/**
 * Streams the model's words into a turn that has just been added.
 * @param {string} id The conversation's.
 * @param {Turn} blank
 * @returns {Promise<Turn>} The turn as it ended.
 */
export async function answer(id, blank) {
  let turn = blank;
  let savedAt = Date.now();
  const abort = new AbortController();
  const save = () => {
    savedAt = Date.now();
    commit({ id, turns: [turn] });
  };
  const timer = setInterval(() => Date.now() - savedAt >= SAVE_MILLISECONDS / 2 && save(), SAVE_MILLISECONDS);
  const end = (/** @type {Turn["state"]} */ state, error = "") => {
    if (!own.delete(turn.id)) return;
    abort.abort();
    clearInterval(timer);
    turn = { ...turn, state, error };
    save();
  };
  own.set(turn.id, end);
  try {
    const request = await requestFor(treeOf(id).pathTo(turn.parent));
    for await (const { choices, timings } of complete(request, abort.signal)) {
      if (abort.signal.aborted) break;
      const { delta, finish_reason } = choices?.[0] ?? {};
      const text = turn.text + (delta?.content ?? "");
      const reasoning = turn.reasoning + (delta?.reasoning_content ?? "");
      turn = { ...turn, text, reasoning, ...(timings && figures(timings, finish_reason === "length")) };
      // A hidden tab's timers may fire only once a minute.
      if (Date.now() - savedAt > SAVE_MILLISECONDS) save();
      else apply({ id, turns: [turn] });
    }
    end("done");
  } catch (error) {
    end(isRefusal(error) ? "refused" : "failed", reason(error));
    askForKey(error);
  }
  return turn;
}

/** @param {string} id */
function forget(id) {
  clearTimeout(running.get(id)?.timer);
  if (running.delete(id)) runningChanged.emit();
}

/**
 * Notes that a turn is running, or no longer is.
 * @param {string} conversation
 * @param {Turn} turn
 */
function hear(conversation, { id, state }) {
  if (state !== "running") return forget(id);
  const known = running.get(id);
  if (known && own.has(id)) return;
  clearTimeout(known?.timer);
  running.set(id, { conversation, timer: setTimeout(() => own.has(id) || forget(id), SILENCE_MILLISECONDS) });
  if (!known) runningChanged.emit();
}

changed.on(({ id, header, turns = [] }) => {
  for (const turn of turns) hear(id, turn);
  if (!header || !headerOf(id)?.deleted) return;
  for (const [turn, { conversation }] of running) if (conversation === id) stopOwn(turn);
});
closing.on(() => {
  for (const end of own.values()) end("interrupted");
});
