//! A folder within which no link is followed and no mount is crossed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

/// Its paths are relative, and the empty one is the folder itself.
#[derive(Debug)]
pub struct Tree(OwnedFd);

pub fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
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

    fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        rustix::fs::openat2(
            &self.0,
            Path::new(".").join(path),
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            within,
        )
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
                for entry in Dir::read_from(&folder)? {
                    let entry = entry?;
                    let name = OsStr::from_bytes(entry.file_name().to_bytes());
                    let status = match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)
                    {
                        _ if name == "." || name == ".." => continue,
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
