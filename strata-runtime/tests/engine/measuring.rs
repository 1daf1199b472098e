//! Scoring text, and the benchmark's plan.

use strata_runtime::bench::{self, Measurement, Plan};
use strata_runtime::runner::{Run, RunnerError, Sampling};
use strata_runtime::score::{Pass, score};
use strata_runtime::{Error, Runner};

use super::*;

fn runner() -> Runner {
    Runner::load(&model(), &options(DeviceChoice::Cpu).runner, &|_, _| {}).unwrap()
}

#[test]
fn perplexity_agrees_between_chunks_and_windows() {
    let mut runner = runner();
    let text =
        "def mean(values):\n    \"\"\"Return the mean of the values.\"\"\"\n    return sum(values) / len(values)\n";
    let tokens = model().tokenizer().unwrap().encode(text);
    let [whole, cut, single, wide] =
        [Pass::Chunks(512), Pass::Chunks(7), Pass::Windows(1), Pass::Windows(8)].map(|pass| {
            let mut rows = 0;
            let score = score(&mut runner, &tokens, pass, |logits| rows += usize::from(logits.len() == 3072)).unwrap();
            assert_eq!((rows, score.tokens), (tokens.len(), tokens.len() - 1));
            score.perplexity
        });
    assert_eq!((whole, single), (cut, wide));
    assert!((1.0..100.0).contains(&whole) && (whole / single - 1.0).abs() < 0.01, "{whole} and {single}");
    let refusal = score(&mut runner, &[1, 5000], Pass::Chunks(8), |_| {});
    assert!(matches!(refusal, Err(Error::Runner(RunnerError::TokenOutOfRange { .. }))));
    assert!(matches!(score(&mut runner, &tokens, Pass::Windows(9), |_| {}), Err(Error::Invalid(_))));
}

strata_tests::on_each_device!(counted_work_follows_the_sequences_and_their_experts);

fn counted_work_follows_the_sequences_and_their_experts(device: DeviceChoice) {
    let mut runner = Runner::new(&model(), &options(device).runner).unwrap();
    let (greedy, alone) = (Sampling::default(), runner.token_work(0));
    let mut count = |texts: &[Vec<u32>]| {
        let mut sequences: Vec<_> = texts.iter().map(|_| runner.open().unwrap().unwrap()).collect();
        let run = |(sequence, tokens)| Run { sequence, tokens, sampling: &greedy, masks: &[], keep_all: true };
        let mut runs: Vec<_> = sequences.iter_mut().zip(texts.iter().map(Vec::as_slice)).map(run).collect();
        runner.start_counting();
        runner.generate(&mut runs, 0, None).unwrap();
        runner.stop_counting()
    };
    let [one, two, nine] = [1, 2, 9].map(|copies| count(&vec![vec![500]; copies]));
    // Besides what any token needs, this fills the draft layer's KV cache.
    assert!((1.0..1.2).contains(&(one.bytes / alone.bytes)), "{one:?} and {alone:?}");
    // Copies of a row share its weights and have states of their own. The padding after nine rows needs neither.
    assert_eq!([one.experts, two.experts, nine.experts], [alone.experts.round(); 3]);
    assert!(two.bytes > one.bytes && nine.bytes - one.bytes == 8.0 * (two.bytes - one.bytes));
    assert_eq!(nine.integer_operations, 9.0 * one.integer_operations);
    // A token uses a quarter of this model's experts, and so many different ones use nearly all.
    let varied = count(&(0..16).map(|text| (0..8).map(|at| 300 + 160 * text + 19 * at).collect()).collect::<Vec<_>>());
    assert!((3.5..=4.0).contains(&(varied.experts / one.experts)), "{varied:?}");
}

#[test]
fn a_benchmark_reports_each_part_of_its_plan() {
    let mut runner = runner();
    let plan = Plan {
        prompts: vec![16],
        depths: vec![20],
        rows: vec![2],
        streams: vec![1, 3],
        alone: (8, 24),
        together: (8, 24),
        profile: true,
        ..Plan::for_runner(&runner)
    };
    let (peaks, mut kinds) = (runner.peaks().unwrap(), Vec::new());
    let report = |measurement: &Measurement| kinds.push(json!(measurement)["kind"].as_str().unwrap().to_owned());
    bench::run(&mut runner, &plan, &peaks, report).unwrap();
    let expected = "prompt profile window profile window window profile generation generation generation generation";
    assert_eq!(kinds.join(" "), expected);

    let too_deep = Plan { depths: vec![16_384], ..plan };
    assert!(matches!(bench::run(&mut runner, &too_deep, &peaks, |_| panic!()), Err(Error::ContextOverflow { .. })));
}
