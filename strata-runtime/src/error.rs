//! Why an engine could not be loaded, or a request could not be served.

use strata_model::ChatError;

use crate::runner::RunnerError;

/// An error of the engine. Those for which [`Error::is_bad_request`] holds are the caller's to mend.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The prompt leaves no room for a reply.
    #[error("the prompt has {prompt} tokens, which leaves no room in a context of {context}")]
    ContextOverflow {
        /// The prompt's length.
        prompt: usize,
        /// The most tokens that prompt and reply may have together.
        context: usize,
    },
    /// A tool's schema, or the answer's schema, choices or regular expression, cannot be enforced.
    #[error("the schema cannot be enforced: {0}")]
    Schema(String),
    /// A setting is out of range, or does not fit the rest of the request.
    #[error("{0}")]
    Invalid(String),
    /// One of the [`EngineOptions`](crate::EngineOptions) is out of range.
    #[error("{name} is {value}, but must be from {least} to {most}")]
    OptionOutOfRange {
        /// The field's name.
        name: &'static str,
        /// Its value.
        value: usize,
        /// The least that it may be.
        least: usize,
        /// The most that it may be.
        most: usize,
    },
    /// The folder for the prefix cache cannot be used.
    #[error("cannot keep conversations in {}: {cause}", path.display())]
    CacheFolder {
        /// The folder.
        path: std::path::PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// The prefix cache has a folder, but too little RAM to use it.
    #[error("to keep conversations on disk, the prefix cache needs at least {} MiB of RAM", least >> 20)]
    CacheRamTooSmall {
        /// The least that it needs, in bytes.
        least: usize,
    },
    /// The chat has a picture, which the model cannot read.
    #[error("this model has no vision tower, so it takes no pictures")]
    NoVisionTower,
    /// The input is a chat, which the model cannot read.
    #[error("this model has no chat template, so it takes only raw text")]
    NoChatTemplate,
    /// The conversation could not be rendered.
    #[error(transparent)]
    Chat(#[from] ChatError),
    /// Too many requests are waiting.
    #[error("the queue is full, with {limit} requests waiting: try again later")]
    QueueFull {
        /// The most requests that may wait.
        limit: usize,
    },
    /// A request did not fit although it had the device to itself.
    #[error("the device has no memory left for {tokens} tokens: close other programs that use it")]
    OutOfMemory {
        /// The tokens that it needed room for.
        tokens: usize,
    },
    /// The model's files could not be read.
    #[error(transparent)]
    Model(#[from] strata_model::Error),
    /// The model could not be loaded or run.
    #[error(transparent)]
    Runner(#[from] RunnerError),
    /// The device failed or the engine was dropped. It serves no further requests.
    #[error("the engine has stopped: {0}")]
    Stopped(String),
}

impl Error {
    /// Whether the request itself is at fault, so that sending it again would not help.
    pub fn is_bad_request(&self) -> bool {
        matches!(
            self,
            Self::ContextOverflow { .. }
                | Self::Runner(RunnerError::TokenOutOfRange { .. })
                | Self::Schema(_)
                | Self::Invalid(_)
                | Self::NoVisionTower
                | Self::NoChatTemplate
                | Self::Chat(_)
        )
    }
}

/// The result of the engine's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::Invalid(message.into())
}
