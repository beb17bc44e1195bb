//! Finds the policy file that unpacking an image's layers would leave in the root file system.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use wasmlsm_policy::image::{MAX_POLICY_BYTES, POLICY_PATH};
use wasmlsm_policy::path;

use crate::support::image_archive::{Archive, Image};

/// Returns the content of the image's policy file, which is empty if there is none.
///
/// An image that could put the file in place through a link is refused, because it could show one
/// policy here and another to the node.
pub fn policy_file(archive: &Archive, image: &Image) -> Result<Vec<u8>> {
    let (mut content, mut link_names) = (Vec::new(), HashSet::new());
    for (layer, number) in image.layers.iter().zip(1..) {
        archive
            .read(*layer)
            .and_then(|layer| apply(layer, &mut content, &mut link_names))
            .with_context(|| format!("layer {number}"))?;
    }
    Ok(content)
}

/// Updates `content` with the changes of one layer. `link_names` collects the file names of the
/// symlinks and hard links in all layers so far.
fn apply(
    layer: impl Read,
    content: &mut Vec<u8>,
    link_names: &mut HashSet<OsString>,
) -> Result<()> {
    let root = Path::new("/");
    let policy_name = POLICY_PATH.trim_start_matches('/');
    let whiteout_name = format!(".wh.{policy_name}");
    let mut is_in_this_layer = false;
    for entry in tar::Archive::new(layer).entries()? {
        let mut entry = entry?;
        check_name_is_unambiguous(&mut entry)?;
        let (path, kind) = (path::absolute(root, &entry.path()?), entry.header().entry_type());
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
        if kind.is_symlink() || kind.is_hard_link() {
            link_names.insert(name.into());
        }
        let links_to_policy = kind.is_hard_link()
            && entry
                .link_name()?
                .is_some_and(|target| path::absolute(root, &target) == Path::new(POLICY_PATH));
        let is_behind_link = (name == policy_name || *name == *whiteout_name)
            && parent.iter().any(|directory| link_names.contains(directory));
        ensure!(
            !links_to_policy && !is_behind_link,
            "it can change {POLICY_PATH} through a link; build the image with one regular file there"
        );
        if path == Path::new(POLICY_PATH) && kind.is_file() {
            content.clear();
            entry.take(MAX_POLICY_BYTES as u64 + 1).read_to_end(content)?;
            is_in_this_layer = true;
        } else if path.starts_with(POLICY_PATH) {
            bail!("its {POLICY_PATH} is not a regular file; build the image with one there");
        } else if parent == root && *name == *whiteout_name && !is_in_this_layer {
            content.clear();
        }
    }
    Ok(())
}

/// Refuses the PAX records with which containerd would give an entry another name than we do.
fn check_name_is_unambiguous(entry: &mut tar::Entry<'_, impl Read>) -> Result<()> {
    let mut seen = HashSet::new();
    for record in entry.pax_extensions()?.into_iter().flatten() {
        let key = record?.key_bytes();
        let is_repeated = matches!(key, b"path" | b"linkpath" | b"size") && !seen.insert(key);
        ensure!(
            !is_repeated && key != b"GNU.sparse.name",
            "an entry has more than one name or size, or is a sparse file; build the layer without `--sparse`"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_containerd_would_name_differently_is_refused() {
        let policy_of = |records: &[(&str, &str)]| {
            let mut layer = tar::Builder::new(Vec::new());
            layer.append_pax_extensions(
                records.iter().map(|(key, value)| (*key, value.as_bytes())),
            )?;
            let mut header = tar::Header::new_ustar();
            header.set_size(6);
            layer.append_data(&mut header, "x", &b"policy"[..])?;
            let mut content = Vec::new();
            apply(&*layer.into_inner()?, &mut content, &mut HashSet::new()).map(|()| content)
        };
        assert_eq!(policy_of(&[("path", "wasmlsm-policy.yaml")]).unwrap(), b"policy");
        assert!(policy_of(&[("path", "x"), ("path", "wasmlsm-policy.yaml")]).is_err());
        assert!(policy_of(&[("GNU.sparse.name", "wasmlsm-policy.yaml")]).is_err());
    }
}
