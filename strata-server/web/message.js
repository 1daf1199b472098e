// One message on the page: `{role, text, pictures}` from the user, `{role, text, reasoning, status, error}` from the model.

import { button, copyButton, element, submitOnEnter } from "./dom.js";
import { markdown } from "./markdown.js";

export const picture = (src) => element("img", { src, alt: "Attached picture" });

/** `resend` is given the edited text. */
export function userView(message, resend) {
  const view = element("article", { className: "user" });
  const pictures = element("div", { className: "pictures" }, ...message.pictures.map(picture));
  const show = () => {
    const actions = element("footer", {}, copyButton(message.text), button("Edit", edit));
    view.replaceChildren(pictures, element("div", { className: "bubble" }, message.text), actions);
  };
  const edit = () => {
    const onkeydown = (event) => (event.key === "Escape" ? show() : submitOnEnter(event));
    const area = element("textarea", { value: message.text, ariaLabel: "Edited message", onkeydown });
    const actions = element("footer", {}, button("Cancel", show), element("button", { className: "primary" }, "Resend"));
    const onsubmit = (event) => {
      event.preventDefault();
      if (area.value.trim()) resend(area.value);
    };
    view.replaceChildren(pictures, element("form", { onsubmit }, area, actions));
    area.focus();
  };
  show();
  return view;
}

/** The view's `update` draws the message again, and leaves its reasoning folded or open as the user set it. */
export function assistantView(message, retry) {
  const [summary, thoughts] = [element("summary"), element("div")];
  const reasoning = element("details", {}, summary, thoughts);
  const answer = element("div", { className: "answer" });
  const error = element("p", { className: "error" });
  const footer = element("footer");
  const view = element("article", { className: "assistant" }, reasoning, answer, error, footer);
  view.update = (streaming) => {
    view.ariaBusy = streaming;
    reasoning.hidden = !message.reasoning;
    summary.textContent = streaming && !message.text ? "Thinking…" : "Reasoning";
    thoughts.textContent = message.reasoning.trim();
    showChanges(answer, markdown(message.text));
    Object.assign(error, { textContent: message.error ?? "", hidden: !message.error });
    const copy = message.text && copyButton(message.text);
    footer.replaceChildren(...(streaming ? [] : [copy, button("Retry", retry), element("span", {}, message.status)]));
  };
  return view;
}

/** Keeps the leading blocks that have not changed, so that they can be selected and scrolled while a reply grows. */
function showChanges(parent, fragment) {
  const [shown, blocks] = [[...parent.childNodes], [...fragment.childNodes]];
  let kept = 0;
  while (kept < blocks.length && blocks[kept].isEqualNode(shown[kept] ?? null)) kept++;
  for (const block of shown.slice(kept)) block.remove();
  parent.append(...blocks.slice(kept));
}

/** A line of figures, from the last chunk of a reply. */
export function status({ timings, choices }) {
  const parts = [`${timings.predicted_n} tokens`, `${timings.predicted_per_second.toFixed(1)} tokens/s`];
  if (timings.draft_n) parts.push(`${Math.round((100 * timings.draft_n_accepted) / timings.draft_n)}% of drafts accepted`);
  if (choices[0].finish_reason === "length") parts.push("cut off at the token limit");
  return parts.join(" · ");
}

/** The message as the API takes it. */
export function toRequest({ role, text, reasoning, pictures = [] }) {
  const parts = [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role, content: pictures.length ? parts : text, reasoning_content: reasoning };
}
