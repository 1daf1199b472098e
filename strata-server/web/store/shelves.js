// The browser's two stores for short texts. What the browser refuses to keep lasts until the page closes.

import { reason, toast } from "../notices.js";

const PREFIX = "strata.v2.";

class Shelf {
  /** @type {Storage | undefined} */
  storage;
  /** @type {Map<string, string>} */
  #refused = new Map();

  /** @param {"localStorage" | "sessionStorage"} name */
  constructor(name) {
    try {
      this.storage = window[name];
    } catch {
      // Storage is blocked, which the page says once it has started.
    }
  }

  /** @param {string} key */
  get(key) {
    return this.#refused.get(key) ?? this.storage?.getItem(PREFIX + key) ?? undefined;
  }

  /**
   * @param {string} key
   * @param {string} value
   */
  set(key, value) {
    const wasRefused = this.#refused.has(key);
    this.#refused.set(key, value);
    if (!this.storage) return;
    try {
      this.storage.setItem(PREFIX + key, value);
      this.#refused.delete(key);
    } catch (error) {
      if (!wasRefused) toast(`The browser did not save this, so a reload will lose it: ${reason(error)}`);
    }
  }

  /** @param {string} key */
  remove(key) {
    this.#refused.delete(key);
    this.storage?.removeItem(PREFIX + key);
  }

  /** @param {string} start */
  keys(start) {
    const stored = Object.keys(this.storage ?? {}).filter((key) => key.startsWith(PREFIX + start));
    return stored.map((key) => key.slice(PREFIX.length));
  }
}

/** Shared by all tabs. */
export const local = new Shelf("localStorage");
/** This tab's own, which outlasts a reload. */
export const session = new Shelf("sessionStorage");
