// Calls to the server that served this page.

import { openSettings, setting } from "./settings.js";

export async function call(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (setting("key")) headers.authorization = `Bearer ${setting("key")}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is strata serve still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw Object.assign(new Error("Enter the API key in Settings."), { needsKey: true });
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

/** Opens the settings if the key is what an error lacks. */
export function offerKey(error) {
  if (error.needsKey) openSettings({ keyNeeded: true });
}

/** Yields the chunks of a chat completion as they arrive. */
export async function* complete(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
