//! Compares the spec's mounts and devices. Most cases are of the kinds that runc's own tests cover.

use std::os::unix::net::UnixListener;

use serde_json::{Value, json};
use wasmlsm_e2e::differential::Comparison;
use wasmlsm_e2e::{RUNTIME, TempTree, run_ok};

use crate::spec::Spec;

fn without_mounts(mut spec: Spec, beneath: &str) -> Spec {
    let mounts = spec.json["mounts"].as_array_mut().unwrap();
    mounts.retain(|mount| !mount["destination"].as_str().unwrap().starts_with(beneath));
    spec
}

#[test]
fn any_kind_of_file_can_be_bind_mounted() {
    let data = TempTree::new("file=1");
    let _listener = UnixListener::bind(data.path("socket")).unwrap();
    run_ok(&format!("mkfifo {}", data.path("fifo").display()));
    let spec = Spec::observing(&["stat -c '%n %F' /in/*", "cat /in/file"])
        .mount("none", data.path("file"), "/in/file", "rbind,rprivate")
        .mount("bind", data.path("socket"), "/in/socket", "bind")
        .mount("bind", data.path("fifo"), "/in/fifo", "rbind")
        .mount("", "/dev/zero", "/in/device", "rbind");
    let mut comparison = Comparison::default();
    let expected = ["/in/socket socket", "/in/fifo fifo", "/in/device character", "file: 1"];
    comparison.runs("kinds", &spec.run(), &expected);
    comparison.assert_same();

    let wasm = spec.set("/process/args", json!(["/probe.wasm", "read /in/file"]));
    assert_eq!(wasm.run_under(RUNTIME).ok(), "ok 1");
}

#[test]
fn mount_options_have_the_same_effect() {
    let data = TempTree::new("inner/ file=1 link->file");
    run_ok(&format!("mount -t tmpfs none {}", data.path("inner").display()));
    let commands = ["touch /data/new", "touch /data/inner/new", "cat /data/link"];
    let mut comparison = Comparison::default();
    for (options, expected) in [
        ("rbind", "/data/inner/new: status 0"),
        ("bind,ro", "/data/new: status 1"),
        ("rbind,ro", "/data/inner/new: status 0"),
        ("rbind,rro", "/data/inner/new: status 1"),
        ("rbind,nosuid,nodev,noexec,noatime", "nosuid,nodev,noexec,noatime"),
        ("rbind,rnosuid,rnodev,rnoexec,rnoatime", "mount /data/inner tmpfs rw,nosuid"),
        ("bind,nosymfollow", "/data/link: status 1"),
        ("rbind,rslave", "mount /data "),
    ] {
        let spec = Spec::observing(&commands).mount("bind", data.root(), "/data", options);
        comparison.runs(options, &spec.run(), &[expected]);
    }
    run_ok(&format!("umount {}", data.path("inner").display()));

    let tmpfs = |options| {
        let spec = Spec::observing(&["stat -c %a /new /old", "cat /old/file", "touch /new/x"])
            .files("old/file=1");
        spec.mount("tmpfs", "", "/new", options).mount("tmpfs", "tmpfs", "/old", options)
    };
    for (options, expected) in [
        ("", ": 1777"),
        ("mode=710", ": 710"),
        ("ro", "/new/x: status 1"),
        ("tmpcopyup", "file: 1"),
    ] {
        comparison.runs(&format!("tmpfs {options}"), &tmpfs(options).run(), &[expected]);
    }
    comparison.assert_same();
}

#[test]
fn destinations_masks_and_read_only_paths_are_the_same() {
    let data = TempTree::new("file=1");
    let bind = |at| Spec::observing(&[]).mount("bind", data.root(), at, "rbind");
    let hidden = Spec::observing(&[
        "cat /secret/a /single",
        "touch /kept/new",
        "/kept/sh -c true",
        "touch /new",
    ])
    .files("secret/a=1 single=2 kept/")
    .mount("bind", wasmlsm_e2e::paths::tool("busybox/bin/busybox"), "/kept/sh", "bind")
    .set("/linux/maskedPaths", json!(["/secret", "/single", "/absent", "/secret"]))
    .set("/linux/readonlyPaths", json!(["/kept", "/absent", "/proc/sys"]));
    let label = json!("system_u:object_r:container_file_t:s0:c1,c2");
    let mut comparison = Comparison::default();
    for (case, spec, expected) in [
        ("relative", bind("in/data"), "mount /in/data "),
        ("absolute symlink", bind("/link/data").files("real/ link->/real"), "mount /real/data "),
        ("symlink out of the root", bind("/link/data").files("link->../../.."), "mount /data "),
        ("nested", bind("/a").mount("tmpfs", "tmpfs", "/a/b", ""), "mount /a/b tmpfs"),
        ("masks", hidden.clone(), "/kept/new: status 1"),
        (
            "read-only root",
            hidden.clone().set("/root/readonly", json!(true)),
            "touch /new: status 1",
        ),
        (
            "empty mountLabel",
            hidden.clone().set("/linux/mountLabel", json!("")),
            "mount /secret tmpfs",
        ),
        (
            "propagation",
            bind("/data").set("/linux/rootfsPropagation", json!("rslave")),
            "mount /data ",
        ),
    ] {
        comparison.runs(case, &spec.run(), &[expected]);
    }
    comparison.assert_same();
    hidden.set("/linux/mountLabel", label).run_under(RUNTIME).ok();
}

#[test]
fn dev_is_populated_in_the_same_way() {
    let plain =
        || Spec::observing(&["stat -L -c '%n %t:%T' /dev/random /dev/null", "touch /dev/new"]);
    let device = |path: &str, minor: u32| json!({ "path": path, "type": "c", "major": 1, "minor": minor, "fileMode": 0o640, "uid": 5, "gid": 6 });
    let mut read_only = plain();
    let is_dev = |mount: &&mut Value| mount["destination"] == "/dev";
    let dev = read_only.json["mounts"].as_array_mut().unwrap().iter_mut().find(is_dev).unwrap();
    dev["options"].as_array_mut().unwrap().push("ro".into());
    // This tree stands in for the node's `/dev`, which the runtime must not modify.
    let node_dev = TempTree::new("pts/ ptmx=kept");
    run_ok(&format!("mknod -m 666 {} c 1 3", node_dev.path("null").display()));
    let bound = Spec::observing(&["cat /dev/ptmx"]);

    let mut comparison = Comparison::default();
    for (case, spec, expected) in [
        (
            "a further device",
            plain().push("/linux/devices", device("/dev/more/one", 5)),
            "device /dev/more",
        ),
        (
            "a default device again",
            plain().push("/linux/devices", device("/dev/full", 7)),
            "/dev/full crw-r----- 5:6",
        ),
        (
            "a volume over a device",
            plain().mount("bind", "/dev/urandom", "/dev/random", "bind"),
            "/dev/random 1:9",
        ),
        ("read-only", read_only, "/dev/new: status 1"),
        (
            "bound",
            without_mounts(bound, "/dev").mount("bind", node_dev.root(), "/dev", "rbind"),
            "ptmx: kept",
        ),
    ] {
        // Masked paths are removed, because each is a bind mount of `/dev/null` and inherits the
        // flags of whichever `/dev` the runtime took it from.
        comparison.runs(case, &spec.set("/linux/maskedPaths", json!([])).run(), &[expected]);
    }
    comparison.assert_same();
    assert_eq!(run_ok(&format!("ls -A {}", node_dev.root().display())), "null\nptmx\npts");
}
