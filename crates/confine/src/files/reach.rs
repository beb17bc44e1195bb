//! Refuses folder rules that would cover more volumes than their text says.

use std::path::Path;

use wasmlsm_policy::{FileAccess, FileKind, Rights};

use super::grants::{Grant, Grants};
use super::tree::Tree;
use crate::error::show;
use crate::{Error, Result};

pub(super) fn check(tree: &Tree, grants: &Grants) -> Result<()> {
    let mut as_written = FileAccess::default();
    for grant in &grants.list {
        as_written.allow(&grant.written, grant.kind, grant.rights);
    }
    for grant in grants.list.iter().filter(|grant| grant.kind == FileKind::Dir) {
        check_links(tree, grants, &as_written, grant)?;
        check_aliases(tree, grants, grant)?;
    }
    Ok(())
}

fn is_beneath(path: &Path, folder: &Path) -> bool {
    path != folder && path.starts_with(folder)
}

/// An image can link a rule's folder to `/`, or a volume's destination into a rule's folder.
fn check_links(tree: &Tree, grants: &Grants, as_written: &FileAccess, grant: &Grant) -> Result<()> {
    for volume in tree.volumes.iter().filter(|volume| is_beneath(&volume.path, &grant.path)) {
        let reaching = grant.rights & grants.access.allowed(&volume.path);
        if !as_written.granted(&volume.destination).contains(reaching) {
            return Err(Error::refused(
                &grant.item,
                format!("a symbolic link makes it cover the volume {}", show(&volume.destination)),
                "if that is meant, give the volume a rule too; if not, an `fs-deny`",
            ));
        }
    }
    Ok(())
}

/// Landlock knows a folder by its inode, so a rule also holds wherever else that is mounted, and
/// covers what is mounted beneath it there.
fn check_aliases(tree: &Tree, grants: &Grants, grant: &Grant) -> Result<()> {
    let access = &grants.access;
    let aliases = tree.mounts.paths_of(&tree.mounts.locate(&grant.path)?);
    for alias in aliases.iter().filter(|alias| !access.granted(alias).contains(grant.rights)) {
        for mount in tree.mounts.iter().filter(|mount| is_beneath(&mount.point, alias)) {
            // Writing leaks only into a mount that some rule makes writable.
            let writes = |own: &Grant| {
                own.path.starts_with(&mount.point) && access.write_root(&own.path).is_some()
            };
            let is_writable = mount.writable
                && (access.write_root(&mount.point).is_some() || grants.list.iter().any(writes));
            let leaking = if is_writable { grant.rights } else { grant.rights - Rights::CHANGE };
            let meant =
                |path: &Path| (access.granted(path) | access.denied(path)).contains(leaking);
            if !tree.mounts.paths_of(&mount.root).iter().any(|path| meant(path)) {
                let (alias, point) = (show(alias), show(&mount.point));
                return Err(Error::refused(
                    &grant.item,
                    format!("its folder is mounted at {alias} too, where it would cover {point}"),
                    "mount that volume elsewhere, or give it a rule or an `fs-deny`",
                ));
            }
        }
    }
    Ok(())
}
