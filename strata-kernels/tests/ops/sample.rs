//! Sampling.

use strata_kernels::ops::{Logprobs, MAX_ALTERNATIVES, NOT_FINITE, Sample, Sampling, TokenBias};

use crate::kit::{Rig, assert_close};
use crate::sample_reference::{distribution, draw, op, plain, ranked};

crate::on_both_devices!(
    filters_match_their_definitions,
    ties_and_degenerate_rows_have_one_answer,
    rows_that_are_not_finite_are_marked,
    draws_follow_the_distribution,
    penalties_count_kept_tokens_and_earlier_rows,
    bias_and_mask_apply_and_show_in_logprobs,
);

/// Temperature, top-k, top-p and min-p.
const FILTERS: [(f32, u32, f32, f32); 12] = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 20, 0.95, 0.0),
    (0.7, 20, 0.8, 0.0),
    (1.5, 1, 1.0, 0.0),
    (1.0, 40, 1.0, 0.3),
    (2.0, 300, 0.9, 0.0),
    (2.0, 1500, 0.7, 0.0),
    (1.0, u32::MAX, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (1.0, 0, 0.3, 0.0),
    (1.3, 0, 1.0, 0.05),
    (1.0, 0, 0.0, 0.0),
];

fn filtered(rig: &Rig, (temperature, top_k, top_p, min_p): (f32, u32, f32, f32), position: u32) -> Sampling {
    Sampling { temperature, top_k, top_p, min_p, seed: rig.seed(), ..plain(position) }
}

fn run(rig: &Rig, op: Sample) -> Vec<u32> {
    rig.run(&[op.into()]);
    let tokens = rig.read(op.tokens, op.rows as usize);
    assert_eq!(tokens, rig.read(op.host_tokens, op.rows as usize));
    tokens
}

/// Samples one row of logits under every filter, in one window with a padding row.
#[track_caller]
fn check_filters(rig: &Rig, logits: &[f32], vocabulary: usize, what: &str) {
    let mut entries: Vec<_> = (1..).zip(FILTERS).map(|(position, filter)| filtered(rig, filter, position)).collect();
    let ranked = ranked(&logits[..vocabulary]);
    let expected: Vec<_> = entries.iter().map(|entry| draw(&ranked, entry)).chain([0]).collect();
    entries.push(Sampling::default());
    assert_eq!(run(rig, op(rig, &logits.repeat(entries.len()), &entries, vocabulary)), expected, "{what}");
}

fn filters_match_their_definitions(rig: &Rig) {
    for (width, vocabulary, rms) in [(8, 5, 1.0), (512, 512, 2.0), (5000, 4099, 1.0), (248_320, 248_077, 3.0)] {
        let mut logits = rig.random(width, rms);
        logits[vocabulary..].fill(100.0);
        check_filters(rig, &logits, vocabulary, &format!("{vocabulary} tokens"));
    }
}

fn ties_and_degenerate_rows_have_one_answer(rig: &Rig) {
    const WIDTH: usize = 3001;
    let row = |logit: fn(usize) -> f32| (0..WIDTH.next_multiple_of(8)).map(logit).collect::<Vec<_>>();
    check_filters(rig, &row(|at| if at % 2 == 0 { -0.0 } else { 0.0 }), WIDTH, "all equal");
    check_filters(rig, &row(|at| (at % 3) as f32), WIDTH, "three levels");
    check_filters(rig, &row(|at| if at % 1000 == 7 { -5.0 } else { f32::NEG_INFINITY }), WIDTH, "three allowed");
    check_filters(rig, &row(|_| f32::NEG_INFINITY), WIDTH, "none allowed");
}

fn rows_that_are_not_finite_are_marked(rig: &Rig) {
    const VOCABULARY: usize = 20_001;
    let row = |at: usize, value: f32| {
        let mut logits = vec![0.0; VOCABULARY.next_multiple_of(8)];
        (logits[9], logits[at]) = (90.0, value);
        logits
    };
    let rows = [row(0, f32::NAN), row(VOCABULARY, f32::NAN), row(VOCABULARY - 1, f32::INFINITY), row(5, -f32::NAN)];
    for filter in FILTERS {
        let op = op(rig, &rows.concat(), &[filtered(rig, filter, 1); 4], VOCABULARY);
        rig.run(&[op.into()]);
        assert_eq!(rig.read(op.host_tokens, 4), [NOT_FINITE, 9, NOT_FINITE, NOT_FINITE], "{filter:?}");
        assert_eq!(rig.read(op.tokens, 4), [0, 9, 0, 0], "{filter:?}");
    }
}

fn draws_follow_the_distribution(rig: &Rig) {
    const DRAWS: usize = 1024;
    let logits = [0.5, 2.0, -1.0, 1.0, 0.0, 1.5, -3.0, 1.2];
    // Noise must be independent both between positions and between neighbouring seeds.
    let settings = Sampling { temperature: 0.8, top_p: 0.95, ..plain(1) };
    let entry = |at: u32| Sampling { position: 1 + at % 32, seed: (at / 32).into(), ..settings };
    let entries: Vec<_> = (0..DRAWS as u32).map(entry).collect();
    let tokens = run(rig, op(rig, &logits.repeat(DRAWS), &entries, logits.len()));
    let shares = distribution(&ranked(&logits), &settings);
    let count = |token| tokens.iter().filter(|&&drawn| drawn == token).count();
    assert_eq!(shares.iter().map(|&(token, _)| count(token)).sum::<usize>(), DRAWS);
    for (token, share) in shares {
        let (expected, spread) = (DRAWS as f64 * share, (DRAWS as f64 * share * (1.0 - share)).sqrt());
        assert!(
            (count(token) as f64 - expected).abs() < 3.5 * spread,
            "token {token}: {}, not {expected}",
            count(token)
        );
    }
}

fn penalties_count_kept_tokens_and_earlier_rows(rig: &Rig) {
    const WIDTH: usize = 4200;
    const PROMPT: usize = 300;
    let mut random = fastrand::Rng::with_seed(rig.seed());
    let mut tokens: Vec<u32> = (0..PROMPT).map(|_| random.u32(..WIDTH as u32)).collect();
    let history = rig.upload(&[&tokens[..PROMPT - 1], &[u32::MAX; 64]].concat());
    let settings = Sampling {
        history,
        repetition_start: 10,
        answer_start: PROMPT as u32,
        repetition_penalty: 1.25,
        presence_penalty: 1.5,
        frequency_penalty: 0.5,
        ..plain(0)
    };
    for (length, kept) in [(1, 1), (8, 3), (4, 4), (8, 1), (2, 2), (8, 8), (3, 1)] {
        // Few enough tokens to repeat, on both sides of a block's slice.
        let start = tokens.len();
        tokens.extend((1..length).map(|_| random.u32(4093..4099)));
        let entry = |row: usize| Sampling {
            position: (start + row) as u32,
            token: tokens[start + row - 1],
            run_offset: row as u32,
            ..settings
        };
        let (entries, logits) = ((0..length).map(entry).collect::<Vec<_>>(), rig.random(length * WIDTH, 2.0));
        let op = op(rig, &logits, &entries, WIDTH);
        let sampled = run(rig, op);
        for (row, logits) in logits.chunks(WIDTH).enumerate() {
            let (mut expected, seen) = (logits.to_vec(), &tokens[..start + row]);
            for (token, logit) in (0..).zip(&mut expected).filter(|(token, _)| seen[10..].contains(token)) {
                *logit = if *logit > 0.0 { *logit / 1.25 } else { *logit * 1.25 };
                let count = seen[PROMPT..].iter().filter(|&&seen| seen == token).count();
                *logit -= if count > 0 { 1.5 + 0.5 * count as f32 } else { 0.0 };
            }
            assert!(rig.read(op.logits.wrapping_add(row * WIDTH), WIDTH) == expected, "row {row} after {start} tokens");
            assert_eq!(sampled[row], ranked(&expected)[0].0);
        }
        tokens.truncate(start + kept - 1);
        tokens.push(random.u32(4093..4099));
    }
}

fn bias_and_mask_apply_and_show_in_logprobs(rig: &Rig) {
    const WIDTH: usize = 9000;
    let logits = rig.random(WIDTH, 2.0);
    let bias = [(ranked(&logits)[0].0, f32::NEG_INFINITY), (8999, 7.5), (0, 6.0)]
        .map(|(token, bias)| TokenBias { token, bias });
    let masks: [fn(usize) -> bool; 3] = [|_| true, |token| token % 3 != 0, |token| token % 2000 == 999];
    for (allows, filter) in masks.into_iter().zip([FILTERS[1], FILTERS[8], FILTERS[0]]) {
        let (mut expected, mut mask) = (logits.clone(), vec![0_u32; WIDTH.div_ceil(32)]);
        bias.iter().for_each(|bias| expected[bias.token as usize] += bias.bias);
        for (token, logit) in expected.iter_mut().enumerate() {
            mask[token / 32] |= u32::from(allows(token)) << (token % 32);
            *logit = if allows(token) { *logit } else { f32::NEG_INFINITY };
        }
        let (bias, mask, ranked) = (rig.upload(&bias), rig.upload(&mask), ranked(&expected));
        let entry = Sampling { bias, bias_count: 3, mask, logprobs: 1, ..filtered(rig, filter, 5) };
        let op = op(rig, &logits, &[entry], WIDTH);
        let token = run(rig, op)[0];
        assert_eq!(token, draw(&ranked, &entry));

        let words = rig.read::<u32>(op.logprobs.cast(), size_of::<Logprobs>() / 4);
        // SAFETY: the structure holds that many integers and floats.
        let actual = unsafe { words.as_ptr().cast::<Logprobs>().read() };
        let total = ranked.iter().map(|(_, logit)| logit.exp()).sum::<f64>().ln();
        let top = ranked.iter().take(MAX_ALTERNATIVES as usize).map(|&(token, logit)| (token, logit - total));
        let (tokens, values): (Vec<_>, Vec<_>) = top.unzip();
        assert_eq!(actual.tokens[..actual.count as usize], tokens);
        assert_close(&actual.values[..tokens.len()], &values, 1e-6, "alternatives");
        assert!((f64::from(actual.chosen - expected[token as usize]) + total).abs() < 1e-5);
    }
}
