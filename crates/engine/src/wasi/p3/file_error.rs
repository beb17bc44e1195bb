//! Converts between the gate's file errors, which are those of WASI 0.2, and those of WASI 0.3.

use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode as GateError;
use wasmtime_wasi::p3::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::p3::filesystem::{FilesystemError, FilesystemResult};

use crate::gate::Outcome;

/// Returns the WASI 0.3 error with the same meaning as `error`.
pub(super) fn error_code(error: GateError) -> ErrorCode {
    macro_rules! same_names {
        ($($name:ident)*) => {
            match error {
                $(GateError::$name => ErrorCode::$name,)*
                GateError::WouldBlock => ErrorCode::Io,
            }
        };
    }
    same_names! {
        Access Already BadDescriptor Busy Deadlock Quota Exist FileTooLarge IllegalByteSequence
        InProgress Interrupted Invalid Io IsDirectory Loop TooManyLinks MessageSize NameTooLong
        NoDevice NoEntry NoLock InsufficientMemory InsufficientSpace NotDirectory NotEmpty
        NotRecoverable Unsupported NoTty NoSuchDevice Overflow NotPermitted Pipe ReadOnly
        InvalidSeek TextFileBusy CrossDevice
    }
}

/// Does the same as [`error_code`], for a function that can also trap.
pub(super) fn from_gate(error: GateError) -> FilesystemError {
    error_code(error).into()
}

/// Classifies the result of Wasmtime's implementation for the gate.
pub(super) fn outcome<T>(result: &FilesystemResult<T>) -> Outcome {
    match result.as_ref().map_err(FilesystemError::downcast_ref) {
        Ok(_) => Outcome::Succeeded,
        Err(Some(ErrorCode::Access)) => Outcome::AccessDenied,
        Err(Some(ErrorCode::Io)) => Outcome::IoError,
        Err(_) => Outcome::OtherError,
    }
}

/// Converts `result` to the value that the guest gets, or to a trap.
pub(super) fn to_guest_result<T>(
    result: FilesystemResult<T>,
) -> wasmtime::Result<(Result<T, ErrorCode>,)> {
    Ok((match result {
        Ok(value) => Ok(value),
        Err(error) => Err(error.downcast()?),
    },))
}
