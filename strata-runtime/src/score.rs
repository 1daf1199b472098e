//! Reads given text through the model and measures how well it predicts it.

use strata_kernels::ops::ROW_TILE;

use crate::error::invalid;
use crate::runner::{Run, Runner, RunnerError, Sampling, check_tokens};
use crate::{Error, Result, TokenLogprobs};

/// Which of the two arithmetics reads the text, and how many tokens at a time. The count changes no bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// As a prompt, in chunks of at most this many tokens.
    Chunks(usize),
    /// As generated rows, in windows of 1 to 8.
    Windows(usize),
}

/// How well a text was predicted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// The tokens that were predicted: all but the first.
    pub tokens: usize,
    /// The exponential of their mean negative log probability.
    pub perplexity: f64,
}

/// Scores `tokens`, and gives `each` the logits that follow every one of them, in order.
pub fn score(runner: &mut Runner, tokens: &[u32], pass: Pass, mut each: impl FnMut(&[f32])) -> Result<Score> {
    let (context, vocabulary) = (runner.info().context, runner.info().vocabulary);
    if tokens.len() < 2 {
        return Err(invalid("scoring needs at least two tokens"));
    }
    if tokens.len() > context {
        return Err(Error::ContextOverflow { prompt: tokens.len(), context });
    }
    check_tokens(tokens.iter().copied(), vocabulary)?;

    let (mut targets, mut loss) = (tokens[1..].iter(), 0.0);
    let mut take = |logits: &[f32]| {
        loss += targets.next().map_or(0.0, |&target| surprise(logits, target));
        each(logits);
    };
    let mut sequence = runner.open()?.ok_or(RunnerError::NoSequenceMemory)?;
    match pass {
        Pass::Chunks(size @ 1..) => {
            for chunk in tokens.chunks(size) {
                let end = sequence.len() + chunk.len();
                runner.read_logits(&mut sequence, tokens, end, &[], &mut take)?;
            }
        }
        Pass::Windows(rows) if (1..=ROW_TILE as usize).contains(&rows) => {
            let (sampling, mut logits) = (Sampling::default(), Vec::new());
            for tokens in tokens.chunks(rows) {
                let run = Run { sequence: &mut sequence, tokens, sampling: &sampling, masks: &[], keep_all: true };
                runner.generate(&mut [run], 0, Some(&mut logits))?;
                logits.chunks(vocabulary).for_each(&mut take);
            }
        }
        Pass::Chunks(_) => return Err(invalid("a chunk holds at least one token")),
        Pass::Windows(_) => return Err(invalid(format!("a window holds 1 to {ROW_TILE} rows of one sequence"))),
    }
    let predicted = tokens.len() - 1;
    Ok(Score { tokens: predicted, perplexity: (loss / predicted as f64).exp() })
}

/// The log probability of `token` after a row of `logits`, and this many of the likeliest tokens.
pub(crate) fn token_logprobs(logits: &[f32], token: u32, alternatives: usize) -> TokenLogprobs {
    let logprob = -surprise(logits, token) as f32;
    let mut top: Vec<(u32, f32)> = Vec::new();
    for (id, &logit) in (0..).zip(logits) {
        if top.len() < alternatives || top.last().is_some_and(|&(_, least)| logit > least) {
            top.insert(top.partition_point(|&(_, other)| other >= logit), (id, logit));
            top.truncate(alternatives);
        }
    }
    top.iter_mut().for_each(|(_, logit)| *logit = *logit - logits[token as usize] + logprob);
    TokenLogprobs { token, logprob, top, reasoning: false }
}

/// The negative log probability of `target`.
fn surprise(logits: &[f32], target: u32) -> f64 {
    log_total(logits) - f64::from(logits[target as usize])
}

/// What turns logits into log probabilities when it is subtracted.
fn log_total(logits: &[f32]) -> f64 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    logits.iter().map(|&logit| f64::from((logit - top).exp())).sum::<f64>().ln() + f64::from(top)
}

/// How closely rows of logits follow those of a reference.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Agreement {
    rows: usize,
    divergence: f64,
    same_best: usize,
}

impl Agreement {
    /// Adds one row of each, of the same length.
    pub fn add(&mut self, reference: &[f32], actual: &[f32]) {
        let (reference_total, actual_total) = (log_total(reference), log_total(actual));
        let term = |(&p, &q): (&f32, &f32)| {
            let (p, q) = (f64::from(p) - reference_total, f64::from(q) - actual_total);
            if p == f64::NEG_INFINITY { 0.0 } else { p.exp() * (p - q) }
        };
        let best = |logits: &[f32]| (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        self.rows += 1;
        self.divergence += reference.iter().zip(actual).map(term).sum::<f64>();
        self.same_best += usize::from(best(reference) == best(actual));
    }

    /// The mean Kullback-Leibler divergence from the reference's distributions, in nats.
    pub fn kl_divergence(&self) -> f64 {
        self.divergence / self.rows as f64
    }

    /// The share of rows in which both find the same token likeliest.
    pub fn top_1(&self) -> f64 {
        self.same_best as f64 / self.rows as f64
    }
}

#[cfg(test)]
mod tests {
    use super::Agreement;

    #[test]
    fn agreement_is_measured_from_the_reference() {
        let mut agreement = Agreement::default();
        agreement.add(&[0.0, 3_f32.ln(), f32::NEG_INFINITY], &[7.0 + 2_f32.ln(), 7.0, 7.0]);
        agreement.add(&[1.0, 2.0, 0.0], &[11.0, 12.0, 10.0]);
        let first = 0.25 * 0.5_f64.ln() + 0.75 * 3_f64.ln();
        assert!((agreement.kl_divergence() - first / 2.0).abs() < 1e-6, "{agreement:?}");
        assert_eq!(agreement.top_1(), 0.5);
    }
}
