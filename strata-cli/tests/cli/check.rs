//! `strata check` passes a sound model, fails a broken one, and keeps paths out of its report.

use std::fs;

use strata_model::gguf::Writer;
use strata_model::{Draft, Model};
use strata_runtime::bench;
use strata_runtime::runner::{DeviceChoice, Runner, RunnerOptions};

use crate::{Outcome, Sandbox, fixture, mini_next};

fn marks(outcome: &Outcome, subject: &str) -> Vec<String> {
    let lines = outcome.stdout.lines().filter(|line| line.contains(subject));
    lines.map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn the_cpu_alone_passes_and_says_what_it_could_not_compare() {
    let outcome = Sandbox::new().run(&["check", &mini_next(), "--device", "cpu"]);
    assert!(outcome.ok().contains("tokens/s") && !outcome.stdout.contains("mini-next"), "{outcome:#?}");
    for (subject, mark) in [
        ("Decode against prefill", "ok"),
        ("Drafts change nothing", "ok"),
        ("Draft acceptance", "ok"),
        ("smoke test", "skipped"),
        ("GPU against CPU", "skipped"),
    ] {
        assert_eq!(marks(&outcome, subject), [mark], "{subject} in {}", outcome.stdout);
    }
}

#[test]
fn a_split_prints_its_plan_and_is_compared_with_one_device() {
    let (sandbox, model) = (Sandbox::new(), mini_next());
    let outcome = sandbox.run(&["check", &model, "--device", "cpu,cpu", "--split", "1,3", "--vram", "2GiB,3GiB"]);
    assert!(outcome.ok().contains("with layer 0\n") && outcome.stdout.contains("layers 1 to 3"), "{outcome:#?}");
    assert_eq!(marks(&outcome, "split against one device"), ["ok"]);
    for (flags, words) in [(["--split", "1,1"], "all 4"), (["--vram", "1GiB,1GiB,1GiB"], "one for each")] {
        sandbox
            .run(&[&["run", "-m", &model, "--device", "cpu,cpu", "Hi"], &flags[..]].concat())
            .fails(&[words, flags[0]]);
    }
}

#[test]
fn weights_that_are_not_numbers_fail() {
    let (sandbox, mut file, model) =
        (Sandbox::new(), fs::read(mini_next()).unwrap(), Model::open(mini_next()).unwrap());
    let row = model.head.row(500);
    let at = file.windows(row.len()).position(|window| window == row).unwrap();
    file[at..at + 2].copy_from_slice(&[0xff, 0x7f]);
    sandbox.write("private-name.gguf", file);
    let outcome = sandbox.run(&["check", "private-name.gguf", "--device", "cpu"]);
    assert!(outcome.code == Some(1) && outcome.stdout.contains("FAILED"), "{outcome:#?}");
}

#[test]
fn a_failure_to_load_is_reported_without_the_files_path() {
    let sandbox = Sandbox::new();
    sandbox.run(&["pack", "-m", &mini_next(), "-o", "private-name.gguf"]).ok();
    let (mut file, pack) = (fs::read(sandbox.path("private-name.gguf")).unwrap(), Model::open(mini_next()).unwrap());
    let row = pack.head.row(500);
    let at = file.windows(row.len()).position(|window| window == row).unwrap();
    file[at + 5] ^= 1;
    sandbox.write("private-name.gguf", file);
    let outcome = sandbox.run(&["check", sandbox.path("private-name.gguf").to_str().unwrap(), "--device", "cpu"]);
    assert_eq!((outcome.code, marks(&outcome, "checksum")), (Some(1), vec!["FAILED".to_owned()]), "{outcome:#?}");
    assert!(!outcome.stdout.contains("private-name") && !outcome.stdout.contains("/tmp"), "{}", outcome.stdout);
}

/// `flash-next-coder` has half of Flash-Next's experts, and takes the draft layer that has them all.
fn a_pruned_model_takes_the_whole_ones_draft_layer(device: DeviceChoice) {
    let (sandbox, whole) = (Sandbox::new(), Model::open(mini_next()).unwrap());
    let mut metadata = whole.metadata().clone();
    metadata.set("qwen4exp.expert_count", 8u32);
    let mut writer = Writer::new(metadata);
    for tensor in whole.tensors() {
        let mut shape = tensor.shape().to_vec();
        if ["_exps.weight", "ffn_gate_inp.weight"].iter().any(|ending| tensor.name().ends_with(ending)) {
            *shape.last_mut().unwrap() = 8;
        }
        writer.tensor(tensor.name(), tensor.format(), &shape, |first, out| crate::copy_rows(tensor, first, out));
    }
    writer.write(sandbox.path("pruned.gguf")).unwrap();
    let draft = Draft::File(fixture("mini-next/mtp-mini-next-q8_0.gguf").into());
    let pruned = Model::open_with(sandbox.path("pruned.gguf"), draft).unwrap();

    let [plain, drafted, cached] = [(1, None), (4, None), (4, Some(4))].map(|(spec, expert_slots)| {
        let options = RunnerOptions { device, expert_slots, ..RunnerOptions::default() };
        let mut runner = Runner::load(&pruned, &options, &|_, _| {}).unwrap();
        bench::reply(&mut runner, &(300..340).collect::<Vec<_>>(), spec, false, 32).unwrap()
    });
    assert!(drafted.drafts_offered > 0 && cached.drafts_offered > 0);
    assert_eq!([&drafted.tokens, &cached.tokens], [&plain.tokens; 2]);
}

#[test]
fn a_pruned_model_drafts_on_the_cpu() {
    a_pruned_model_takes_the_whole_ones_draft_layer(DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn a_pruned_model_drafts_on_cuda() {
    a_pruned_model_takes_the_whole_ones_draft_layer(DeviceChoice::Cuda(None));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_agrees_with_the_cpu() {
    for (ram, scope) in [("64GiB", "CPU:"), ("1GiB", "CPU, in the 1 of 4 layers")] {
        let outcome = Sandbox::new().run(&["check", &mini_next(), "--device", "cuda", "--ram", ram]);
        outcome.ok();
        assert_eq!(marks(&outcome, &format!("against {scope}")), ["ok", "ok"], "{}", outcome.stdout);
    }
}
