//! What can go wrong with a review.

use std::io;
use std::path::Path;

use wasmlsm_policy::printable;

/// The result of work on a review.
pub type Result<T> = std::result::Result<T, Error>;

/// Why it failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A cause and its remedy.
    #[error("{0}")]
    Refused(String),
    /// A system call failed.
    #[error("cannot {action} {path}: {error}")]
    Os {
        /// What was being done.
        action: &'static str,
        /// To what.
        path: String,
        /// What the kernel said.
        error: io::Error,
    },
    /// The mount table could not be read.
    #[error(transparent)]
    Mounts(#[from] wasmlsm_confine::Error),
}

pub(crate) fn show(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let mut error: io::Error = error.into();
            if error.kind() == io::ErrorKind::InvalidFilename {
                let limit = wasmlsm_longpath::MAX_PATH;
                let cause =
                    format!("a path in it is longer than the {limit} bytes that a review can hold");
                error = io::Error::new(error.kind(), cause);
            }
            Error::Os { action, path: show(path), error }
        })
    }
}
