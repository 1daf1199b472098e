//! Learns what drafts cost, from the times of successive windows.
//!
//! Only ratios are learnt, so a deeper context or a busy machine, which slows all windows alike, changes nothing.

use std::time::Duration;

/// How much of each error is corrected at once.
const LEARNING_RATE: f64 = 0.1;
/// The largest error that is believed. A window's first launch, or a pause of the host, can take any time.
const ERROR_LIMIT: f64 = 0.25;

/// The work that drafts add to a window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub runs: usize,
    /// Drafts checked, over all runs.
    pub drafts: usize,
    /// Steps of the draft layer.
    pub steps: usize,
}

impl Shape {
    fn features(self) -> [f64; 2] {
        [self.drafts as f64 / self.runs as f64, self.steps as f64]
    }
}

pub(crate) struct CostModel {
    /// By the logarithm of the number of runs: the cost of one draft in each run, and of one step.
    weights: [[f64; 2]; 8],
    previous: Option<(Shape, Duration)>,
}

impl Default for CostModel {
    fn default() -> Self {
        // The more runs share a window's fixed cost, the more another row of each adds to it.
        let weights = std::array::from_fn(|class| [(0.1 * 1.4f64.powi(class as i32)).min(0.7), 0.08]);
        Self { weights, previous: None }
    }
}

impl CostModel {
    /// A window's time, as a multiple of that of the same runs without drafts.
    pub(crate) fn cost(&self, shape: Shape) -> f64 {
        let ([per_draft, per_step], [drafts, steps]) = (self.weights[shape.runs.ilog2() as usize], shape.features());
        1.0 + per_draft * drafts + per_step * steps
    }

    /// Takes a step of normalised least squares on the logarithm of this window's time over the last one's.
    pub(crate) fn observe(&mut self, shape: Shape, time: Duration) {
        let Some((last, last_time)) = self.previous.replace((shape, time)) else { return };
        if last.runs != shape.runs || last == shape || time.is_zero() || last_time.is_zero() {
            return;
        }
        let (cost, last_cost) = (self.cost(shape), self.cost(last));
        let error = (time.div_duration_f64(last_time) * last_cost / cost).ln().clamp(-ERROR_LIMIT, ERROR_LIMIT);
        let slopes = [0, 1].map(|i| shape.features()[i] / cost - last.features()[i] / last_cost);
        let norm = 0.1 + slopes.iter().map(|slope| slope * slope).sum::<f64>();
        for (weight, slope) in self.weights[shape.runs.ilog2() as usize].iter_mut().zip(slopes) {
            *weight = (*weight + LEARNING_RATE * error * slope / norm).clamp(0.01, 1.0);
        }
    }
}
