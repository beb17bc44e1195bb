//! Rewrites the spec's mounts of type `cgroup` under cgroup v1.
//!
//! libcontainer mounts every hierarchy writable, whatever the spec says, so a task could raise its
//! own limits. It also fails when the task has joined an existing pid namespace.

use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::LinuxNamespaceType;
use serde_json::{Value, json};

use crate::cgroups::{MANAGED_HIERARCHIES, OTHER_HIERARCHIES, ROOT};
use crate::oci::bundle::Bundle;

/// Replaces each `cgroup` mount with a tmpfs that contains a bind mount of each of the task's
/// cgroups.
pub fn rewrite(spec: &mut Value, bundle: &Bundle) -> Result<()> {
    let Some(mounts) = spec["mounts"].as_array_mut().filter(|_| !bundle.cgroup.is_unified()) else {
        return Ok(());
    };
    for mount in std::mem::take(mounts) {
        if mount["type"] == "cgroup" {
            mounts.extend(bound_cgroups(&mount, bundle)?);
        } else {
            mounts.push(mount);
        }
    }
    Ok(())
}

fn bound_cgroups(mount: &Value, bundle: &Bundle) -> Result<Vec<Value>> {
    let at = mount["destination"].as_str().unwrap_or_default();
    let tmpfs_options = ["noexec", "nosuid", "nodev", "mode=755"];
    let mut mounts = vec![
        json!({ "destination": at, "type": "tmpfs", "source": "tmpfs", "options": tmpfs_options }),
    ];
    let mut options = vec![json!("rbind")];
    options.extend(mount["options"].as_array().into_iter().flatten().cloned());
    // In a cgroup namespace runc mounts the hierarchies again, with these flags, which shows the
    // same directories.
    if bundle.has_new_namespace(LinuxNamespaceType::Cgroup) {
        options.extend(["rprivate", "noexec", "nosuid", "nodev"].map(Value::from));
    }
    for entry in Path::new(ROOT).read_dir().context("cannot list the node's cgroup hierarchies")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_joined =
            |name| MANAGED_HIERARCHIES.contains(&name) || OTHER_HIERARCHIES.contains(&name);
        if name != "unified" && name.split(',').any(is_joined) {
            let (source, at) = (bundle.cgroup.directory_in(&name), format!("{at}/{name}"));
            mounts.push(
                json!({ "destination": at, "type": "bind", "source": source, "options": options }),
            );
        }
    }
    Ok(mounts)
}
