//! How much of the disk reviews take, and how much a guest of `wasmlsm run` may add.

use std::fs;
use std::io;
use std::path::Path;

use rustix::fs::Stat;
use wasmlsm_policy::node::Storage;

use crate::error::{Doing, show};
use crate::tree::Tree;
use crate::{Error, Result, Review, image, reviews};

/// The file with the size of a review whose task has ended.
pub(crate) const SIZE: &str = "size";
/// The file with the size up to which a running guest has been allowed to grow its review.
pub(crate) const RESERVED: &str = "reserved";
/// What even an empty file costs.
pub(crate) const MIN_COST: u64 = 4096;
/// The most that a guest is granted beyond what it asks for, so that it need not ask for each call.
const MAX_SPARE: u64 = 256 << 20;

/// The bytes that a file takes, or would take once committed.
pub(crate) fn cost(status: &Stat) -> u64 {
    status.st_size.max(status.st_blocks.saturating_mul(512)).cast_unsigned().max(MIN_COST)
}

/// The size of all reviews together.
pub(crate) fn total_size(storage: &Storage) -> Result<u64> {
    let add = |total: u64, review: &Review| Ok(total.saturating_add(review.counted_size()?));
    reviews(&storage.dir)?.iter().try_fold(0, add)
}

impl Review {
    /// The bytes that it takes, or would take once committed.
    pub fn size(&self) -> io::Result<u64> {
        if let Some(size) = self.number_in(SIZE) {
            return Ok(size);
        }
        let mut size = 0_u64;
        for index in 0..self.about.folders.len() {
            let add = |_: &Path, status: &Stat| size = size.saturating_add(cost(status));
            Tree::new(&self.part(index, "upper"))?.walk(add, Err)?;
        }
        Ok(size)
    }

    fn number_in(&self, name: &str) -> Option<u64> {
        fs::read_to_string(self.path().join(name)).ok()?.parse().ok()
    }

    /// Its share of the limit. One that cannot be measured could be of any size.
    fn counted_size(&self) -> Result<u64> {
        match self.size() {
            // It is being discarded.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            size => size.map_err(|error| {
                Error::Refused(format!(
                    "cannot measure the changes held in {} ({error}); see `wasmlsm reviews`, and discard them",
                    show(self.path())
                ))
            }),
        }
    }

    /// Which folder `path` is in, by the original's path, and where it is within that.
    pub(crate) fn place_of<'a>(&self, path: &'a Path) -> Option<(usize, &'a Path)> {
        let mut folders = self.about.folders.iter().enumerate();
        folders.find_map(|(index, folder)| Some((index, path.strip_prefix(&folder.source).ok()?)))
    }

    /// Whether the overlay has `file` in its upper layer, so that changing it copies nothing.
    pub fn is_copied_up(&self, file: &Path) -> Result<bool> {
        let Some((index, path)) = self.place_of(file) else { return Ok(false) };
        let status = Tree::new(&self.part(index, "upper")).and_then(|upper| upper.status(path));
        Ok(status.doing("measure", file)?.is_some())
    }

    /// Reserves at least `bytes` more than the review takes now, in place of what was reserved
    /// before. Returns how many were reserved, or `None` if they do not fit.
    ///
    /// `unlinked` is the size of the files that its guest has deleted and still has open.
    pub fn reserve(&self, storage: &Storage, bytes: u64, unlinked: u64) -> Result<Option<u64>> {
        let _lock = image::lock(self.path().parent().unwrap_or(self.path()))?;
        let size = self.counted_size()?.saturating_add(unlinked);
        let mut taken = size.saturating_add(bytes);
        for other in reviews(&storage.dir)?.iter().filter(|other| other.path() != self.path()) {
            let reserved = other.number_in(RESERVED).filter(|_| other.is_in_use());
            taken = taken.saturating_add(other.counted_size()?.max(reserved.unwrap_or(0)));
        }
        let Some(left) = storage.max_size.checked_sub(taken) else { return Ok(None) };
        let granted = bytes + (left / 8).min(MAX_SPARE);
        let file = self.path().join(RESERVED);
        fs::write(&file, (size + granted).to_string()).doing("write", &file)?;
        Ok(Some(granted))
    }
}
