//! Mounts the root file system of a task with a user namespace, when the snapshotter does not
//! change the owners of the image's files and instead asks for idmapped layers with the options
//! `uidmap=` and `gidmap=`.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use containerd_shimkit::zygote::WireFd;
use rustix::mount::{MountFlags, MountPropagationFlags};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::mount_api::{self, Attributes};

use super::namespace;
use crate::worker::Job;

/// The job that makes the idmapped mount in a private mount namespace, and returns a detached copy
/// of it.
#[derive(Serialize, Deserialize)]
pub struct MountIdmapped {
    pub kind: String,
    pub source: String,
    pub options: Vec<String>,
    /// An empty directory on which the overlay can be mounted.
    pub target: PathBuf,
}

/// Whether `option` of a snapshot's mount asks for an idmapped mount.
pub fn is_mapping(option: &str) -> bool {
    option.starts_with("uidmap=") || option.starts_with("gidmap=")
}

impl Job for MountIdmapped {
    type Output = WireFd<OwnedFd>;

    fn execute(self) -> Result<WireFd<OwnedFd>> {
        let value = |key| self.options.iter().find_map(|option| option.strip_prefix(key));
        // containerd writes the ranges as `0:1000:1,1:2000:65535`.
        let map = |key| value(key).unwrap_or_default().replace(':', " ").replace(',', "\n");
        let namespace = namespace::create(&map("uidmap="), &map("gidmap="))?;
        let idmapped = |path: &str| -> Result<OwnedFd> {
            let copy = mount_api::clone(File::open(path)?.as_fd(), true)?;
            Attributes::idmap(namespace.as_fd())
                .apply_recursively(copy.as_fd())
                .context("cannot make an idmapped mount")?;
            Ok(copy)
        };
        namespace::unshare_mounts()?;
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;

        let root_uid = value("uidmap=")
            .unwrap_or_default()
            .split(',')
            .find_map(|range| range.strip_prefix("0:")?.split(':').next()?.parse::<u32>().ok());
        let mount = match &*self.kind {
            // For an image without file system layers, containerd asks for a mapping although it
            // has already given the empty root to the mapped user. Mapping that again would leave
            // the root without an owner, and nobody could create anything in it.
            "bind" if Some(std::fs::metadata(&self.source)?.uid()) == root_uid => {
                mount_api::clone(File::open(&self.source)?.as_fd(), true)?
            }
            "bind" => idmapped(&self.source)?,
            "overlay" => {
                // Before Linux 6.15 an overlay's layers must be attached mounts, so each idmapped
                // copy is mounted over its original.
                let mut layers = Vec::new();
                for path in value("lowerdir=").unwrap_or_default().split(':') {
                    let layer = idmapped(path)?;
                    mount_api::attach(layer.as_fd(), File::open(path)?.as_fd())?;
                    layers.push(layer);
                }
                let names = Vec::from_iter(
                    layers.iter().map(|layer| format!("/proc/self/fd/{}", layer.as_raw_fd())),
                );
                let is_kept = |option: &&String| {
                    !is_mapping(option)
                        && !option.starts_with("lowerdir=")
                        && !["ro", "rw"].contains(&option.as_str())
                };
                let mut data = Vec::from_iter(self.options.iter().filter(is_kept).cloned());
                data.push(format!("lowerdir={}", names.join(":")));
                let data = CString::new(data.join(","))?;
                rustix::mount::mount(
                    &self.source,
                    &self.target,
                    "overlay",
                    MountFlags::empty(),
                    &*data,
                )?;
                mount_api::clone(File::open(&self.target)?.as_fd(), false)?
            }
            other => {
                bail!("a root of type {other} cannot be idmapped; use the overlayfs snapshotter")
            }
        };
        if self.options.iter().any(|option| option == "ro") {
            Attributes::READ_ONLY.apply_to(mount.as_fd())?;
        }
        Ok(mount.into())
    }
}
