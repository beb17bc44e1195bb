//! The SHA-256 digest that identifies a module in the code cache and in an OCI image.

use std::fmt;
use std::io::{self, Read};

use sha2::{Digest as _, Sha256};

/// The SHA-256 of a module's bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Digest(String);

impl Digest {
    /// Computes the digest of everything that can be read from `bytes`.
    pub fn of(bytes: impl Read) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        io::copy(&mut io::BufReader::with_capacity(1 << 16, bytes), &mut hasher)?;
        Ok(Self(format!("{:x}", hasher.finalize())))
    }

    /// Parses the digest of an OCI descriptor. Returns `None` unless it is a SHA-256.
    pub fn from_oci(digest: &str) -> Option<Self> {
        let hex = digest.strip_prefix("sha256:")?;
        (hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then(|| Self(hex.into()))
    }

    /// The digest in hexadecimal, without the `sha256:` prefix.
    pub(crate) fn hex(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}
