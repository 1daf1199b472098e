//! Learns what drafts cost, from the times of successive windows.
//!
//! Only ratios are learnt, so a deeper context or a busy machine, which slows all windows alike, changes nothing.

use std::time::Duration;

/// The variance of the logarithm of the ratio of two windows' times.
const NOISE: f64 = 0.01;
/// The variance of the two weights before any window has run.
const IGNORANCE: [f64; 2] = [0.04, 0.004];
/// The share of that which comes back with each window, since costs change with the load.
const FORGETTING: f64 = 0.002;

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

/// A Kalman filter on two weights: the cost of one draft in each run, and of one step.
struct Estimate {
    weights: [f64; 2],
    covariance: [[f64; 2]; 2],
}

pub(super) struct CostModel {
    /// By the logarithm of the number of runs.
    estimates: [Estimate; 8],
    previous: Option<(Shape, Duration)>,
}

impl Default for CostModel {
    fn default() -> Self {
        let estimates = std::array::from_fn(|class| Estimate {
            // The more runs share a window's fixed cost, the more another row of each adds to it.
            weights: [(0.15 * 1.3f64.powi(class as i32)).min(0.7), 0.08],
            covariance: [[IGNORANCE[0], 0.0], [0.0, IGNORANCE[1]]],
        });
        Self { estimates, previous: None }
    }
}

impl CostModel {
    /// A window's time, as a multiple of that of the same runs without drafts.
    ///
    /// Drafts get the benefit of the doubt. Otherwise one slow window could end them, and with them the evidence.
    pub(super) fn cost(&self, shape: Shape) -> f64 {
        let Estimate { weights, covariance } = &self.estimates[shape.runs.ilog2() as usize];
        let hopeful = (weights[0] - covariance[0][0].sqrt()).max(weights[0] / 2.0);
        1.0 + dot([hopeful, weights[1]], shape.features())
    }

    /// Learns from the logarithm of this window's time over the last one's.
    pub(super) fn observe(&mut self, shape: Shape, time: Duration) {
        let Estimate { weights, covariance } = &mut self.estimates[shape.runs.ilog2() as usize];
        for i in 0..2 {
            covariance[i][i] = IGNORANCE[i].min(covariance[i][i] + FORGETTING * IGNORANCE[i]);
        }
        let Some((last, last_time)) = self.previous.replace((shape, time)) else { return };
        if last.runs != shape.runs || time.is_zero() || last_time.is_zero() {
            return;
        }
        let [cost, last_cost] = [shape, last].map(|shape| 1.0 + dot(*weights, shape.features()));
        let slopes = [0, 1].map(|i| shape.features()[i] / cost - last.features()[i] / last_cost);
        let leverage = covariance.map(|row| dot(row, slopes));
        let variance = NOISE + dot(slopes, leverage);
        // A window's first launch, or a pause of the host, can take any time.
        let credible = 2.0 * variance.sqrt();
        let error = (time.div_duration_f64(last_time) * last_cost / cost).ln().clamp(-credible, credible);
        for i in 0..2 {
            weights[i] = (weights[i] + error * leverage[i] / variance).clamp(0.01, 1.0);
            covariance[i] = [0, 1].map(|j| covariance[i][j] - leverage[i] * leverage[j] / variance);
        }
    }
}

fn dot(a: [f64; 2], b: [f64; 2]) -> f64 {
    a[0] * b[0] + a[1] * b[1]
}
