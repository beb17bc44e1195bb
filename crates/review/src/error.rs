//! The error type of this crate, and a helper that adds the action and the path to an I/O error.

use std::io;
use std::path::Path;

use wasmlsm_policy::printable;

/// The result of an operation on a review.
pub type Result<T> = std::result::Result<T, Error>;

/// The reason why an operation on a review failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operation cannot be done. The message names the cause and the remedy.
    #[error("{0}")]
    Refused(String),
    /// A system call failed.
    #[error("cannot {action} {path}: {error}")]
    Os {
        /// The action that failed, such as `open`.
        action: &'static str,
        /// The path that the action was applied to, escaped for display.
        path: String,
        /// The underlying error.
        error: io::Error,
    },
    /// The mount table could not be read.
    #[error(transparent)]
    Mounts(#[from] wasmlsm_confine::Error),
}

/// Formats an untrusted path, with every character escaped that a terminal would interpret.
pub(crate) fn display_path(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

pub(crate) trait IoContext<T> {
    /// Turns the error into one that reads "cannot ACTION PATH: ERROR".
    fn io_context(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for std::result::Result<T, E> {
    fn io_context(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let mut error: io::Error = error.into();
            if error.kind() == io::ErrorKind::InvalidFilename {
                let limit = wasmlsm_longpath::MAX_PATH;
                let cause =
                    format!("a path in it is longer than the {limit} bytes that a review can hold");
                error = io::Error::new(error.kind(), cause);
            }
            Error::Os { action, path: display_path(path), error }
        })
    }
}
