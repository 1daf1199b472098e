//! Measures one case on each device, after checking that the devices agree on its logits.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use strata_model::Model;
use strata_runtime::bench::{self, Measurement, Plan};
use strata_runtime::runner::{Peaks, Run, Sampling};
use strata_runtime::{Runner, RunnerOptions};

use crate::cases::Case;
use crate::interfaces;
use crate::report::{Figure, Row};

/// The room in the context beyond the large size.
const ROOM: usize = 512;
/// The rows that are checked as a prompt, and then as a window.
const CHECKED_ROWS: usize = 8;
/// The largest relative error of the median row. Two devices round their activations to 8 bits in different places.
const TOLERANCE: f32 = 0.1;

/// A device, as `--device` names it.
pub struct Target {
    pub name: String,
    pub peaks: Peaks,
}

/// The settings that all cases share.
pub struct Bench<'a> {
    pub targets: &'a [Target],
    pub strata: &'a Path,
    pub patience: Duration,
}

impl Bench<'_> {
    /// Gives `report` each row as it is measured on the model at `path`.
    pub fn run(&self, case: Case, path: &Path, mut report: impl FnMut(Row)) -> Result<()> {
        let (model, mut expected) = (Model::open(path)?, None);
        for target in self.targets {
            let sizes = case.sizes(target.name != "cpu");
            let device = target.name.parse().map_err(anyhow::Error::msg)?;
            let options = RunnerOptions { device, max_context: Some(sizes[1] + ROOM), ..RunnerOptions::default() };
            let mut runner = Runner::load(&model, &options, &|_, _| {})?;
            let logits = logits(&mut runner)?;
            compare(&logits, expected.get_or_insert_with(|| logits.clone())).context(target.name.clone())?;
            if case == Case::Interfaces {
                interfaces::run(runner, &options, (self.strata, path), target, sizes, &mut report)?;
                continue;
            }
            let (prompts, depths, patience) = (sizes.into(), sizes.into(), self.patience);
            let plan = Plan { prompts, depths, rows: vec![1], streams: vec![], patience, ..Plan::for_runner(&runner) };
            let mut row = Row { case: case.name(), device: target.name.clone(), ..Row::default() };
            bench::run(&mut runner, &plan, &target.peaks, |measurement| match *measurement {
                Measurement::Prompt { tokens, tokens_per_second, share, .. } => {
                    row.prompts.push(Figure { size: tokens, tokens_per_second, share });
                }
                Measurement::Window { depth, sampled: false, milliseconds, share, .. } => {
                    row.decoding.push(Figure { size: depth, tokens_per_second: 1e3 / milliseconds, share });
                }
                _ => {}
            })?;
            report(row);
        }
        Ok(())
    }
}

/// Rows of logits from both arithmetics: a prompt's, and then a window's.
fn logits(runner: &mut Runner) -> Result<Vec<Vec<f32>>> {
    let tokens: Vec<u32> = (1000..).take(2 * CHECKED_ROWS).collect();
    let (mut sequence, mut rows, mut window) = (runner.open()?.context("no memory for a sequence")?, vec![], vec![]);
    runner.read_logits(&mut sequence, &tokens, CHECKED_ROWS, &[], |row| rows.push(row.to_vec()))?;
    let (tokens, sampling) = (&tokens[CHECKED_ROWS..], &Sampling::default());
    let run = Run { sequence: &mut sequence, tokens, sampling, masks: &[], keep_all: true };
    runner.generate(&mut [run], 0, Some(&mut window))?;
    rows.extend(window.chunks(runner.info().vocabulary).map(<[f32]>::to_vec));
    Ok(rows)
}

fn compare(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Result<()> {
    let error = |(actual, expected): (&Vec<f32>, &Vec<f32>)| {
        let difference: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
        (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
    };
    let mut errors: Vec<_> = actual.iter().zip(expected).map(error).collect();
    ensure!(errors.iter().all(|error| error.is_finite()), "the logits are zero or not finite");
    for (errors, kind) in errors.chunks_mut(CHECKED_ROWS).zip(["prompt", "window"]) {
        errors.sort_by(f32::total_cmp);
        let median = errors[errors.len() / 2];
        ensure!(median <= TOLERANCE, "a {kind}'s logits differ from the first device's by {median:.3}");
    }
    Ok(())
}
