//! The library's one error type.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Everything that can go wrong. Each message names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    #[error("{name} {problem}")]
    Setting {
        /// The setting's name in snake case.
        name: &'static str,
        /// The rest of a sentence that starts with the name.
        problem: String,
    },
    /// The prompt does not fit the model's window.
    #[error(
        "the prompt has {tokens} tokens but the model's window holds {window}; \
         shorten it, or keep its end with --truncate-prompt"
    )]
    PromptTooLong {
        /// The prompt's length.
        tokens: usize,
        /// The most that the model takes.
        window: usize,
    },
    /// A prompt, text or record cannot be used.
    #[error("{0}")]
    Input(String),
    /// A file is damaged, or holds something that is not supported.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The operating system refused to read or write a file.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or folder at fault.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// A model could not be fetched from the hub.
    #[error("cannot get the model {model}: {problem}")]
    Hub {
        /// The model's hub id.
        model: String,
        /// What went wrong.
        problem: String,
    },
    /// The model's output is not a finite number.
    #[error("the model produced NaN or infinite logits; its weights are probably damaged")]
    NotANumber,
    /// The settings left no token to pick.
    #[error("every token is banned at this step; loosen the bans or the constraint")]
    NoTokenLeft,
    /// The device is missing, lacks a feature, or ran out of memory.
    #[error("{0}")]
    Device(String),
}

impl Error {
    pub(crate) fn setting(name: &'static str, problem: impl Display) -> Self {
        let problem = problem.to_string();
        Self::Setting { name, problem }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        let (path, problem) = (path.to_owned(), problem.to_string());
        Self::File { path, problem }
    }

    /// For `map_err`: attaches the path to an I/O error.
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}
