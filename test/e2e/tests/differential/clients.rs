//! Compares the containers that `ctr` and nerdctl create from their flags.

use wasmlsm_e2e::differential::{self, Comparison, IMAGE, RUNTIMES, UNCONFINED};
use wasmlsm_e2e::{Client, RUNTIME, TempTree, paths, run, run_ok};

use crate::spec;

#[test]
fn ctr_gives_the_same_container() {
    spec::ensure_ready();
    let data = TempTree::new("a=1");
    let volume =
        format!("--mount type=bind,src={},dst=/data,options=rbind:ro", data.root().display());
    let mut comparison = Comparison::default();
    for (flags, expected) in [
        ("", "mount / overlay"),
        ("--seccomp --read-only --cwd /work --user 1000 --env A=1", "cwd /work"),
        ("--net-host --hostname one", "namespace net of the node"),
        ("--privileged", "mount /sys sysfs rw"),
        ("--cap-drop CAP_CHOWN --cap-add CAP_SYS_PTRACE --device /dev/fuse", "device /dev/fuse"),
        ("--uidmap 0:100000:65536 --gidmap 0:100000:65536", "uid_map 0 100000"),
        ("--uidmap 0:100000:65536 --gidmap 0:100000:65536 --remap-labels", "idmapped owner: 0:0"),
        (&volume, "mount /data tmpfs ro"),
    ] {
        let runs = RUNTIMES.map(|runtime| {
            let line = format!("ctr run --rm --runtime {runtime} --annotation {UNCONFINED} {flags} {IMAGE} task-compared /observe");
            run(line.split_whitespace().chain(["stat -c %u:%g /bin/sh # idmapped owner"]))
        });
        comparison.runs(flags, &runs, &[expected]);
    }
    comparison.assert_same();
}

#[test]
fn nerdctl_gives_the_same_container() {
    spec::ensure_ready();
    let program = format!(
        "{} --cni-path {}",
        paths::tool("nerdctl/nerdctl").display(),
        paths::tool("cni/usr/lib/cni").display()
    );
    let client = Client { program, run_flags: "--network none --dns 127.0.0.1".into() };
    differential::compare_client(&client, RUNTIMES);
}

#[test]
fn containerd_reports_the_runtimes_features() {
    spec::ensure_ready();
    let info = run_ok(&format!("ctr plugins inspect-runtime --runtime {RUNTIME}"));
    let features = &serde_json::from_str::<serde_json::Value>(&info).unwrap()["Features"];
    let has =
        |list: &serde_json::Value, name: &str| list.as_array().unwrap().contains(&name.into());
    assert!(
        has(&features["mountOptions"], "rro") && has(&features["linux"]["namespaces"], "user"),
        "{info}"
    );
    assert_eq!(features["linux"]["mountExtensions"]["idmap"]["enabled"], true);
}
