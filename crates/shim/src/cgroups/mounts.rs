//! The spec's mount of type `cgroup`, where libcontainer would get it wrong.

use std::path::Path;

use serde_json::{Value, json};

use crate::cgroups::{self, Cgroup};

/// The cgroup v1 controllers in which a program looks for its limits.
const CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "cpuset", "memory", "pids"];

pub fn rewrite(spec: &mut Value, cgroup: &Cgroup) {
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
