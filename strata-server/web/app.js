// The page's frame: the model's name and abilities, the choice of view, and the drawer that holds the sidebar on a phone.

import { call, offerKey } from "./api.js";
import "./chat.js";
import { byId, notice } from "./dom.js";
import "./monitor.js";

function showView() {
  const shown = location.hash === "#monitor" ? "#monitor" : "#chat";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === shown;
    document.querySelector(`${link.hash}-view`).hidden = link.hash !== shown;
  }
}

async function showModel() {
  try {
    const model = await (await call("props")).json();
    byId("model").textContent = model.model_alias;
    byId("attach").hidden = !model.modalities.vision;
    byId("thinking").parentNode.hidden = !model.chat_template.includes("enable_thinking");
    notice(null);
  } catch (error) {
    notice(error.message);
    return error;
  }
}

addEventListener("hashchange", showView);
addEventListener("click", ({ target }) => {
  const menu = byId("menu");
  menu.ariaExpanded = target === menu && menu.ariaExpanded === "false";
});
byId("settings").onclose = showModel;
showView();
offerKey((await showModel()) ?? {});
