//! Rejects a rule for a directory if symlinks or bind mounts would extend it to a volume that the
//! rule's text does not cover.

use std::path::Path;

use wasmlsm_policy::{FileAccess, FileKind, Rights};

use super::grants::{Grant, Grants};
use super::tree::FileTree;
use crate::error::display_path;
use crate::{Error, Result};

pub(super) fn check(tree: &FileTree, grants: &Grants) -> Result<()> {
    let mut as_written = FileAccess::default();
    for grant in &grants.list {
        as_written.allow(&grant.written, grant.kind, grant.rights);
    }
    for grant in grants.list.iter().filter(|grant| grant.kind == FileKind::Dir) {
        check_symlinks(tree, grants, &as_written, grant)?;
        check_aliases(tree, grants, grant)?;
    }
    Ok(())
}

fn is_beneath(path: &Path, directory: &Path) -> bool {
    path != directory && path.starts_with(directory)
}

/// An image can make a rule's directory a symlink to `/`, or make a volume's destination a symlink
/// into a rule's directory.
fn check_symlinks(
    tree: &FileTree,
    grants: &Grants,
    as_written: &FileAccess,
    grant: &Grant,
) -> Result<()> {
    for volume in tree.volumes.iter().filter(|volume| is_beneath(&volume.path, &grant.path)) {
        let mut leaking = grant.rights & grants.access.allowed(&volume.path);
        // Many images make `/var/run` a symlink to `/run`, so a rule for a pid file there covers a
        // pod's read-only token volume, on which it can write nothing.
        let mut mounts = tree.mounts.iter().filter(|mount| mount.point.starts_with(&volume.path));
        if mounts.all(|mount| !mount.writable) {
            leaking -= Rights::CHANGE;
        }
        if !as_written.granted(&volume.destination).contains(leaking) {
            return Err(Error::refused(
                &grant.item,
                format!(
                    "a symlink makes it cover the volume {}",
                    display_path(&volume.destination)
                ),
                "if that is meant, give the volume a rule too; if not, an `fs-deny`",
            ));
        }
    }
    Ok(())
}

/// Landlock identifies a directory by its inode. A rule therefore also applies wherever else that
/// directory is mounted, and covers the mounts beneath it there.
fn check_aliases(tree: &FileTree, grants: &Grants, grant: &Grant) -> Result<()> {
    let access = &grants.access;
    let aliases = tree.mounts.paths_of(&tree.mounts.locate(&grant.path)?);
    for alias in aliases.iter().filter(|alias| !access.granted(alias).contains(grant.rights)) {
        for mount in tree.mounts.iter().filter(|mount| is_beneath(&mount.point, alias)) {
            // Write rights leak only into a mount that some rule makes writable.
            let writes = |other: &Grant| {
                other.path.starts_with(&mount.point) && access.write_root(&other.path).is_some()
            };
            let is_writable = mount.writable
                && (access.write_root(&mount.point).is_some() || grants.list.iter().any(writes));
            let leaking = if is_writable { grant.rights } else { grant.rights - Rights::CHANGE };
            let is_intended =
                |path: &Path| (access.granted(path) | access.denied(path)).contains(leaking);
            if !tree.mounts.paths_of(&mount.root).iter().any(|path| is_intended(path)) {
                let (alias, point) = (display_path(alias), display_path(&mount.point));
                return Err(Error::refused(
                    &grant.item,
                    format!(
                        "its directory is mounted at {alias} too, where it would cover {point}"
                    ),
                    "mount that volume elsewhere, or give it a rule or an `fs-deny`",
                ));
            }
        }
    }
    Ok(())
}
