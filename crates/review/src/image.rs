//! The file system that holds a node's reviews, whose size is their limit.
//!
//! A task can write faster than anything can measure, so only the kernel can keep it within a
//! limit. The file system is ext4 in a sparse file. It exists while it holds a review.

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

use crate::error::{Doing, show};
use crate::{Error, Result};

const PREFIX: &str = "max-";
const EXTENSION: &str = "ext4";
/// `mkfs.ext4` makes no smaller file system.
const MIN_SIZE: u64 = 1 << 20;
/// `mkfs.ext4` gives a smaller file system no journal.
const MIN_JOURNALLED_SIZE: u64 = 8 << 20;

/// An image file, known by its mount point. The file has the same name with `.ext4` after it.
#[derive(Debug, Clone)]
pub(crate) struct Image(PathBuf);

/// Orders the making, mounting and removing of the images in `dir`.
pub(crate) fn lock(dir: &Path) -> Result<File> {
    File::open(dir).and_then(|lock| lock.lock().map(|()| lock)).doing("lock", dir)
}

impl Image {
    /// The image that is mounted at `point`, if that is an image's name.
    pub fn at(point: &Path) -> Option<Self> {
        let is_ours = point.file_name()?.to_str()?.strip_prefix(PREFIX)?.parse::<u64>().is_ok();
        is_ours.then(|| Self(point.into())).filter(|image| image.file().is_file())
    }

    /// The images in `dir`. There are several after `max-size` has been changed.
    pub fn all_in(dir: &Path) -> Result<Vec<Self>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let entries = match dir.read_dir() {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
            entries => entries.doing("list", dir)?,
        };
        let mut images = Vec::new();
        for entry in entries {
            let file = entry.doing("list", dir)?.path();
            if file.extension() == Some(EXTENSION.as_ref()) {
                images.extend(Self::at(&file.with_extension("")));
            }
        }
        Ok(images)
    }

    /// Mounts it, after a reboot or a full disk, unless it has just been removed.
    pub fn ensure_mounted(&self) -> Result<()> {
        if self.is_mounted() && !self.has_aborted() {
            return Ok(());
        }
        let _lock = lock(self.0.parent().unwrap_or(&self.0))?;
        if self.file().exists() { self.mount() } else { Ok(()) }
    }

    /// The mounted image for a new review, or `None` if `dir`'s own file system is small enough.
    ///
    /// `held` is the size of the reviews that exist. The caller must have the [`lock`].
    pub fn for_new_review(storage: &Storage, held: u64) -> Result<Option<Self>> {
        let disk = rustix::fs::statvfs(&storage.dir).doing("measure", &storage.dir)?;
        if (1..=storage.max_size).contains(&(disk.f_blocks * disk.f_frsize)) {
            return Ok(None);
        }
        let image = Self(storage.dir.join(format!("{PREFIX}{}", storage.max_size)));
        if !image.file().exists() {
            let size = storage.max_size.saturating_sub(held).min(disk.f_bavail * disk.f_frsize);
            if size < MIN_SIZE {
                return Err(Error::Refused(format!(
                    "cannot hold changes in {}: less than 1 MiB is left of its disk or of `max-size`; make room, or commit or discard some",
                    show(&storage.dir)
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
        file.and_then(|file| file.set_len(size)).doing("hold changes in", &staged)?;
        // The file reads as zeros, so no table needs to be written out.
        let options = "-q -F -m 0 -b 4096 -i 4096 -I 256 -E lazy_itable_init=1,lazy_journal_init=1";
        self.run("mkfs.ext4", options, &[staged.as_ref()])?;
        fs::rename(&staged, self.file()).doing("rename", &staged)
    }

    pub fn is_mounted(&self) -> bool {
        let status =
            rustix::fs::statx(CWD, &self.0, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
        status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
    }

    /// Whether ext4 has stopped writing, as it does when the disk beneath the image is full.
    fn has_aborted(&self) -> bool {
        let touched = File::open(&self.0).and_then(|root| root.set_modified(SystemTime::now()));
        touched.is_err_and(|error| {
            matches!(Errno::from_io_error(&error), Some(Errno::ROFS | Errno::IO))
        })
    }

    fn mount(&self) -> Result<()> {
        if self.is_mounted() {
            // A new mount replays the journal. While a task still uses this one, it can be read.
            let is_unmounted = self.has_aborted()
                && rustix::mount::unmount(&self.0, UnmountFlags::empty()).is_ok();
            if !is_unmounted {
                return Ok(());
            }
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).doing("make", &self.0)?;
        let file = self.file();
        let mut options =
            String::from("-t ext4 -o loop,nodev,nosuid,discard,noinit_itable,errors=remount-ro");
        if file.metadata().doing("measure", &file)?.len() >= MIN_JOURNALLED_SIZE {
            // Otherwise a block that the disk had no room for would later read as zeros.
            options += ",data_err=abort";
        }
        // `mount` reuses the image's loop device if another mount namespace has one, which keeps
        // the kernel from mounting it twice.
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
            "cannot hold changes in {}, since {program} failed ({cause}); it needs root, e2fsprogs, loop devices and room on that disk, unless `dir` under `[reviews]` is a file system of its own that is no larger than `max-size`",
            show(&self.file())
        )))
    }

    /// Whether so little is left that a write may have been refused.
    pub fn is_full(&self) -> io::Result<bool> {
        let status = rustix::fs::statvfs(&self.0)?;
        let margin = (status.f_blocks / 16).min(1024);
        Ok(status.f_bavail <= margin || status.f_favail <= 1)
    }

    /// Waits until all that has been written is in the image file.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.0)?)?)
    }

    /// Unmounts and deletes it if `reviews`, a directory in it, is empty.
    pub fn remove_if_empty(&self, reviews: &Path) -> Result<()> {
        let _lock = lock(self.0.parent().unwrap_or(&self.0))?;
        if !self.is_mounted() || reviews.read_dir().doing("list", reviews)?.next().is_some() {
            return Ok(());
        }
        rustix::mount::unmount(&self.0, UnmountFlags::DETACH).doing("unmount", &self.0)?;
        // Removing the mount point also unmounts it from every other mount namespace.
        fs::remove_dir(&self.0).and_then(|()| fs::remove_file(self.file())).doing("remove", &self.0)
    }
}
