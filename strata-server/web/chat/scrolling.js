// Keeps the end of the conversation in view as it grows, until the user scrolls up.

import { byId } from "../dom.js";

const NEAR_PIXELS = 8;
const scroller = byId("scroller");
const toEnd = byId("to-end");

let isFollowing = true;
let isPressed = false;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function drawButton() {
  toEnd.hidden = isFollowing || distanceToEnd() < scroller.clientHeight / 4;
}

function settle() {
  // What the user is clicking or selecting must not slide away.
  if (isFollowing && !isPressed) {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }
  drawButton();
}

export function followEnd() {
  isFollowing = true;
  isPressed = false;
  settle();
}

export function stayHere() {
  isFollowing = false;
}

scroller.onscroll = () => {
  if (distanceToEnd() < NEAR_PIXELS) isFollowing = true;
  else if (scroller.scrollTop < lastTop) isFollowing = false;
  lastTop = scroller.scrollTop;
  drawButton();
};
scroller.onpointerdown = () => {
  isPressed = true;
};
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => {
    isPressed = false;
  });
}
// Opening a long piece of reasoning would otherwise jump to its end.
scroller.onclick = ({ target }) => {
  if (target instanceof Element && target.closest("summary") && distanceToEnd() < NEAR_PIXELS) {
    isFollowing = target.closest("[aria-busy=true]") !== null;
  }
};
toEnd.onclick = followEnd;

const sizes = new ResizeObserver(settle);
for (const node of [scroller, byId("messages")]) sizes.observe(node);
