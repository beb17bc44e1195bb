//! The former names of public items, kept so that code which uses them still compiles.

#![allow(missing_docs)]

use std::path::{Path, PathBuf};

use wasmlsm_policy::node::Storage;

use crate::{
    ChangeKind, QuotaMonitor, Result, Review, ReviewMetadata, ReviewedDirectory, XattrNamespace,
};

#[deprecated(note = "renamed to `ReviewMetadata`")]
pub type About = ReviewMetadata;
#[deprecated(note = "renamed to `ReviewedDirectory`")]
pub type Folder = ReviewedDirectory;
#[deprecated(note = "renamed to `QuotaMonitor`")]
pub type Guard = QuotaMonitor;
#[deprecated(note = "renamed to `ChangeKind`")]
pub type Kind = ChangeKind;
#[deprecated(note = "renamed to `XattrNamespace`")]
pub type Marks = XattrNamespace;

impl Review {
    #[deprecated(note = "renamed to `monitor_quota`")]
    pub fn guard(
        &self,
        storage: &Storage,
        kill: impl FnOnce() + Send + 'static,
    ) -> Result<QuotaMonitor> {
        self.monitor_quota(storage, kill)
    }

    #[deprecated(note = "renamed to `mount_point`")]
    pub fn view(&self, index: usize) -> PathBuf {
        self.mount_point(index)
    }

    #[deprecated(note = "renamed to `open_if_exists`")]
    pub fn open_if_held(path: &Path) -> Result<Option<Self>> {
        Self::open_if_exists(path)
    }
}
