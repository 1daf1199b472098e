// On a narrow screen the sidebar is a drawer.

import { byId } from "../dom.js";

const menu = byId("menu");
const isOpen = () => menu.ariaExpanded === "true";

/** @param {boolean} open */
function setOpen(open) {
  if (open === isOpen()) return;
  menu.ariaExpanded = String(open);
  byId("main").inert = open;
  byId(open ? "new-chat" : "menu").focus();
}

export const closeDrawer = () => setOpen(false);

menu.onclick = () => setOpen(true);
byId("shade").onclick = closeDrawer;
matchMedia("(width < 48rem)").addEventListener("change", closeDrawer);
// On the document, this comes before the Esc that stops an answer.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || !isOpen()) return;
  event.preventDefault();
  closeDrawer();
});
