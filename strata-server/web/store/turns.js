// A conversation is a tree of turns. Turns are added and never overwritten: Retry and Edit add a sibling, and only an
// answer that is still running may be replaced, by a fuller copy of itself. So copies from any tab merge in any order.

/**
 * @typedef {{kind: "picture", name: string, url: string}} Picture Its URL holds the data.
 * @typedef {{kind: "text", name: string, text: string}} TextFile
 * @typedef {Picture | TextFile} Attachment
 *
 * @typedef {object} Turn
 * @property {string} id
 * @property {string} parent The turn before it, or `ROOT`.
 * @property {number} created Orders siblings, and is later than the parent's.
 * @property {"user" | "assistant"} role
 * @property {string} text
 * @property {Attachment[]} attachments
 * @property {string} reasoning
 * @property {typeof STATES[number]} state
 * @property {string} status A line of figures about an answer.
 * @property {string} error
 * @property {number} tokens How much of the context was used at the end of an answer, or 0 if that is not known.
 */

export const ROOT = "";

/** "refused" is a failure that the request itself caused, so sending it again would fail again. */
export const STATES = /** @type {const} */ (["running", "done", "stopped", "interrupted", "failed", "refused"]);

/** `crypto.randomUUID` is missing over plain HTTP. */
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("-");

/**
 * @param {Turn | undefined} parent
 * @param {Partial<Turn>} fields
 * @returns {Turn}
 */
export const newTurn = (parent, fields) => ({
  id: newId(),
  parent: parent?.id ?? ROOT,
  created: Math.max(Date.now(), (parent?.created ?? 0) + 1),
  role: "user",
  text: "",
  attachments: [],
  reasoning: "",
  state: "done",
  status: "",
  error: "",
  tokens: 0,
  ...fields,
});

/** @param {Turn} turn */
const length = (turn) => turn.text.length + turn.reasoning.length;

/**
 * Whether this is an answer that has no word in it.
 * @param {Turn} turn
 */
export const isBlank = (turn) => turn.role === "assistant" && length(turn) === 0;

/**
 * Whether `turn` may take the place of the copy that is already kept.
 * @param {Turn} turn
 * @param {Turn | undefined} kept
 */
export const supersedes = (turn, kept) => !kept || (kept.state === "running" && length(turn) >= length(kept));

/**
 * A conversation's first title.
 * @param {Turn | undefined} first
 */
export function titleFrom(first) {
  const words = first?.text.trim().slice(0, 400).replace(/\s+/g, " ") || first?.attachments[0]?.name || "Untitled";
  return [...words].slice(0, 80).join("");
}

/**
 * @param {Turn} a
 * @param {Turn} b
 */
const byAge = (a, b) => a.created - b.created || (a.id < b.id ? -1 : 1);

export class Tree {
  /** @type {Map<string, Turn>} */
  #turns = new Map();
  /** @type {Map<string, Map<string, Turn>>} */
  #children = new Map();

  /** @param {Turn} turn */
  add(turn) {
    if (!supersedes(turn, this.#turns.get(turn.id))) return;
    this.#turns.set(turn.id, turn);
    this.#children.set(turn.parent, (this.#children.get(turn.parent) ?? new Map()).set(turn.id, turn));
  }

  /** @param {string} id */
  get(id) {
    return this.#turns.get(id);
  }

  /** Every turn, each after its parent. */
  all() {
    return [...this.#turns.values()].sort(byAge);
  }

  /**
   * The turns that can follow `parent`, oldest first. An attempt that ended without a word is not worth stepping to,
   * unless the conversation went on from it or there is nothing else.
   * @param {string} parent
   */
  branches(parent) {
    const all = [...(this.#children.get(parent)?.values() ?? [])].sort(byAge);
    const worthy = all.filter((turn) => !isBlank(turn) || turn.state === "running" || this.#children.has(turn.id));
    return worthy.length > 0 ? worthy : all.slice(-1);
  }

  /**
   * The turns from the first to this one.
   * @param {string} id
   */
  pathTo(id) {
    const path = [];
    for (let turn = this.get(id); turn; turn = this.get(turn.parent)) path.push(turn);
    return path.reverse();
  }

  /**
   * The path that passes through a turn and ends at the newest turn below it.
   * @param {string} id
   */
  thread(id) {
    const turn = this.get(id);
    const below = turn && this.branches(turn.parent).includes(turn) ? [turn] : this.branches(turn?.parent ?? ROOT);
    // The loop also visits what it appends.
    for (const { id } of below) below.push(...this.branches(id));
    return this.pathTo(below.sort(byAge).at(-1)?.id ?? ROOT);
  }
}
