//! A container's files as its process will see them, and the volumes that they come from.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::thread::ThreadNameSpaceType;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::{FileKind, path};

use crate::error::{Doing, show};
use crate::mount_table::{Location, MountTable};
use crate::{Error, Result};

/// What the spec says about a container's files.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    /// The spec's mounts, in its order.
    pub volumes: Vec<Volume>,
    /// The working directory.
    pub cwd: PathBuf,
    /// The pid that init has in the container, which is what `/proc/self` stands for.
    pub init_pid: i32,
    /// The code cache, which no rule may reach.
    pub cache: Option<Location>,
    /// The audit logs, which no task may change.
    pub logs: Option<Location>,
    /// The changes that are held for review, which no task may see.
    pub reviews: Option<Location>,
    /// The file systems that are mounted in there, which are other places to the kernel.
    pub review_file_systems: Vec<Location>,
}

/// One of the spec's mounts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    destination: PathBuf,
    /// The device and inode of what is bound, if anything is.
    source: Option<(u64, u64)>,
    secret: bool,
}

/// A volume, and where the image's links made it land.
#[derive(Debug)]
pub(super) struct Placed {
    pub destination: PathBuf,
    pub path: PathBuf,
    pub kind: FileKind,
    pub secret: bool,
}

/// Where a path leads.
#[derive(Debug)]
pub(super) struct Found {
    /// With no link in it.
    pub path: PathBuf,
    pub kind: FileKind,
    pub metadata: Metadata,
    /// The links on the way, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
}

/// The files of the container whose mount namespace this process has entered.
#[derive(Debug)]
pub struct Tree {
    pub(super) layout: Layout,
    pub(super) mounts: MountTable,
    pub(super) volumes: Vec<Placed>,
    /// If not, these are the machine's own files.
    pub(super) is_container: bool,
    proc: OwnedFd,
}

impl Volume {
    /// The mount at `destination`, which binds `source` if it has one.
    pub fn new(destination: &Path, source: Option<&Path>) -> Result<Self> {
        let destination = path::absolute(Path::new("/"), destination);
        let secret =
            ["/run/secrets", "/var/run/secrets"].iter().any(|at| destination.starts_with(at))
                || source.into_iter().flatten().any(|name| {
                    name == "kubernetes.io~secret" || name == "kubernetes.io~projected"
                });
        let source = source.map(|source| source.metadata().doing_to("find the volume", source));
        let source = source.transpose()?.map(|metadata| (metadata.dev(), metadata.ino()));
        Ok(Self { destination, source, secret })
    }
}

impl Placed {
    /// Whether the kubelet fills this volume, by swapping its `..data` link for another.
    pub fn is_swapped(&self) -> Result<bool> {
        match self.path.join("..data").symlink_metadata() {
            Err(error) if is_missing(&error) => Ok(false),
            metadata => {
                Ok(metadata.doing_to("inspect the volume", &self.destination)?.is_symlink())
            }
        }
    }
}

impl Tree {
    /// Moves this process, which must have one thread, into the mount namespace of `init`.
    ///
    /// `proc` is the node's `/proc`: the container's has no entry for this process.
    pub fn enter(init: BorrowedFd<'_>, proc: OwnedFd, layout: Layout) -> Result<Self> {
        rustix::thread::move_into_thread_name_spaces(init, ThreadNameSpaceType::MOUNT)
            .doing("enter the container's mount namespace")?;
        Ok(Self { is_container: true, ..Self::of_own_namespace(proc, layout)? })
    }

    /// The files that this process sees.
    pub fn of_own_namespace(proc: OwnedFd, layout: Layout) -> Result<Self> {
        let mounts = MountTable::read(proc.as_fd())?;
        let mut tree = Self { layout, mounts, volumes: Vec::new(), is_container: false, proc };
        let volumes = &tree.layout.volumes;
        let uncovered = volumes.iter().enumerate().filter(|(at, volume)| {
            !volumes[at + 1..]
                .iter()
                .any(|later| volume.destination.starts_with(&later.destination))
        });
        tree.volumes = uncovered.map(|(_, volume)| tree.place(volume)).collect::<Result<_>>()?;
        Ok(tree)
    }

    /// An image's links can pile one volume on another, and then hide where the first one went.
    fn place(&self, volume: &Volume) -> Result<Placed> {
        let Volume { destination, source, secret } = volume.clone();
        let is_the_volume = |found: &Found| {
            let identity = (found.metadata.dev(), found.metadata.ino());
            self.mounts.iter().any(|mount| mount.point == found.path)
                && (found.links.is_empty() || source.is_none_or(|source| source == identity))
        };
        match self.find(&destination)?.filter(is_the_volume) {
            Some(found) => Ok(Placed { destination, path: found.path, kind: found.kind, secret }),
            None => Err(Error::refused(
                format!("the volume {}", show(&destination)),
                "the image's symbolic links put another mount over it",
                "mount it at a path that is not a link in the image",
            )),
        }
    }

    pub(super) fn read_mounts(&self) -> Result<MountTable> {
        MountTable::read(self.proc.as_fd())
    }

    /// Follows the absolute `path` as the container's init would.
    pub(super) fn resolve(&self, path: &Path) -> io::Result<Found> {
        let mut links = Vec::new();
        let path = path::resolve(Path::new("/"), path, |step| {
            let target = self.symlink_target(step)?;
            links.extend(target.clone().map(|target| (step.to_owned(), target)));
            Ok(target)
        })?;
        let file = wasmlsm_longpath::open(&path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        let metadata = File::from(file).metadata()?;
        Ok(Found { path, kind: FileKind::from_mode(metadata.mode()), metadata, links })
    }

    /// As [`Self::resolve`], with `None` if nothing is at `path`.
    pub(super) fn find(&self, path: &Path) -> Result<Option<Found>> {
        match self.resolve(path) {
            Err(error) if is_missing(&error) => Ok(None),
            found => found.map(Some).doing_to("find", path),
        }
    }

    /// Where the absolute `path` leads, or will lead once its missing parts have been made.
    pub(super) fn resolve_allowing_missing(&self, path: &Path) -> io::Result<PathBuf> {
        path::resolve(Path::new("/"), path, |step| match self.symlink_target(step) {
            Err(error) if is_missing(&error) => Ok(None),
            target => target,
        })
    }

    fn symlink_target(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        if FileKind::from_mode(wasmlsm_longpath::lstat(path)?.st_mode) != FileKind::Symlink {
            return Ok(None);
        }
        Ok(Some(self.own_entry(path).map_or_else(|| wasmlsm_longpath::read_link(path), Ok)?))
    }

    /// The target that `/proc/self` has for init.
    fn own_entry(&self, link: &Path) -> Option<PathBuf> {
        let pid = self.layout.init_pid;
        let target = match link.file_name()?.to_str()? {
            "self" => pid.to_string(),
            "thread-self" => format!("{pid}/task/{pid}"),
            _ => return None,
        };
        (self.mounts.holding(link).ok()?.fs_type == "proc").then(|| target.into())
    }

    /// The volume that `path`, which has no link in it, is in; `None` for the image.
    pub(super) fn volume_holding(&self, path: &Path) -> Option<&Placed> {
        // Of two at one place, the later is on top, and `max_by_key` gives the later.
        let around = self.volumes.iter().filter(|volume| path.starts_with(&volume.path));
        around.max_by_key(|volume| volume.path.as_os_str().len())
    }

    /// The volume that whoever wrote `path` had in mind; `None` for the image.
    pub(super) fn volume_named(&self, path: &Path) -> Option<&Placed> {
        let around = self.volumes.iter().filter(|volume| path.starts_with(&volume.destination));
        around.max_by_key(|volume| volume.destination.as_os_str().len())
    }

    /// Where the kernel's own file systems start.
    pub(super) fn kernel_mounts(&self) -> Vec<&Path> {
        let is_kernel = |fs_type: &str| matches!(fs_type, "proc" | "sysfs");
        let all = self.mounts.iter().filter(|mount| is_kernel(&mount.fs_type));
        let all: Vec<_> = all.map(|mount| &*mount.point).collect();
        let outermost =
            |point: &&Path| !all.iter().any(|other| other != point && point.starts_with(other));
        all.iter().copied().filter(outermost).collect()
    }
}

/// Whether `error` says that there is nothing at a path.
pub(super) fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}
