//! Lists directories in place of Wasmtime, which fails a whole listing because of one entry that is
//! not UTF-8, that cannot be inspected or that has just been removed.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use wasmlsm_audit::Op;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::descriptors::{FileGate, error_code};
use super::files::Permit;
use super::outcome::Outcome;

/// One entry of a directory.
#[derive(Debug)]
pub(crate) struct DirectoryEntry {
    pub name: String,
    pub kind: FileType,
    /// The inode number that the guest sees. See [`guest_inode`].
    pub inode: u64,
}

/// The entries of a directory, without `.` and `..`.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    entries: Vec<DirectoryEntry>,
    /// The first name that is left out because it is not UTF-8.
    omitted: Option<OsString>,
}

impl Listing {
    /// Reads all of `directory`. Pass the result to [`FileGate::finish_listing`].
    pub fn read(directory: impl AsFd) -> Result<Self, Errno> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let opened = rustix::fs::openat(&directory, ".", flags, Mode::empty())?;
        let mut listing = Self::default();
        for entry in Dir::new(opened)? {
            let entry = entry?;
            let name = match entry.file_name().to_str() {
                Ok("." | "..") => continue,
                Ok(name) => name,
                Err(_) => {
                    let name = OsStr::from_bytes(entry.file_name().to_bytes());
                    listing.omitted.get_or_insert_with(|| name.into());
                    continue;
                }
            };
            // The entry's own type and inode are those beneath any mount, so they come second.
            let (kind, inode) =
                match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(status) => (FileType::from_raw_mode(status.st_mode), guest_inode(&status)),
                    Err(Errno::NOENT) => continue,
                    Err(_) => (entry.file_type(), entry.ino()),
                };
            listing.entries.push(DirectoryEntry { name: name.into(), kind, inode });
        }
        Ok(listing)
    }
}

/// The inode number that Wasmtime shows a WASI 0.1 guest, which is a hash of the device and inode.
pub(crate) fn guest_inode(status: &Stat) -> u64 {
    let mut hasher = DefaultHasher::new();
    (status.st_dev, status.st_ino).hash(&mut hasher);
    hasher.finish()
}

impl FileGate {
    /// Does for a listing what [`Self::finish_call`] does for other calls, and reports a name that
    /// was left out.
    pub fn finish_listing(
        &mut self,
        permit: &Permit,
        listing: Result<Listing, Errno>,
    ) -> Result<Vec<DirectoryEntry>, ErrorCode> {
        let outcome = match listing {
            Ok(_) => Outcome::Succeeded,
            Err(Errno::ACCESS) => Outcome::AccessDenied,
            Err(_) => Outcome::OtherError,
        };
        self.finish_call(permit, outcome)?;
        let Listing { entries, omitted } = listing.map_err(error_code)?;
        if let Some(name) = omitted {
            let reason = "WASI cannot represent a name that is not UTF-8, so such names are left \
                          out of the listing; rename the file";
            self.report_denial(Op::List, &permit.path.join(name), reason);
        }
        Ok(entries)
    }
}
