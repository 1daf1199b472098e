//! Chooses a row's experts from the router's logits.

use crate::simd::math::exp;

/// One of a row's experts.
pub(super) struct Choice {
    pub(super) expert: usize,
    pub(super) weight: f32,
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
