//! Reads the policy file of a task's image from its root file system.
//!
//! The server reads it as root, and the image is hostile. Only a regular file is opened, so a symlink
//! cannot expose a file of the node, and a FIFO or a device cannot block the server.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use wasmlsm_policy::Policy;
use wasmlsm_policy::image::{self, MAX_POLICY_BYTES, POLICY_PATH};

/// Returns the policy in the mounted root file system `root`, for a task that starts in `cwd`.
///
/// For an image without a policy this costs one system call.
pub fn read(root: &Path, cwd: &Path) -> Result<Option<Policy>> {
    // The file is directly in the root, so only the last component of this path is the image's.
    let path = root.join(POLICY_PATH.trim_start_matches('/'));
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let handle = match rustix::fs::open(&path, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(None),
        handle => File::from(handle.with_context(|| format!("cannot open {POLICY_PATH}"))?),
    };
    let metadata = handle.metadata()?;
    // The task could change the file through another hard link, for its next start.
    ensure!(
        metadata.is_file() && metadata.nlink() == 1,
        "{POLICY_PATH} is a link or not a regular file; build the image with one regular file there"
    );
    let mut content = Vec::new();
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
        .and_then(|file| file.take(MAX_POLICY_BYTES as u64 + 1).read_to_end(&mut content))
        .with_context(|| format!("cannot read {POLICY_PATH}"))?;
    Ok(image::parse_policy(POLICY_PATH, &content, Some(cwd))?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rustix::fs::{CWD, FileType};

    use super::*;

    const DOCUMENT: &str = "allow: {fs: '/data:ro'}";

    /// Reads the policy from a root in which `make` has created the policy file. `make` also gets
    /// the path of another file, which contains [`DOCUMENT`].
    fn read_made(make: impl FnOnce(&Path, &Path)) -> Result<Option<Policy>> {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("other"), DOCUMENT).unwrap();
        make(&root.path().join(&POLICY_PATH[1..]), &root.path().join("other"));
        read(root.path(), Path::new("/"))
    }

    #[test]
    fn a_regular_file_is_a_policy_and_a_missing_or_empty_one_is_none() {
        let policy = read_made(|path, _| fs::write(path, DOCUMENT).unwrap());
        assert_eq!(policy.unwrap().unwrap().allow.fs.len(), 1);
        assert_eq!(read_made(|_, _| ()).unwrap(), None);
        assert_eq!(read_made(|path, _| fs::write(path, "").unwrap()).unwrap(), None);
    }

    #[test]
    fn a_link_a_fifo_a_directory_and_a_huge_file_are_refused_without_being_read() {
        let makers: [fn(&Path, &Path); 4] = [
            |path, other| std::os::unix::fs::symlink(other, path).unwrap(),
            |path, other| fs::hard_link(other, path).unwrap(),
            |path, _| rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RUSR, 0).unwrap(),
            |path, _| fs::create_dir(path).unwrap(),
        ];
        for make in makers {
            assert!(read_made(make).unwrap_err().to_string().contains("not a regular file"));
        }
        let huge = read_made(|path, _| File::create(path).unwrap().set_len(1 << 40).unwrap());
        assert!(huge.unwrap_err().to_string().contains("at most 64 KiB"));
    }
}
