//! Checks that real containerd releases load the configuration that `wasmlsm install` writes.

use std::fs;
use std::process::Command;

use wasmlsm_e2e::{TempTree, eventually, node, paths, run, run_ok};

const K3S: &str = "var/lib/rancher/k3s/agent/etc/containerd";
const CRI_2: &str = "plugins.'io.containerd.grpc.v1.cri'";
const CRI_3: &str = "plugins.'io.containerd.cri.v1.runtime'";

fn installed(target: &str, files: &[(&str, String)]) -> TempTree {
    let root = TempTree::new("");
    for (name, text) in files {
        root.add(&format!("{name}="));
        fs::write(root.path(name), text.replace("ROOT", root.root().to_str().unwrap())).unwrap();
    }
    run_ok(&format!("wasmlsm install --target {target} --root {}", root.root().display()));
    root
}

/// Starts containerd `version`, and asserts that its CRI has wasmlsm, runc and the user's setting
/// `kept`.
fn assert_loads(version: u32, root: &TempTree, config: &str, kept: &str) {
    let (home, log) =
        (root.root().display(), root.path(&format!("{version}.log")).display().to_string());
    let flags = format!(
        "--config {home}/{config} --root {home}/{version} --state {home}/state --address {home}/socket"
    );
    let mut containerd =
        Command::new(paths::tool(&format!("containerd{version}/usr/bin/containerd")));
    let pid = node::spawn_daemon(containerd.args(flags.split(' ')), &log);
    let log_text = || fs::read_to_string(&log).unwrap();
    eventually("containerd has booted or stopped", || {
        log_text().contains("successfully booted")
            || run(["kill", "-0", &pid.to_string()]).status != 0
    });
    let booted = log_text();
    let cri = booted
        .lines()
        .find(|line| line.to_lowercase().contains("cri plugin") && line.contains("config"))
        .expect(&booted);
    for expected in ["io.containerd.wasmlsm.v1", "wasmlsm.io/*", "io.containerd.runc.v2", kept] {
        assert!(cri.contains(expected), "containerd {version} has no {expected}: {cri}");
    }
    eventually("the CRI has started", || log_text().contains("Start streaming server"));
    node::kill(pid.cast_signed());
}

#[test]
fn containerd_gets_the_runtime_and_keeps_runc_and_the_users_settings() {
    const MAIN: &str = "etc/containerd/config.toml";
    let user_settings = |table| format!("[{table}.cni]\nconf_dir = '/mine'\n");
    for (versions, kept, files) in [
        (&[1, 2][..], "", vec![]),
        (&[1], "", vec![(MAIN, "# Nothing.".into())]),
        (&[1, 2], "/mine", vec![(MAIN, format!("version = 2\n{}", user_settings(CRI_2)))]),
        (
            &[1, 2],
            "/mine",
            vec![
                (MAIN, "version = 2\nimports = ['conf.d/a.toml']".into()),
                ("etc/containerd/conf.d/a.toml", format!("version = 2\n{}", user_settings(CRI_2))),
            ],
        ),
        (&[2], "/mine", vec![(MAIN, format!("version = 3\n{}", user_settings(CRI_3)))]),
        (
            &[2],
            "/mine",
            vec![(
                MAIN,
                format!("version = 3\nimports = ['conf.d/*.toml']\n{}", user_settings(CRI_3)),
            )],
        ),
    ] {
        let root = installed("containerd", &files);
        for version in versions {
            assert_loads(*version, &root, MAIN, kept);
        }
    }
}

/// k3s itself is not installed, so the file that it would generate stands in for its base template.
#[test]
fn the_configuration_that_k3s_would_render_loads() {
    let (generated, template_2, template_3) = (
        format!("{K3S}/config.toml"),
        format!("{K3S}/config.toml.tmpl"),
        format!("{K3S}/config-v3.toml.tmpl"),
    );
    let base = |version, table, imports| {
        format!(
            "version = {version}\n{imports}\n[{table}.cni]\nconf_dir = '/k3s'\n[{table}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n"
        )
    };
    let root = installed(
        "k3s",
        &[(
            &generated,
            base(3, CRI_3, format!("imports = ['ROOT/{K3S}/config-v3.toml.d/*.toml']")),
        )],
    );
    assert_loads(2, &root, &generated, "/k3s");

    for (containerd, base, template) in [
        (2, base(3, CRI_3, String::new()), &template_3),
        (1, base(2, CRI_2, String::new()), &template_2),
    ] {
        let root = installed("k3s", &[(&generated, base.clone())]);
        fs::write(
            root.path(&generated),
            root.read(template).replace(r#"{{ template "base" . }}"#, &base),
        )
        .unwrap();
        assert_loads(containerd, &root, &generated, "/k3s");
    }
}
