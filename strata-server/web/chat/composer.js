// The box under the conversation: the next message, the switches for thinking, the context in use, and Send or Stop.

import { byId, element, fill, isTouchScreen } from "../dom.js";
import { toast } from "../notices.js";
import { model, serverAnswered } from "../server/model.js";
import { setSetting, settingsChanged } from "../settings/values.js";
import { ROOT } from "../store/turns.js";
import { isRunning, stop } from "./answers.js";
import { ask, asked, currentId, opened, thread, threadChanged } from "./current.js";
import { Editor } from "./editor.js";
import { effort, isThinking } from "./request.js";

/** @type {Record<string, string>} */
const EFFORTS = { "": "Default", low: "Low", medium: "Medium", high: "High", xhigh: "Extra high" };

const thinking = byId("thinking", HTMLInputElement);
const efforts = byId("effort", HTMLSelectElement);
const compact = new Intl.NumberFormat("en", { notation: "compact" });

const editor = new Editor("Message", (draft) => {
  const last = thread().at(-1);
  if (isRunning(last)) {
    toast("This conversation is still answering. Wait for it, or stop it first.");
    return false;
  }
  ask(last?.id ?? ROOT, draft);
  return true;
});

/** On a touch screen that would bring up the keyboard. */
export const focusComposer = () => isTouchScreen() || editor.area.focus();

function stopShown() {
  const last = thread().at(-1);
  if (last && isRunning(last)) stop(last);
}

let drawnState = "";

function drawThreadState() {
  const path = thread();
  const isBusy = isRunning(path.at(-1));
  const used = path.findLast(({ tokens }) => tokens > 0)?.tokens ?? 0;
  const state = `${isBusy} ${used} ${model.context}`;
  if (state === drawnState) return;
  drawnState = state;
  if (document.activeElement === byId(isBusy ? "send" : "stop")) focusComposer();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  const title = `${used.toLocaleString("en")} of ${model.context.toLocaleString("en")} tokens of context used`;
  Object.assign(byId("context"), { hidden: !used || !model.context, title });
  Object.assign(byId("context-meter"), { value: used / (model.context || 1), ariaValueText: title });
  byId("context-figures").textContent = `${compact.format(used)} / ${compact.format(model.context)}`;
}

function drawThinking() {
  byId("thinking-switch").hidden = !model.thinks;
  thinking.checked = isThinking();
  const levels = ["", ...model.efforts];
  if ([...efforts.options].map(({ value }) => value).join() !== levels.join()) {
    const options = levels.map((value) => element("option", { value }, EFFORTS[value] ?? value));
    fill(efforts, element("optgroup", { label: "Effort" }, ...options));
  }
  if (efforts.value !== effort()) efforts.value = effort();
  efforts.hidden = model.efforts.length === 0 || !isThinking();
}

editor.form.id = "composer";
editor.area.id = "prompt";
editor.row.append(...byId("composer-controls").children);
byId("composer-controls").replaceWith(editor.form);
editor.takeDrops(document.body);

// Send and Stop take each other's place, so the second half of a double click would undo the first.
byId("send").onclick = ({ detail }) => detail < 2;
byId("stop").onclick = ({ detail }) => detail < 2 && stopShown();
addEventListener("keydown", (event) => {
  const mayMeanEdit = event.target !== editor.area && document.querySelector(".user .editor");
  const isForOthers = event.repeat || event.isComposing || mayMeanEdit || document.querySelector("dialog[open]");
  if (event.key === "Escape" && !event.defaultPrevented && !isForOthers && !byId("chat-view").hidden) stopShown();
});
thinking.onchange = () => setSetting("thinking", thinking.checked ? "on" : "off");
efforts.onchange = () => setSetting("effort", efforts.value);

opened.on(() => editor.open(currentId()));
asked.on(focusComposer);
threadChanged.on(drawThreadState);
settingsChanged.on(drawThinking);
serverAnswered.on(drawThinking);
serverAnswered.on(drawThreadState);
