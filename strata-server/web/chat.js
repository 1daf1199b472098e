// The chat view: the list of conversations, the open one, and the box that adds to it.

import { complete, offerKey } from "./api.js";
import { button, byId, element, notice, submitOnEnter } from "./dom.js";
import { assistantView, picture, status, toRequest, userView } from "./message.js";
import { sampling, setting } from "./settings.js";

// Pictures would soon overflow localStorage, so conversations go to IndexedDB.
const store = idbKeyval.createStore("strata.v1", "conversations");
const OPEN_ID = "strata.v1.open";
const REDRAW_MILLISECONDS = 50;

const blank = () => ({ id: `${Date.now()}-${Math.random()}`, messages: [] });
const conversations = await idbKeyval.values(store);
let current = conversations.find(({ id }) => id === sessionStorage.getItem(OPEN_ID)) ?? blank();
let attachments = [];
/** The reply being streamed, if any: `{message, view, abort}`. */
let running = null;

function save(conversation) {
  conversation.updated = Date.now();
  idbKeyval.set(conversation.id, conversation, store).catch((error) => notice(`Not saved: ${error.message}`));
}

function open(conversation) {
  current = conversation;
  sessionStorage.setItem(OPEN_ID, current.id);
  location.hash = "chat";
  draw();
  byId("prompt").focus();
}

function remove(conversation) {
  if (!confirm("Delete this conversation?")) return;
  if (conversation.messages.includes(running?.message)) running.abort.abort();
  conversations.splice(conversations.indexOf(conversation), 1);
  idbKeyval.del(conversation.id, store);
  open(conversation === current ? blank() : current);
}

function draw() {
  const entry = (conversation) => {
    const title = conversation.messages[0].text.trim().slice(0, 80) || "Picture";
    const link = button(title, () => open(conversation), { ariaCurrent: conversation === current });
    return element("li", {}, link, button("×", () => remove(conversation), { ariaLabel: `Delete ${title}` }));
  };
  byId("conversations").replaceChildren(...conversations.toSorted((a, b) => b.updated - a.updated).map(entry));

  const view = (message, index) => {
    const before = current.messages.slice(0, index);
    if (message.role === "user") return userView(message, (text) => answer([...before, { ...message, text }]));
    const streaming = message === running?.message;
    const view = assistantView(message, () => answer(before));
    if (streaming) running.view = view;
    view.update(streaming);
    return view;
  };
  byId("messages").replaceChildren(...current.messages.map(view));
  byId("welcome").hidden = current.messages.length > 0;
  scrollToEnd();
  drawComposer();
}

function drawComposer() {
  const detach = (index) => () => {
    attachments.splice(index, 1);
    drawComposer();
  };
  const thumbnail = (url, index) => button(picture(url), detach(index), { title: "Remove", ariaLabel: "Remove picture" });
  byId("attachments").replaceChildren(...attachments.map(thumbnail));
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

const scrollToEnd = () => (byId("scroller").scrollTop = byId("scroller").scrollHeight);

/** Follows a growing reply, unless the user has scrolled away from its end. */
function redraw(reply) {
  const { scrollHeight, scrollTop, clientHeight } = byId("scroller");
  reply.view.update(reply === running);
  if (scrollHeight - scrollTop - clientHeight < 60) scrollToEnd();
}

/** Makes `history` the open conversation's, and streams a reply to it. */
async function answer(history) {
  running?.abort.abort();
  const conversation = current;
  const message = { role: "assistant", text: "", reasoning: "", status: "stopped" };
  const reply = (running = { message, abort: new AbortController() });
  conversation.messages = [...history, message];
  if (!conversations.includes(conversation)) conversations.push(conversation);
  save(conversation);
  notice(null);
  open(conversation);

  const system = setting("system") ? [{ role: "system", text: setting("system") }] : [];
  // A turn that got no reply is left out, so that one refused message does not block the conversation.
  const failed = (turn) => turn?.role === "assistant" && !turn.text && !turn.reasoning;
  const turns = history.filter((turn, index) => !failed(turn) && !failed(history[index + 1]));
  const request = {
    messages: [...system, ...turns].map(toRequest),
    chat_template_kwargs: { enable_thinking: byId("thinking").checked },
    ...sampling(),
  };
  const timer = setInterval(() => redraw(reply), REDRAW_MILLISECONDS);
  try {
    for await (const chunk of complete(request, reply.abort.signal)) {
      const { delta } = chunk.choices[0];
      message.text += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      if (chunk.timings) message.status = status(chunk);
    }
  } catch (error) {
    if (!reply.abort.signal.aborted) Object.assign(message, { error: error.message, status: "" });
    offerKey(error);
  }
  clearInterval(timer);
  if (running === reply) running = null;
  if (conversations.includes(conversation)) save(conversation);
  redraw(reply);
  drawComposer();
}

function attach(files) {
  for (const file of files) {
    if (!byId("files").accept.split(",").includes(file.type)) {
      notice(`${file.name} is not a PNG, JPEG, WebP or GIF picture.`);
      continue;
    }
    const reader = new FileReader();
    reader.onload = () => {
      attachments.push(reader.result);
      drawComposer();
    };
    reader.readAsDataURL(file);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const message = { role: "user", text: byId("prompt").value.trimEnd(), pictures: attachments };
  if (running || (!message.text && !attachments.length)) return;
  byId("prompt").value = "";
  attachments = [];
  answer([...current.messages, message]);
};
byId("prompt").onkeydown = submitOnEnter;
byId("prompt").onpaste = ({ clipboardData }) => attach(clipboardData.files);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
byId("chat-view").ondragover = (event) => event.preventDefault();
byId("chat-view").ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
};
byId("stop").onclick = () => running?.abort.abort();
addEventListener("keydown", ({ key }) => key === "Escape" && !byId("settings").open && running?.abort.abort());
byId("new-chat").onclick = () => open(blank());
draw();
