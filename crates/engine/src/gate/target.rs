//! Finds the file that a WASI path is about.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_policy::{FileKind, path};

const PATH_MAX: usize = 4096;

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
    /// It is too long, starts with `/`, or a folder on the way is missing or closed.
    Otherwise,
}

fn kind_of(path: &Path) -> io::Result<Option<FileKind>> {
    match path.symlink_metadata() {
        Ok(metadata) => Ok(Some(FileKind::from_mode(metadata.mode()))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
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
        latest.kind.ok_or(io::ErrorKind::NotFound)?;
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
    let path = walked.map_err(|_| lost)?;
    if !keeps_last && path == latest.path {
        return Ok(latest);
    }
    latest.kind.ok_or(Lost::Otherwise)?;
    let path = if keeps_last { path.join(last) } else { path };
    Ok(Target { kind: kind_of(&path).map_err(|_| Lost::Otherwise)?, path })
}
