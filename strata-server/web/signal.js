// How one module tells others of a change without knowing them.

/** @template [T=void] */
export class Signal {
  /** @type {Set<(value: T) => void>} */
  #listeners = new Set();

  /** @param {(value: T) => void} listener */
  on(listener) {
    this.#listeners.add(listener);
  }

  /** @returns {Promise<T>} */
  next() {
    return new Promise((resolve) => {
      const once = (/** @type {T} */ value) => {
        this.#listeners.delete(once);
        resolve(value);
      };
      this.on(once);
    });
  }

  /** @param {T} value */
  emit(value) {
    for (const listener of this.#listeners) listener(value);
  }
}
