//! How a sequence's tokens are chosen, and what is reported of each choice.

use super::error::{Result, check_tokens, require};

/// The most entries in [`Sampling::logit_bias`].
pub const MAX_LOGIT_BIAS: usize = 1024;

/// How a sequence's tokens are chosen. The default takes the most likely one.
///
/// Penalties count the tokens generated so far, so they must stay the same throughout a sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Zero always takes the most likely token.
    pub temperature: f32,
    /// Keeps this many of the most likely tokens. Zero keeps all.
    pub top_k: u32,
    /// Keeps the most likely tokens up to this total probability.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the best one.
    pub min_p: f32,
    /// Subtracted from the logit of every token already generated.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time it was generated.
    pub frequency_penalty: f32,
    /// Divides the positive logits of generated tokens and multiplies the negative ones.
    pub repetition_penalty: f32,
    /// With a token's id and its place in the sequence, decides its noise.
    pub seed: u64,
    /// Added to the logits of these distinct tokens. Negative infinity forbids one.
    pub logit_bias: Vec<(u32, f32)>,
    /// Reports each token's log probability, with this many alternatives (20 at most).
    pub top_logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            seed: 0,
            logit_bias: Vec::new(),
            top_logprobs: None,
        }
    }
}

impl Sampling {
    /// Refuses what could make the sampler reach outside its row, or choose no token of the vocabulary.
    pub(super) fn check(&self, vocabulary: usize) -> Result<()> {
        let Self { temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty, .. } = *self;
        let settings = [temperature, top_p, min_p, presence_penalty, frequency_penalty, repetition_penalty];
        require(settings.iter().all(|setting| setting.is_finite()), "sampling settings must be finite")?;
        require(self.logit_bias.len() <= MAX_LOGIT_BIAS, "a logit bias holds at most 1,024 tokens")?;
        require(self.logit_bias.iter().all(|(_, bias)| !bias.is_nan()), "a logit bias must be a number")?;
        check_tokens(self.logit_bias.iter().map(|&(token, _)| token), vocabulary)
    }

    pub(super) fn has_penalties(&self) -> bool {
        (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0.0, 0.0, 1.0)
    }
}

/// Natural logarithms of probabilities, after penalties, bias and mask but before temperature.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logprobs {
    /// The sampled token's.
    pub chosen: f32,
    /// The most likely tokens with theirs, best first.
    pub alternatives: Vec<(u32, f32)>,
}
