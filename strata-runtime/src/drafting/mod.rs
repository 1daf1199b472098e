//! Decides which drafts a window checks, and how far the draft layer runs ahead for the next.
//!
//! Drafts never change a reply, so the only aim is tokens per second: expected tokens over expected cost.

mod cost;
mod drafter;
mod lookup;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub(crate) use cost::Shape;
use cost::{CostModel, NARROW_ROWS};
pub(crate) use drafter::Drafter;
use drafter::Record;

/// One window in this many runs the draft layer even if that seems useless, to see whether it still is.
const PROBE_PERIOD: u64 = 16;
/// Below this acceptance the draft layer is probed a quarter as often. A new request starts well above it.
const HOPELESS: f64 = 0.2;
/// How finely a [`Prospect`] tells chances apart.
const BANDS: usize = 16;

/// The drafts of one window.
pub(crate) struct Plan {
    /// For each run, the drafts to check.
    pub drafts: Vec<Vec<u32>>,
    /// The steps that the draft layer takes afterwards.
    pub steps: usize,
}

/// Plans windows for all requests together.
#[derive(Default)]
pub(crate) struct Policy {
    cost: CostModel,
    windows: u64,
    /// The draft layer's record with the oldest request of the latest window.
    record: Option<Record>,
}

/// The guesses that a later window can expect to be offered, in ascending bands of their chance of being kept. Each band
/// holds their number and the sum of their chances.
#[derive(Clone, Copy, Default)]
struct Prospect([(f64, f64); BANDS]);

impl Prospect {
    fn add(&mut self, count: f64, chance: f64) {
        let band = &mut self.0[((chance * BANDS as f64) as usize).min(BANDS - 1)];
        *band = (band.0 + count, band.1 + count * chance);
    }

    /// Each band's number and mean chance, the likeliest first.
    fn bands(&self) -> impl Iterator<Item = (f64, f64)> {
        self.0.iter().rev().filter(|band| band.0 > 1e-3).map(|&(count, chances)| (count, chances / count))
    }
}

impl Policy {
    /// Starts a request from what earlier ones have shown of the draft layer, so that short ones need not each learn it.
    pub(crate) fn introduce(&self, drafter: &mut Drafter) {
        drafter.layer = self.record.as_ref().map_or(drafter.layer, Record::handed_on);
    }

    /// Plans for runs given as their drafter and the most drafts that each can use.
    pub(crate) fn plan(&mut self, runs: &[(&Drafter, usize)], max_rows: usize, max_steps: usize) -> Plan {
        self.windows += 1;
        self.record = Some(runs[0].0.layer);
        let (count, max_drafts) = (runs.len(), max_rows - runs.len());
        let max_steps = max_steps.min(max_drafts.div_ceil(count));
        let (best_steps, speed) = self.best_steps(runs, max_drafts, max_steps);
        let is_hopeless = runs.iter().all(|(drafter, _)| drafter.layer.chance() < HOPELESS);
        let probes = self.windows.is_multiple_of(if is_hopeless { 4 * PROBE_PERIOD } else { PROBE_PERIOD });
        let steps = best_steps.max(probes.into()).min(max_steps);

        let mut offers: Vec<(usize, u32, f64)> = Vec::new();
        for (run, (drafter, most)) in runs.iter().enumerate() {
            offers.extend(drafter.offer().into_iter().take(*most).map(|(guess, chance)| (run, guess, chance)));
        }
        // Chances only fall along a run and the sort is stable, so any prefix holds a prefix of each run.
        offers.sort_by(|a, b| b.2.total_cmp(&a.2));
        offers.truncate(max_drafts);
        // A draft is worth checking if it gives more than its time would at the usual speed.
        let mut tokens = 0.0;
        let profits = [0.0].into_iter().chain(offers.iter().map(|offer| offer.2)).enumerate().map(|(drafts, gain)| {
            tokens += gain;
            tokens - speed * self.cost.cost(Shape { runs: count, drafts: drafts as f64, steps: best_steps })
        });
        let mut drafts = vec![Vec::new(); count];
        for &(run, guess, _) in &offers[..best(profits).0] {
            drafts[run].push(guess);
        }
        Plan { drafts, steps }
    }

    /// The steps with which windows like this one would give most tokens for their cost, and that speed.
    fn best_steps(&self, runs: &[(&Drafter, usize)], max_drafts: usize, max_steps: usize) -> (usize, f64) {
        let (mut all, mut chains) = (Prospect::default(), Vec::new());
        for (drafter, _) in runs {
            match drafter.copying() {
                Some((guesses, chance)) => {
                    (1..=guesses.len()).for_each(|depth| all.add(1.0, chance.powi(depth as i32)))
                }
                None => {
                    let mut certain = Prospect::default();
                    certain.add(1.0, 1.0);
                    chains.push((&drafter.layer, certain));
                }
            }
        }
        best((0..=max_steps).map(|steps| {
            for (record, chain) in chains.iter_mut().filter(|_| steps > 0) {
                for (count, before) in std::mem::take(chain).bands() {
                    record.classes().for_each(|(share, chance)| chain.add(count * share, before * chance));
                }
                chain.bands().for_each(|(count, chance)| all.add(count, chance));
            }
            self.best_speed(&all, Shape { runs: runs.len(), drafts: 0.0, steps }, max_drafts)
        }))
    }

    /// The speed of a window without drafts, once it has been given the best part of a prospect.
    fn best_speed(&self, prospect: &Prospect, mut shape: Shape, max_drafts: usize) -> f64 {
        let (mut tokens, narrow) = (shape.runs as f64, NARROW_ROWS as f64 - shape.runs as f64);
        let mut speed = tokens / self.cost.cost(shape);
        for (count, chance) in prospect.bands() {
            let end = (shape.drafts + count).min(max_drafts as f64);
            // It may be best to stop just before the window becomes wide.
            for drafts in [narrow.clamp(shape.drafts, end), end] {
                if drafts > shape.drafts {
                    (tokens, shape.drafts) = (tokens + chance * (drafts - shape.drafts), drafts);
                    speed = speed.max(tokens / self.cost.cost(shape));
                }
            }
        }
        speed
    }

    /// Takes the time that a window took.
    pub(crate) fn observe(&mut self, shape: Shape, time: Duration) {
        self.cost.observe(shape, time);
    }
}

/// The greatest value, after its place.
fn best(values: impl Iterator<Item = f64>) -> (usize, f64) {
    values.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
}
