//! Reads given text through the model and measures how well it predicts it.

use strata_kernels::ops::ROW_TILE;

use crate::error::invalid;
use crate::runner::{Run, Runner, RunnerError, Sampling, check_tokens};
use crate::{Error, Result};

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

/// The negative log probability of `target`.
fn surprise(logits: &[f32], target: u32) -> f64 {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|&logit| f64::from((logit - top).exp())).sum();
    total.ln() + f64::from(top - logits[target as usize])
}
