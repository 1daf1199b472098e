//! Chooses a row's experts from the router's logits.

use std::slice;

use half::f16;
use half::vec::HalfFloatVecExt;

use crate::ops::Route;
use crate::simd::math::{exp, saturate};

/// One of a row's experts.
pub(super) struct Choice {
    pub(super) expert: usize,
    pub(super) weight: f32,
}

pub(crate) unsafe fn run(op: &Route) {
    let (rows, count, active) = (op.rows as usize, op.count as usize, op.active as usize);
    // SAFETY: the caller vouches for the operation's pointers.
    let (logits, choices) = unsafe {
        (slice::from_raw_parts(op.logits, rows * count), slice::from_raw_parts_mut(op.choices, rows * active))
    };
    for (place, choice) in choices.iter_mut().zip(logits.chunks(count).flat_map(|logits| route(logits, active))) {
        *place = choice.expert as u16;
    }
    if !op.host_inputs.is_null() {
        let values = rows * op.width as usize;
        // SAFETY: as above, and the CPU's activations are f32.
        unsafe {
            slice::from_raw_parts_mut(op.host_inputs.cast(), values)
                .copy_from_slice(&to_halves(slice::from_raw_parts(op.input.cast(), values)));
        }
    }
}

/// Rows as a quantised expert takes them, on any device.
pub(super) fn to_halves(values: &[f32]) -> Vec<f16> {
    Vec::from_f32_slice(&values.iter().map(|&value| saturate(value)).collect::<Vec<_>>())
}

/// The `active` largest logits, with ties to the lowest index, and their softmax.
pub(super) fn route(logits: &[f32], active: usize) -> Vec<Choice> {
    let mut best: Vec<Choice> = Vec::with_capacity(active + 1);
    for (expert, logit) in logits.iter().enumerate() {
        // Adding zero makes the two zeros equal.
        let weight = logit + 0.0;
        let beats = |choice: &Choice| weight.total_cmp(&choice.weight).is_gt();
        if best.get(active - 1).is_none_or(beats) {
            best.insert(best.iter().position(beats).unwrap_or(best.len()), Choice { expert, weight });
            best.truncate(active);
        }
    }
    let largest = best[0].weight;
    best.iter_mut().for_each(|choice| choice.weight = exp(choice.weight - largest));
    let total: f32 = best.iter().map(|choice| choice.weight).sum();
    best.iter_mut().for_each(|choice| choice.weight /= total);
    best
}
