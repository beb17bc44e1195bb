//! Lets a guest of `wasmlsm run` rename a directory of the original.
//!
//! In a user namespace an overlay cannot redirect a directory, and renames only one that is wholly
//! in its upper layer. The process outside the sandbox makes it so, with no change that shows.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, Stat};
use wasmlsm_policy::node::Storage;

use crate::attributes::copy_attributes;
use crate::error::{Doing, show};
use crate::room::cost;
use crate::tree::{Tree, kind, names_in, times_of};
use crate::{Error, Result, Review};

/// The name of a directory's copy while its entries are moved.
const COPY: &str = ".wasmlsm-copy";
/// The file of a review that exists while a directory is being copied up.
const UNFINISHED: &str = "copying";

impl Review {
    /// Moves `directory` wholly into the upper layer. Returns false if there is no room for that.
    ///
    /// `root` is the root directory of the mount namespace that has the overlays.
    pub fn copy_up(
        &self,
        storage: &Storage,
        root: BorrowedFd<'_>,
        directory: &Path,
    ) -> Result<bool> {
        let found = self.place_of(directory).filter(|(_, path)| path.parent().is_some());
        let (index, path) = found
            .ok_or_else(|| Error::Refused(format!("{} is not under review", show(directory))))?;
        let view =
            Tree::beneath(root, &self.about.folders[index].source).doing("open", directory)?;
        let (mut directories, mut bytes) = (Vec::new(), 0_u64);
        let upper = Tree::new(&self.part(index, "upper")).doing("open", directory)?;
        let note = |inside: &Path, status: &Stat| {
            let entry: PathBuf = path.iter().chain(inside).collect();
            let is_directory = kind(status) == FileType::Directory;
            if is_directory || !matches!(upper.status(&entry), Ok(Some(_))) {
                // The old name needs a whiteout.
                bytes = bytes.saturating_add(cost(status)).saturating_add(crate::room::MIN_COST);
            }
            directories.extend(is_directory.then_some((entry, *status)));
        };
        view.subtree(path).and_then(|subtree| subtree.walk(note, Err)).doing("list", directory)?;
        if self.reserve(storage, bytes, 0)?.is_none() {
            return Ok(false);
        }

        let marker = self.path().join(UNFINISHED);
        File::create(&marker).and_then(|marker| marker.sync_all()).doing("make", &marker)?;
        let each = |step: &dyn Fn(&Path, &Stat) -> io::Result<()>| {
            directories.iter().rev().try_for_each(|(path, status)| step(path, status))
        };
        let set_mode = |path: &Path, mode| Ok(rustix::fs::fchmod(view.folder(path)?, mode)?);
        let copied =
            each(&|path, status| set_mode(path, Mode::from_raw_mode(status.st_mode) | Mode::RWXU))
                .and_then(|()| each(&|path, _| replace_with_copy(&view, path)));
        let restored = each(&|path, status| {
            rustix::fs::futimens(view.folder(path)?, &times_of(status))?;
            set_mode(path, Mode::from_raw_mode(status.st_mode))
        });
        // A copy that failed has been undone, unless its entries could not be moved back.
        let has_copy =
            |(path, _): &(PathBuf, _)| !matches!(view.status(&path.with_file_name(COPY)), Ok(None));
        if restored.is_ok() && (copied.is_ok() || !directories.iter().any(has_copy)) {
            std::fs::remove_file(&marker).doing("remove", &marker)?;
        }
        copied.and(restored).doing("copy", directory).map(|()| true)
    }

    /// Refuses a review in which a directory is half copied, which is a state that its guest never saw.
    pub(crate) fn check_no_unfinished_copy(&self) -> Result<()> {
        if !self.path().join(UNFINISHED).try_exists().doing("read", self.path())? {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "a directory is half renamed in these changes; if their run has been killed, take what you need from {} and discard them",
            show(self.path())
        )))
    }
}

/// Moves the entries of `path` to a new directory, which then takes its place.
fn replace_with_copy(view: &Tree, path: &Path) -> io::Result<()> {
    let (parent, name) = view.parent(path)?;
    rustix::fs::mkdirat(&parent, COPY, Mode::RWXU)?;
    let (old, new) = (view.folder(path)?, view.folder(&path.with_file_name(COPY))?);
    let replaced = copy_attributes(old.as_fd(), new.as_fd())
        .and_then(|()| move_entries(old.as_fd(), new.as_fd()))
        .and_then(|()| Ok(rustix::fs::renameat(&parent, COPY, &parent, name)?));
    if replaced.is_err() {
        move_entries(new.as_fd(), old.as_fd())?;
        rustix::fs::unlinkat(&parent, COPY, AtFlags::REMOVEDIR)?;
    }
    replaced
}

fn move_entries(from: BorrowedFd<'_>, to: BorrowedFd<'_>) -> io::Result<()> {
    Ok(names_in(from)?.iter().try_for_each(|name| rustix::fs::renameat(from, name, to, name))?)
}
