// One turn on the page. A view lasts as long as its turn is shown, and so does what the user opened or typed in it.

import { copyButton } from "../clipboard.js";
import { button, element, fill, iconButton, onEscape } from "../dom.js";
import { MarkdownView } from "../markdown/view.js";
import { discardDraft, isEmpty, readDraft, writeDraft } from "../store/drafts.js";
import { attachmentView } from "./attachments.js";
import { ask, currentId, retry } from "./current.js";
import { Editor } from "./editor.js";

/**
 * @import { Turn } from "../store/turns.js"
 * @typedef {{isRunning: boolean, isLeftOut: boolean, branch: number, branches: number}} Standing
 * @typedef {{node: HTMLElement, update: (turn: Turn, standing: Standing) => void}} TurnView
 * @typedef {(by: number) => void} Step Goes to the branch before or after.
 */

/** @type {Partial<Record<Turn["state"], string>>} A turn that is stored as running lost its tab to a crash. */
const ENDINGS = { stopped: "stopped", interrupted: "interrupted", running: "interrupted" };

/** @param {Step} step */
function stepper(step) {
  const back = iconButton("back", "Previous branch", () => step(-1));
  const forth = iconButton("forth", "Next branch", () => step(1));
  const place = element("span");
  const node = element("span", { className: "branches" }, back, place, forth);
  const update = (/** @type {Standing} */ { branch, branches }) => {
    node.hidden = branches < 2;
    place.textContent = `${branch + 1}/${branches}`;
    back.disabled = branch === 0;
    forth.disabled = branch === branches - 1;
  };
  return { node, update };
}

/** @type {(turn: Turn, step: Step) => TurnView} */
function questionView(turn, step) {
  const key = `${currentId()}/${turn.id}`;
  const branches = stepper(step);
  const note = element("span", { className: "left-out" }, "Left out of later requests");
  const edit = button("Edit", () => {
    writeDraft(key, turn);
    showEditor().area.focus();
  });
  const copy = copyButton(() => turn.text);
  const parts = [
    element("div", { className: "attachments" }, ...turn.attachments.map(attachmentView)),
    element("div", { className: "bubble", dir: "auto" }, turn.text),
    element("footer", {}, note, branches.node, copy, edit),
  ];
  const node = element("article", { className: "user" }, ...parts);

  function showEditor() {
    const editor = new Editor("Edited message", (draft) => {
      ask(turn.parent, draft);
      fill(node, ...parts);
      return true;
    });
    const cancel = () => {
      discardDraft(key);
      fill(node, ...parts);
      edit.focus();
    };
    editor.row.append(
      button("Cancel", cancel, { className: "end" }),
      element("button", { className: "primary" }, "Resend"),
    );
    onEscape(editor.form, cancel);
    editor.open(key);
    fill(node, editor.form);
    return editor;
  }

  if (!isEmpty(readDraft(key))) showEditor();
  return {
    node,
    update(_, standing) {
      note.hidden = !standing.isLeftOut;
      branches.update(standing);
    },
  };
}

/** @type {(turn: Turn, step: Step) => TurnView} */
function answerView(first, step) {
  let turn = first;
  const [summary, thoughts] = [element("summary"), new MarkdownView("thoughts")];
  const reasoning = element("details", { className: "reasoning" }, summary, thoughts.node);
  // Reasoning is long and mostly stays closed, so it is parsed only while it is open.
  const drawThoughts = () => reasoning.open && thoughts.show(turn.reasoning, node.ariaBusy === "true");
  reasoning.ontoggle = drawThoughts;
  const markdown = new MarkdownView("answer");
  const error = element("p", { className: "error" });
  const branches = stepper(step);
  const copy = copyButton(() => turn.text);
  const again = button("Retry", ({ detail }) => detail > 1 || retry(turn));
  const status = element("span");
  const footer = element("footer", {}, branches.node, copy, again, status);
  const node = element("article", { className: "assistant" }, reasoning, markdown.node, error, footer);
  return {
    node,
    update(next, standing) {
      turn = next;
      const { isRunning } = standing;
      node.ariaBusy = String(isRunning);
      reasoning.hidden = !turn.reasoning.trim();
      const label = isRunning && !turn.text ? "Thinking…" : "Reasoning";
      // Replacing the text under the pointer would lose a click.
      if (summary.textContent !== label) summary.textContent = label;
      drawThoughts();
      markdown.show(turn.text, isRunning);
      Object.assign(error, { textContent: turn.error, hidden: !turn.error });
      branches.update(standing);
      copy.hidden = isRunning || !turn.text;
      again.hidden = isRunning;
      status.textContent = isRunning ? "" : turn.status || (ENDINGS[turn.state] ?? "");
    },
  };
}

/** @type {(turn: Turn, step: Step) => TurnView} */
export const turnView = (turn, step) => (turn.role === "user" ? questionView(turn, step) : answerView(turn, step));
