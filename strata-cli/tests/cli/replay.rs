//! `bench --replay` and `--record-routing`.

use serde_json::Value;
use strata_model::Model;
use strata_runtime::{DeviceChoice, Engine, EngineOptions, Input, Request, RunnerOptions, SamplingOptions};

use crate::{Sandbox, mini_next};

/// The command line has no device with an expert cache but a GPU, so the library records the trace.
fn with_trace() -> Sandbox {
    let (sandbox, device) = (Sandbox::new(), DeviceChoice::LimitedCpu(1 << 30));
    let routing_trace = Some(sandbox.path("own.trace"));
    let runner = RunnerOptions { device, threads: 2, expert_slots: Some(4), routing_trace, ..Default::default() };
    let options = EngineOptions { runner, spec: 1, ..Default::default() };
    let engine = Engine::load(&Model::open(mini_next()).unwrap(), &options, &|_, _| {}).unwrap();
    let (input, sampling) = (Input::Tokens(vec![5, 6, 7]), SamplingOptions::greedy());
    let request = Request { max_tokens: Some(3), sampling, ..Request::new(input) };
    engine.submit(request).unwrap().for_each(|event| drop(event.unwrap()));
    sandbox
}

#[test]
fn a_trace_is_replayed_with_no_model_or_refused_with_a_reason() {
    let sandbox = with_trace();
    let bench = |flags: &[&str]| sandbox.run(&[&["bench", "--replay"], flags].concat());
    let table = bench(&["own.trace"]);
    assert!(table.ok().starts_with("3 tokens, 80 experts") && table.ok().lines().count() == 6, "{table:?}");
    let report: Value = serde_json::from_str(bench(&["own.trace", "--slots", "0,30", "--json"]).ok()).unwrap();
    // With no slots, a token misses four experts in each of four layers.
    for policy in ["misses", "lru_misses", "optimal_misses"] {
        assert_eq!(report["replays"][0][policy], 16.0);
        assert!(report["replays"][1][policy].as_f64().unwrap() < 16.0, "{report}");
    }

    let bytes = std::fs::read(sandbox.path("own.trace")).unwrap();
    sandbox.write("cut.trace", &bytes[..bytes.len() - 1]);
    bench(&["cut.trace"]).fails(&["cut.trace", "cut short"]);
    bench(&[&mini_next()]).fails(&["not a routing trace"]);
    bench(&["missing.trace"]).fails(&["missing.trace"]);
    for flags in [["--vram", "12GiB"], ["--prompts", "100"]] {
        assert_eq!(bench(&[&["own.trace"], &flags[..]].concat()).code, Some(2));
    }
    assert_eq!(sandbox.run(&["bench", "--slots", "10"]).code, Some(2));
}

#[test]
fn recording_is_refused_if_there_is_no_expert_cache() {
    let (sandbox, model) = (Sandbox::new(), mini_next());
    let outcome = sandbox.run(&["run", "-m", &model, "--device", "cpu", "--record-routing", "own.trace", "Hello"]);
    outcome.fails(&["only if a GPU caches", "--vram"]);
    assert!(!sandbox.path("own.trace").exists());
}
