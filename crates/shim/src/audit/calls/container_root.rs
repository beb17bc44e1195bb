//! Resolves a path of the task as the kernel would for the calling process.
//!
//! The shim is root and the files are hostile. The kernel is therefore never allowed to follow a
//! symlink here, and a file is opened for reading only if it is a regular, executable one.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::process::Pid;
use wasmlsm_policy::{FileKind, path};

/// The most names that are looked up for one path. It bounds what a maze of symlinks can cost.
const MAX_LOOKUPS: usize = 1024;

pub struct ContainerRoot {
    directory: File,
    /// Keeps the container's mounts in place until the reports of its last calls have been read.
    _mount_namespace: File,
}

/// What a path means to one process.
#[derive(Clone, Copy)]
pub struct Viewpoint<'a> {
    /// The process's root directory, as a path in the container.
    pub root: &'a Path,
    /// Its pid in the container, which `/proc/self` stands for.
    pub pid: u32,
}

/// A path in the container that has no symlink, except perhaps as its last component.
pub struct Resolved {
    pub path: PathBuf,
    /// This is `None` if there is no such file.
    pub kind: Option<FileKind>,
}

impl ContainerRoot {
    pub fn of(pid: Pid) -> Result<Self> {
        let open = |name| {
            File::open(format!("/proc/{pid}/{name}")).context("cannot open the container's root")
        };
        Ok(Self { directory: open("root")?, _mount_namespace: open("ns/mnt")? })
    }

    fn open(&self, path: &Path) -> Option<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.directory, path, flags, Mode::empty(), resolve).ok()
    }

    /// The type, mode, device and mount of the file at the resolved `path`.
    pub fn status(&self, path: &Path) -> Option<Statx> {
        status_of(&self.open(path)?)
    }

    /// Resolves `name` from the directory `start`. `follow` says whether a symlink in the last
    /// component is followed.
    ///
    /// Returns `None` if the name leads to something without a path, such as a pipe.
    pub fn resolve(
        &self,
        viewpoint: Viewpoint<'_>,
        start: &Path,
        name: &Path,
        follow: bool,
    ) -> Option<Resolved> {
        let in_container = |path: &Path| viewpoint.root.iter().chain(path.iter().skip(1)).collect();
        let mut lookups = 0..MAX_LOOKUPS;
        let read_link = |path: &Path| {
            lookups.next().ok_or(io::ErrorKind::InvalidInput)?;
            let path: PathBuf = in_container(path);
            self.read_link(&path, viewpoint.pid)
        };
        let start = Path::new("/").join(start.strip_prefix(viewpoint.root).unwrap_or(start));
        let (directory, last) = match name.parent().zip(name.file_name()) {
            Some((directory, last)) if !follow => (directory, Some(last)),
            _ => (name, None),
        };
        let mut path: PathBuf = in_container(&path::resolve(&start, directory, read_link).ok()?);
        path.extend(last);
        let kind = self.status(&path).map(|status| FileKind::from_mode(status.stx_mode.into()));
        Some(Resolved { path, kind })
    }

    fn read_link(&self, path: &Path, pid: u32) -> io::Result<Option<PathBuf>> {
        let is_symlink = |file: &OwnedFd| {
            status_of(file).is_some_and(|status| {
                FileKind::from_mode(status.stx_mode.into()) == FileKind::Symlink
            })
        };
        let Some(symlink) = self.open(path).filter(is_symlink) else { return Ok(None) };
        let is_in_proc = rustix::fs::fstatfs(&symlink)?.f_type == rustix::fs::PROC_SUPER_MAGIC;
        if is_in_proc && path.ends_with("self") {
            return Ok(Some(pid.to_string().into()));
        } else if is_in_proc && path.ends_with("thread-self") {
            return Ok(Some(format!("{pid}/task/{pid}").into()));
        }
        let target = rustix::fs::readlinkat(&symlink, "", [])?.into_bytes();
        let target = PathBuf::from(std::ffi::OsString::from_vec(target));
        // A link to an open file may name a pipe, a removed file or one outside the container. The
        // links of another process are not the task's to read.
        let is_usable = match target.is_absolute() {
            _ if !is_in_proc => true,
            true => {
                path.iter().any(|name| *name == *pid.to_string()) && self.open(&target).is_some()
            }
            false => !target.as_os_str().as_bytes().contains(&b':'),
        };
        if is_usable { Ok(Some(target)) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Opens the file at the resolved `path` for reading, if the kernel could execute it.
    pub fn open_executable(&self, path: &Path) -> Option<File> {
        let file = self.open(path)?;
        let mode = status_of(&file)?.stx_mode.into();
        if FileKind::from_mode(mode) != FileKind::Regular || mode & 0o111 == 0 {
            return None;
        }
        // Without `O_NONBLOCK`, a lease of the task would delay this.
        let reopened = format!("/proc/self/fd/{}", file.as_raw_fd());
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(reopened).ok()
    }
}

fn status_of(file: &OwnedFd) -> Option<Statx> {
    let fields = StatxFlags::TYPE | StatxFlags::MODE | StatxFlags::MNT_ID;
    rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, fields).ok()
}
