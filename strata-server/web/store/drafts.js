// Unsent messages. A draft's key is its conversation's id, followed by a turn's if it is an edit of that turn.

import { reason, toast } from "../notices.js";
import { readAttachments, writeAttachments } from "./database.js";
import { local, session } from "./shelves.js";

/**
 * @import { Attachment } from "./turns.js"
 * @typedef {{text: string, attachments: Attachment[]}} Draft
 */

const TEXT = "draft.";
const attached = await readAttachments();

/**
 * A tab's own text comes first. The shared copy is for when that tab has been closed.
 * @param {string} key
 * @returns {Draft}
 */
export const readDraft = (key) => ({
  text: session.get(TEXT + key) ?? local.get(TEXT + key) ?? "",
  attachments: attached.get(key) ?? [],
});

/** @param {Draft} draft */
export const isEmpty = ({ text, attachments }) => !text.trim() && attachments.length === 0;

/**
 * @param {string} key
 * @param {Partial<Draft>} parts
 */
export function writeDraft(key, { text, attachments }) {
  if (text) {
    for (const shelf of [session, local]) shelf.set(TEXT + key, text);
  } else if (text === "") {
    if (local.get(TEXT + key) === readDraft(key).text) local.remove(TEXT + key);
    // A shared copy that is left is another tab's, and must not turn up in this one's emptied box.
    if (local.get(TEXT + key) === undefined) session.remove(TEXT + key);
    else session.set(TEXT + key, "");
  }
  if (attachments) {
    attached.set(key, attachments);
    writeAttachments(key, attachments).catch((error) => toast(`The attached files are not saved: ${reason(error)}`));
  }
}

/** @param {string} key */
export const discardDraft = (key) => writeDraft(key, { text: "", attachments: [] });

/** @param {string} id A conversation's. */
export function eraseDrafts(id) {
  const texts = [session, local].flatMap((shelf) => shelf.keys(TEXT)).map((key) => key.slice(TEXT.length));
  for (const key of [...texts, ...attached.keys()].filter((key) => `${key}/`.startsWith(`${id}/`))) {
    local.remove(TEXT + key);
    discardDraft(key);
  }
}
