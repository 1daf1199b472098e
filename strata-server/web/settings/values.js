// The user's settings. Each is stored under a key of its own, so a tab that changes one leaves the others alone.

import { Signal } from "../signal.js";
import { local } from "../store/shelves.js";
import { eraseV1Settings, v1Settings } from "../store/v1.js";

const SETTING = "setting.";

/**
 * Also tells of changes made in other tabs.
 * @type {Signal<void>}
 */
export const settingsChanged = new Signal();

/**
 * A setting as the user typed it, or "" for the default.
 * @param {string} name
 */
export const setting = (name) => local.get(SETTING + name)?.trim() ?? "";

/**
 * @param {string} name
 * @param {string} value
 */
export function setSetting(name, value) {
  local.set(SETTING + name, value);
  // A key that the user takes away must not stay behind.
  if (name === "key") eraseV1Settings();
  settingsChanged.emit();
}

for (const [name, value] of Object.entries(v1Settings())) {
  if (local.get(SETTING + name) === undefined) local.set(SETTING + name, value);
}

addEventListener("storage", ({ key }) => (key?.includes(SETTING) ?? true) && settingsChanged.emit());
