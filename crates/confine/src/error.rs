//! The errors that prevent a task from being confined.

use std::io;
use std::path::Path;

use wasmlsm_policy::printable;

/// The reason why an operation of this crate failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The policy or the container is set up in a way that cannot be enforced.
    #[error("{item}: {cause}; {remedy}")]
    Refused {
        /// The rule, volume or file that the error is about.
        item: String,
        /// What is wrong with the item.
        cause: String,
        /// What the user can do about it.
        remedy: String,
    },
    /// A system call failed.
    #[error("cannot {action}: {error}")]
    Os {
        /// The operation that failed, worded to follow "cannot".
        action: String,
        /// The error that the operating system returned.
        error: io::Error,
    },
}

/// A result whose error is this crate's [`Error`].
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

/// Turns an I/O error into an [`Error::Os`] that names the failed operation.
pub(crate) trait Context<T>: Sized {
    fn context(self, action: &str) -> Result<T>;
    fn path_context(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: &str) -> Result<T> {
        self.map_err(|error| Error::Os { action: action.into(), error: error.into() })
    }

    fn path_context(self, action: &str, path: &Path) -> Result<T> {
        self.or_else(|error| Err(error).context(&format!("{action} {}", display_path(path))))
    }
}

/// Formats a path for a message. An image can choose the path, so control characters are escaped.
pub(crate) fn display_path(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// Converts the return value of a raw system call, reading `errno` if the call failed.
pub(crate) fn syscall_result(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
