// The settings dialog. Its form is the one copy of the settings, and is saved whenever it changes.

import { byId } from "./dom.js";

const STORED = "strata.v1.settings";
const dialog = byId("settings");
const form = dialog.querySelector("form");

export const setting = (name) => form.elements[name].value.trim();

/** The numeric settings that are filled in, under their names in a request. */
export function sampling() {
  const filled = [...form.querySelectorAll("[type=number]")].filter((input) => input.value !== "");
  return Object.fromEntries(filled.map((input) => [input.name, input.valueAsNumber]));
}

export function openSettings({ keyNeeded = false } = {}) {
  byId("key-needed").hidden = !keyNeeded;
  dialog.showModal();
}

const applyTheme = () => (document.documentElement.style.colorScheme = setting("theme"));

for (const [name, value] of Object.entries(JSON.parse(localStorage.getItem(STORED)) ?? {})) {
  if (form.elements[name]) form.elements[name].value = value;
}
applyTheme();

form.oninput = () => {
  applyTheme();
  localStorage.setItem(STORED, JSON.stringify(Object.fromEntries(new FormData(form))));
};
byId("open-settings").onclick = () => openSettings();
