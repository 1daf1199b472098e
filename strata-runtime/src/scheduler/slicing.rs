//! Sizes the slices of a prompt by time, so that requests which are generating never pause for long.

use std::time::Duration;

use super::Limits;

/// What a slice should take. With the window after it, a reply then pauses for under 60 ms on a fast card.
const SLICE_TIME: Duration = Duration::from_millis(44);

pub(super) struct Slicer {
    /// The tokens that take about [`SLICE_TIME`], within the next two.
    tokens: usize,
    /// Shorter slices would spend most of their time on reading the weights.
    least: usize,
    most: usize,
}

impl Slicer {
    pub(super) fn new(limits: &Limits) -> Self {
        let least = limits.slice.min(2 * limits.chunk_cost).max(1);
        Self { tokens: least, least, most: limits.slice }
    }

    /// The length of the next slice, of `left` tokens. They are cut evenly, which makes the longest pause shortest.
    pub(super) fn next(&self, left: usize) -> usize {
        left.div_ceil(left.div_ceil(self.tokens).max(1))
    }

    /// Takes the time of a slice.
    pub(super) fn observe(&mut self, tokens: usize, time: Duration) {
        let fitting = (tokens as f64 * SLICE_TIME.div_duration_f64(time)).min(self.most as f64) as usize;
        // Part of a slice's time is fixed, so a short one that was quick enough does not show that longer ones are not.
        if time > SLICE_TIME || fitting > self.tokens {
            self.tokens = self.tokens.midpoint(fitting).max(self.least);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The slice that a long prompt settles on, with short prompts in between.
    fn settled(fixed_ms: f64, tokens_a_ms: f64) -> usize {
        let mut slicer = Slicer { tokens: 512, least: 512, most: 2048 };
        for left in [100_000, 100].repeat(20) {
            let tokens = slicer.next(left);
            slicer.observe(tokens, Duration::from_secs_f64((fixed_ms + tokens as f64 / tokens_a_ms) / 1e3));
        }
        slicer.next(100_000)
    }

    #[test]
    fn slices_take_their_time_within_the_limits() {
        assert!((780..=800).contains(&settled(24.0, 40.0)));
        assert!((505..=512).contains(&settled(100.0, 4.0)));
        assert!((2000..=2048).contains(&settled(1.0, 1000.0)));
    }

    #[test]
    fn a_prompt_is_cut_evenly() {
        let slicer = Slicer { tokens: 800, least: 512, most: 2048 };
        assert_eq!([0, 800, 1000, 1601].map(|left| slicer.next(left)), [0, 800, 500, 534]);
    }
}
