//! Mounts the overlay that shows a review's upper layer on top of the original.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::{IoContext, display_path};
use crate::{Error, Result, Review, XattrNamespace};

impl Review {
    /// An empty directory in the review on which the overlay for directory `index` can be mounted.
    pub fn mount_point(&self, index: usize) -> PathBuf {
        self.layer_path(index, "view")
    }

    /// Mounts the overlay for the reviewed directory `index` at `point`.
    pub fn mount(&self, index: usize, point: &Path) -> Result<()> {
        let source = &self.about.folders[index].source;
        let paths =
            [source.clone(), self.layer_path(index, "upper"), self.layer_path(index, "work")];
        // The directories are passed as descriptors, because a mount option cannot express every
        // path, and because the task can read the options.
        let opened = paths
            .iter()
            .map(|path| File::open(path).io_context("open", path))
            .collect::<Result<Vec<_>>>()?;
        let named = ["lowerdir", "upperdir", "workdir"].iter().zip(&opened);
        let mut options: String =
            named.map(|(key, dir)| format!("{key}=/proc/self/fd/{},", dir.as_raw_fd())).collect();
        // With these features off, every changed file is complete and at its own path in the upper
        // layer.
        options += "metacopy=off,index=off,";
        options += match self.about.xattr_namespace {
            XattrNamespace::Trusted => "redirect_dir=on",
            // With `userxattr` a user could forge redirects, so the kernel does not follow them.
            XattrNamespace::User => "redirect_dir=nofollow,userxattr",
        };
        let mounted =
            std::ffi::CString::new(options).map_err(io::Error::from).and_then(|options| {
                Ok(rustix::mount::mount(
                    "wasmlsm-review",
                    point,
                    "overlay",
                    MountFlags::empty(),
                    &*options,
                )?)
            });
        mounted.map_err(|error| {
            Error::Refused(format!("cannot mount an overlay on {} ({error}); keep reviews on a local file system such as ext4 or XFS, not in {}", display_path(source), display_path(self.path())))
        })
    }

    pub(crate) fn unmount(&self) {
        for index in 0..self.about.folders.len() {
            while rustix::mount::unmount(self.mount_point(index), UnmountFlags::DETACH).is_ok() {}
        }
    }
}
