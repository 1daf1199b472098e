//! Rotary position embedding: its frequencies, and their stretching by YaRN.

use std::f64::consts::TAU;

use crate::layers::Vector;

/// YaRN keeps pairs that turn more often than this within the original context, and fully slows those that turn
/// less than once.
const YARN_FAST_TURNS: f64 = 32.0;

/// How queries and keys are rotated by position.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Values `j` and `j + pairs` of a head turn together. Later values do not turn.
    pub pairs: usize,
    /// Pair `j` turns by `base ^ (-j / pairs)` a position.
    pub base: f32,
    /// Divides each pair's frequency, in Llama 3 files.
    pub divisors: Option<Vector>,
    /// Stretches the context.
    pub yarn: Option<Yarn>,
}

/// A context stretched beyond the one that a model was trained on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// How many times longer the context becomes.
    pub factor: f32,
    /// The context that the model was trained on.
    pub original_context: usize,
}

impl Rope {
    /// Radians a position, for each pair.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let divisor = self.divisors.as_ref().map_or(1.0, |divisors| divisors[pair]);
            f64::from(self.base).powf(-(pair as f64) / self.pairs as f64) * self.slowing(pair) / f64::from(divisor)
        };
        (0..self.pairs).map(|pair| frequency(pair) as f32).collect()
    }

    /// What the cosines and sines are multiplied by.
    pub fn gain(&self) -> f32 {
        self.yarn.map_or(1.0, |yarn| 1.0 + 0.1 * yarn.factor.ln())
    }

    fn slowing(&self, pair: usize) -> f64 {
        let Some(yarn) = self.yarn else { return 1.0 };
        let pair_turning =
            |turns: f64| self.pairs as f64 * (yarn.original_context as f64 / (turns * TAU)).log(self.base.into());
        let (low, high) = (pair_turning(YARN_FAST_TURNS).floor().max(0.0), pair_turning(1.0).ceil());
        let ramp = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
        1.0 - ramp + ramp / f64::from(yarn.factor)
    }
}
