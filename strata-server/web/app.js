// Starts the page, switches between its views, and keeps it in touch with the server.

import { focusComposer } from "./chat/composer.js";
import { asked, NEW, open } from "./chat/current.js";
import "./chat/thread.js";
import { byId, sleep } from "./dom.js";
import { takeSample } from "./monitor/samples.js";
import { drawMonitor } from "./monitor/view.js";
import { reason, setProblem, toast } from "./notices.js";
import { isAboutKey } from "./server/api.js";
import { model, refreshModel, serverAnswered } from "./server/model.js";
import { askForKey } from "./settings/dialog.js";
import { settingsChanged } from "./settings/values.js";
import { drawDeleted } from "./sidebar/deleted.js";
import "./sidebar/list.js";
import { headerOf } from "./store/conversations.js";
import { isAvailable } from "./store/database.js";
import { eraseExpired } from "./store/deleted.js";
import { local, session } from "./store/shelves.js";
import { migrateConversations, v1Open } from "./store/v1.js";

const POLL_MILLISECONDS = 1000;

function showView() {
  const shown = location.hash === "#monitor" ? "monitor" : "chat";
  for (const name of ["chat", "monitor"]) {
    byId(`${name}-link`).ariaCurrent = String(name === shown);
    byId(`${name}-view`).hidden = name !== shown;
  }
  drawMonitor();
}

async function openLastConversation() {
  const migration = migrateConversations().catch((error) => {
    toast(`The conversations of the earlier version could not be read: ${reason(error)}`);
  });
  const id = session.get("open") ?? v1Open() ?? NEW;
  if (id !== NEW && !headerOf(id)) await migration;
  await open(headerOf(id)?.deleted === 0 ? id : NEW);
}

async function poll() {
  for (let isFirst = true; ; isFirst = false) {
    const error = await refreshModel();
    if (isFirst) askForKey(error);
    // A sample that fails leaves a gap, and the next `refreshModel` tells the user why.
    if (!error) await takeSample().catch(() => {});
    drawMonitor();
    // Asking on with a refused key would fill the server's log.
    if (isAboutKey(error)) await Promise.race([settingsChanged, asked, serverAnswered].map((signal) => signal.next()));
    else await sleep(POLL_MILLISECONDS);
  }
}

if (!isAvailable || !local.storage) {
  const loss = isAvailable ? "settings and drafts are not saved" : "nothing is saved";
  setProblem("storage", `The browser blocks this page's storage, so ${loss}. Export what you want to keep.`);
}
serverAnswered.on(() => {
  if (byId("model").textContent !== model.name) byId("model").textContent = model.name;
});
// Otherwise a browser may clear the conversations when the disk fills up.
asked.next().then(() => navigator.storage?.persist().catch(() => {}));
addEventListener("hashchange", showView);
showView();
eraseExpired();
drawDeleted();
await openLastConversation();
focusComposer();
poll();
