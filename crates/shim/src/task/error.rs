//! The errors that containerd's clients distinguish by their status code.

use std::fmt;

/// An error that the service reports with the ttrpc status of the same name.
#[derive(Debug)]
pub enum TaskError {
    NotFound(String),
    AlreadyExists(String),
    FailedPrecondition(&'static str),
}

impl fmt::Display for TaskError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound(message) | Self::AlreadyExists(message) => f.write_str(message),
            Self::FailedPrecondition(message) => f.write_str(message),
        }
    }
}

impl std::error::Error for TaskError {}
