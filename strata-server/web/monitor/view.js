// The Monitor view, which plots the last minute of the server's metrics against the clock.

import { byId, element, svg } from "../dom.js";
import { recentSamples, SECONDS_KEPT } from "./samples.js";

/**
 * @import { Sample } from "./samples.js"
 * @typedef {(now: Sample, before: Sample) => number} Series A value for the time between two samples, or NaN for none.
 *
 * @typedef {object} Chart
 * @property {string} title
 * @property {(value: number) => string} format
 * @property {Record<string, Series>} series
 * @property {boolean} [isShare] A share has no value while the server idles, so its figure is for the whole minute.
 */

/** What happened between samples further apart than this is not known: the tab slept, or the server was away. */
const GAP_SECONDS = 5;

/** @param {number} value */
const count = (value) => Math.round(value).toLocaleString();
/** @param {number} value */
const percent = (value) => `${Math.round(100 * value)}%`;
/** @param {number} bytes */
const size = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

/** @type {(name: string) => Series} */
const gauge = (name) => (now) => now[name];
/** @type {(name: string) => Series} Counters start again when the server restarts or unloads its model. */
const growth = (name) => (now, before) => Math.max(0, now[`${name}_total`] - before[`${name}_total`]);
/** @type {(name: string) => Series} */
const rate = (name) => (now, before) => growth(name)(now, before) / (now.seconds - before.seconds);
/** @type {(part: string, whole: string) => Series} */
const share = (part, whole) => (now, before) => growth(part)(now, before) / growth(whole)(now, before);
/** @type {(series: Series, other: Series) => Series} */
const minus = (series, other) => (now, before) => Math.max(0, series(now, before) - other(now, before));

/** @type {Chart[]} */
const CHARTS = [
  { title: "Speed, tokens/s", format: count, series: { generated: rate("vllm:generation_tokens") } },
  {
    title: "Prompts, tokens/s",
    format: count,
    series: { read: minus(rate("vllm:prompt_tokens"), rate("vllm:prefix_cache_hits")) },
  },
  {
    title: "Memory by tier",
    format: size,
    series: { GPU: gauge("strata:gpu_bytes"), RAM: gauge("strata:ram_bytes"), disk: gauge("strata:disk_bytes") },
  },
  {
    title: "Cache hits",
    format: percent,
    isShare: true,
    series: {
      prompts: share("vllm:prefix_cache_hits", "vllm:prefix_cache_queries"),
      experts: share("strata:expert_cache_hits", "strata:expert_cache_queries"),
    },
  },
  {
    title: "Draft acceptance",
    format: percent,
    isShare: true,
    series: { accepted: share("vllm:spec_decode_num_accepted_tokens", "vllm:spec_decode_num_draft_tokens") },
  },
  {
    title: "Requests",
    format: count,
    series: { running: gauge("vllm:num_requests_running"), waiting: gauge("vllm:num_requests_waiting") },
  },
];

/**
 * @param {Chart} chart
 * @param {Sample[]} samples
 */
function drawChart({ title, format, series, isShare }, samples) {
  const start = Date.now() / 1000 - SECONDS_KEPT;
  const latest = samples.at(-1);
  const isFresh = latest && latest.seconds > start + SECONDS_KEPT - GAP_SECONDS;
  const sinceRestart = samples.findLast(
    (now, at) => at === 0 || now["vllm:prompt_tokens_total"] < samples[at - 1]["vllm:prompt_tokens_total"],
  );
  const lines = Object.entries(series).map(([name, value], index) => {
    const values = samples.map((now, at) =>
      at > 0 && now.seconds - samples[at - 1].seconds <= GAP_SECONDS ? value(now, samples[at - 1]) : Number.NaN,
    );
    const figure = isFresh && sinceRestart ? (isShare ? value(latest, sinceRestart) : values.at(-1)) : undefined;
    return { name, values, figure: figure ?? Number.NaN, className: `series-${index}` };
  });
  const peak = Math.max(0, ...lines.flatMap(({ values }) => values).filter(Number.isFinite));
  // A power of two keeps the scale still while the figures wander.
  const top = isShare ? 1 : 2 ** Math.floor(1 + Math.log2(Math.max(1, peak)));
  const paths = lines.map(({ values, className }) => {
    const steps = values.map((value, at) => {
      if (!Number.isFinite(value)) return "";
      // The empty stroke shows a lone sample as a dot.
      return `${Number.isFinite(values[at - 1]) ? "L" : "M"}${samples[at].seconds - start} ${1 - value / top}h0`;
    });
    return svg("path", { class: className, d: steps.join("") });
  });
  const keys = lines.map(({ name, figure, className }) =>
    element("span", { className }, element("strong", {}, Number.isFinite(figure) ? format(figure) : "–"), ` ${name}`),
  );
  return element(
    "figure",
    {},
    element("h2", {}, title, element("small", {}, isShare ? "over the last minute" : `now · peak ${format(peak)}`)),
    element("figcaption", {}, ...keys),
    element("small", {}, format(top)),
    svg("svg", { viewBox: `0 0 ${SECONDS_KEPT} 1`, preserveAspectRatio: "none", "aria-hidden": "true" }, ...paths),
    element("footer", {}, element("small", {}, "a minute ago"), element("small", {}, "now")),
  );
}

export function drawMonitor() {
  const [view, samples] = [byId("monitor-view"), recentSamples()];
  if (!view.hidden) view.replaceChildren(...CHARTS.map((chart) => drawChart(chart, samples)));
}
