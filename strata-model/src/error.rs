//! Why a model could not be opened, or its text not be handled.

use std::io;
use std::path::{Path, PathBuf};

/// A model's files are missing, damaged or beyond what is supported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
    /// The contents are damaged or incomplete, or do not belong together. The message names the cause and the way out.
    #[error("{0}")]
    Invalid(String),
    /// The file may be sound, but needs an architecture, a storage type, a tensor or a key that is not supported.
    #[error("{0}")]
    Unsupported(String),
    /// A pack is damaged or of another version. Making it again from its model mends that.
    #[error("{0}; make the pack again")]
    BadPack(String),
    /// The model's n-gram table is in a file of its own, and not exactly one that fits was found.
    #[error("{} does not hold its n-gram table, and {}", model.display(), tables_found(candidates))]
    NoNgramTable {
        /// The model's file.
        model: PathBuf,
        /// The tables that fit: none, or several.
        candidates: Vec<PathBuf>,
    },
    /// A file was written to after the model was opened, so what is read from it is no longer that model.
    #[error("{} was changed while it was in use; open the model again", path.display())]
    Changed {
        /// The file.
        path: PathBuf,
    },
    /// An output would have taken the place of something that must stay.
    #[error("{} is {what}, so it is left as it is; name another file to write", path.display())]
    WouldReplace {
        /// Where the output was to go.
        path: PathBuf,
        /// What is there.
        what: &'static str,
    },
}

fn tables_found(candidates: &[PathBuf]) -> String {
    match candidates {
        [] => "none of its own lies beside it; download its ple-*.gguf into the same folder".to_owned(),
        several => format!("several fit ({}); name one", list(several)),
    }
}

/// Paths for a message.
pub(crate) fn list(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
}

/// The result of reading a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    /// Names the file that the error is about.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        self.reworded(|message| format!("{}: {message}", path.display()))
    }

    /// Changes the message, and keeps the kind.
    pub(crate) fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Invalid(message) => Self::Invalid(reword(message)),
            Self::Unsupported(message) => Self::Unsupported(reword(message)),
            Self::BadPack(message) => Self::BadPack(reword(message)),
            with_path => with_path,
        }
    }
}

/// Why a tokenizer or template could not be loaded, or a chat not be turned into a prompt.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ChatError {
    /// The model's tokenizer is missing, damaged or of an unsupported kind.
    #[error("the model's tokenizer cannot be used: {0}")]
    Tokenizer(String),
    /// The template does not compile or run.
    #[error("the chat template failed: {0}")]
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

/// Makes an [`Error::Unsupported`] from a format string.
macro_rules! unsupported {
    ($($message:tt)+) => { $crate::Error::Unsupported(format!($($message)+)) };
}

/// Returns an [`Error::Unsupported`] unless a condition holds.
macro_rules! support {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::unsupported!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid, support, unsupported};
