//! Chooses each row's token as the highest score plus Gumbel noise, among those that the filters keep.
//!
//! That is an exact draw from the filtered distribution, and one in which a draft that shares the noise tends to agree.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::f32::consts::LN_2;
use std::slice;

use crate::ops::{Logprobs, MAX_ALTERNATIVES, NOT_FINITE, Sample, Sampling};
use crate::simd::loops::vectorised;
use crate::simd::math::exp;
use crate::threads::parallel;

/// The logits that one task searches.
const PART: usize = 1 << 13;

/// A token and its logit.
type Candidate = (u32, f32);

struct Rows<'a>(&'a Sample);

// SAFETY: each task writes only its own row's logits, results and place in a history, which no other task reads.
unsafe impl Sync for Rows<'_> {}

pub(crate) unsafe fn run(op: &Sample) {
    let rows = Rows(op);
    // SAFETY: the caller vouches for the operation's pointers.
    parallel::for_each_outer(op.rows as usize, |row| unsafe { rows.sample(row) });
}

impl Rows<'_> {
    unsafe fn sample(&self, row: usize) {
        let op = self.0;
        // SAFETY: the row is one of the operation's, and its entry's pointers are vouched for with the rest.
        unsafe {
            let entry = &*op.sampling.add(row);
            let (mut token, mut is_finite) = (0, true);
            if entry.position != 0 {
                let logits = slice::from_raw_parts_mut(op.logits.add(row * op.width as usize), op.vocabulary as usize);
                let run = slice::from_raw_parts(
                    op.sampling.add(row - entry.run_offset as usize),
                    entry.run_offset as usize + 1,
                );
                is_finite = vectorised(
                    #[inline(always)]
                    || logits.iter().fold(true, |all, &logit| all & (logit < f32::INFINITY)),
                );
                penalise(logits, entry, run);
                bias_and_mask(logits, entry);
                token = if is_finite { choose(logits, entry) } else { 0 };
                if is_finite && entry.logprobs != 0 && !op.logprobs.is_null() {
                    *op.logprobs.add(row) = logprobs(logits, token);
                }
            }
            *op.tokens.add(row) = token;
            if !op.host_tokens.is_null() {
                *op.host_tokens.add(row) = if is_finite { token } else { NOT_FINITE };
            }
        }
    }
}

/// `run` holds the entries of the row's run, up to its own.
unsafe fn penalise(logits: &mut [f32], entry: &Sampling, run: &[Sampling]) {
    if entry.history.is_null() {
        return;
    }
    // SAFETY: the history has room for `position` tokens. Other rows of the run write only beyond the slice.
    let earlier = unsafe {
        *entry.history.add(entry.position as usize - 1) = entry.token;
        slice::from_raw_parts(entry.history, entry.position as usize - run.len())
    };
    let tokens = earlier.iter().copied().chain(run.iter().map(|entry| entry.token));
    let mut counts = HashMap::<u32, u32>::new();
    for (index, token) in tokens.enumerate().skip(entry.repetition_start as usize) {
        *counts.entry(token).or_default() += u32::from(index >= entry.answer_start as usize);
    }
    for (token, count) in counts {
        let Some(logit) = logits.get_mut(token as usize) else { continue };
        *logit = if *logit > 0.0 { *logit / entry.repetition_penalty } else { *logit * entry.repetition_penalty };
        if count > 0 {
            *logit -= entry.presence_penalty + count as f32 * entry.frequency_penalty;
        }
    }
}

unsafe fn bias_and_mask(logits: &mut [f32], entry: &Sampling) {
    for at in 0..entry.bias_count as usize {
        // SAFETY: the list has `bias_count` entries.
        let bias = unsafe { *entry.bias.add(at) };
        if let Some(logit) = logits.get_mut(bias.token as usize) {
            *logit += bias.bias;
        }
    }
    if !entry.mask.is_null() {
        // SAFETY: the mask has a bit for each token.
        let mask = unsafe { slice::from_raw_parts(entry.mask, logits.len().div_ceil(32)) };
        for (logits, word) in logits.chunks_mut(32).zip(mask) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
}

/// The likelier first, and the lower token among equals.
fn order(a: &Candidate, b: &Candidate) -> Ordering {
    (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(a.0.cmp(&b.0))
}

/// The `count` highest of the allowed logits, in no order.
fn highest(logits: &[f32], count: usize) -> Vec<Candidate> {
    let cut = |found: &mut Vec<Candidate>| {
        let lowest = found.select_nth_unstable_by(count - 1, order).1.1;
        found.truncate(count);
        lowest
    };
    let parts = parallel::map(logits.len().div_ceil(PART), |part| {
        let (mut found, mut floor) = (Vec::new(), f32::NEG_INFINITY);
        for (token, &logit) in ((part * PART) as u32..).zip(logits[part * PART..].iter().take(PART)) {
            if logit > floor {
                found.push((token, logit));
                if found.len() / 2 == count {
                    floor = cut(&mut found);
                }
            }
        }
        found
    });
    let mut found = parts.concat();
    if found.len() > count {
        cut(&mut found);
    }
    found
}

/// The filters keep a prefix of the order, so the winner of a wider draw is the answer if they keep it. If not, the
/// answer is the winner among the tokens above it.
fn choose(logits: &[f32], entry: &Sampling) -> u32 {
    let count = match entry.top_k {
        _ if entry.temperature == 0.0 => 1,
        0 => usize::MAX,
        top_k => top_k as usize,
    };
    let mut kept = highest(logits, count);
    let Some(best) = kept.iter().copied().min_by(order) else { return 0 };
    let score = |logit: f32| (logit - best.1) / entry.temperature;
    let mass_of = |tokens: &[Candidate]| {
        vectorised(
            #[inline(always)]
            || tokens.iter().map(|token| mass(score(token.1))).sum::<u64>() as f32,
        )
    };
    let limit = (entry.top_p < 1.0).then(|| entry.top_p * mass_of(&kept));
    while kept.len() > 1 && best.1.is_finite() {
        let winner = draw(&kept, entry);
        kept.retain(|token| order(token, &winner).is_lt());
        if exp(score(winner.1)) >= entry.min_p && limit.is_none_or(|limit| mass_of(&kept) < limit) {
            return winner.0;
        }
    }
    best.0
}

/// The token whose logit is highest with Gumbel noise added.
fn draw(tokens: &[Candidate], entry: &Sampling) -> Candidate {
    let (mut winner, mut highest) = (tokens[0], f32::NEG_INFINITY);
    for &(token, logit) in tokens {
        let bits = random_bits(entry, token);
        // The noise is under -ln(fraction), and that rules out nearly every token without taking a logarithm.
        if entry.temperature * (bits.leading_zeros() + 2) as f32 * LN_2 + logit < highest {
            continue;
        }
        // Small fractions are the precise ones, so they give the large values.
        let fraction = ((bits as f32 + 0.5) / (1_u64 << 32) as f32).min(1_f32.next_down());
        let noisy = entry.temperature.mul_add(-(-(-fraction).ln_1p()).ln(), logit);
        if noisy > highest || noisy == highest && token < winner.0 {
            (winner, highest) = ((token, logit), noisy);
        }
    }
    winner
}

/// e to the `score` in fixed point, so that sums are the same in any order, and vectorise.
#[inline(always)]
fn mass(score: f32) -> u64 {
    (exp(score) * MASS_UNIT) as u64
}

const MASS_UNIT: f32 = (1_u64 << 38) as f32;

/// SplitMix64's finaliser.
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

fn random_bits(entry: &Sampling, token: u32) -> u32 {
    const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
    let counter = u64::from(entry.position) << 32 | u64::from(token);
    (scramble(scramble(entry.seed).wrapping_add(counter.wrapping_mul(GOLDEN))) >> 32) as u32
}

fn logprobs(logits: &[f32], token: u32) -> Logprobs {
    let mut top = highest(logits, MAX_ALTERNATIVES as usize);
    top.sort_by(order);
    let Some(&(_, best)) = top.first() else { return Logprobs::default() };
    let total: u64 = vectorised(
        #[inline(always)]
        || logits.iter().map(|logit| mass(logit - best)).sum(),
    );
    let logprob = |logit: f32| logit - best - (total as f32 / MASS_UNIT).ln();
    let mut result =
        Logprobs { chosen: logprob(logits[token as usize]), count: top.len() as u32, ..Logprobs::default() };
    for (place, &(token, logit)) in top.iter().enumerate() {
        (result.tokens[place], result.values[place]) = (token, logprob(logit));
    }
    result
}
