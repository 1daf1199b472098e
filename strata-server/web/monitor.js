// The monitor view: samples the server's metrics once a second while it is shown, and plots the last minute.

import { call } from "./api.js";
import { byId, element, notice } from "./dom.js";

const SAMPLES = 60;

const count = (value) => Math.round(value).toLocaleString();
const percent = (value) => `${Math.round(100 * value)}%`;
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

// A series is a function of two consecutive samples. NaN leaves a gap.
const gauge = (name) => (now) => now[name];
const growth = (name, now, before) => Math.max(0, now[`${name}_total`] - before[`${name}_total`]);
const rate = (name) => (now, before) => growth(name, now, before) / (now.seconds - before.seconds);
const share = (part, whole) => (now, before) => growth(part, now, before) / growth(whole, now, before);
const minus = (series, other) => (now, before) => series(now, before) - other(now, before);

const CHARTS = [
  {
    title: "Speed, tokens/s",
    format: count,
    series: { generated: rate("vllm:generation_tokens") },
  },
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
    top: 1,
    series: {
      prompts: share("vllm:prefix_cache_hits", "vllm:prefix_cache_queries"),
      experts: share("strata:expert_cache_hits", "strata:expert_cache_queries"),
    },
  },
  {
    title: "Draft acceptance",
    format: percent,
    top: 1,
    series: { accepted: share("vllm:spec_decode_num_accepted_tokens", "vllm:spec_decode_num_draft_tokens") },
  },
  {
    title: "Requests",
    format: count,
    series: { running: gauge("vllm:num_requests_running"), waiting: gauge("vllm:num_requests_waiting") },
  },
];

const samples = [];

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function chart({ title, format, series, top }) {
  const lines = Object.values(series).map((value) => samples.slice(1).map((now, index) => value(now, samples[index])));
  // A power of two keeps the scale still while the figures wander.
  top ??= 2 ** Math.floor(1 + Math.log2(Math.max(1, ...lines.flat().filter(Number.isFinite))));
  const path = (values, index) => {
    const step = (value, at) => {
      if (!Number.isFinite(value)) return "";
      // The empty stroke shows a lone sample as a dot.
      return `${Number.isFinite(values[at - 1]) ? "L" : "M"}${SAMPLES - values.length + at + 1} ${1 - value / top}h0`;
    };
    return svg("path", { class: `series-${index}`, d: values.map(step).join("") });
  };
  const key = (name, index) => {
    const latest = lines[index].findLast(Number.isFinite);
    const figure = element("strong", {}, latest === undefined ? "–" : format(latest));
    return element("span", { className: `series-${index}` }, figure, ` ${name}`);
  };
  return element(
    "figure",
    {},
    element("h2", {}, title),
    element("figcaption", {}, ...Object.keys(series).map(key)),
    element("small", {}, format(top)),
    svg("svg", { viewBox: `0 0 ${SAMPLES} 1`, preserveAspectRatio: "none", "aria-hidden": true }, ...lines.map(path)),
  );
}

async function sample() {
  const text = await (await call("metrics")).text();
  const values = [...text.matchAll(/^([\w:]+)(?:\{.*\})? (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  samples.push({ ...Object.fromEntries(values), seconds: performance.now() / 1000 });
  if (samples.length > SAMPLES + 1) samples.shift();
  byId("monitor-view").replaceChildren(...CHARTS.map(chart));
}

async function poll() {
  if (!byId("monitor-view").hidden) await sample().then(() => notice(null), (error) => notice(error.message));
  setTimeout(poll, 1000);
}

byId("monitor-view").replaceChildren(...CHARTS.map(chart));
poll();
