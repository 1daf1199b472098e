//! Learns what a window costs, from the times of successive ones.
//!
//! Only ratios are learnt, so a deeper context or a busy machine, which slows all windows alike, changes nothing. One
//! model serves every number of runs, so what one request has taught holds for the next batch.

use std::array;
use std::collections::HashSet;
use std::time::Duration;

use strata_kernels::ops::ROW_TILE;

/// The most rows in a narrow window. One more takes other kernels, which cost more to start and less for each row.
pub(super) const NARROW_ROWS: usize = ROW_TILE as usize;

/// The weights before any window has run, with the standard deviations of their logarithms. As shares of the time of a
/// window of one row, they are: a further run; a draft; being wide; and, after the factor by which being wide changes
/// the first two, a step of the draft layer and what a further run adds to that.
const PRIOR: [(f64, f64); WEIGHTS] = [(0.2, 0.8), (0.16, 0.8), (0.7, 0.7), (0.7, 0.4), (0.06, 0.5), (0.01, 0.9)];
const WEIGHTS: usize = 6;
/// A machine on which a run is costly also has costly drafts.
const ROW_CORRELATION: f64 = 0.9;
/// The share of the prior's doubt that comes back with each window, since costs change with the load.
const FORGETTING: f64 = 0.003;
/// The variance of the logarithm of the ratio of two windows' times: at first, and at least.
const NOISE: (f64, f64) = (0.01, 0.001);
/// The standard deviations by which a shape is taken to be cheaper than it seems. Otherwise one slow window could rule
/// a shape out, and with it the evidence.
const OPTIMISM: f64 = 0.8;

type Vector = [f64; WEIGHTS];

/// The work in a window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub runs: usize,
    /// Drafts checked, over all runs. An expected number need not be whole.
    pub drafts: f64,
    /// Steps of the draft layer.
    pub steps: usize,
}

/// An extended Kalman filter on the logarithms of the weights.
pub(super) struct CostModel {
    weights: Vector,
    covariance: [Vector; WEIGHTS],
    noise: f64,
    /// The last window, with its time unless that means nothing.
    previous: Option<(Shape, Option<Duration>)>,
    /// The sizes that have occurred. The first window of each records its graphs, which takes longer than it runs.
    seen: HashSet<(usize, usize)>,
}

impl Default for CostModel {
    fn default() -> Self {
        let correlation = |i, j| match (i, j) {
            (0, 1) | (1, 0) => ROW_CORRELATION,
            _ => f64::from(i == j),
        };
        Self {
            weights: PRIOR.map(|(weight, _)| weight),
            covariance: array::from_fn(|i| array::from_fn(|j| correlation(i, j) * PRIOR[i].1 * PRIOR[j].1)),
            noise: NOISE.0,
            previous: None,
            seen: HashSet::new(),
        }
    }
}

impl CostModel {
    /// A window's time as a multiple of that of one row, given the benefit of the doubt beside the last window's.
    pub(super) fn cost(&self, shape: Shape) -> f64 {
        let (cost, slopes) = self.estimate(shape);
        let last = self.previous.map_or(Shape { drafts: 0.0, steps: 0, ..shape }, |(last, _)| last);
        let drafts = last.drafts * shape.runs as f64 / last.runs as f64;
        let slopes = difference(slopes, self.estimate(Shape { runs: shape.runs, drafts, ..last }).1);
        cost / (1.0 + OPTIMISM * dot(slopes, self.covariance.map(|row| dot(row, slopes))).max(0.0).sqrt())
    }

    /// The likeliest cost, and the slope of its logarithm along that of each weight.
    fn estimate(&self, Shape { runs, drafts, steps }: Shape) -> (f64, Vector) {
        let ([run, draft, wide, wide_factor, step, step_run], others) = (self.weights, (runs - 1) as f64);
        let is_wide = f64::from(runs as f64 + drafts > NARROW_ROWS as f64);
        let factor = 1.0 + is_wide * (wide_factor - 1.0);
        let (runs, drafts, wide) = (factor * run * others, factor * draft * drafts, is_wide * wide);
        let (steps, step_runs) = (step * steps as f64, step_run * steps as f64 * others);
        let cost = 1.0 + runs + drafts + wide + steps + step_runs;
        (cost, [runs, drafts, wide, is_wide * (runs + drafts), steps, step_runs].map(|part| part / cost))
    }

    /// Learns from the logarithm of this window's time over the last one's.
    pub(super) fn observe(&mut self, shape: Shape, time: Duration) {
        for (i, (_, doubt)) in PRIOR.into_iter().enumerate() {
            self.covariance[i][i] += FORGETTING * (doubt * doubt - self.covariance[i][i]).max(0.0);
        }
        let tiles = |rows: usize| if rows <= NARROW_ROWS { rows } else { rows.next_multiple_of(NARROW_ROWS) };
        let size = (tiles(shape.runs + shape.drafts as usize), if shape.steps > 0 { tiles(shape.runs) } else { 0 });
        let is_recorded = !self.seen.insert(size) || size.0 <= NARROW_ROWS && shape.runs == 1;
        let time = Some(time).filter(|time| is_recorded && !time.is_zero());
        let (Some((last, Some(last_time))), Some(time)) = (self.previous.replace((shape, time)), time) else { return };

        let [(cost, slopes), (last_cost, last_slopes)] = [shape, last].map(|shape| self.estimate(shape));
        let slopes = difference(slopes, last_slopes);
        let leverage = self.covariance.map(|row| dot(row, slopes));
        let variance = self.noise + dot(slopes, leverage);
        // A pause of the host can take any time.
        let credible = 2.0 * variance.sqrt();
        let error = (time.div_duration_f64(last_time) * last_cost / cost).ln().clamp(-credible, credible);
        self.noise = NOISE.1.max(self.noise * (0.95 + 0.06 * error * error / variance));
        for i in 0..WEIGHTS {
            self.weights[i] = (self.weights[i] * (error * leverage[i] / variance).exp()).clamp(PRIOR[i].0 / 20.0, 4.0);
            self.covariance[i] = array::from_fn(|j| self.covariance[i][j] - leverage[i] * leverage[j] / variance);
        }
    }
}

fn dot(a: Vector, b: Vector) -> f64 {
    a.into_iter().zip(b).map(|(a, b)| a * b).sum()
}

fn difference(a: Vector, b: Vector) -> Vector {
    array::from_fn(|i| a[i] - b[i])
}
