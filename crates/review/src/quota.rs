//! The quota of the reviews (`max-size`): how much disk space they use, and how much more a guest
//! of `wasmlsm run` may write.

use std::fs;
use std::io;
use std::path::Path;

use rustix::fs::Stat;
use wasmlsm_policy::node::Storage;

use crate::error::{IoContext, display_path};
use crate::tree::Tree;
use crate::{Error, Result, Review, disk_image, reviews};

/// The file in which a review's size is stored once its task has ended.
pub(crate) const SIZE_FILE: &str = "size";
/// The file that stores the size up to which a running guest may grow its review.
pub(crate) const RESERVED_FILE: &str = "reserved";
/// The number of bytes that even an empty file is charged.
pub(crate) const MIN_COST: u64 = 4096;
/// The most that a guest is granted beyond its request. The surplus saves it from asking on every
/// call.
const MAX_SPARE: u64 = 256 << 20;

/// The number of bytes that a file uses now or would use once committed, whichever is larger.
pub(crate) fn charged_size(stat: &Stat) -> u64 {
    stat.st_size.max(stat.st_blocks.saturating_mul(512)).cast_unsigned().max(MIN_COST)
}

/// The size of all reviews together.
pub(crate) fn total_size(storage: &Storage) -> Result<u64> {
    let add = |total: u64, review: &Review| Ok(total.saturating_add(review.counted_size()?));
    reviews(&storage.dir)?.iter().try_fold(0, add)
}

impl Review {
    /// The number of bytes that the review uses, or would use once committed.
    pub fn size(&self) -> io::Result<u64> {
        if let Some(size) = self.read_number(SIZE_FILE) {
            return Ok(size);
        }
        let mut size = 0_u64;
        for index in 0..self.about.folders.len() {
            let add = |_: &Path, stat: &Stat| size = size.saturating_add(charged_size(stat));
            Tree::new(&self.layer_path(index, "upper"))?.walk(add, Err)?;
        }
        Ok(size)
    }

    fn read_number(&self, name: &str) -> Option<u64> {
        fs::read_to_string(self.path().join(name)).ok()?.parse().ok()
    }

    /// The size that counts towards the quota. A review that cannot be measured could be of any
    /// size, so that is an error.
    fn counted_size(&self) -> Result<u64> {
        match self.size() {
            // Another process is discarding the review.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            size => size.map_err(|error| {
                Error::Refused(format!(
                    "cannot measure the changes held in {} ({error}); see `wasmlsm reviews`, and discard them",
                    display_path(self.path())
                ))
            }),
        }
    }

    /// Finds the reviewed directory whose original contains `path`. Returns its index and the path
    /// relative to it.
    pub(crate) fn locate<'a>(&self, path: &'a Path) -> Option<(usize, &'a Path)> {
        let mut directories = self.about.folders.iter().enumerate();
        directories.find_map(|(index, directory)| {
            Some((index, path.strip_prefix(&directory.source).ok()?))
        })
    }

    /// Whether `file` is already in the upper layer, so that modifying it does not cause a copy.
    pub fn is_copied_up(&self, file: &Path) -> Result<bool> {
        let Some((index, path)) = self.locate(file) else { return Ok(false) };
        let stat = Tree::new(&self.layer_path(index, "upper")).and_then(|upper| upper.stat(path));
        Ok(stat.io_context("measure", file)?.is_some())
    }

    /// Reserves at least `bytes` beyond the review's current size, replacing any earlier
    /// reservation. Returns the number of bytes reserved, or `None` if they do not fit in the
    /// quota.
    ///
    /// `unlinked` is the size of the files that the guest has deleted but still has open.
    pub fn reserve(&self, storage: &Storage, bytes: u64, unlinked: u64) -> Result<Option<u64>> {
        let _lock = disk_image::lock(self.path().parent().unwrap_or(self.path()))?;
        let size = self.counted_size()?.saturating_add(unlinked);
        let mut used = size.saturating_add(bytes);
        for other in reviews(&storage.dir)?.iter().filter(|other| other.path() != self.path()) {
            let reserved = other.read_number(RESERVED_FILE).filter(|_| other.is_in_use());
            used = used.saturating_add(other.counted_size()?.max(reserved.unwrap_or(0)));
        }
        let Some(available) = storage.max_size.checked_sub(used) else { return Ok(None) };
        let granted = bytes + (available / 8).min(MAX_SPARE);
        let file = self.path().join(RESERVED_FILE);
        fs::write(&file, (size + granted).to_string()).io_context("write", &file)?;
        Ok(Some(granted))
    }
}
