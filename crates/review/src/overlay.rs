//! Mounts a review's upper layer over the original.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::{Doing, show};
use crate::{Error, Marks, Result, Review};

impl Review {
    /// A place to mount the folder at `index`.
    pub fn view(&self, index: usize) -> PathBuf {
        self.part(index, "view")
    }

    /// Mounts the folder at `index`, with its layer over it, at `point`.
    pub fn mount(&self, index: usize, point: &Path) -> Result<()> {
        let source = &self.about.folders[index].source;
        let paths = [source.clone(), self.part(index, "upper"), self.part(index, "work")];
        // By descriptor, since an option cannot hold every name, and the task can read the options.
        let opened = paths
            .iter()
            .map(|path| File::open(path).doing("open", path))
            .collect::<Result<Vec<_>>>()?;
        let named = ["lowerdir", "upperdir", "workdir"].iter().zip(&opened);
        let mut options: String =
            named.map(|(key, dir)| format!("{key}=/proc/self/fd/{},", dir.as_raw_fd())).collect();
        // With these off, each changed file is whole and at its own path in the upper layer.
        options += "metacopy=off,index=off,";
        options += match self.about.marks {
            Marks::Trusted => "redirect_dir=on",
            // The kernel follows no redirect that a user could have forged.
            Marks::User => "redirect_dir=nofollow,userxattr",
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
            Error::Refused(format!("cannot mount an overlay on {} ({error}); keep reviews on a local file system such as ext4 or XFS, not in {}", show(source), show(self.path())))
        })
    }

    pub(crate) fn unmount(&self) {
        for index in 0..self.about.folders.len() {
            while rustix::mount::unmount(self.view(index), UnmountFlags::DETACH).is_ok() {}
        }
    }
}
