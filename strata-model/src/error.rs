//! Why a model could not be opened, or its text not be handled.

use std::io;
use std::path::{Path, PathBuf};

/// A model's files are missing, damaged or beyond what is supported.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
    /// The contents cannot be used. The message names the cause and the way out.
    #[error("{0}")]
    Invalid(String),
}

/// The result of reading a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    /// Names the file that the error is about.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(format!("{}: {message}", path.display())),
            io => io,
        }
    }
}

/// Why a tokenizer or template could not be loaded, or a chat not be turned into a prompt.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ChatError {
    /// The model's tokenizer is missing, damaged or of an unsupported kind.
    #[error("the model's tokenizer cannot be used: {0}")]
    Tokenizer(String),
    /// The model's template does not compile or run.
    #[error("the model's chat template failed: {0}")]
    Template(String),
    /// The chat is not one that the model can be given.
    #[error("{0}")]
    Refused(String),
}

/// Makes an [`Error::Invalid`] from a format string.
macro_rules! invalid {
    ($($message:tt)+) => { $crate::Error::Invalid(format!($($message)+)) };
}

/// Returns an [`Error::Invalid`] unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid};
