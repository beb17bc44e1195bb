//! A folder within which no link is followed and no mount is crossed.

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

/// Its paths are relative, and the empty one is the folder itself.
#[derive(Debug)]
pub struct Tree(OwnedFd);

pub fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

/// The modification time in `status`, as both times of a file.
pub fn times_of(status: &Stat) -> Timestamps {
    let time = Timespec { tv_sec: status.st_mtime, tv_nsec: status.st_mtime_nsec.cast_signed() };
    Timestamps { last_access: time, last_modification: time }
}

/// The value of an extended attribute, or `None` if the file or its file system has none such.
pub fn attribute(file: impl AsFd, name: impl rustix::path::Arg) -> io::Result<Option<Vec<u8>>> {
    let mut value = Vec::with_capacity(1 << 16);
    match rustix::fs::fgetxattr(file, name, rustix::buffer::spare_capacity(&mut value)) {
        Ok(_) => Ok(Some(value)),
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// The names in `directory`, without `.` and `..`.
pub fn names_in(directory: BorrowedFd<'_>) -> rustix::io::Result<Vec<CString>> {
    let names = Dir::read_from(directory)?.map(|entry| Ok(entry?.file_name().to_owned()));
    names.filter(|name| !matches!(name.as_deref().map(CStr::to_bytes), Ok(b"." | b".."))).collect()
}

impl Tree {
    /// `root` must have no link in it.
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

    /// The same for a path as it is from the directory `root`.
    pub fn beneath(root: BorrowedFd<'_>, path: &Path) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        Ok(Self(rustix::fs::openat2(root, path, flags, Mode::empty(), resolve)?))
    }

    pub fn subtree(&self, path: &Path) -> io::Result<Self> {
        Ok(Self(self.open(path, OFlags::PATH | OFlags::DIRECTORY)?))
    }

    fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let path = if path == "" { Path::new(".") } else { path };
        wasmlsm_longpath::at(self.0.as_fd(), path, within, |directory, name| {
            rustix::fs::openat2(directory, name, flags | OFlags::CLOEXEC, Mode::empty(), within)
        })
    }

    /// The type of its file system and, if that stays the same after a reboot, its id.
    pub fn file_system(&self) -> io::Result<(u64, Option<u64>)> {
        let id = rustix::fs::fstatvfs(&self.0)?.f_fsid;
        // XFS and others answer with the device number, which depends on the order of discovery.
        let is_lasting = id != rustix::fs::fstat(&self.0)?.st_dev;
        Ok((rustix::fs::fstatfs(&self.0)?.f_type.cast_unsigned(), is_lasting.then_some(id)))
    }

    /// When the directory at `path` was made, if its file system knows. An inode number alone does
    /// not identify it, since a new directory often gets the number of one that was just removed.
    pub fn birth_time(&self, path: &Path) -> io::Result<Option<(i64, u32)>> {
        const OVERLAYFS_SUPER_MAGIC: rustix::fs::FsWord = 0x794c_7630;
        // On an overlay it changes with the first write to the directory.
        if rustix::fs::fstatfs(&self.0)?.f_type == OVERLAYFS_SUPER_MAGIC {
            return Ok(None);
        }
        let directory = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let status = rustix::fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?;
        let is_known = StatxFlags::from_bits_retain(status.stx_mask).contains(StatxFlags::BTIME);
        Ok(is_known.then_some((status.stx_btime.tv_sec, status.stx_btime.tv_nsec)))
    }

    pub fn folder(&self, path: &Path) -> io::Result<OwnedFd> {
        Ok(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?)
    }

    /// The folder that `path` is in, and its name there.
    pub fn parent<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        Ok((self.folder(path.parent().unwrap_or(path))?, path.file_name().unwrap_or(".".as_ref())))
    }

    /// Opens a regular file to read.
    pub fn file(&self, path: &Path) -> io::Result<File> {
        let file = File::from(self.open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }

    /// `None` if nothing is there, or if the way there is through a link or a file.
    pub fn status(&self, path: &Path) -> io::Result<Option<Stat>> {
        match self.open(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Ok(found) => Ok(Some(rustix::fs::fstat(found)?)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn target(&self, path: &Path) -> io::Result<PathBuf> {
        let (folder, name) = self.parent(path)?;
        Ok(OsString::from_vec(rustix::fs::readlinkat(folder, name, [])?.into_bytes()).into())
    }

    /// Calls `each` with all that is in the tree, a folder before what is in it. `failed` decides
    /// about a folder that cannot be listed. What vanishes meanwhile is passed over.
    pub fn walk(
        &self,
        mut each: impl FnMut(&Path, &Stat),
        failed: impl Fn(io::Error) -> io::Result<()>,
    ) -> io::Result<()> {
        each(Path::new(""), &rustix::fs::fstat(&self.0)?);
        let mut folders = vec![PathBuf::new()];
        while let Some(path) = folders.pop() {
            let mut list = || -> rustix::io::Result<()> {
                let folder = self.open(&path, OFlags::RDONLY | OFlags::DIRECTORY)?;
                for name in names_in(folder.as_fd())? {
                    let name = OsStr::from_bytes(name.to_bytes());
                    let status = match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
                    {
                        Err(Errno::NOENT) => continue,
                        status => status?,
                    };
                    each(&path.join(name), &status);
                    folders.extend((kind(&status) == FileType::Directory).then(|| path.join(name)));
                }
                Ok(())
            };
            match list() {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(error) => failed(error.into())?,
            }
        }
        Ok(())
    }
}
