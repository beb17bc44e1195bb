//! Tells, before the container exists, whether a task's command is a file.
//!
//! A Spin image has no files and no entrypoint, so its command is a placeholder such as `/`. The
//! answer decides only whether containerd is asked about the image. What a command really refers to
//! is resolved later, in the container.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use wasmlsm_policy::path;

use crate::oci::bundle::Bundle;
use crate::oci::process;

/// Whether the command is a regular file of the bundle's mounted root or of one of its volumes.
pub fn names_a_file(bundle: &Bundle) -> Result<bool> {
    let Ok(invocation) = process::invocation(bundle.process()?) else { return Ok(false) };
    let name = invocation.file();
    let directories = invocation.search_path().split(':').filter(|_| !name.contains('/'));
    Ok(directories.chain(["."]).any(|directory| {
        let path = path::absolute(invocation.cwd.as_ref(), &Path::new(directory).join(name));
        is_file_in(&bundle.root(), &path) || is_file_in_volume(bundle, &path)
    }))
}

fn is_file_in_volume(bundle: &Bundle, path: &Path) -> bool {
    bundle.spec.mounts().iter().flatten().any(|mount| {
        match (path.strip_prefix(mount.destination()), bundle.bind_source(mount)) {
            (Ok(inside), Some(source)) if inside == "" => source.is_file(),
            (Ok(inside), Some(source)) => is_file_in(&source, inside),
            _ => false,
        }
    })
}

/// Resolves `path` as if `root` were the root directory, so that no symlink leads out of it.
fn is_file_in(root: &Path, path: &Path) -> bool {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    rustix::fs::open(root, flags, Mode::empty())
        .and_then(|root| rustix::fs::openat2(root, path, flags, Mode::empty(), resolve))
        .is_ok_and(|file| File::from(file).metadata().is_ok_and(|metadata| metadata.is_file()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_of_the_root_or_of_a_volume_is_found_and_a_placeholder_is_not() {
        let node = tempfile::tempdir().unwrap();
        let (root, volume) = (node.path().join("root"), node.path().join("volume"));
        for file in [root.join("bin/sh"), volume.join("app.wasm")] {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        std::os::unix::fs::symlink(volume.join("app.wasm"), root.join("outside")).unwrap();
        let is_file = |command: &[&str]| {
            let bundle = Bundle::for_test(json!({
                "process": { "cwd": "/", "args": command, "user": { "uid": 0, "gid": 0 } },
                "root": { "path": root },
                "mounts": [
                    { "destination": "/data", "type": "bind", "source": volume },
                    { "destination": "/one", "type": "bind", "source": volume.join("app.wasm") },
                ],
            }));
            names_a_file(&bundle).unwrap()
        };
        assert!(["sh", "/bin/sh", "data/app.wasm#run", "/one"].iter().all(|it| is_file(&[it])));
        assert!(!["/", "placeholder", "/data", "/outside"].iter().any(|it| is_file(&[it])));
        assert!(!is_file(&[]));
    }
}
