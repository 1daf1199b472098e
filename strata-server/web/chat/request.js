// What the model is sent for a path of turns.

import { model } from "../server/model.js";
import { sampling } from "../settings/dialog.js";
import { setting } from "../settings/values.js";
import { isBlank } from "../store/turns.js";
import { MOST_PICTURE_BYTES, shrink } from "./pictures.js";

/** @import { Picture, TextFile, Turn } from "../store/turns.js" */

/** The server takes a body of 32 MiB. */
const BYTES_FOR_PICTURES = 24 * 2 ** 20;

/**
 * The questions that the server refused, such as one too long for the context. They would make every later request
 * fail too. A question that went unanswered for another reason is sent again.
 * @param {Turn[]} path
 */
export function leftOut(path) {
  /** @type {Set<Turn>} */
  const refused = new Set();
  /** @type {Turn[]} */
  let unanswered = [];
  for (const turn of path) {
    if (turn.role === "user") unanswered.push(turn);
    else if (!isBlank(turn)) unanswered = [];
    else if (turn.state === "refused") for (const question of unanswered.splice(0)) refused.add(question);
  }
  return refused;
}

/** @param {TextFile} file */
function quote({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, { length }) => Math.max(most, length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

/** @type {WeakMap<Picture, {limits: string, url: string}>} */
const shrunk = new WeakMap();

/**
 * A stored picture may have been meant for another model, or be from before the page shrank them.
 * @param {Picture} picture
 * @param {number} mostBytes
 */
async function picturePart(picture, mostBytes) {
  const [limits, known] = [`${model.picturePixels} ${mostBytes}`, shrunk.get(picture)];
  // If it is damaged, the server says how.
  const url = known?.limits === limits ? known.url : await shrink(picture.url, mostBytes).catch(() => picture.url);
  shrunk.set(picture, { limits, url });
  return { type: "image_url", image_url: { url } };
}

/** @param {Turn[]} path */
async function messages(path) {
  const omitted = leftOut(path);
  const sent = path.filter((turn) => !isBlank(turn) && !omitted.has(turn));
  const picturesOf = (/** @type {Turn} */ turn) => turn.attachments.filter((file) => file.kind === "picture");
  // The share changes only when the count doubles, since a changed picture misses the prefix cache.
  const shares = 2 ** Math.ceil(Math.log2(sent.flatMap(picturesOf).length));
  const mostBytes = Math.min(MOST_PICTURE_BYTES, BYTES_FOR_PICTURES / shares);

  // Some templates insist that the roles alternate, so an unanswered question joins the next.
  /** @type {Turn[][]} */
  const runs = [];
  for (const turn of sent) {
    const last = runs.at(-1);
    if (last?.[0].role === turn.role) last.push(turn);
    else runs.push([turn]);
  }
  const list = [];
  for (const run of runs) {
    const texts = run.flatMap((turn) => [
      ...turn.attachments.filter((file) => file.kind === "text").map(quote),
      turn.text,
    ]);
    const text = texts.filter(Boolean).join("\n\n");
    const pictures = await Promise.all(run.flatMap(picturesOf).map((picture) => picturePart(picture, mostBytes)));
    const content = pictures.length > 0 ? [...pictures, { type: "text", text }] : text;
    list.push({ role: run[0].role, content, reasoning_content: run[0].reasoning || undefined });
  }
  return list;
}

/** The server decides until the user has touched the switch. */
export const isThinking = () => (setting("thinking") ? setting("thinking") === "on" : model.thinksByDefault);

/** The chosen effort if the model has that level, or "" for its default. */
export const effort = () => (model.efforts.includes(setting("effort")) ? setting("effort") : "");

/** @param {Turn[]} path */
export async function requestFor(path) {
  const system = setting("system") ? [{ role: "system", content: setting("system") }] : [];
  return {
    chat_template_kwargs: setting("thinking") ? { enable_thinking: isThinking() } : undefined,
    reasoning_effort: (isThinking() && effort()) || undefined,
    ...sampling(),
    messages: [...system, ...(await messages(path))],
  };
}
