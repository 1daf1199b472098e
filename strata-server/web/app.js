// The page's frame: the model's name, the choice of view, and the drawer that holds the sidebar on a phone.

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
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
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
