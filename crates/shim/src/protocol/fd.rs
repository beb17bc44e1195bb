//! Lets a descriptor be a field of a message.
//!
//! The kernel passes descriptors as a list beside the bytes of a message, so a [`PassedFd`] is
//! serialized as its index in that list. serde cannot hand a field any context, which is why the
//! list is thread-local for the duration of [`encode`] or [`decode`].

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

thread_local! {
    static ATTACHED: RefCell<Vec<Option<OwnedFd>>> = const { RefCell::new(Vec::new()) };
}

/// A descriptor in a message.
pub struct PassedFd(pub OwnedFd);

impl PassedFd {
    /// Passes a copy of a descriptor that the sender keeps.
    pub fn duplicate(fd: impl AsFd) -> io::Result<Self> {
        fd.as_fd().try_clone_to_owned().map(Self)
    }
}

impl Serialize for PassedFd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let copy = self.0.try_clone().map_err(ser::Error::custom)?;
        ATTACHED.with_borrow_mut(|attached| {
            attached.push(Some(copy));
            (attached.len() - 1).serialize(serializer)
        })
    }
}

impl<'de> Deserialize<'de> for PassedFd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(deserializer)?;
        let fd = ATTACHED.with_borrow_mut(|attached| attached.get_mut(index)?.take());
        fd.map(Self).ok_or_else(|| de::Error::custom("a descriptor of the message has not arrived"))
    }
}

/// Returns the bytes of `message`, and the descriptors that must be sent with them.
pub fn encode(message: &impl Serialize) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
    let body = rmp_serde::to_vec(message);
    let fds = ATTACHED.take().into_iter().flatten().collect();
    Ok((body?, fds))
}

/// Reverses [`encode`]. Fails unless each of `fds` belongs to exactly one field of the message.
pub fn decode<T: DeserializeOwned>(body: &[u8], fds: Vec<OwnedFd>) -> Result<T> {
    ATTACHED.set(fds.into_iter().map(Some).collect());
    let message = rmp_serde::from_slice(body);
    let is_any_left = ATTACHED.take().iter().any(Option::is_some);
    let message = message?;
    ensure!(!is_any_left, "a message has arrived with a descriptor that it has no field for");
    Ok(message)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{Seek, Write};

    use super::*;

    fn file_with(text: &str) -> PassedFd {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        file.rewind().unwrap();
        PassedFd(file.into())
    }

    #[test]
    fn each_descriptor_arrives_in_its_own_field() {
        type Message = (Vec<PassedFd>, Option<PassedFd>, PassedFd);
        let sent: Message = (vec![file_with("a"), file_with("b")], None, file_with("c"));
        let (body, fds) = encode(&sent).unwrap();
        let (list, absent, last): Message = decode(&body, fds).unwrap();
        let text = |fd: PassedFd| io::read_to_string(File::from(fd.0)).unwrap();
        assert_eq!(Vec::from_iter(list.into_iter().map(text)), ["a", "b"]);
        assert!(absent.is_none());
        assert_eq!(text(last), "c");
    }

    #[test]
    fn a_missing_or_surplus_descriptor_is_an_error() {
        let (body, _) = encode(&[file_with(""), file_with("")]).unwrap();
        for (count, is_accepted) in [(1, false), (2, true), (3, false)] {
            let fds = (0..count).map(|_| file_with("").0).collect();
            assert_eq!(decode::<[PassedFd; 2]>(&body, fds).is_ok(), is_accepted, "{count}");
        }
    }
}
