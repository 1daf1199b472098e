// Deleting a conversation only marks it. It is erased when the user asks for that, or after a month.

import { allHeaders, commit } from "./conversations.js";
import { eraseDrafts } from "./drafts.js";
import { eraseV1 } from "./v1.js";

export const KEPT_DAYS = 30;

/** @param {string} id */
export const markDeleted = (id) => commit({ id, header: { deleted: Date.now() } });

/** @param {string} id */
export const restore = (id) => commit({ id, header: { deleted: 0 } });

/** @param {string} id */
export async function erase(id) {
  eraseDrafts(id);
  await Promise.all([commit({ id, header: { erased: true, title: "" } }), eraseV1(id)]);
}

export function eraseExpired() {
  const expiry = Date.now() - KEPT_DAYS * 24 * 60 * 60 * 1000;
  for (const { id, deleted } of allHeaders()) if (deleted && deleted < expiry) erase(id);
}
