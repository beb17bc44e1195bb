//! Safe access to an untrusted directory tree: no symlink is followed and no mount point is
//! crossed.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, StatxFlags, Timespec, Timestamps,
};
use rustix::io::Errno;

/// An open directory tree. Paths are relative to its root, and the empty path is the root itself.
#[derive(Debug)]
pub struct Tree(OwnedFd);

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Timestamps that set both the access time and the modification time to the mtime in `stat`.
pub fn timestamps_from(stat: &Stat) -> Timestamps {
    let time = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec.cast_signed() };
    Timestamps { last_access: time, last_modification: time }
}

/// The value of an extended attribute, or `None` if the file lacks it or the file system has no
/// extended attributes.
pub fn get_xattr(file: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Option<Vec<u8>>> {
    let mut value = Vec::with_capacity(1 << 16);
    match rustix::fs::fgetxattr(file, name, rustix::buffer::spare_capacity(&mut value)) {
        Ok(_) => Ok(Some(value)),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// The names in `directory`, without `.` and `..`.
pub fn list_names(directory: BorrowedFd<'_>) -> rustix::io::Result<Vec<CString>> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(entry?.file_name().to_owned()));
    names.filter(|name| !matches!(name.as_deref().map(CStr::to_bytes), Ok(b"." | b".."))).collect()
}

impl Tree {
    /// Opens the tree at `root`. Fails if that path contains a symlink.
    pub fn new(root: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(rustix::fs::openat2(
            rustix::fs::CWD,
            root,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )?))
    }

    /// Like [`Self::new`], but resolves `path` as if `root` were the root directory.
    pub fn beneath(root: BorrowedFd<'_>, path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        Ok(Self(rustix::fs::openat2(root, path, flags, Mode::empty(), resolve)?))
    }

    pub fn subtree(&self, path: &Path) -> io::Result<Self> {
        Ok(Self(self.open(path, OFlags::PATH | OFlags::DIRECTORY)?))
    }

    fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let path = if path == "" { Path::new(".") } else { path };
        wasmlsm_longpath::at(self.0.as_fd(), path, resolve, |directory, name| {
            rustix::fs::openat2(directory, name, flags | OFlags::CLOEXEC, Mode::empty(), resolve)
        })
    }

    /// The type of the tree's file system, and its id if that id stays the same after a reboot.
    pub fn file_system(&self) -> io::Result<(u64, Option<u64>)> {
        let id = rustix::fs::fstatvfs(&self.0)?.f_fsid;
        // XFS and some others report the device number as the id, which depends on the order in
        // which the disks were discovered.
        let is_stable = id != rustix::fs::fstat(&self.0)?.st_dev;
        Ok((rustix::fs::fstatfs(&self.0)?.f_type.cast_unsigned(), is_stable.then_some(id)))
    }

    /// When the directory at `path` was created, if its file system records that. An inode number
    /// alone does not identify a directory, because a new one often reuses the number of one just
    /// removed.
    pub fn birth_time(&self, path: &Path) -> io::Result<Option<(i64, u32)>> {
        const OVERLAYFS_SUPER_MAGIC: rustix::fs::FsWord = 0x794c_7630;
        // On an overlay, the birth time changes with the first write to the directory.
        if rustix::fs::fstatfs(&self.0)?.f_type == OVERLAYFS_SUPER_MAGIC {
            return Ok(None);
        }
        let directory = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let stat = rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?;
        let is_known = StatxFlags::from_bits_retain(stat.stx_mask).contains(StatxFlags::BTIME);
        Ok(is_known.then_some((stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec)))
    }

    pub fn open_directory(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?)
    }

    /// Opens the directory that contains `path`, and returns it with the last component of `path`.
    pub fn open_parent<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        Ok((
            self.open_directory(path.parent().unwrap_or(path))?,
            path.file_name().unwrap_or(".".as_ref()),
        ))
    }

    /// Opens a regular file for reading. Fails for any other type of file.
    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }

    /// The metadata of `path`, without following a symlink. Returns `None` if the path does not
    /// exist, or if a parent is a symlink or not a directory.
    pub fn stat(&self, path: &Path) -> io::Result<Option<Stat>> {
        match self.open(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Ok(found) => Ok(Some(rustix::fs::fstat(found)?)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        let (directory, name) = self.open_parent(path)?;
        Ok(OsString::from_vec(rustix::fs::readlinkat(directory, name, [])?.into_bytes()).into())
    }

    /// Calls `visit` for every file in the tree, visiting a directory before its entries.
    ///
    /// If a directory cannot be listed, `on_error` decides whether the walk continues. Files that
    /// disappear during the walk are skipped.
    pub fn walk(
        &self,
        mut visit: impl FnMut(&Path, &Stat),
        on_error: impl Fn(io::Error) -> io::Result<()>,
    ) -> io::Result<()> {
        visit(Path::new(""), &rustix::fs::fstat(&self.0)?);
        let mut directories = vec![PathBuf::new()];
        while let Some(path) = directories.pop() {
            let mut list = || -> rustix::io::Result<()> {
                let directory = self.open(&path, OFlags::RDONLY | OFlags::DIRECTORY)?;
                for name in list_names(directory.as_fd())? {
                    let name = OsStr::from_bytes(name.to_bytes());
                    let stat = match rustix::fs::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)
                    {
                        Err(Errno::NOENT) => continue,
                        stat => stat?,
                    };
                    visit(&path.join(name), &stat);
                    directories
                        .extend((file_type(&stat) == FileType::Directory).then(|| path.join(name)));
                }
                Ok(())
            };
            match list() {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(error) => on_error(error.into())?,
            }
        }
        Ok(())
    }
}
