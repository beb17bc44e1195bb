//! Resolves paths as a container's process will see them, and finds the volume that each is in.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::thread::ThreadNameSpaceType;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::{FileKind, path};

use crate::error::{Context, display_path};
use crate::mount_table::{Location, MountTable};
use crate::secret_volume::is_secret_volume;
use crate::{Error, Result};

/// The container's volumes and working directory, and the node's directories to protect from it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    /// The mounts of the OCI spec, in the spec's order.
    pub volumes: Vec<Volume>,
    /// The working directory.
    pub cwd: PathBuf,
    /// The pid of init inside the container, which `/proc/self` resolves to.
    pub init_pid: i32,
    /// The code cache, which no rule may reach.
    pub cache: Option<Location>,
    /// The audit logs, which no task may change.
    pub logs: Option<Location>,
    /// The directory of changes that await review, which no task may see.
    pub reviews: Option<Location>,
    /// The file systems that are mounted beneath `reviews`. Each is on a device of its own, so the
    /// location of `reviews` does not include them.
    pub review_file_systems: Vec<Location>,
    /// The agent's copy of the cluster's policies and constraints, which no task may see.
    pub cluster_state: Option<Location>,
    /// Where the kubelet has mounted the file for the container's termination message.
    pub termination_log: Option<PathBuf>,
    /// The directory into which the files of a Spin application have been unpacked. The task may
    /// read it without a rule.
    pub application_files: Option<PathBuf>,
}

/// One mount of the OCI spec.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    destination: PathBuf,
    /// The device and inode of the source, if this is a bind mount.
    source: Option<(u64, u64)>,
    secret: bool,
}

/// A volume and the path at which it is really mounted.
#[derive(Debug)]
pub(super) struct MountedVolume {
    /// The mount point as the spec gives it.
    pub destination: PathBuf,
    /// The mount point after the image's symlinks are resolved.
    pub path: PathBuf,
    pub kind: FileKind,
    pub secret: bool,
}

/// The result of resolving a path.
#[derive(Debug)]
pub(super) struct ResolvedPath {
    /// The resolved path, which contains no symlink.
    pub path: PathBuf,
    pub kind: FileKind,
    pub metadata: Metadata,
    /// The symlinks that were followed, each with its target.
    pub symlinks: Vec<(PathBuf, PathBuf)>,
}

/// The files and mounts of the mount namespace that this process is in, usually a container's.
#[derive(Debug)]
pub struct FileTree {
    pub(super) layout: Layout,
    pub(super) mounts: MountTable,
    pub(super) volumes: Vec<MountedVolume>,
    /// Whether these are a container's files and not the host's.
    pub(super) is_container: bool,
    proc: OwnedFd,
}

impl Volume {
    /// Describes the mount at `destination`. `source` is the source of a bind mount.
    pub fn new(destination: &Path, source: Option<&Path>) -> Result<Self> {
        let destination = path::absolute(Path::new("/"), destination);
        let secret = is_secret_volume(&destination, source);
        let source = source.map(|source| source.metadata().path_context("find the volume", source));
        let source = source.transpose()?.map(|metadata| (metadata.dev(), metadata.ino()));
        Ok(Self { destination, source, secret })
    }
}

impl MountedVolume {
    /// Whether the kubelet updates this volume, which it does by replacing the `..data` symlink.
    pub fn is_updated_by_kubelet(&self) -> Result<bool> {
        match self.path.join("..data").symlink_metadata() {
            Err(error) if is_missing(&error) => Ok(false),
            metadata => {
                Ok(metadata.path_context("inspect the volume", &self.destination)?.is_symlink())
            }
        }
    }
}

impl FileTree {
    /// Moves this process into the mount namespace of `init`. The process must be single-threaded.
    ///
    /// `proc` is the node's `/proc`, because the container's has no entry for this process.
    pub fn enter(init: BorrowedFd<'_>, proc: OwnedFd, layout: Layout) -> Result<Self> {
        rustix::thread::move_into_thread_name_spaces(init, ThreadNameSpaceType::MOUNT)
            .context("enter the container's mount namespace")?;
        Ok(Self { is_container: true, ..Self::in_current_namespace(proc, layout)? })
    }

    /// The files of the mount namespace that this process is already in.
    pub fn in_current_namespace(proc: OwnedFd, layout: Layout) -> Result<Self> {
        let mounts = MountTable::read(proc.as_fd())?;
        let mut tree = Self { layout, mounts, volumes: Vec::new(), is_container: false, proc };
        let volumes = &tree.layout.volumes;
        let uncovered = volumes.iter().enumerate().filter(|(index, volume)| {
            !volumes[index + 1..]
                .iter()
                .any(|later| volume.destination.starts_with(&later.destination))
        });
        tree.volumes =
            uncovered.map(|(_, volume)| tree.locate_volume(volume)).collect::<Result<_>>()?;
        Ok(tree)
    }

    /// Every path at which the volume at `destination` is visible through a writable mount.
    pub fn writable_paths_of_volume(&self, destination: &Path) -> Result<Vec<PathBuf>> {
        let mut writable = Vec::new();
        for volume in self.volumes.iter().filter(|volume| volume.destination == destination) {
            for path in self.mounts.paths_of(&self.mounts.locate(&volume.path)?) {
                if self.mounts.mount_containing(&path)?.writable {
                    writable.push(path);
                }
            }
        }
        Ok(writable)
    }

    /// Finds where `volume` is mounted. Fails if the image's symlinks have caused another mount to
    /// cover it, since its real mount point is then unknown.
    fn locate_volume(&self, volume: &Volume) -> Result<MountedVolume> {
        let Volume { destination, source, secret } = volume.clone();
        let is_the_volume = |found: &ResolvedPath| {
            let identity = (found.metadata.dev(), found.metadata.ino());
            self.mounts.iter().any(|mount| mount.point == found.path)
                && (found.symlinks.is_empty() || source.is_none_or(|source| source == identity))
        };
        match self.find(&destination)?.filter(is_the_volume) {
            Some(found) => {
                Ok(MountedVolume { destination, path: found.path, kind: found.kind, secret })
            }
            None => Err(Error::refused(
                format!("the volume {}", display_path(&destination)),
                "the image's symlinks put another mount over it",
                "mount it at a path that is not a symlink in the image",
            )),
        }
    }

    pub(super) fn read_mounts(&self) -> Result<MountTable> {
        MountTable::read(self.proc.as_fd())
    }

    /// Resolves the absolute `path` as the container's init would.
    pub(super) fn resolve(&self, path: &Path) -> io::Result<ResolvedPath> {
        let mut symlinks = Vec::new();
        let path = path::resolve(Path::new("/"), path, |step| {
            let target = self.symlink_target(step)?;
            symlinks.extend(target.clone().map(|target| (step.to_owned(), target)));
            Ok(target)
        })?;
        let file = wasmlsm_longpath::open(&path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        let metadata = File::from(file).metadata()?;
        Ok(ResolvedPath { path, kind: FileKind::from_mode(metadata.mode()), metadata, symlinks })
    }

    /// Like [`Self::resolve`], but returns `None` if the path does not exist.
    pub(super) fn find(&self, path: &Path) -> Result<Option<ResolvedPath>> {
        match self.resolve(path) {
            Err(error) if is_missing(&error) => Ok(None),
            found => found.map(Some).path_context("find", path),
        }
    }

    /// Resolves the absolute `path`, treating missing components as if they will be created later.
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
        Ok(Some(self.proc_self_target(path).map_or_else(|| wasmlsm_longpath::read_link(path), Ok)?))
    }

    /// If `symlink` is procfs's `self` or `thread-self`, the target that it has for init.
    fn proc_self_target(&self, symlink: &Path) -> Option<PathBuf> {
        let pid = self.layout.init_pid;
        let target = match symlink.file_name()?.to_str()? {
            "self" => pid.to_string(),
            "thread-self" => format!("{pid}/task/{pid}"),
            _ => return None,
        };
        (self.mounts.mount_containing(symlink).ok()?.fs_type == "proc").then(|| target.into())
    }

    /// The volume that contains the resolved `path`, or `None` if the path is in the image.
    pub(super) fn volume_containing(&self, path: &Path) -> Option<&MountedVolume> {
        // Of two volumes at the same path the later one is on top, and `max_by_key` returns the
        // last maximum.
        let enclosing = self.volumes.iter().filter(|volume| path.starts_with(&volume.path));
        enclosing.max_by_key(|volume| volume.path.as_os_str().len())
    }

    /// The volume that the unresolved `path` appears to be in, or `None` for the image.
    pub(super) fn volume_by_destination(&self, path: &Path) -> Option<&MountedVolume> {
        let enclosing = self.volumes.iter().filter(|volume| path.starts_with(&volume.destination));
        enclosing.max_by_key(|volume| volume.destination.as_os_str().len())
    }

    /// The outermost mount points of procfs and sysfs.
    pub(super) fn kernel_mounts(&self) -> Vec<&Path> {
        let is_kernel = |fs_type: &str| matches!(fs_type, "proc" | "sysfs");
        let all = self.mounts.iter().filter(|mount| is_kernel(&mount.fs_type));
        let all: Vec<_> = all.map(|mount| &*mount.point).collect();
        let outermost =
            |point: &&Path| !all.iter().any(|other| other != point && point.starts_with(other));
        all.iter().copied().filter(outermost).collect()
    }
}

/// Whether `error` means that a path does not exist.
pub(super) fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}
