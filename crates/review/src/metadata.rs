//! The contents of a review's `about.json`. The serialized names here are a stored format.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use wasmlsm_audit::Identity;
use wasmlsm_confine::mount_table::mount_beneath;

use crate::error::{IoContext, display_path};
use crate::{Error, Result};

/// Says which task and which directories a review is for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReviewMetadata {
    /// The task that made the changes.
    #[serde(flatten)]
    pub identity: Identity,
    /// When the task started, in seconds since the Unix epoch.
    pub created: u64,
    /// The reviewed directories. A directory's index is also the name of its layer on disk.
    pub folders: Vec<ReviewedDirectory>,
    #[serde(rename = "marks")]
    pub(crate) xattr_namespace: XattrNamespace,
    /// The type and id of each directory's file system. Reviews from older releases have none.
    #[serde(default)]
    pub(crate) file_systems: Vec<(u64, Option<u64>)>,
}

/// A directory whose changes are held for review.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReviewedDirectory {
    /// The path at which the task sees the directory.
    pub name: PathBuf,
    /// The path of the original, with symlinks resolved.
    pub source: PathBuf,
}

impl ReviewedDirectory {
    /// Resolves `source`. Fails if there is a mount beneath it, which an overlay would hide.
    pub fn new(name: &Path, source: &Path) -> Result<Self> {
        let source = source.canonicalize().io_context("find", source)?;
        match mount_beneath(&source)? {
            None => Ok(Self { name: name.into(), source }),
            Some(mount_point) => Err(Error::Refused(format!(
                "{} is mounted within it, and a review would hide that; name a narrower directory",
                display_path(&mount_point)
            ))),
        }
    }
}

/// The namespace of the extended attributes with which the overlay marks opaque and renamed
/// directories.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XattrNamespace {
    /// `trusted.overlay.*`, which only root can access.
    Trusted,
    /// `user.overlay.*`, which can be set from a user namespace. It is used when running without
    /// root.
    User,
}
