//! Prometheus metrics, under vLLM's names so that its dashboards and routers work.

use axum::http::StatusCode;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use strata_runtime::{Engine, Finish, FinishReason, RunnerInfo, Stats};

use crate::app::App;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Measure = fn(&Finish) -> f64;

const LATENCIES: [(&str, &str, Measure); 6] = [
    ("request_queue_time", "Time spent waiting for a place", |finish| finish.timings.queued.as_secs_f64()),
    ("request_prefill_time", "Time spent reading the prompt", |finish| finish.timings.prompt.as_secs_f64()),
    ("request_decode_time", "Time from the first token to the last", |finish| finish.timings.generation.as_secs_f64()),
    ("time_to_first_token", "Time from submission to the first token", |finish| {
        (finish.timings.queued + finish.timings.prompt).as_secs_f64()
    }),
    ("request_time_per_output_token", "A request's mean time between tokens", seconds_per_output_token),
    ("e2e_request_latency", "Time from submission to the last token", |finish| {
        (finish.timings.queued + finish.timings.prompt + finish.timings.generation).as_secs_f64()
    }),
];

pub(crate) fn seconds_per_output_token(finish: &Finish) -> f64 {
    finish.timings.generation.as_secs_f64() / (finish.usage.output_tokens.max(2) - 1) as f64
}

/// What is counted of finished requests. The rest is read from the engine at each scrape.
pub(crate) struct Metrics {
    model: String,
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    errors: Family<[(&'static str, u16); 1], Counter>,
    latencies: [Histogram; LATENCIES.len()],
}

impl Metrics {
    pub fn new(model: &str) -> Self {
        // A counter that starts at zero shows its first error as an increase.
        let errors = Family::<_, Counter>::default();
        for status in [400, 429, 500] {
            drop(errors.get_or_create(&[("status", status)]));
        }
        Self {
            errors,
            // The name comes from a downloaded file, and the encoder does not escape labels.
            model: model.replace(|c: char| c.is_control() || "\"\\".contains(c), "_"),
            finished: Family::default(),
            latencies: LATENCIES.map(|_| Histogram::new(exponential_buckets(0.001, 2.0, 21))),
        }
    }

    pub fn record(&self, finish: &Finish) {
        let reason = if finish.reason == FinishReason::Length { "length" } else { "stop" };
        self.finished.get_or_create(&[("finished_reason", reason)]).inc();
        for (histogram, (_, _, measure)) in self.latencies.iter().zip(LATENCIES) {
            histogram.observe(measure(finish));
        }
    }

    pub fn count_error(&self, status: StatusCode) {
        self.errors.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn scrape(&self, app: &App, engine: Option<&Engine>) -> String {
        let mut registry = Registry::with_labels([("model_name".into(), self.model.clone().into())].into_iter());
        let stats = engine.map(Engine::stats).unwrap_or_default();
        let [gpu, ram, disk] = engine.map(|engine| bytes_by_tier(engine.info(), &stats)).unwrap_or_default();
        let experts = stats.experts.unwrap_or_default();
        for (name, help, value) in [
            ("vllm:num_requests_running", "Requests being read or answered", stats.running as f64),
            ("vllm:num_requests_waiting", "Requests waiting for a place or for memory", stats.waiting as f64),
            ("vllm:kv_cache_usage_perc", "Share of the memory for sequences in use, 0 to 1", stats.memory_used),
            ("strata:model_loaded", "Whether the model is loaded", f64::from(engine.is_some())),
            ("strata:checkpoints", "Checkpoints in the prefix cache", stats.checkpoints as f64),
            ("strata:unsaved_checkpoints", "Those still to be written to disk", stats.unsaved_checkpoints as f64),
            ("strata:parked_bytes", "RAM held by the prefix cache and parked requests", stats.parked_bytes as f64),
            ("strata:request_bytes", "RAM set aside for requests in progress", app.budget.used() as f64),
            ("strata:stored_response_bytes", "RAM held by stored responses", app.store.bytes() as f64),
            ("strata:gpu_bytes", "GPU memory held by weights, sequences and scratch", gpu as f64),
            ("strata:ram_bytes", "RAM held by the same, and by parked conversations", ram as f64),
            ("strata:disk_bytes", "Weights that are read from disk", disk as f64),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        for (name, help, value) in [
            ("vllm:prompt_tokens", "Prompt tokens, cached or not", stats.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated", stats.output_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache", stats.cached_tokens),
            ("vllm:spec_decode_num_draft_tokens", "Draft tokens checked", stats.drafts_offered),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were right", stats.drafts_accepted),
            ("vllm:num_preemptions", "Requests moved to RAM for a while", stats.preemptions),
            ("strata:cache_written_bytes", "Checkpoints written to disk", stats.disk_written_bytes),
            ("strata:cache_read_bytes", "Checkpoints read from disk", stats.disk_read_bytes),
            ("strata:expert_cache_queries", "Experts looked up", experts.cached + experts.fetched + experts.on_host),
            ("strata:expert_cache_hits", "Experts found in the GPU's cache", experts.cached),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        let read_time = ConstCounter::new(stats.disk_read_time.as_secs_f64());
        registry.register("strata:cache_read_seconds", "Time spent reading checkpoints from disk", read_time);
        registry.register("vllm:request_success", "Requests answered to their end", self.finished.clone());
        registry.register("strata:request_errors", "Requests refused or failed, by HTTP status", self.errors.clone());
        for (histogram, (name, help, _)) in self.latencies.iter().zip(LATENCIES) {
            registry.register(format!("vllm:{name}_seconds"), help, histogram.clone());
        }
        let mut page = String::new();
        text::encode(&mut page, &registry).expect("writing to a string cannot fail");
        page
    }
}

/// Bytes on the GPU, in RAM and on disk.
fn bytes_by_tier(info: &RunnerInfo, stats: &Stats) -> [usize; 3] {
    let each = info.devices().iter().map(|part| {
        let sequences = (stats.memory_used * part.pool_bytes as f64) as usize;
        let resident = part.dense_bytes + part.expert_bytes + part.workspace_bytes + sequences;
        match &part.cache {
            // Sequences and scratch take their memory out of the cache's.
            Some(cache) => (part.dense_bytes + cache.bytes, part.embedding_bytes + part.expert_bytes),
            None if part.gpu.is_some() => (resident, part.embedding_bytes),
            None => (0, resident),
        }
    });
    let (gpu, ram) = each.fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1));
    [gpu, ram + stats.parked_bytes, info.disk_bytes + info.mapped_bytes]
}
