//! Tests `wasmlsm install` on the file layouts of k3s, RKE2, k0s, MicroK8s and a plain containerd.
//!
//! The distributions themselves are not installed. A script imitates what each does before it
//! starts containerd. containerd, its CRI and the pods are real.

mod daemon;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use daemon::{Daemon, PAUSE, SHIM, containerd, shims, unpack, wasmlsm, write};
use wasmlsm_e2e::{eventually, node, run_ok};

const CRI_2: &str = "plugins.'io.containerd.grpc.v1.cri'";
const CRI_3: &str = "plugins.'io.containerd.cri.v1.runtime'";
const K3S_SOCKET: &str = "/run/k3s/containerd/containerd.sock";

/// Returns CRI settings for a configuration of `version`. They contain the marker `/run/kept`,
/// which shows whether they survive an install.
fn cri_settings(version: u32) -> String {
    let (table, pause) = match version {
        2 => (CRI_2, format!("[{CRI_2}]\nsandbox_image = '{PAUSE}'")),
        _ => (
            CRI_3,
            format!(
                "[plugins.'io.containerd.cri.v1.images'.pinned_images]\nsandbox = '{PAUSE}'\n[{CRI_3}]"
            ),
        ),
    };
    format!(
        "{pause}\nrestrict_oom_score_adj = true\n[{table}.cni]\nconf_dir = '/run/kept'\n\
         [{table}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n"
    )
}

/// Installs with a restart, and checks that a pod runs and that the other settings are kept.
/// Returns the pod's id.
fn install_and_run_pod(daemon: &Daemon, flags: &str) -> String {
    assert!(daemon.run_pod("early").unwrap_err().contains("no runtime for"));
    let output = wasmlsm(&format!("install {flags} --restart"));
    assert!(output.ok().contains("loads the configuration with the runtime"), "{output:?}");
    assert_eq!(daemon.restarts(), 1);
    assert!(wasmlsm(&format!("install {flags} --restart")).ok().starts_with("Nothing to change."));
    assert_eq!(daemon.restarts(), 1);
    let status = daemon.status();
    assert!(status.contains("/run/kept") && status.contains("io.containerd.runc.v2"), "{status}");
    daemon.run_pod("site").unwrap()
}

/// Checks that uninstalling is refused while `pod` exists, and removes the runtime afterwards.
fn uninstall(daemon: &Daemon, flags: &str, pod: &str) {
    let line = format!("uninstall {flags} --restart");
    wasmlsm(&line)
        .assert_fails_with(&format!("delete them first: k8s.io/{pod} (pod default/site)"));
    daemon.remove_pod(pod);
    wasmlsm(&line).ok();
    daemon.wait();
    assert!(!daemon.status().contains("wasmlsm"));
    assert!(!Path::new("/usr/local/bin").join(SHIM).exists());
}

/// Starts an imitation of k3s or RKE2 with containerd `version`. `imports` selects a release that
/// is new enough to support drop-in files.
fn start_rancher(name: &str, service: &str, data: &str, version: u32, imports: bool) -> Daemon {
    let (etc, bin) = (format!("{data}/agent/etc/containerd"), format!("{data}/data/v1-abc/bin"));
    unpack(version, &bin);
    match name {
        "k3s" => symlink(format!("{data}/data/v1-abc"), format!("{data}/data/current")).unwrap(),
        _ => symlink(&bin, format!("{data}/bin")).unwrap(),
    }
    let imports = if imports {
        format!("imports = ['{etc}/config-v3.toml.d/*.toml']")
    } else {
        String::new()
    };
    write(
        format!("{etc}/base"),
        &format!(
            "version = {}\n{imports}\nroot = '{data}/agent/containerd'\nstate = '/run/k3s/containerd'\n\
             [grpc]\naddress = '{K3S_SOCKET}'\n{}",
            version + 1,
            cri_settings(version + 1)
        ),
    );
    let template = if version == 1 { "config.toml.tmpl" } else { "config-v3.toml.tmpl" };
    let script = format!(
        "cd {etc}; cp base config.toml
         [ ! -e {template} ] || sed -e '/template \"base\"/{{r base' -e 'd}}' {template} >config.toml
         PATH={bin}:$PATH exec containerd -c {etc}/config.toml"
    );
    Daemon::start(service, &script, K3S_SOCKET, &format!("/run/k3s /etc/rancher {data}"))
}

/// Kills the same processes as the distributions' `killall` scripts: each program in
/// `DATA/data/*/bin` whose name starts with `containerd-shim`, and its descendants.
fn simulate_killall_script(data: &str) {
    let is_matched = |program: &str| {
        let rest =
            program.strip_prefix(&format!("{data}/data/")).and_then(|rest| rest.split_once('/'));
        rest.is_some_and(|(_, rest)| rest.starts_with("bin/containerd-shim-"))
    };
    let mut pids = Vec::from_iter(
        shims().iter().filter(|shim| is_matched(&shim.1)).map(|shim| shim.0.to_string()),
    );
    let mut next = 0;
    while let Some(parent) = pids.get(next) {
        let children = wasmlsm_e2e::run(["ps", "-o", "pid=", "--ppid", parent]).stdout;
        pids.extend(children.split_whitespace().map(String::from));
        next += 1;
    }
    wasmlsm_e2e::run(["kill".into(), "-9".into()].into_iter().chain(pids));
}

#[test]
fn k3s_is_found_by_the_data_dir_in_its_config_file() {
    write("/etc/rancher/k3s/config.yaml", "data-dir: /opt/unused\n");
    write("/etc/rancher/k3s/config.yaml.d/50-disk.yaml", "data-dir: /opt/k3s\n");
    let daemon = start_rancher("k3s", "k3s-agent", "/opt/k3s", 2, true);
    let pod = install_and_run_pod(&daemon, "--target auto");
    uninstall(&daemon, "--target k3s", &pod);
    assert!(!Path::new("/opt/k3s/data/wasmlsm/bin").join(SHIM).exists());
}

#[test]
fn no_shim_outlives_the_killall_script_of_k3s_or_rke2() {
    for (name, service, data, flags, version) in [
        ("k3s", "k3s", "/opt/old", "--target k3s --data-dir /opt/old", 1),
        ("rke2", "rke2-server", "/var/lib/rancher/rke2", "--target rke2", 2),
    ] {
        let daemon = start_rancher(name, service, data, version, false);
        install_and_run_pod(&daemon, flags);
        daemon.run_task(&format!("task-{name}"));
        run_ok(&format!("systemctl stop {service}"));
        wasmlsm(&format!("uninstall {flags}")).assert_fails_with(&format!("k8s.io/task-{name}"));
        simulate_killall_script(data);
        eventually("no shim or task is left", || {
            shims().is_empty() && !run_ok("ps -e -o args=").contains("/probe sleep")
        });
        wasmlsm(&format!("uninstall {flags}")).ok();
    }
}

#[test]
fn k0s_gets_a_drop_in_with_either_containerd() {
    let (main, merged) = ("/etc/k0s/containerd.toml", "/run/k0s/containerd-cri.toml");
    for version in [1, 2] {
        unpack(version, "/var/lib/k0s/bin");
        let generate = if version == 1 {
            write(main, &format!("# k0s_managed=true\nversion = 2\nimports = ['{merged}']\n"));
            write("/run/k0s/base", &format!("version = 2\n{}", cri_settings(2)));
            // k0s merges the drop-ins' tables into its own configuration, which drops their
            // comments.
            format!(
                "{{ cat /run/k0s/base; grep -hv -e '^#' -e ^version /etc/k0s/containerd.d/*.toml || :; }} >{merged}"
            )
        } else {
            let head =
                "# k0s_managed=true\nversion = 3\nimports = ['/etc/k0s/containerd.d/*.toml']";
            write(main, &format!("{head}\n{}", cri_settings(3)));
            String::new()
        };
        let script = format!(
            "{generate}
             PATH=/var/lib/k0s/bin:$PATH exec containerd --root=/var/lib/k0s/containerd \
             --state=/run/k0s/containerd --address=/run/k0s/containerd.sock --config={main}"
        );
        let daemon = Daemon::start(
            "k0sworker",
            &script,
            "/run/k0s/containerd.sock",
            "/run/k0s /etc/k0s /var/lib/k0s",
        );
        let generated = fs::read(main).unwrap();
        let pod = install_and_run_pod(&daemon, "--target k0s");
        assert_eq!(fs::read(main).unwrap(), generated);
        uninstall(&daemon, "--target k0s", &pod);
    }
}

/// `/snap` cannot be created on the test node, so the test passes another directory as `--root`, as
/// the chart's pod does.
#[test]
fn microk8s_gets_the_runtime_in_its_template() {
    let root = "/opt/node";
    let (data, common) =
        (format!("{root}/var/snap/microk8s/7"), format!("{root}/var/snap/microk8s/common"));
    let settings = cri_settings(2).replace("io.containerd.runc.v2", "${RUNTIME_TYPE}");
    write(format!("{data}/args/containerd-template.toml"), &format!("version = 2\n{settings}"));
    symlink("7", format!("{root}/var/snap/microk8s/current")).unwrap();
    write(format!("{root}/snap/microk8s/current/meta/snap.yaml"), "confinement: classic\n");
    run_ok(&format!(
        "install -D {} {root}/snap/microk8s/current/bin/containerd",
        containerd(2).display()
    ));
    for line in run_ok(&format!("ldd {}", containerd(2).display())).lines() {
        for library in line.split_whitespace().filter(|word| word.starts_with('/')) {
            run_ok(&format!("install -D {library} {root}{library}"));
        }
    }
    let script = format!(
        "sed 's/${{RUNTIME_TYPE}}/io.containerd.runc.v2/' {data}/args/containerd-template.toml >{data}/args/containerd.toml
         export XDG_RUNTIME_DIR={common}/run PATH={root}/usr/local/bin:$PATH
         exec {root}/snap/microk8s/current/bin/containerd --config {data}/args/containerd.toml \
         --root {common}/var/lib/containerd --state {common}/run/containerd --address {common}/run/containerd.sock"
    );
    let socket = format!("{common}/run/containerd.sock");
    let daemon = Daemon::start("snap.microk8s.daemon-containerd", &script, &socket, root);

    let output = wasmlsm(&format!("install --target auto --root {root}"));
    assert!(output.ok().contains("loads the configuration with the runtime"), "{output:?}");
    assert!(output.stdout.contains("systemctl restart snap.microk8s.daemon-containerd"));
    daemon.restart();
    // This root has no systemctl, so success means that the running containerd has the runtime.
    wasmlsm(&format!("install --target microk8s --root {root} --restart")).ok();
    daemon.remove_pod(&daemon.run_pod("site").unwrap());
}

/// Starts a plain containerd 2 with the configuration file `config`.
fn start_plain_containerd(config: &str) -> Daemon {
    let files = "/etc/containerd /run/containerd /var/lib/containerd";
    Daemon::start(
        "containerd",
        &format!("exec containerd --config {config}"),
        "/run/containerd/containerd.sock",
        files,
    )
}

#[test]
fn files_of_mixed_versions_get_the_runtime_and_keep_their_settings() {
    let settings = |version| format!("version = {version}\n{}", cri_settings(version));
    for (main, import) in [
        (settings(2), "version = 3\n".into()),
        ("version = 2\n".into(), settings(3)),
        ("version = 3\n".into(), settings(2)),
        (settings(3), "version = 2\n".into()),
    ] {
        write(node::CONFIG, &format!("imports = ['/etc/containerd/conf.d/*.toml']\n{main}"));
        write("/etc/containerd/conf.d/zz.toml", &import);
        let daemon = start_plain_containerd(node::CONFIG);
        let has_settings = || daemon.status().contains("/run/kept");
        let had_settings = has_settings();
        wasmlsm("install --target containerd --restart").ok();
        assert!(daemon.status().contains("io.containerd.wasmlsm.v1"), "{main}{import}");
        assert_eq!(has_settings(), had_settings, "{main}{import}");
    }
    wasmlsm("uninstall --target containerd").ok();
}

#[test]
fn an_install_that_containerd_does_not_load_is_rolled_back() {
    let main = "version = 3\nimports = ['conf.d/*.toml']\n";
    write(node::CONFIG, main);
    write("/etc/containerd/other.toml", "version = 3\n");
    let daemon = start_plain_containerd("/etc/containerd/other.toml");
    let files = || run_ok("find /etc/containerd /usr/local/bin -type f -printf %p,%s\\n");
    let before = files();
    wasmlsm("install --target containerd --restart")
        .assert_fails_with("has restarted without the runtime `wasmlsm`; see whether it is started with /etc/containerd/config.toml")
        .assert_stderr_has("rolled back");
    assert_eq!((files(), daemon.restarts()), (before, 2));

    // A configuration that the containerd binary rejects is rolled back before any restart.
    write("/etc/containerd/conf.d/zz.toml", "version = 3\noom_score = 'high'\n");
    let before = files();
    wasmlsm("install --target containerd --restart")
        .assert_fails_with("containerd cannot load the configuration")
        .assert_stderr_has("rolled back");
    assert_eq!((files(), daemon.restarts()), (before, 2));

    // In containerd 1 the last imported file replaces the whole section, including the user's own
    // entry for wasmlsm.
    let manual_entry = format!(
        "[{CRI_2}.containerd.runtimes.wasmlsm]\nruntime_type = 'io.containerd.wasmlsm.v1'\npod_annotations = ['wasmlsm.io/*']"
    );
    write(node::CONFIG, &format!("version = 2\nimports = ['conf.d/zz.toml']\n{manual_entry}"));
    write("/etc/containerd/conf.d/zz.toml", &format!("version = 2\n{}", cri_settings(2)));
    let unit = "/run/systemd/system/containerd.service";
    write(unit, &format!("[Service]\nExecStart={}\n", containerd(1).display()));
    let (before, output) = (files(), wasmlsm("install --target containerd"));
    fs::remove_file(unit).unwrap();
    output
        .assert_fails_with("without the runtime `wasmlsm`, so another file overrides it")
        .assert_stderr_has("rolled back");
    assert_eq!(files(), before);
}
