//! Rewrites the spec where libcontainer, which reads it from the file, would get it wrong.

use std::path::Path;

use serde_json::{Value, json};

use crate::cgroups::{self, Cgroup};

/// The cgroup v1 controllers in which a program looks for its limits.
const CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "cpuset", "memory", "pids"];

pub fn spec(spec: &mut Value, cgroup: &Cgroup) {
    spec["linux"]["cgroupsPath"] = cgroup.path().to_string_lossy().into();

    // It would tell these hooks that the container is still being made, so init runs them.
    if let Some(hooks) = spec.get_mut("hooks").and_then(Value::as_object_mut) {
        hooks.remove("startContainer");
    }

    // It knows only the names without the `r`. No task can mount, so none has anything to share.
    if let Some(propagation) = spec["linux"].get_mut("rootfsPropagation") {
        let is_private = propagation.as_str().is_some_and(|own| own.ends_with("private"));
        *propagation = if is_private { "private" } else { "slave" }.into();
    }

    // To mount cgroup v1 it looks its pid up in the node's /proc, which fails in a joined namespace.
    let joins = |own: &Value| {
        own["type"] == "pid" && own["path"].as_str().is_some_and(|path| !path.is_empty())
    };
    if !cgroups::is_unified()
        && spec["linux"]["namespaces"].as_array().is_some_and(|all| all.iter().any(joins))
        && let Some(mounts) = spec.get_mut("mounts").and_then(Value::as_array_mut)
    {
        let replace = |mount: Value| {
            if mount["type"] == "cgroup" { bound_cgroups(&mount, cgroup) } else { vec![mount] }
        };
        *mounts = mounts.drain(..).flat_map(replace).collect();
    }
}

fn bound_cgroups(mount: &Value, cgroup: &Cgroup) -> Vec<Value> {
    let at = mount["destination"].as_str().unwrap_or_default();
    let folder = json!({ "destination": at, "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "nodev", "mode=755"] });
    let mounted =
        CONTROLLERS.into_iter().filter(|name| Path::new(cgroups::ROOT).join(name).exists());
    let bind = |name| {
        let source = format!("{}/{name}{}", cgroups::ROOT, cgroup.path().display());
        json!({ "destination": format!("{at}/{name}"), "type": "bind", "source": source, "options": ["rbind", "ro"] })
    };
    [folder].into_iter().chain(mounted.map(bind)).collect()
}
