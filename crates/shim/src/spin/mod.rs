//! Loads the Spin application of a task's image, and unpacks its files into the task's root.
//!
//! This code runs in the server, as root, before the container is built. It may call
//! [`crate::runtime`], [`crate::oci`] and [`crate::containerd`]. A task whose command is a file
//! gets no further than [`command::names_a_file`], and asks containerd nothing.

mod command;

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use wasmlsm_policy::Policy;
use wasmlsm_spin::Application;

use crate::containerd::image::Image;
use crate::oci::bundle::Bundle;
use crate::runtime::with_file_owner;

/// The directory of the container that has the files of each component, under the component's id.
pub const FILES_DIRECTORY: &str = "/.spin";
/// Where SpinKube mounts the certificates that an application trusts.
const CA_FILE: &str = "/etc/ssl/certs/ca-certificates.crt";
pub const CANNOT_RUN: &str = "cannot run the Spin application";

/// The Spin application that a task runs.
pub struct SpinTask {
    pub image: wasmlsm_spin::Image,
    pub application: Application,
}

impl SpinTask {
    /// Returns `None` unless the task runs a Spin application. The bundle's root must be mounted.
    pub fn find(image: &Image, bundle: &Bundle) -> Result<Option<Self>> {
        if command::names_a_file(bundle)? {
            return Ok(None);
        }
        let load = || {
            let Some((image, digest)) = image.spin_image()? else { return Ok(None) };
            let environment = bundle.process()?.env().as_deref().unwrap_or_default();
            let application = image.load(environment, FILES_DIRECTORY.as_ref())?;
            let application = Application { digest: Some(digest), ..application };
            anyhow::Ok(Some(Self { image, application }))
        };
        load().context(CANNOT_RUN)
    }

    /// Narrows the admitted `policy` to what the application lists, and makes it trust the
    /// certificates that SpinKube has mounted.
    pub fn adjust(&self, policy: &mut Policy, bundle: &Bundle) -> Result<()> {
        if policy.ca_file.is_none() && bundle.source_of(CA_FILE.as_ref())?.is_some() {
            policy.ca_file = Some(CA_FILE.into());
        }
        self.application.restrict(policy)
    }

    /// Unpacks the application's files into the root of `bundle`, where they count as the task's
    /// disk space and are removed with it. Also supplies a command if the spec has none.
    pub fn prepare(&self, image: &Image, bundle: &mut Bundle) -> Result<()> {
        // The directory is directly in the root, so only the last part of this path is the image's.
        let directory = bundle.root().join(FILES_DIRECTORY.trim_start_matches('/'));
        let content = image.content_store()?;
        let unpacked = with_file_owner((bundle.node_uid(0), bundle.node_gid(0)), || {
            replace_with_empty_directory(&directory)
                .with_context(|| format!("cannot make {FILES_DIRECTORY} in the container"))?;
            self.image.unpack_files(&self.application, &directory, &content)
        });
        unpacked.context(CANNOT_RUN)?;
        if let Some(process) = bundle.spec.process_mut()
            && process.args().as_ref().is_none_or(Vec::is_empty)
        {
            process.set_args(Some(vec!["/".into()]));
        }
        Ok(())
    }
}

/// An earlier task of the container, or a layer of the image, may have left something at `path`. No
/// symlink is followed, and no process of the container is running.
fn replace_with_empty_directory(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path)?,
        other => other.and_then(|_| fs::remove_file(path))?,
    }
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symlink_in_place_of_the_directory_is_replaced_and_not_followed() {
        let root = tempfile::tempdir().unwrap();
        let (directory, other) = (root.path().join(".spin"), root.path().join("other"));
        fs::create_dir_all(other.join("kept")).unwrap();
        std::os::unix::fs::symlink(&other, &directory).unwrap();
        for _ in 0..2 {
            replace_with_empty_directory(&directory).unwrap();
            assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
            std::os::unix::fs::symlink(&other, directory.join("inside")).unwrap();
        }
        assert!(other.join("kept").exists());
    }
}
