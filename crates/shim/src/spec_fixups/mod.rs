//! Rewrites the spec that libcontainer reads, wherever it would otherwise not do what runc does.
//!
//! The shim keeps the spec as the client sent it. What libcontainer cannot do at all is taken out
//! here, and [`root`] does it once libcontainer has entered the container's root.

pub mod process;
pub mod root;
pub mod seccomp;

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::bundle::Bundle;

/// Changes `spec`, which is the JSON of `bundle`'s spec.
pub fn apply(spec: &mut Value, bundle: &Bundle) -> Result<()> {
    // A review has put its overlays in the place of some volumes.
    spec["mounts"] = json!(bundle.spec.mounts().as_deref().unwrap_or_default());
    spec["linux"]["cgroupsPath"] = bundle.cgroup.path().to_string_lossy().into();

    // libcontainer would tell these hooks that the container is still being made, so init runs them.
    if let Some(hooks) = spec.get_mut("hooks").and_then(Value::as_object_mut) {
        hooks.remove("startContainer");
    }
    remove_empty_strings(spec);
    // It would pass the label to a kernel without SELinux, which refuses the mount.
    if !Path::new("/sys/fs/selinux/enforce").exists() {
        spec["linux"]["mountLabel"] = Value::Null;
    }
    items(&mut spec["mounts"]).iter_mut().for_each(fix_mount);
    process::apply(&mut spec["process"], bundle.process()?)?;
    seccomp::swap_masks(&mut spec["linux"]["seccomp"]);
    root::take_out(spec, bundle);
    crate::cgroups::mounts::rewrite(spec, bundle)
}

/// The items of a JSON list, or none if `list` is something else.
pub fn items(list: &mut Value) -> &mut [Value] {
    list.as_array_mut().map_or(&mut [], Vec::as_mut_slice)
}

/// To runc an empty string is no value, and to libcontainer it is one.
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
    // A tmpfs needs no source, but libcontainer wants one.
    if mount["source"].as_str().is_none_or(str::is_empty) {
        mount["source"] = "none".into();
    }
    // It knows this flag only in its recursive form, and would drop the other from a bind mount.
    for option in items(&mut mount["options"]).iter_mut().filter(|option| *option == "nosymfollow")
    {
        *option = "rnosymfollow".into();
    }
}
