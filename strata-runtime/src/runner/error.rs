//! Why a model could not be loaded onto a device, or a window could not be run.

use super::expert_cache::trace::TraceError;
use super::size::Size;

/// An error of the [`Runner`](crate::Runner).
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
#[non_exhaustive]
pub enum RunnerError {
    #[error(transparent)]
    Device(#[from] strata_kernels::Error),
    #[error(transparent)]
    Model(#[from] strata_model::Error),
    #[error(transparent)]
    Trace(#[from] TraceError),
    #[error("this model cannot be run: {0}")]
    Unsupported(String),
    #[error(
        "the model needs at least {} of GPU memory, and {} is available",
        Size(*needed),
        Size(*available)
    )]
    TooLittleMemory { needed: usize, available: usize },
    #[error(
        "the model needs {} of RAM, and {} is available. Only a pack can run from disk",
        Size(*needed),
        Size(*available)
    )]
    TooLittleRam { needed: usize, available: usize },
    #[error("the model cannot be split in this way: {0}")]
    BadSplit(String),
    /// What went wrong on one device of a split.
    #[error("on {device}: {cause}")]
    OnDevice { device: String, cause: Box<RunnerError> },
    #[error("a context of {context} tokens is more than {limit} allows, which is {most}")]
    ContextTooLong { context: usize, most: usize, limit: &'static str },
    #[error("{tokens} tokens do not fit in the context of {context}")]
    ContextOverflow { tokens: usize, context: usize },
    #[error("token id {token} is out of range: this model's ids are below {vocabulary}")]
    TokenOutOfRange { token: u32, vocabulary: usize },
    #[error("no memory is left for sequences: drop or park another one first")]
    NoSequenceMemory,
    #[error("this model has no vision tower")]
    NoVisionTower,
    /// It spoils that sequence, and no other.
    #[error("the model's logits after {tokens} tokens are not finite numbers. Its file may be damaged")]
    NotFinite { tokens: usize },
    /// It spoils the window's sequences, but the runner can go on.
    #[error("{0}. Try again; if it recurs, free some RAM or use fewer threads")]
    Interrupted(String),
    /// The caller broke a rule of the method that it called.
    #[error("{0}")]
    Misuse(&'static str),
}

impl RunnerError {
    /// Names the device that it came from, if that is one of several and not the model's files.
    pub(super) fn on(self, device: Option<String>) -> Self {
        match device {
            Some(device) if !matches!(self, Self::Model(_)) => Self::OnDevice { device, cause: self.into() },
            _ => self,
        }
    }
}

pub(super) type Result<T, E = RunnerError> = std::result::Result<T, E>;

pub(super) fn require(holds: bool, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(RunnerError::Misuse(rule)) }
}

pub(crate) fn check_tokens(tokens: impl IntoIterator<Item = u32>, vocabulary: usize) -> Result<()> {
    match tokens.into_iter().find(|&token| token as usize >= vocabulary) {
        Some(token) => Err(RunnerError::TokenOutOfRange { token, vocabulary }),
        None => Ok(()),
    }
}
