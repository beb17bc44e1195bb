//! Lets a guest of `wasmlsm run` rename a directory of the original.
//!
//! In a user namespace, an overlay cannot use redirects, so it can only rename a directory that is
//! entirely in its upper layer. The process outside the sandbox therefore copies the directory up
//! first, in a way that does not show as a change.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, Stat};
use wasmlsm_policy::node::Storage;

use crate::error::{IoContext, display_path};
use crate::quota::charged_size;
use crate::tree::{Tree, file_type, list_names, timestamps_from};
use crate::xattrs::copy_xattrs;
use crate::{Error, Result, Review};

/// The temporary name of a directory's copy while the entries are being moved into it.
const COPY_NAME: &str = ".wasmlsm-copy";
/// A marker file that exists in a review while a directory is being copied up.
const COPYING_MARKER: &str = "copying";

impl Review {
    /// Moves `directory` entirely into the upper layer. Returns false if that would exceed the
    /// quota.
    ///
    /// `root` is the root directory of the mount namespace in which the overlays are mounted.
    pub fn copy_up(
        &self,
        storage: &Storage,
        root: BorrowedFd<'_>,
        directory: &Path,
    ) -> Result<bool> {
        let found = self.locate(directory).filter(|(_, path)| path.parent().is_some());
        let (index, path) = found.ok_or_else(|| {
            Error::Refused(format!("{} is not under review", display_path(directory)))
        })?;
        let overlay =
            Tree::beneath(root, &self.about.folders[index].source).io_context("open", directory)?;
        let (mut directories, mut bytes) = (Vec::new(), 0_u64);
        let upper = Tree::new(&self.layer_path(index, "upper")).io_context("open", directory)?;
        let visit = |relative: &Path, stat: &Stat| {
            let entry: PathBuf = path.iter().chain(relative).collect();
            let is_directory = file_type(stat) == FileType::Directory;
            if is_directory || !matches!(upper.stat(&entry), Ok(Some(_))) {
                // The entry's old name needs a whiteout, which costs as much as an empty file.
                bytes =
                    bytes.saturating_add(charged_size(stat)).saturating_add(crate::quota::MIN_COST);
            }
            directories.extend(is_directory.then_some((entry, *stat)));
        };
        overlay
            .subtree(path)
            .and_then(|subtree| subtree.walk(visit, Err))
            .io_context("list", directory)?;
        if self.reserve(storage, bytes, 0)?.is_none() {
            return Ok(false);
        }

        let marker = self.path().join(COPYING_MARKER);
        File::create(&marker).and_then(|marker| marker.sync_all()).io_context("create", &marker)?;
        let for_each_directory = |step: &dyn Fn(&Path, &Stat) -> io::Result<()>| {
            directories.iter().rev().try_for_each(|(path, stat)| step(path, stat))
        };
        let set_mode =
            |path: &Path, mode| Ok(rustix::fs::fchmod(overlay.open_directory(path)?, mode)?);
        let copied = for_each_directory(&|path, stat| {
            set_mode(path, Mode::from_raw_mode(stat.st_mode) | Mode::RWXU)
        })
        .and_then(|()| for_each_directory(&|path, _| replace_with_copy(&overlay, path)));
        let restored = for_each_directory(&|path, stat| {
            rustix::fs::futimens(overlay.open_directory(path)?, &timestamps_from(stat))?;
            set_mode(path, Mode::from_raw_mode(stat.st_mode))
        });
        // A failed copy has been rolled back, unless its entries could not be moved back. In that
        // case the marker must stay.
        let has_copy = |(path, _): &(PathBuf, _)| {
            !matches!(overlay.stat(&path.with_file_name(COPY_NAME)), Ok(None))
        };
        if restored.is_ok() && (copied.is_ok() || !directories.iter().any(has_copy)) {
            std::fs::remove_file(&marker).io_context("remove", &marker)?;
        }
        copied.and(restored).io_context("copy", directory).map(|()| true)
    }

    /// Fails if a directory is only partly copied up. The upper layer is then in a state that the
    /// guest never saw, and must not be committed.
    pub(crate) fn check_no_unfinished_copy(&self) -> Result<()> {
        if !self.path().join(COPYING_MARKER).try_exists().io_context("read", self.path())? {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "a directory is half renamed in these changes; if their run has been killed, take what you need from {} and discard them",
            display_path(self.path())
        )))
    }
}

/// Moves the entries of the directory `path` into a new directory, which then replaces it.
fn replace_with_copy(overlay: &Tree, path: &Path) -> io::Result<()> {
    let (parent, name) = overlay.open_parent(path)?;
    rustix::fs::mkdirat(&parent, COPY_NAME, Mode::RWXU)?;
    let (old, new) =
        (overlay.open_directory(path)?, overlay.open_directory(&path.with_file_name(COPY_NAME))?);
    let replaced = copy_xattrs(old.as_fd(), new.as_fd())
        .and_then(|()| move_entries(old.as_fd(), new.as_fd()))
        .and_then(|()| Ok(rustix::fs::renameat(&parent, COPY_NAME, &parent, name)?));
    if replaced.is_err() {
        move_entries(new.as_fd(), old.as_fd())?;
        rustix::fs::unlinkat(&parent, COPY_NAME, AtFlags::REMOVEDIR)?;
    }
    replaced
}

fn move_entries(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> io::Result<()> {
    Ok(list_names(from)?.iter().try_for_each(|name| rustix::fs::renameat(from, name, to, name))?)
}
