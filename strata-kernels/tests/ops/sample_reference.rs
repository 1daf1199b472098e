//! Sampling by its definition, with a full sort in f64, for tests and benchmarks.

use strata_kernels::ops::{Sample, Sampling};

use crate::kit::Rig;

/// Greedy, with every filter and penalty off.
pub fn plain(position: u32) -> Sampling {
    Sampling { position, top_p: 1.0, repetition_penalty: 1.0, ..Sampling::default() }
}

pub fn op(rig: &Rig, logits: &[f32], entries: &[Sampling], vocabulary: usize) -> Sample {
    let rows = entries.len();
    Sample {
        logits: rig.upload(logits),
        sampling: rig.upload(entries),
        rows: rows as u32,
        width: (logits.len() / rows) as u32,
        vocabulary: vocabulary as u32,
        tokens: rig.poisoned(rows),
        host_tokens: rig.poisoned(rows),
        logprobs: rig.poisoned(rows),
    }
}

/// The allowed tokens and their logits, best first.
pub fn ranked(logits: &[f32]) -> Vec<(u32, f64)> {
    let allowed = (0..).zip(logits).filter(|(_, logit)| **logit > f32::NEG_INFINITY);
    let mut ranked: Vec<_> = allowed.map(|(token, &logit)| (token, f64::from(logit))).collect();
    ranked.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap());
    ranked
}

/// The tokens that the filters keep, with their probabilities.
pub fn distribution(ranked: &[(u32, f64)], entry: &Sampling) -> Vec<(u32, f64)> {
    let normalised = |weights: Vec<(u32, f64)>| {
        let total: f64 = weights.iter().map(|weight| weight.1).sum();
        weights.into_iter().map(move |(token, weight)| (token, weight / total))
    };
    if entry.temperature == 0.0 {
        return ranked.iter().take(1).map(|&(token, _)| (token, 1.0)).collect();
    }
    let top = ranked.iter().take(if entry.top_k == 0 { usize::MAX } else { entry.top_k as usize });
    let weights = top.map(|&(token, logit)| (token, ((logit - ranked[0].1) / f64::from(entry.temperature)).exp()));
    let (mut kept, mut above) = (Vec::<(u32, f64)>::new(), 0.0);
    for (token, share) in normalised(weights.collect()) {
        if kept.first().is_some_and(|best| above >= entry.top_p.into() || share < best.1 * f64::from(entry.min_p)) {
            break;
        }
        kept.push((token, share));
        above += share;
    }
    normalised(kept).collect()
}

/// The winner of a race in which each token's time is exponential, at the rate of its probability.
pub fn draw(ranked: &[(u32, f64)], entry: &Sampling) -> u32 {
    let scramble = |bits: u64| {
        let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ bits >> 31
    };
    let times = distribution(ranked, entry).into_iter().map(|(token, share)| {
        let counter = (u64::from(entry.position) << 32 | u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let bits = scramble(scramble(entry.seed).wrapping_add(counter)) >> 32;
        (token, -(1.0 - (bits as f64 + 0.5) / 2_f64.powi(32)).ln() / share)
    });
    times.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |winner| winner.0)
}
