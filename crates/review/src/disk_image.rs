//! The disk image in which a node stores its reviews. The size of the image is their quota.
//!
//! A task can write faster than any process can measure, so only the kernel can enforce the limit.
//! The image is a sparse file with an ext4 file system, and exists only while it contains a review.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use wasmlsm_policy::node::Storage;

use crate::error::{IoContext, display_path};
use crate::{Error, Result};

const PREFIX: &str = "max-";
const EXTENSION: &str = "ext4";
/// The smallest file system that `mkfs.ext4` creates.
const MIN_SIZE: u64 = 1 << 20;
/// The smallest file system that `mkfs.ext4` gives a journal.
const MIN_JOURNALLED_SIZE: u64 = 8 << 20;

/// A disk image, identified by its mount point. The image file has the same path followed by
/// `.ext4`.
#[derive(Debug, Clone)]
pub(crate) struct DiskImage(PathBuf);

/// Takes the lock that serializes creating, mounting and removing the images in `dir`.
pub(crate) fn lock(dir: &Path) -> Result<File> {
    File::open(dir).and_then(|lock| lock.lock().map(|()| lock)).io_context("lock", dir)
}

impl DiskImage {
    /// The image whose mount point is `point`, or `None` if no image has that name.
    pub fn at(point: &Path) -> Option<Self> {
        let is_image_name =
            point.file_name()?.to_str()?.strip_prefix(PREFIX)?.parse::<u64>().is_ok();
        is_image_name.then(|| Self(point.into())).filter(|image| image.file().is_file())
    }

    /// The images in `dir`. There are several after `max-size` has been changed.
    pub fn all_in(dir: &Path) -> Result<Vec<Self>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let entries = match dir.read_dir() {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
            entries => entries.io_context("list", dir)?,
        };
        let mut images = Vec::new();
        for entry in entries {
            let file = entry.io_context("list", dir)?.path();
            if file.extension() == Some(EXTENSION.as_ref()) {
                images.extend(Self::at(&file.with_extension("")));
            }
        }
        Ok(images)
    }

    /// Mounts the image again after a reboot or a full disk, unless it has just been removed.
    pub fn ensure_mounted(&self) -> Result<()> {
        if self.is_mounted() && !self.has_aborted() {
            return Ok(());
        }
        let _lock = lock(self.0.parent().unwrap_or(&self.0))?;
        if self.file().exists() { self.mount() } else { Ok(()) }
    }

    /// Returns the mounted image for a new review, creating it if necessary. Returns `None` if the
    /// file system of the configured directory is itself no larger than the quota.
    ///
    /// `used` is the size of the existing reviews. The caller must hold the [`lock`].
    pub fn for_new_review(storage: &Storage, used: u64) -> Result<Option<Self>> {
        let disk = rustix::fs::statvfs(&storage.dir).io_context("measure", &storage.dir)?;
        if (1..=storage.max_size).contains(&(disk.f_blocks * disk.f_frsize)) {
            return Ok(None);
        }
        let image = Self(storage.dir.join(format!("{PREFIX}{}", storage.max_size)));
        if !image.file().exists() {
            let size = storage.max_size.saturating_sub(used).min(disk.f_bavail * disk.f_frsize);
            if size < MIN_SIZE {
                return Err(Error::Refused(format!(
                    "cannot hold changes in {}: less than 1 MiB is left of its disk or of `max-size`; free some disk space, or commit or discard some reviews",
                    display_path(&storage.dir)
                )));
            }
            image.format(size)?;
        }
        image.mount().map(|()| Some(image))
    }

    pub fn mount_point(&self) -> &Path {
        &self.0
    }

    fn file(&self) -> PathBuf {
        self.0.with_extension(EXTENSION)
    }

    fn format(&self, size: u64) -> Result<()> {
        let staged = self.0.with_extension("new");
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged);
        file.and_then(|file| file.set_len(size)).io_context("hold changes in", &staged)?;
        // A new sparse file reads as zeros, so the inode tables and the journal need no
        // initialization.
        let options = "-q -F -m 0 -b 4096 -i 4096 -I 256 -E lazy_itable_init=1,lazy_journal_init=1";
        self.run("mkfs.ext4", options, &[staged.as_ref()])?;
        fs::rename(&staged, self.file()).io_context("rename", &staged)
    }

    pub fn is_mounted(&self) -> bool {
        let stat = rustix::fs::statx(CWD, &self.0, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
        stat.is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    }

    /// Whether ext4 has stopped accepting writes, as it does when the disk under the image is full.
    fn has_aborted(&self) -> bool {
        let touched = File::open(&self.0).and_then(|root| root.set_modified(SystemTime::now()));
        touched.is_err_and(|error| {
            matches!(Errno::from_io_error(&error), Some(Errno::ROFS | Errno::IO))
        })
    }

    fn mount(&self) -> Result<()> {
        if self.is_mounted() {
            // Mounting again replays the journal. If a task still uses the old mount, it stays, and
            // can at least be read.
            let is_unmounted = self.has_aborted()
                && rustix::mount::unmount(&self.0, UnmountFlags::empty()).is_ok();
            if !is_unmounted {
                return Ok(());
            }
        }
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .io_context("create", &self.0)?;
        let file = self.file();
        let mut options =
            String::from("-t ext4 -o loop,nodev,nosuid,discard,noinit_itable,errors=remount-ro");
        if file.metadata().io_context("measure", &file)?.len() >= MIN_JOURNALLED_SIZE {
            // Without this option, a block for which the disk had no space would later read as
            // zeros.
            options += ",data_err=abort";
        }
        // If another mount namespace already has a loop device for the image, `mount` reuses it.
        // That keeps the kernel from mounting the same file as two separate file systems.
        self.run("mount", &options, &[file.as_ref(), self.0.as_ref()])
    }

    fn run(&self, program: &str, options: &str, paths: &[&OsStr]) -> Result<()> {
        let mut search_path = std::ffi::OsString::from("/usr/sbin:/usr/bin:/sbin:/bin:");
        search_path.push(std::env::var_os("PATH").unwrap_or_else(|| "/bin".into()));
        let mut command = Command::new(program);
        command.args(options.split(' ')).args(paths).env("PATH", search_path).stdin(Stdio::null());
        let cause = match command.output() {
            Ok(output) if output.status.success() => return Ok(()),
            Ok(output) => wasmlsm_policy::printable(String::from_utf8_lossy(&output.stderr).trim()),
            Err(error) => error.to_string(),
        };
        Err(Error::Refused(format!(
            "cannot hold changes in {}, since {program} failed ({cause}); it needs root, e2fsprogs, loop devices and free space on that disk, unless `dir` under `[reviews]` is a file system of its own that is no larger than `max-size`",
            display_path(&self.file())
        )))
    }

    /// Whether so little space or so few inodes are left that a write may have failed.
    pub fn is_full(&self) -> io::Result<bool> {
        let stat = rustix::fs::statvfs(&self.0)?;
        let margin = (stat.f_blocks / 16).min(1024);
        Ok(stat.f_bavail <= margin || stat.f_favail <= 1)
    }

    /// Waits until all writes have reached the image file.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.0)?)?)
    }

    /// Unmounts and deletes the image if `reviews`, a directory in it, is empty.
    pub fn remove_if_empty(&self, reviews: &Path) -> Result<()> {
        let _lock = lock(self.0.parent().unwrap_or(&self.0))?;
        if !self.is_mounted() || reviews.read_dir().io_context("list", reviews)?.next().is_some() {
            return Ok(());
        }
        rustix::mount::unmount(&self.0, UnmountFlags::DETACH).io_context("unmount", &self.0)?;
        // Removing the mount point also unmounts the image in every other mount namespace.
        fs::remove_dir(&self.0)
            .and_then(|()| fs::remove_file(self.file()))
            .io_context("remove", &self.0)
    }
}
