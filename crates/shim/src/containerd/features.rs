//! The reply to `-info`, which tells containerd what this runtime supports. The CRI offers pods
//! only the features that are listed here.

use anyhow::Result;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::types::introspection::{RuntimeInfo, RuntimeVersion};
use serde_json::json;

/// containerd's name for the OCI runtime specification's `Features`, which it reads as JSON.
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";

const MOUNT_OPTIONS: &str = "atime bind defaults dev diratime exec idmap noatime nodev nodiratime noexec norelatime \
    nostrictatime nosuid nosymfollow private ratime rbind rdev rdiratime relatime rexec ridmap rnoatime \
    rnodev rnodiratime rnoexec rnorelatime rnostrictatime rnosuid rnosymfollow ro rprivate rrelatime rro \
    rrw rshared rslave rstrictatime rsuid rsymfollow runbindable rw shared slave strictatime suid \
    tmpcopyup unbindable";

pub fn runtime_info() -> Result<RuntimeInfo> {
    let words = |text: &'static str| Vec::from_iter(text.split_whitespace());
    let named = |prefix: &str, text| {
        Vec::from_iter(words(text).iter().map(|word| format!("{prefix}{word}")))
    };
    let features = json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": "1.2.0",
        "hooks": words("prestart createRuntime createContainer startContainer poststart poststop"),
        "mountOptions": words(MOUNT_OPTIONS),
        "linux": {
            "namespaces": words("cgroup ipc mount network pid time user uts"),
            "cgroup": { "v1": true, "v2": true, "systemd": true, "systemdUser": false, "rdma": false },
            "seccomp": {
                "enabled": true,
                "actions": named("SCMP_ACT_", "ALLOW ERRNO KILL KILL_PROCESS KILL_THREAD LOG NOTIFY TRACE TRAP"),
                "operators": named("SCMP_CMP_", "EQ GE GT LE LT MASKED_EQ NE"),
            },
            "apparmor": { "enabled": true },
            "selinux": { "enabled": false },
            "mountExtensions": { "idmap": { "enabled": true } },
        },
    });
    let features = Any {
        type_url: FEATURES_TYPE.into(),
        value: serde_json::to_vec(&features)?,
        ..Any::default()
    };
    Ok(RuntimeInfo {
        name: super::identity::RUNTIME.into(),
        version: Some(RuntimeVersion {
            version: super::identity::VERSION.into(),
            ..Default::default()
        })
        .into(),
        features: Some(features).into(),
        ..Default::default()
    })
}
