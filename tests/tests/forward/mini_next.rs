//! A tiny trained model of the real architecture gives its reference outputs.

use strata_model::Model;
use strata_runtime::runner::{CacheFormat, DeviceChoice, Runner, RunnerOptions, Sampling};
use strata_tests::fixture;

use crate::kit::*;

on_each_device!(
    every_case_with_the_reference_draft_acceptance,
    two_bit_draft_experts_cost_a_window_few_tokens,
    drafts_never_change_the_text,
    an_8_bit_cache_gives_every_case,
    chunks_and_windows_agree_on_perplexity,
);

fn every_case_with_the_reference_draft_acceptance(device: DeviceChoice) {
    let (ours, reference) = (acceptance(load(MINI_NEXT, device)), Cases::read().draft_acceptance);
    assert!(ours.iter().zip(reference).all(|(ours, theirs)| (ours - theirs).abs() < 0.03));
}

fn two_bit_draft_experts_cost_a_window_few_tokens(device: DeviceChoice) {
    let options = RunnerOptions { expert_slots: Some(16), ..options(with_own_memory(device)) };
    let ours = acceptance(load_model(&Model::open(fixture(MINI_NEXT)).unwrap(), &options));
    let tokens = |acceptance: &[f64]| 1.0 + acceptance.iter().sum::<f64>();
    assert!(tokens(&ours) > 0.96 * tokens(&Cases::read().draft_acceptance));
}

/// Checks every case, and gives the share of its positions whose next one, two and three drafts are all right.
fn acceptance(mut runner: Runner) -> [f64; 3] {
    let (greedy, reference) = (Sampling::default(), Cases::read());
    let (mut right, mut offered) = ([0.0; 3], [0.0; 3]);
    // The draft layer's own probabilities of the drafts that follow right ones, for the wrong and the right.
    let mut probabilities = [Vec::new(), Vec::new()];
    for Case { name, prompt_ids, greedy_ids, .. } in &reference.cases {
        let mut sequence = prompted(&mut runner, prompt_ids);
        for (at, token) in prompt_ids.last().into_iter().chain(greedy_ids).take(greedy_ids.len()).enumerate() {
            let outcome = runner.generate(&mut [run(&mut sequence, &[*token], &greedy)], 3, None).unwrap().remove(0);
            assert_eq!(outcome.tokens, [greedy_ids[at]], "{name}, token {at}");
            for depth in 1..=3.min(greedy_ids.len() - at - 1) {
                offered[depth - 1] += 1.0;
                right[depth - 1] += f64::from(outcome.drafts[..depth] == greedy_ids[at + 1..][..depth]);
                if outcome.drafts[..depth - 1] == greedy_ids[at + 1..][..depth - 1] {
                    let is_right = outcome.drafts[depth - 1] == greedy_ids[at + depth];
                    probabilities[usize::from(is_right)].push(outcome.draft_logprobs[depth - 1].exp());
                }
            }
        }
    }
    let [of_wrong, of_right] = probabilities.map(|all| all.iter().sum::<f32>() / all.len() as f32);
    assert!(of_wrong < 0.8 && (0.95..=1.0).contains(&of_right), "{of_wrong} and {of_right}");
    let acceptance = [0, 1, 2].map(|depth| right[depth] / offered[depth]);
    println!("acceptance {acceptance:.4?}, reference {:?}", reference.draft_acceptance);
    acceptance
}

fn drafts_never_change_the_text(device: DeviceChoice) {
    let (mut runner, story, count) = (load(MINI_NEXT, device), Cases::named("story"), 100);
    let seeded = Sampling { temperature: 2.5, top_k: 20, presence_penalty: 1.5, seed: 7, ..Sampling::default() };
    let sampled = first_tokens(&speculate(&mut runner, &story.prompt_ids, &seeded, 0, count), count);
    assert_ne!(sampled, story.greedy_ids[..count]);
    for (sampling, expected) in [(Sampling::default(), &story.greedy_ids), (seeded, &sampled)] {
        for depth in [1, 3, 7] {
            let windows = speculate(&mut runner, &story.prompt_ids, &sampling, depth, count);
            assert_eq!(first_tokens(&windows, count), expected[..count], "depth {depth}");
            let kept = |rows: usize| windows[1..].iter().any(|window| window.tokens.len() == rows);
            assert!(kept(1) && kept(2), "depth {depth} should see both right and wrong drafts");
        }
    }
}

fn an_8_bit_cache_gives_every_case(device: DeviceChoice) {
    let options = RunnerOptions { cache: CacheFormat::Int8, ..options(device) };
    let mut runner = load_model(&Model::open(fixture(MINI_NEXT)).unwrap(), &options);
    for Case { name, prompt_ids, greedy_ids, .. } in &Cases::read().cases {
        let windows = speculate(&mut runner, prompt_ids, &Sampling::default(), 3, greedy_ids.len());
        assert_eq!(&first_tokens(&windows, greedy_ids.len()), greedy_ids, "{name}");
    }
}

fn chunks_and_windows_agree_on_perplexity(device: DeviceChoice) {
    let mut runner = load(MINI_NEXT, device);
    let (width, text) = (runner.info().vocabulary, &Cases::named("recall-1000").prompt_ids[..400]);
    let perplexity = |logits: Vec<f32>| {
        let surprise = |(row, &next): (&[f32], &u32)| {
            row.iter().map(|logit| f64::from(logit - row[next as usize]).exp()).sum::<f64>().ln()
        };
        (logits.chunks(width).zip(&text[1..]).map(surprise).sum::<f64>() / (text.len() - 1) as f64).exp()
    };
    let (chunks, windows) =
        (perplexity(chunk_logits(&mut runner, text, 512)), perplexity(window_logits(&mut runner, text, 8)));
    println!("perplexity {chunks:.4} by chunks, {windows:.4} by windows");
    assert!((chunks / windows - 1.0).abs() < 0.01);
}
