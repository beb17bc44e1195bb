//! Finds the file that a WASI path is about.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use wasmlsm_policy::{FileKind, path};

const PATH_MAX: usize = 4096;
/// How long a folder is taken to be where it was found: about as long as a process may wait for a
/// processor between a verdict and its call.
const TRUSTED_FOR: Duration = Duration::from_millis(10);

/// A place in a folder that exists.
#[derive(Debug)]
pub(super) struct Target {
    /// With no link in it, but for its last name if links were not to be followed.
    pub path: PathBuf,
    /// `None` if nothing is there yet.
    pub kind: Option<FileKind>,
}

/// Why a path has no target. The call will fail without the gate's help.
#[derive(Debug)]
pub(super) enum Lost {
    /// It goes through this link, whose target is absolute.
    AbsoluteLink(PathBuf),
    /// It is too long, leaves its folder, or a folder on the way is missing or closed.
    Otherwise,
}

fn kind_of(path: &Path) -> io::Result<Option<FileKind>> {
    match rustix::fs::lstat(path) {
        Ok(status) => Ok(Some(FileKind::from_mode(status.st_mode))),
        Err(Errno::NOENT) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The folders that have just been found to have no link in their path. With these, a file takes one
/// system call to find, however deep it is.
#[derive(Debug, Default)]
pub(super) struct Recent {
    folders: HashSet<OsString>,
    since: Option<Instant>,
}

impl Recent {
    /// For when the guest has moved or removed something.
    pub fn forget(&mut self) {
        self.folders.clear();
    }

    /// As [`locate`].
    pub fn locate(&mut self, base: &Path, name: &str, follow: bool) -> Result<Target, Lost> {
        let is_plain =
            name.len() < PATH_MAX && name.split('/').all(|own| !matches!(own, "" | "." | ".."));
        if !is_plain {
            return locate(base, name, follow);
        }
        let now = Instant::now();
        if self.since.is_none_or(|since| now - since > TRUSTED_FOR) {
            self.since = Some(now);
            self.forget();
        }
        let path = base.join(name);
        let folder = path.parent().unwrap_or(base).as_os_str();
        if self.folders.contains(folder) {
            let kind = kind_of(&path).map_err(|_| Lost::Otherwise)?;
            if !follow || kind != Some(FileKind::Symlink) {
                return Ok(Target { path, kind });
            }
        }
        let target = locate(base, name, follow)?;
        if target.path == path {
            self.folders.insert(folder.into());
        }
        Ok(target)
    }
}

/// Where `name` leads from the folder `base`. `follow` is about a link at its very end.
pub(super) fn locate(base: &Path, name: &str, follow: bool) -> Result<Target, Lost> {
    if name.is_empty() || name.len() >= PATH_MAX || name.starts_with('/') {
        return Err(Lost::Otherwise);
    }
    let (folders, last) = name.trim_end_matches('/').rsplit_once('/').unwrap_or(("", name));
    let last = last.trim_end_matches('/');
    let keeps_last = !follow && !matches!(last, "." | "..");

    let mut lost = Lost::Otherwise;
    let mut latest = Target { path: base.into(), kind: Some(FileKind::Dir) };
    let walked = path::resolve(base, Path::new(if keeps_last { folders } else { name }), |step| {
        latest.kind.filter(|_| step.starts_with(base)).ok_or(io::ErrorKind::NotFound)?;
        latest = Target { path: step.into(), kind: kind_of(step)? };
        if latest.kind != Some(FileKind::Symlink) {
            return Ok(None);
        }
        let target = step.read_link()?;
        if target.is_absolute() {
            lost = Lost::AbsoluteLink(step.into());
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Some(target))
    });
    let path = walked.ok().filter(|path| path.starts_with(base)).ok_or(lost)?;
    if !keeps_last && path == latest.path {
        return Ok(latest);
    }
    latest.kind.ok_or(Lost::Otherwise)?;
    let path = if keeps_last { path.join(last) } else { path };
    Ok(Target { kind: kind_of(&path).map_err(|_| Lost::Otherwise)?, path })
}
