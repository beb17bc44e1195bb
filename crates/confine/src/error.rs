//! Why a task cannot be confined.

use std::io;
use std::path::Path;

use wasmlsm_policy::printable;

/// An error of this crate.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot be met as it stands.
    #[error("{item}: {cause}; {remedy}")]
    Refused {
        /// The rule, volume or file.
        item: String,
        /// What is wrong with it.
        cause: String,
        /// What to do about it.
        remedy: String,
    },
    /// The kernel failed a call.
    #[error("cannot {action}: {error}")]
    Os {
        /// What was tried, and on what.
        action: String,
        /// The answer.
        error: io::Error,
    },
}

/// A result of this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn refused(
        item: impl Into<String>,
        cause: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::Refused { item: item.into(), cause: cause.into(), remedy: remedy.into() }
    }
}

/// Says what a failed call was for.
pub(crate) trait Doing<T>: Sized {
    fn doing(self, action: &str) -> Result<T>;
    fn doing_to(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: &str) -> Result<T> {
        self.map_err(|error| Error::Os { action: action.into(), error: error.into() })
    }

    fn doing_to(self, action: &str, path: &Path) -> Result<T> {
        self.or_else(|error| Err(error).doing(&format!("{action} {}", show(path))))
    }
}

/// A path that an image may have chosen, fit for a message.
pub(crate) fn show(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// The result of a raw system call.
pub(crate) fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
