//! Parses `mountinfo`, and finds all the paths at which bind mounts make one file visible.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::{Error, Result};

/// One line of `mountinfo`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Mount {
    pub id: u64,
    pub root: Location,
    pub point: PathBuf,
    pub writable: bool,
    pub fs_type: String,
}

/// A file's device and its path from the root of its file system. These are the same through every
/// mount of the file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    device: String,
    path: OsString,
}

/// The mounts that are reachable from this process's root.
#[derive(Debug)]
pub(crate) struct MountTable(Vec<Mount>);

impl Location {
    /// Finds the location of `path`. This needs `/proc` to be mounted.
    pub fn of(path: &Path) -> Result<Self> {
        Self::of_each([path]).and_then(|[location]| location)
    }

    /// Whether either location is at or beneath the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (path, other_path) = (Path::new(&self.path), Path::new(&other.path));
        self.device == other.device
            && (path.starts_with(other_path) || other_path.starts_with(path))
    }

    /// Like [`Self::of`] for several paths, but reads the mount table only once.
    pub fn of_each<const N: usize>(paths: [&Path; N]) -> Result<[Result<Self>; N]> {
        let table = std::fs::read("/proc/self/mountinfo").context("read the mount table")?;
        let table = MountTable(parse(&table)?);
        Ok(paths.map(|path| table.locate(&path.canonicalize().path_context("resolve", path)?)))
    }
}

/// Returns a mount point strictly beneath `directory`, if there is any. `directory` must contain no
/// symlink.
pub fn mount_beneath(directory: &Path) -> Result<Option<PathBuf>> {
    let table = std::fs::read("/proc/self/mountinfo").context("read the mount table")?;
    let mut points = parse(&table)?.into_iter().map(|mount| mount.point);
    Ok(points.find(|point| point != directory && point.starts_with(directory)))
}

impl MountTable {
    /// Reads the mounts that are not hidden by another mount. `proc` is a procfs in which this
    /// process has an entry.
    pub fn read(proc: BorrowedFd<'_>) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::openat(proc, "self/mountinfo", flags, Mode::empty());
        let mut table = Vec::new();
        let mut file = File::from(file.context("open the mount table")?);
        file.read_to_end(&mut table).context("read the mount table")?;
        let mut mounts = parse(&table)?;
        mounts.retain(|mount| match mount_id(&mount.point) {
            Ok(id) => id == mount.id,
            // A file system that fails to answer is still mounted.
            Err(error) => !matches!(error, Errno::NOENT | Errno::NOTDIR),
        });
        Ok(Self(mounts))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.0.iter()
    }

    /// The mount that `path` is on. `path` must contain no symlink.
    pub fn mount_containing(&self, path: &Path) -> Result<&Mount> {
        let id = mount_id(path).path_context("find the mount of", path)?;
        let unlisted = std::io::Error::other("it is not in the mount table");
        self.iter()
            .find(|mount| mount.id == id)
            .ok_or(unlisted)
            .path_context("find the mount of", path)
    }

    pub fn locate(&self, path: &Path) -> Result<Location> {
        let Mount { root, point, .. } = self.mount_containing(path)?;
        let inside = rebase(path, point, Path::new(&root.path));
        let inside = inside.ok_or(Errno::STALE).path_context("find the mount of", path)?;
        Ok(Location { device: root.device.clone(), path: inside.into() })
    }

    /// Every path at which `location` itself is visible.
    pub fn paths_of(&self, location: &Location) -> Vec<PathBuf> {
        let visible_path = |mount: &Mount| {
            let path =
                rebase(Path::new(&location.path), Path::new(&mount.root.path), &mount.point)?;
            let is_visible = match mount_id(&path) {
                Ok(id) => id == mount.id,
                Err(Errno::NOENT | Errno::NOTDIR) => false,
                // Omitting the path would drop a deny rule there, so decide from the table alone.
                Err(_) => !self.is_covered(&path, mount),
            };
            is_visible.then_some(path)
        };
        self.on_device(location).filter_map(visible_path).collect()
    }

    /// Every path at which `location`, or anything beneath it, is mounted or visible.
    pub fn paths_into(&self, location: &Location) -> Vec<PathBuf> {
        let is_part = |mount: &&Mount| {
            let root = Path::new(&mount.root.path);
            root != location.path && root.starts_with(&location.path)
        };
        let parts = self.on_device(location).filter(is_part).map(|mount| mount.point.clone());
        self.paths_of(location).into_iter().chain(parts).collect()
    }

    /// Whether another mount hides `path`, which is beneath the mount point of `mount`.
    fn is_covered(&self, path: &Path, mount: &Mount) -> bool {
        let mut inner = self
            .iter()
            .filter(|other| other.point != mount.point && other.point.starts_with(&mount.point));
        inner.any(|other| path.starts_with(&other.point))
    }

    fn on_device(&self, location: &Location) -> impl Iterator<Item = &Mount> {
        self.iter().filter(|mount| mount.root.device == location.device)
    }
}

fn mount_id(path: &Path) -> rustix::io::Result<u64> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let status = wasmlsm_longpath::at(CWD, path, ResolveFlags::empty(), |directory, name| {
        rustix::fs::statx(directory, name, flags, StatxFlags::MNT_ID)
    })?;
    // Before Linux 5.8 the call succeeds and leaves the field at zero.
    let has_id = StatxFlags::from_bits_retain(status.stx_mask).contains(StatxFlags::MNT_ID);
    if has_id { Ok(status.stx_mnt_id) } else { Err(Errno::NOTSUP) }
}

/// Replaces the prefix `from` of `path` with `to`.
fn rebase(path: &Path, from: &Path, to: &Path) -> Option<PathBuf> {
    Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
}

fn parse(table: &[u8]) -> Result<Vec<Mount>> {
    let lines = table.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    lines
        .map(|line| {
            parse_line(line).ok_or_else(|| Error::Os {
                action: "read the mount table".into(),
                error: std::io::Error::other(format!("malformed line `{}`", line.escape_ascii())),
            })
        })
        .collect()
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let [id, _parent, device, root, point, options, rest @ ..] = fields[..].as_ref() else {
        return None;
    };
    let text = |field| std::str::from_utf8(field).ok();
    let fs_type = rest.iter().skip_while(|field| **field != b"-").nth(1)?;
    Some(Mount {
        id: text(id)?.parse().ok()?,
        root: Location { device: text(device)?.into(), path: unescape(root)? },
        point: unescape(point)?.into(),
        writable: options.starts_with(b"rw"),
        fs_type: String::from_utf8_lossy(fs_type).into(),
    })
}

/// Undoes the kernel's escaping, which writes white space and `\` as `\` and three octal digits.
fn unescape(field: &[u8]) -> Option<OsString> {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next()?.to_vec();
    for part in parts {
        let (octal, rest) = part.split_at_checked(3)?;
        bytes.push(u8::from_str_radix(std::str::from_utf8(octal).ok()?, 8).ok()?);
        bytes.extend(rest);
    }
    Some(OsString::from_vec(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_spaces_and_optional_fields_are_read() {
        let line = br"36 35 98:0 /a\134b /my\040data ro,noatime shared:1 master:2 - ext4 /dev/x rw";
        let root = Location { device: "98:0".into(), path: r"/a\b".into() };
        let (point, fs_type) = ("/my data".into(), "ext4".into());
        assert_eq!(parse(line).unwrap(), [Mount { id: 36, root, point, writable: false, fs_type }]);
    }

    #[test]
    fn a_path_that_statx_fails_on_is_kept_unless_another_mount_covers_it() {
        let long = format!("/{}", "x".repeat(300));
        assert_eq!(mount_id(Path::new(&long)), Err(Errno::NAMETOOLONG));
        let lines =
            format!("1 0 8:0 / {long} rw - ext4 x rw\n2 1 8:1 / {long}/other rw - ext4 y rw");
        let table = MountTable(parse(lines.as_bytes()).unwrap());
        let paths =
            |path: &str| table.paths_of(&Location { device: "8:0".into(), path: path.into() });
        assert_eq!(paths("/key"), [Path::new(&long).join("key")]);
        assert!(paths("/other/key").is_empty());
    }

    #[test]
    fn a_malformed_line_is_an_error() {
        assert!(parse(b"36 35 98:0 / /data rw\n").is_err());
    }

    #[test]
    fn a_location_is_found_at_each_bind_mount_of_it_or_of_its_contents() {
        // `statx` fails on a name of this length, so only the table decides.
        let top = format!("/{}", "x".repeat(300));
        let lines = format!(
            "1 0 8:0 /data {top}/whole rw - ext4 x rw\n\
             2 0 8:0 /data/keys/one {top}/part rw - ext4 x rw\n\
             3 0 8:0 /data/keys2 {top}/sibling rw - ext4 x rw\n\
             4 0 8:1 /data {top}/other-device rw - ext4 y rw"
        );
        let table = MountTable(parse(lines.as_bytes()).unwrap());
        let keys = Location { device: "8:0".into(), path: "/data/keys".into() };
        let [whole, part] = ["whole/keys", "part"].map(|path| Path::new(&top).join(path));
        assert_eq!(table.paths_of(&keys), [&*whole]);
        assert_eq!(table.paths_into(&keys), [whole, part]);
    }

    #[test]
    fn locations_overlap_only_on_one_device_and_by_whole_components() {
        let location =
            |device: &str, path: &str| Location { device: device.into(), path: path.into() };
        let cache = location("8:0", "/var/cache");
        assert!(cache.overlaps(&location("8:0", "/var")));
        assert!(cache.overlaps(&location("8:0", "/var/cache/entry")));
        assert!(!cache.overlaps(&location("8:0", "/var/cache2")));
        assert!(!cache.overlaps(&location("8:1", "/var/cache")));
    }
}
