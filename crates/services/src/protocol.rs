//! The operations on a store, and how they travel between a guest and the store process.
//!
//! The two share a packet socket. The first packet towards the guest lists the stores, as
//! [`Label`]s. Each packet from the guest is one byte, the number of a server, with a stream socket
//! attached. On that socket the guest sends one [`Operation`] and receives one [`Outcome`], so an
//! instance that is cancelled half way leaves nothing behind for the next.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

/// The most bytes in a key.
pub const MAX_KEY_SIZE: usize = 4 << 10;
/// The most keys in one operation.
pub const MAX_BATCH: usize = 1024;
/// The most bytes of values that one operation writes or reads.
pub const MAX_VALUES_SIZE: usize = 8 << 20;
/// The most bytes in the packet that lists the stores.
pub const MAX_LABELS_SIZE: usize = 32 << 10;
/// How long the store process works on one operation.
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// A message also has the keys, and a few bytes for the length of each key and value.
const MAX_MESSAGE_SIZE: usize = MAX_VALUES_SIZE + MAX_BATCH * (MAX_KEY_SIZE + 16);

/// The SHA-256 of a value. It stands for the value in a compare-and-swap.
pub type Digest = [u8; 32];

pub fn digest(value: &[u8]) -> Digest {
    Sha256::digest(value).into()
}

/// All that a guest's process learns about a store.
#[derive(Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    /// The number of the store's server, or `None` for a store in memory.
    pub server: Option<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum Operation {
    Get(Vec<String>),
    Exists(String),
    Set(Vec<(String, Vec<u8>)>),
    Delete(Vec<String>),
    /// Lists some keys, starting at a cursor. The first cursor is 0.
    Keys(u64),
    Increment(String, i64),
    /// Sets the key if its value has the `expected` digest, or if it has no value and none is
    /// expected.
    Swap {
        key: String,
        expected: Option<Digest>,
        value: Vec<u8>,
    },
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Values(Vec<Option<Vec<u8>>>),
    /// Whether the key exists, or whether the swap took place.
    Bool(bool),
    /// Keys, and the cursor of the next ones if there may be more.
    Keys(Vec<String>, Option<u64>),
    Number(i64),
}

pub type Outcome = Result<Reply, Failure>;

/// Why an operation failed. The guest sees these messages, so none has room for a server's address
/// or for the text of a server's error, which can contain one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    #[error("a key is longer than 4 KiB")]
    KeyTooLong,
    #[error("there are more than {MAX_BATCH} keys in one call")]
    TooManyKeys,
    #[error("the values of one call are larger than 8 MiB")]
    TooLarge,
    #[error("its keys are too many to list in one call")]
    TooManyToList,
    #[error("the value is not a decimal number, or the sum is out of range")]
    NotANumber,
    #[error("the cursor is not one that this store has returned")]
    InvalidCursor,
    #[error("the stores in memory are limited to 64 MiB; delete keys, or use Redis")]
    Full,
    #[error("its server cannot be reached")]
    Unreachable,
    #[error("its server's host name cannot be resolved")]
    UnknownHost,
    #[error("its server did not answer within {} seconds", TIMEOUT.as_secs())]
    TimedOut,
    #[error("its server refuses the user name or password in the runtime configuration")]
    Unauthenticated,
    #[error("its server's certificate is not trusted; name its authority in `ca-file`")]
    Untrusted,
    #[error("its server's address is above this node's ceiling; ask the node's operator")]
    AboveCeiling,
    /// This has only the first word of the server's error, such as `OOM` or `READONLY`.
    #[error("its server answers with the error {0}")]
    Refused(String),
    #[error("too many calls are waiting for its server")]
    Busy,
    #[error("the store process does not answer; restart the task")]
    NoAnswer,
}

impl Reply {
    pub fn into_values(self) -> Option<Vec<Option<Vec<u8>>>> {
        if let Self::Values(values) = self { Some(values) } else { None }
    }

    pub fn into_bool(self) -> Option<bool> {
        if let Self::Bool(answer) = self { Some(answer) } else { None }
    }

    pub fn into_keys(self) -> Option<(Vec<String>, Option<u64>)> {
        if let Self::Keys(keys, cursor) = self { Some((keys, cursor)) } else { None }
    }

    pub fn into_number(self) -> Option<i64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

impl Operation {
    /// Fails if the operation is past a limit.
    pub fn check(&self) -> Result<(), Failure> {
        let (keys, size): (Vec<_>, usize) = match self {
            Self::Get(keys) | Self::Delete(keys) => (keys.iter().collect(), 0),
            Self::Exists(key) | Self::Increment(key, _) => (vec![key], 0),
            Self::Set(entries) => (
                entries.iter().map(|(key, _)| key).collect(),
                entries.iter().map(|(_, value)| value.len()).sum(),
            ),
            Self::Keys(_) => (Vec::new(), 0),
            Self::Swap { key, value, .. } => (vec![key], value.len()),
        };
        if keys.len() > MAX_BATCH {
            Err(Failure::TooManyKeys)
        } else if keys.iter().any(|key| key.len() > MAX_KEY_SIZE) {
            Err(Failure::KeyTooLong)
        } else if size > MAX_VALUES_SIZE {
            Err(Failure::TooLarge)
        } else {
            Ok(())
        }
    }
}

/// Sends the only message in this direction of `stream`.
pub async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Option<()> {
    stream.write_all(&postcard::to_allocvec(message).ok()?).await.ok()?;
    stream.shutdown().await.ok()
}

/// Receives what [`send`] has sent. Returns `None` for a message that is cut short or too large.
pub async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> Option<T> {
    let mut bytes = Vec::new();
    stream.take(MAX_MESSAGE_SIZE as u64).read_to_end(&mut bytes).await.ok()?;
    postcard::from_bytes(&bytes).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_may_reach_each_limit_and_not_pass_it() {
        for (extra, passes) in [(0, true), (1, false)] {
            let expect = |failure| if passes { Ok(()) } else { Err(failure) };
            let key = "k".repeat(MAX_KEY_SIZE + extra);
            assert_eq!(Operation::Exists(key).check(), expect(Failure::KeyTooLong));
            let keys = vec![String::new(); MAX_BATCH + extra];
            assert_eq!(Operation::Delete(keys).check(), expect(Failure::TooManyKeys));
            let half = |extra| ("k".into(), vec![0; MAX_VALUES_SIZE / 2 + extra]);
            assert_eq!(
                Operation::Set(vec![half(0), half(extra)]).check(),
                expect(Failure::TooLarge)
            );
        }
    }
}
