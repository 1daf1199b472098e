// Calls to the server that served this page.

import { setting } from "../settings/values.js";

/**
 * @typedef {object} Timings
 * @property {number} cache_n
 * @property {number} prompt_n
 * @property {number} predicted_n
 * @property {number} predicted_per_second
 * @property {number} draft_n
 * @property {number} draft_n_accepted
 *
 * @typedef {{delta: {content?: string, reasoning_content?: string}, finish_reason?: string}} Choice
 * @typedef {{choices?: Choice[], timings?: Timings, error?: {message: string, type?: string}}} Chunk
 */

class ServerError extends Error {
  /**
   * @param {string} message
   * @param {number} [status] HTTP's, if the server answered.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const isAboutKey = (error) => error instanceof ServerError && error.status === 401;

/**
 * Whether the request itself is at fault.
 * @param {unknown} error
 */
export const isRefusal = (error) => error instanceof ServerError && (error.status === 400 || error.status === 413);

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
export async function call(path, options = {}) {
  const key = setting("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server cannot be reached. Is strata serve still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new ServerError(key ? "The API key is wrong." : "This server needs its API key.", response.status);
  }
  const body = await response.json().catch(() => null);
  throw new ServerError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

/**
 * Yields the chunks of a chat completion as they arrive.
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* complete(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const read = await reader?.read().catch(() => undefined);
    if (!read || read.done) throw new ServerError("The connection broke before the answer ended.");
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      /** @type {Chunk} */
      const chunk = JSON.parse(data);
      const { error } = chunk;
      if (error) throw new ServerError(error.message, error.type === "invalid_request_error" ? 400 : 500);
      yield chunk;
    }
  }
}
