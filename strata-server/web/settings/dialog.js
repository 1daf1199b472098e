// The settings dialog. Its fields state what is valid, and only valid values are saved.

import { byId, onEscape } from "../dom.js";
import { reason } from "../notices.js";
import { isAboutKey } from "../server/api.js";
import { refreshModel } from "../server/model.js";
import { setSetting, setting, settingsChanged } from "./values.js";

const dialog = byId("settings", HTMLDialogElement);
const form = byId("settings-form", HTMLFormElement);
const fields = /** @type {HTMLInputElement[]} */ ([...form.querySelectorAll("[name]")]);

/** The numeric settings that are filled in, under their names in a request. */
export function sampling() {
  const filled = fields.filter(({ type, name }) => type === "number" && setting(name) !== "");
  return Object.fromEntries(filled.map(({ name }) => [name, Number(setting(name))]));
}

/** Whether the settings can be sent. Version 0.1.0 stored invalid ones too, and this shows the user the first. */
export function checkSettings() {
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

/**
 * Opens the dialog if the key is what an error is about, and says whether it is.
 * @param {unknown} error
 */
export function askForKey(error) {
  const needsKey = isAboutKey(error);
  Object.assign(byId("key-problem"), { hidden: !needsKey, textContent: needsKey ? reason(error) : "" });
  if (needsKey) {
    dialog.showModal();
    byId("key", HTMLInputElement).select();
  }
  return needsKey;
}

function draw() {
  for (const field of fields) {
    const isBeingTyped = dialog.open && field === document.activeElement && document.hasFocus();
    if (!isBeingTyped) field.value = setting(field.name);
  }
  document.documentElement.style.colorScheme = setting("theme");
}

/** Whether the key has changed since the server was last asked about it. */
let keyIsNew = false;

for (const field of fields) {
  // On the way to a number or a key, the user types others that are not meant.
  field.addEventListener(field.name === "system" ? "input" : "change", () => {
    keyIsNew ||= field.name === "key";
    if (field.reportValidity()) setSetting(field.name, field.value);
  });
}

/** @param {boolean} checkKey */
async function close(checkKey) {
  // Leaving a field is what saves it.
  for (const field of fields) field.blur();
  if (!form.reportValidity()) return;
  const mustAsk = keyIsNew || (checkKey && !byId("key-problem").hidden);
  keyIsNew = false;
  if (!mustAsk || !askForKey(await refreshModel())) dialog.close();
}

form.onsubmit = (event) => {
  event.preventDefault();
  close(true);
};
onEscape(dialog, () => close(false));
// A phone's Back button closes the dialog whatever it holds.
dialog.onclose = draw;
byId("open-settings").onclick = () => dialog.showModal();
settingsChanged.on(() => (form.checkValidity() || !dialog.open) && draw());
draw();
