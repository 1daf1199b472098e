// Draws the shown branch. Drawing is paced by what it costs, so however fast words come, they never queue up behind it.

import { arrange, byId, sleep } from "../dom.js";
import { treeOf } from "../store/conversations.js";
import { isRunning } from "./answers.js";
import { asked, currentId, opened, show, thread, threadChanged } from "./current.js";
import { leftOut } from "./request.js";
import { followEnd, stayHere } from "./scrolling.js";
import { turnView } from "./turn-views.js";

/**
 * @import { Turn } from "../store/turns.js"
 * @import { TurnView } from "./turn-views.js"
 */

/** A long conversation is filled in from its end, for this long in each frame. */
const SLICE_MILLISECONDS = 60;
const LEAST_REST_MILLISECONDS = 30;
/** The page rests for this many times as long as a frame took. */
const REST_FACTOR = 2;

/** @type {Map<string, {view: TurnView, turn?: Turn, standing?: string}>} The views, and what each last showed. */
let shown = new Map();

/**
 * @param {Turn} turn
 * @param {number} by
 */
function step(turn, by) {
  const siblings = treeOf(currentId()).branches(turn.parent);
  const sibling = siblings[siblings.findIndex(({ id }) => id === turn.id) + by];
  if (!sibling) return;
  stayHere();
  show(sibling.id);
  draw();
  const buttons = shown.get(sibling.id)?.view.node.querySelectorAll("button") ?? [];
  const steppers = [...buttons].filter((button) => button.matches(".branches :enabled"));
  steppers.at(by > 0 ? -1 : 0)?.focus();
}

/** @returns {boolean} Whether all is drawn. */
function draw() {
  const deadline = performance.now() + SLICE_MILLISECONDS;
  const [path, tree] = [thread(), treeOf(currentId())];
  const omitted = leftOut(path);
  const before = shown;
  shown = new Map();
  for (const turn of path.toReversed()) {
    const known = before.get(turn.id);
    // When time is up the earlier turns wait, unless they are on the page already.
    if (!known && shown.size > 0 && performance.now() > deadline && !before.has(path[0].id)) break;
    const entry = known ?? { view: turnView(turn, (by) => step(turn, by)) };
    const siblings = tree.branches(turn.parent);
    const place = { branch: siblings.indexOf(turn), branches: siblings.length };
    const standing = { isRunning: isRunning(turn), isLeftOut: omitted.has(turn), ...place };
    const summary = Object.values(standing).join();
    if (entry.turn !== turn || entry.standing !== summary) entry.view.update(turn, standing);
    shown.set(turn.id, { view: entry.view, turn, standing: summary });
  }
  arrange(byId("messages"), [...shown.values()].map(({ view }) => view.node).reverse());
  byId("welcome").hidden = path.length > 0;
  return shown.size === path.length;
}

let isStale = false;
let isDrawing = false;

async function drawSoon() {
  isStale = true;
  if (isDrawing) return;
  isDrawing = true;
  try {
    while (isStale) {
      await new Promise(requestAnimationFrame);
      const start = performance.now();
      const isWhole = draw();
      isStale = !isWhole;
      // The browser lays the frame out before it runs a timer.
      await sleep(0);
      if (isWhole) await sleep(Math.max(LEAST_REST_MILLISECONDS, REST_FACTOR * (performance.now() - start)));
    }
  } finally {
    isDrawing = false;
  }
}

threadChanged.on(drawSoon);
opened.on(() => {
  shown = new Map();
  draw();
  followEnd();
});
asked.on(() => {
  draw();
  followEnd();
});
