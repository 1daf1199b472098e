// The sidebar's list of deleted conversations.

import { button, byId, element, fill, iconButton } from "../dom.js";
import { allHeaders, changed } from "../store/conversations.js";
import { erase, KEPT_DAYS, restore } from "../store/deleted.js";

const section = byId("deleted", HTMLDetailsElement);

export function drawDeleted() {
  const headers = allHeaders().filter(({ deleted }) => deleted);
  section.hidden = headers.length === 0;
  const rows = (section.open ? headers : []).map(({ id, title }) => {
    const eraser = iconButton("close", `Erase ${title}`, () => confirm(`Erase “${title}” for good?`) && erase(id));
    const restorer = button("Restore", () => restore(id), { ariaLabel: `Restore ${title}` });
    return element("li", {}, element("span", { className: "deleted-title", title }, title), restorer, eraser);
  });
  fill(byId("deleted-list"), ...rows);
}

byId("deleted-note").textContent = `Each is erased after ${KEPT_DAYS} days.`;
section.ontoggle = drawDeleted;
changed.on(({ header }) => header && drawDeleted());
