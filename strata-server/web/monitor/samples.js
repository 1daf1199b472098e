// The last minute of the server's metrics. They are sampled whichever view is shown, so the Monitor opens with a past.

import { call } from "../server/api.js";
import { session } from "../store/shelves.js";

/** @typedef {Record<string, number>} Sample Each metric by its name, and the time as `seconds`. */

export const SECONDS_KEPT = 60;

/** @type {Sample[]} */
let samples = JSON.parse(session.get("samples") ?? "[]");

export const recentSamples = () => samples.filter(({ seconds }) => seconds >= Date.now() / 1000 - SECONDS_KEPT);

export async function takeSample() {
  const text = await (await call("metrics")).text();
  const lines = [...text.matchAll(/^([\w:]+)(?:\{.*\})? (\S+)$/gm)];
  const values = Object.fromEntries(lines.map(([, name, value]) => [name, Number(value)]));
  samples = [...recentSamples(), { ...values, seconds: Date.now() / 1000 }];
}

addEventListener("pagehide", () => session.set("samples", JSON.stringify(samples)));
