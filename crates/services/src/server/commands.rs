//! Translates each operation into Redis commands. Keys have no prefix, as in Spin, so an application
//! finds the data that it stored there.

use redis::aio::MultiplexedConnection;
use redis::{ErrorKind, RedisError, cmd};

use crate::protocol::{Digest, Failure, MAX_VALUES_SIZE, Operation, Outcome, Reply, digest};

/// How many keys the server is asked to look at for one page of a listing.
const PAGE_SIZE: usize = 512;
const MAX_ERROR_CODE_SIZE: usize = 16;

pub async fn execute(connection: &mut MultiplexedConnection, operation: Operation) -> Outcome {
    Ok(match operation {
        Operation::Get(keys) => {
            let (mut values, mut room) = (Vec::new(), MAX_VALUES_SIZE);
            for key in keys {
                let value = get(connection, &key, room).await?;
                room -= value.as_ref().map_or(0, Vec::len);
                values.push(value);
            }
            Reply::Values(values)
        }
        Operation::Exists(key) => {
            Reply::Bool(cmd("EXISTS").arg(key).query_async(connection).await?)
        }
        // Redis refuses these two commands without a key.
        Operation::Set(entries) if entries.is_empty() => Reply::Done,
        Operation::Delete(keys) if keys.is_empty() => Reply::Done,
        Operation::Set(entries) => {
            cmd("MSET").arg(entries).exec_async(connection).await.map(|()| Reply::Done)?
        }
        Operation::Delete(keys) => {
            cmd("DEL").arg(keys).exec_async(connection).await.map(|()| Reply::Done)?
        }
        Operation::Keys(cursor) => {
            let (next, keys): (u64, Vec<Vec<u8>>) =
                cmd("SCAN").arg(cursor).arg("COUNT").arg(PAGE_SIZE).query_async(connection).await?;
            if keys.iter().map(Vec::len).sum::<usize>() > MAX_VALUES_SIZE {
                return Err(Failure::TooManyToList);
            }
            // Another client may have stored a key that is not text, which no guest could name.
            let keys = keys.into_iter().filter_map(|key| String::from_utf8(key).ok());
            Reply::Keys(keys.collect(), Some(next).filter(|next| *next != 0))
        }
        Operation::Increment(key, delta) => {
            match cmd("INCRBY").arg(key).arg(delta).query_async(connection).await {
                Err(error) if error.code() == Some("ERR") => return Err(Failure::NotANumber),
                sum => Reply::Number(sum?),
            }
        }
        Operation::Swap { key, expected, value } => {
            Reply::Bool(swap(connection, &key, expected, &value).await?)
        }
    })
}

/// Reads a value of at most `room` bytes. A plain `GET` would load a larger one whole.
async fn get(
    connection: &mut MultiplexedConnection,
    key: &str,
    room: usize,
) -> Result<Option<Vec<u8>>, Failure> {
    let start: Vec<u8> = cmd("GETRANGE").arg(key).arg(0).arg(room).query_async(connection).await?;
    // `GETRANGE` does not tell an empty value from a missing one.
    let value = match start.is_empty() {
        true => cmd("GET").arg(key).query_async(connection).await?,
        false => Some(start),
    };
    match value {
        Some(value) if value.len() > room => Err(Failure::TooLarge),
        value => Ok(value),
    }
}

async fn swap(
    connection: &mut MultiplexedConnection,
    key: &str,
    expected: Option<Digest>,
    value: &[u8],
) -> Result<bool, Failure> {
    cmd("WATCH").arg(key).exec_async(connection).await?;
    if get(connection, key, MAX_VALUES_SIZE).await?.as_deref().map(digest) != expected {
        cmd("UNWATCH").exec_async(connection).await?;
        return Ok(false);
    }
    // The transaction answers with nil if the key has changed since `WATCH`.
    let done: Option<redis::Value> =
        redis::pipe().atomic().cmd("SET").arg(key).arg(value).query_async(connection).await?;
    Ok(done.is_some())
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        let is_word = |code: &str| {
            code.len() <= MAX_ERROR_CODE_SIZE && code.bytes().all(|byte| byte.is_ascii_uppercase())
        };
        match (error.kind(), error.code()) {
            (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS")) => {
                Self::Unauthenticated
            }
            (_, Some(code)) => Self::Refused(if is_word(code) { code } else { "ERR" }.into()),
            // The client keeps only the text of a TLS error.
            _ if error.to_string().contains("invalid peer certificate") => Self::Untrusted,
            _ => Self::Unreachable,
        }
    }
}
