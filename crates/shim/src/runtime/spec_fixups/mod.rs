//! Rewrites the spec that libcontainer reads, wherever libcontainer would otherwise behave
//! differently from runc.
//!
//! The server keeps the spec as the client sent it. Whatever libcontainer cannot do at all is
//! removed from its copy here, and [`root`] does it after libcontainer has entered the container's
//! root.

mod cgroup_mounts;
mod process;
pub mod root;

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::oci::bundle::Bundle;
use crate::oci::seccomp;
use crate::sys::json::items;

/// Applies all fixups to `spec`, which is the JSON form of the spec of `bundle`.
pub fn apply(spec: &mut Value, bundle: &Bundle) -> Result<()> {
    // If the task is under review, `bundle` has overlays in place of some volumes.
    spec["mounts"] = json!(bundle.spec.mounts().as_deref().unwrap_or_default());
    spec["linux"]["cgroupsPath"] = bundle.cgroup.path().to_string_lossy().into();

    // libcontainer would pass these hooks the status `creating`, so init runs them itself.
    if let Some(hooks) = spec.get_mut("hooks").and_then(Value::as_object_mut) {
        hooks.remove("startContainer");
    }
    remove_empty_strings(spec);
    // libcontainer would pass the label even to a kernel without SELinux, which then refuses the
    // mount.
    if !Path::new("/sys/fs/selinux/enforce").exists() {
        spec["linux"]["mountLabel"] = Value::Null;
    }
    items(&mut spec["mounts"]).iter_mut().for_each(fix_mount);
    process::apply(&mut spec["process"], bundle.process()?)?;
    seccomp::swap_masks(&mut spec["linux"]["seccomp"]);
    root::remove_from_spec(spec, bundle);
    cgroup_mounts::rewrite(spec, bundle)
}

/// runc treats an empty string as an absent value, whereas libcontainer uses it.
fn remove_empty_strings(spec: &mut Value) {
    let clear = |value: &mut Value| {
        if *value == "" {
            *value = Value::Null;
        }
    };
    let fields =
        "/hostname /domainname /process/apparmorProfile /linux/mountLabel /linux/rootfsPropagation";
    for pointer in fields.split(' ') {
        spec.pointer_mut(pointer).map(clear);
    }
    for namespace in items(&mut spec["linux"]["namespaces"]) {
        namespace.get_mut("path").map(clear);
    }
}

fn fix_mount(mount: &mut Value) {
    // A tmpfs needs no source, but libcontainer requires one.
    if mount["source"].as_str().is_none_or(str::is_empty) {
        mount["source"] = "none".into();
    }
    // libcontainer knows only the recursive form of this option, and would drop the other from a
    // bind mount.
    for option in items(&mut mount["options"]).iter_mut().filter(|option| *option == "nosymfollow")
    {
        *option = "rnosymfollow".into();
    }
}
