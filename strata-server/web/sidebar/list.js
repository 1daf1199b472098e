// The sidebar's list of conversations, and the search that narrows it.

import { busyConversations, runningChanged } from "../chat/answers.js";
import { focusComposer } from "../chat/composer.js";
import { currentId, NEW, open, opened } from "../chat/current.js";
import { arrange, button, byId, element, fill, iconButton, onEscape } from "../dom.js";
import { toast } from "../notices.js";
import { allHeaders, changed, commit, headerOf } from "../store/conversations.js";
import { markDeleted, restore } from "../store/deleted.js";
import { search } from "../store/search.js";
import { closeDrawer } from "./drawer.js";
import { download } from "./transfer.js";

/** @import { Header } from "../store/database.js" */

const query = byId("search", HTMLInputElement);

/** @param {string} id */
async function visit(id) {
  location.hash = "chat";
  closeDrawer();
  await open(id);
  focusComposer();
}

/** @param {Header} header */
function remove({ id, title }) {
  const wasOpen = id === currentId();
  markDeleted(id);
  focusComposer();
  toast(`Deleted “${title}”.`, () => {
    restore(id);
    if (wasOpen) visit(id);
  });
}

/** @param {Header} first */
function rowFor(first) {
  const { id } = first;
  const header = () => headerOf(id) ?? first;
  const [name, excerpt] = [element("span"), element("small")];
  const link = button(name, () => visit(id), { className: "title" });
  link.append(excerpt);
  const busy = element("span", { className: "busy", role: "img", ariaLabel: "Answering", title: "Answering" });
  const actions = {
    Rename: iconButton("rename", "Rename", rename),
    Export: iconButton("export", "Export", () => download([header()], header().title)),
    // After a delete the next row moves under the pointer.
    Delete: iconButton("delete", "Delete", ({ detail }) => detail > 1 || remove(header())),
  };
  const parts = [link, busy, element("span", { className: "actions" }, ...Object.values(actions))];
  const node = element("li", {}, ...parts);

  function rename() {
    const input = element("input", { value: header().title, ariaLabel: "Title", maxLength: 200 });
    const end = (/** @type {string} */ title) => {
      input.onblur = null;
      fill(node, ...parts);
      if (title && title !== header().title) commit({ id, header: { title } });
    };
    const endByKey = (/** @type {string} */ title) => {
      end(title);
      link.focus();
    };
    input.onblur = () => end(input.value.trim());
    input.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      endByKey(input.value.trim());
    };
    onEscape(input, () => endByKey(""));
    fill(node, input);
    input.focus();
    input.select();
  }

  /** @type {(isBusy: boolean, found: string) => void} */
  const update = (isBusy, found) => {
    const { title } = header();
    if (name.textContent !== title) {
      name.textContent = link.title = title;
      for (const [verb, action] of Object.entries(actions)) action.ariaLabel = `${verb} ${title}`;
    }
    excerpt.textContent = found;
    link.ariaCurrent = String(id === currentId());
    busy.hidden = !isBusy;
  };
  return { node, update };
}

/** @type {Map<string, ReturnType<typeof rowFor>>} */
let rows = new Map();
let draws = 0;

async function draw() {
  const thisDraw = ++draws;
  const kept = allHeaders().filter(({ deleted }) => !deleted);
  const found = query.value.trim() ? await search(kept, query.value) : undefined;
  if (thisDraw !== draws) return;
  const listed = kept.filter(({ id }) => found?.has(id) ?? true);
  const busy = busyConversations();
  rows = new Map(listed.map((header) => [header.id, rows.get(header.id) ?? rowFor(header)]));
  for (const [id, row] of rows) row.update(busy.has(id), found?.get(id) ?? "");
  const nodes = [...rows.values()].map(({ node }) => node);
  arrange(byId("conversations"), nodes);
  byId("no-match").hidden = !found || listed.length > 0;
  byId("export-all").hidden = kept.length === 0;
}

byId("new-chat").onclick = () => visit(NEW);
query.oninput = draw;
onEscape(query, () => {
  if (!query.value) closeDrawer();
  query.value = "";
  draw();
});
changed.on(({ header }) => header && draw());
runningChanged.on(draw);
opened.on(draw);
