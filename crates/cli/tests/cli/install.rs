//! `wasmlsm install` and `uninstall`, run against a temporary directory as the node's root.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::{CommandOutput, temp_dir_with, wasmlsm};

const MAIN_CONFIG: &str = "etc/containerd/config.toml";
const SHIM: &str = "usr/local/bin/containerd-shim-wasmlsm-v1";
const RUNTIME_HEADING: &str = "runtimes.wasmlsm]";

fn k3s(name: &str) -> String {
    format!("var/lib/rancher/k3s/agent/etc/containerd/{name}")
}

fn wasmlsm_in_root(root: &Path, line: &str) -> CommandOutput {
    wasmlsm(root, &[&line.split(' ').collect::<Vec<_>>()[..], &["--root", "."]].concat())
}

fn read(root: &Path, name: &str) -> String {
    fs::read_to_string(root.join(name)).expect(name)
}

/// Returns the path and inode number of each file beneath `directory`, to detect replaced files.
fn file_inodes(directory: &Path) -> BTreeMap<String, u64> {
    let mut found = BTreeMap::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(file_inodes(&path));
        } else {
            found.insert(path.display().to_string(), path.metadata().unwrap().ino());
        }
    }
    found
}

#[test]
fn the_users_config_is_preserved_byte_for_byte_backed_up_and_restored() {
    for user_config in
        ["# Mine.\r\nversion = 2 # old\r\n[debug]\r\n  level='warn'", "version = 3\n\n# The end.\n"]
    {
        let root = temp_dir_with(&[(MAIN_CONFIG, user_config)]);
        let root = root.path();
        fs::set_permissions(root.join(MAIN_CONFIG), fs::Permissions::from_mode(0o600)).unwrap();
        let before = file_inodes(root);
        assert!(
            wasmlsm_in_root(root, "install --target containerd --dry-run")
                .ok()
                .contains("Would write ./etc/containerd/config.toml (backup: ")
        );
        assert_eq!(file_inodes(root), before);

        assert!(
            wasmlsm_in_root(root, "install --target containerd")
                .ok()
                .contains("systemctl restart containerd")
        );
        assert!(
            read(root, MAIN_CONFIG).starts_with(user_config)
                && read(root, MAIN_CONFIG).contains(RUNTIME_HEADING)
        );
        assert_eq!(read(root, &format!("{MAIN_CONFIG}.backup-1")), user_config);
        assert_eq!(
            [MAIN_CONFIG, SHIM].map(|name| root.join(name).metadata().unwrap().mode() & 0o777),
            [0o600, 0o755]
        );
        let installed = file_inodes(root);
        assert_eq!(
            wasmlsm_in_root(root, "install --target containerd").ok(),
            "Nothing to change.\n"
        );
        assert_eq!(file_inodes(root), installed);

        wasmlsm_in_root(root, "uninstall --target containerd").ok();
        assert_eq!(read(root, MAIN_CONFIG), user_config);
        assert!(!root.join(SHIM).exists());
        assert_eq!(
            wasmlsm_in_root(root, "uninstall --target containerd").ok(),
            "Nothing to change.\n"
        );
    }
}

#[test]
fn a_binary_is_replaced_by_rename_so_that_a_running_shim_keeps_its_file() {
    let root = temp_dir_with(&[(SHIM, "old")]);
    let running = fs::File::open(root.path().join(SHIM)).unwrap();
    wasmlsm_in_root(root.path(), "install --target docker").ok();
    assert_eq!(std::io::read_to_string(running).unwrap(), "old");
    assert!(fs::read(root.path().join(SHIM)).unwrap().starts_with(b"\x7fELF"));
}

#[test]
fn a_drop_in_is_used_only_if_imported_by_a_version_3_config() {
    for (version, uses_drop_in) in [(3, true), (2, false)] {
        let user_config =
            format!("version = {version}\nimports = ['/etc/containerd/conf.d/*.toml']\n");
        let root = temp_dir_with(&[(MAIN_CONFIG, &user_config)]);
        let drop_in = root.path().join("etc/containerd/conf.d/wasmlsm.toml");
        wasmlsm_in_root(root.path(), "install --target containerd").ok();
        assert_eq!(
            (drop_in.exists(), read(root.path(), MAIN_CONFIG) == user_config),
            (uses_drop_in, uses_drop_in)
        );
        assert_eq!(
            wasmlsm_in_root(root.path(), "install --target containerd").ok(),
            "Nothing to change.\n"
        );
        wasmlsm_in_root(root.path(), "uninstall --target containerd").ok();
        assert!(!drop_in.exists() && read(root.path(), MAIN_CONFIG) == user_config);
    }
}

#[test]
fn k3s_is_configured_through_the_drop_in_or_template_that_it_reads() {
    let imports = "version = 3\nimports = ['/var/lib/rancher/k3s/agent/etc/containerd/config-v3.toml.d/*.toml']";
    for (generated, templates, changed, plugin) in [
        (imports, &[][..], "config-v3.toml.d/wasmlsm.toml", "cri.v1.runtime"),
        ("version = 3", &[], "config-v3.toml.tmpl", "cri.v1.runtime"),
        ("version = 2", &[], "config.toml.tmpl", "grpc.v1.cri"),
        // A recent k3s reads the old template unless a v3 template exists.
        ("version = 2", &["config.toml.tmpl"], "config.toml.tmpl", "grpc.v1.cri"),
        ("version = 3", &["config.toml.tmpl"], "config.toml.tmpl", "grpc.v1.cri"),
        (
            "version = 3",
            &["config.toml.tmpl", "config-v3.toml.tmpl"],
            "config-v3.toml.tmpl",
            "cri.v1.runtime",
        ),
    ] {
        let root = temp_dir_with(&[(&k3s("config.toml"), generated)]);
        let (root, user_config) = (root.path(), "{{ template \"base\" . }}\n# Mine.\n");
        templates.iter().for_each(|name| fs::write(root.join(k3s(name)), user_config).unwrap());
        let result = wasmlsm_in_root(root, "install --target k3s");
        assert_eq!(
            result.ok().matches("/rancher/").count(),
            1 + usize::from(!templates.is_empty()),
            "{result:?}"
        );
        assert!(
            read(root, &k3s(changed)).contains(&format!("{plugin}\".containerd.{RUNTIME_HEADING}")),
            "{generated} {templates:?}"
        );
        assert_eq!(wasmlsm_in_root(root, "install --target k3s").ok(), "Nothing to change.\n");

        wasmlsm_in_root(root, "uninstall --target k3s").ok();
        assert_eq!(
            fs::read_to_string(root.join(k3s(changed))).ok().as_deref(),
            (!templates.is_empty()).then_some(user_config)
        );
    }
}

#[test]
fn uninstall_keeps_docker_settings_and_the_binaries_that_another_target_uses() {
    let user_config =
        serde_json::json!({ "debug": true, "runtimes": { "other": { "path": "/x" } } });
    let root = temp_dir_with(&[("etc/docker/daemon.json", &user_config.to_string())]);
    let settings = || {
        serde_json::from_str::<serde_json::Value>(&read(root.path(), "etc/docker/daemon.json"))
            .unwrap()
    };
    wasmlsm_in_root(root.path(), "install --target docker").ok();
    wasmlsm_in_root(root.path(), "install --target containerd").ok();
    assert_eq!(settings()["runtimes"]["wasmlsm"]["runtimeType"], "io.containerd.wasmlsm.v1");
    wasmlsm_in_root(root.path(), "uninstall --target docker").ok();
    assert_eq!((settings(), root.path().join(SHIM).exists()), (user_config, true));
}

#[test]
fn nothing_is_installed_if_a_config_cannot_be_changed_safely() {
    let cri = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd";
    for (target, name, text, message) in [
        ("containerd", MAIN_CONFIG, "version = ".into(), "is not valid TOML"),
        ("containerd", MAIN_CONFIG, "version = '3'".into(), "write it without quotes"),
        ("containerd", MAIN_CONFIG, "root = '/x'".into(), "is of version 1"),
        (
            "containerd",
            MAIN_CONFIG,
            format!("{cri}]\nruntimes = {{ runc = {{}} }}"),
            "inline table",
        ),
        (
            "containerd",
            MAIN_CONFIG,
            format!("{cri}.runtimes.wasmlsm]\nruntime_type = 'io.containerd.wasmlsm.v1'"),
            "`pod_annotations",
        ),
        ("docker", "etc/docker/daemon.json", "{,}".into(), "is not a JSON object"),
        ("k3s", MAIN_CONFIG, String::new(), "start k3s once first"),
    ] {
        let root = temp_dir_with(&[(name, &text)]);
        wasmlsm_in_root(root.path(), &format!("install --target {target}")).fails(message);
        assert_eq!((file_inodes(root.path()).len(), read(root.path(), name)), (1, text));
    }
}

#[test]
fn a_symlinked_config_is_followed_within_the_root_and_stays_a_symlink() {
    let root =
        temp_dir_with(&[("elsewhere/real.toml", "version = 3\n"), ("etc/containerd/other", "")]);
    std::os::unix::fs::symlink("/elsewhere/real.toml", root.path().join(MAIN_CONFIG)).unwrap();
    wasmlsm_in_root(root.path(), "install --target containerd").ok();
    assert!(
        root.path().join(MAIN_CONFIG).is_symlink()
            && read(root.path(), "elsewhere/real.toml").contains(RUNTIME_HEADING)
    );
}

#[test]
fn uninstall_does_not_break_user_settings_that_depend_on_the_wasmlsm_block() {
    let root = temp_dir_with(&[(MAIN_CONFIG, "version = 2\n")]);
    let (root, table) = (root.path(), "[plugins.'io.containerd.grpc.v1.cri'.containerd");
    wasmlsm_in_root(root, "install --target containerd").ok();
    let extended = format!(
        "{}{table}.runtimes.runc.options]\nSystemdCgroup = true\n",
        read(root, MAIN_CONFIG)
    );
    fs::write(
        root.join(MAIN_CONFIG),
        format!("{extended}{table}]\ndefault_runtime_name = 'wasmlsm'"),
    )
    .unwrap();
    assert_eq!(wasmlsm_in_root(root, "install --target containerd").ok(), "Nothing to change.\n");
    wasmlsm_in_root(root, "uninstall --target containerd").fails("is the `default_runtime_name`");

    fs::write(root.join(MAIN_CONFIG), extended).unwrap();
    wasmlsm_in_root(root, "uninstall --target containerd").ok();
    let remaining = read(root, MAIN_CONFIG);
    assert!(
        remaining.contains("io.containerd.runc.v2")
            && !remaining.contains(RUNTIME_HEADING)
            && remaining.parse::<toml::Table>().is_ok()
    );
}

#[test]
fn uninstall_keeps_the_binaries_if_wasmlsm_is_another_targets_default_runtime() {
    let docker = r#"{"default-runtime": "wasmlsm", "runtimes": {"wasmlsm": {"runtimeType": "io.containerd.wasmlsm.v1"}}}"#;
    let root = temp_dir_with(&[(SHIM, ""), ("etc/docker/daemon.json", docker)]);
    let result = wasmlsm_in_root(root.path(), "uninstall --target containerd");
    assert!(result.status == 0 && result.stderr.contains("the programs are kept"), "{result:?}");
    assert!(root.path().join(SHIM).exists());
}

#[test]
fn imports_that_cannot_be_listed_are_an_error_and_missing_ones_are_not() {
    let root = temp_dir_with(&[(MAIN_CONFIG, "version = 3\nimports = ['conf.d/*.toml']")]);
    wasmlsm_in_root(root.path(), "uninstall --target containerd").ok();
    std::os::unix::fs::symlink("conf.d", root.path().join("etc/containerd/conf.d")).unwrap();
    wasmlsm_in_root(root.path(), "uninstall --target containerd").fails("cannot list");
}

#[test]
fn the_data_dir_of_k3s_and_rke2_is_read_from_flags_config_files_and_environment() {
    let (yaml, unit) = ("etc/rancher/k3s/config.yaml", "etc/systemd/system/k3s-edge.service");
    let start = |flags| {
        format!(
            "[Service]\nEnvironmentFile=-/etc/default/%N\nExecStart=/bin/k3s \\\n  agent \\\n\t{flags}\n"
        )
    };
    let other = "data-dir: /other";
    for (target, files) in [
        (
            "k3s",
            &[(
                yaml,
                "\u{feff}---\r\nnode-label: [a]\r\nnode-label: [b]\r\ndata-dir: \"/d 1/\" # mine\r\n",
            )][..],
        ),
        (
            "k3s",
            &[
                (yaml, other),
                ("etc/rancher/k3s/config.yaml.d/a.YML", "d: /d 1"),
                ("etc/rancher/k3s/config.yaml.d/b.bak", other),
            ],
        ),
        ("k3s", &[(yaml, other), (unit, &start("'--data-dir' \\\n\t'/d 1' \\"))]),
        ("k3s", &[(yaml, other), (unit, &start("-c=/etc/mine")), ("etc/mine", "data-dir: /d 1")]),
        (
            "k3s",
            &[
                (yaml, "# Nothing."),
                (unit, &start("")),
                ("etc/default/k3s-edge", "K3S_DATA_DIR='/d 1'"),
            ],
        ),
        (
            "k3s",
            &[(unit, &start("$FLAGS")), ("etc/default/k3s-edge", "FLAGS=\"-d '/d 1' --debug\"")],
        ),
        ("k3s --data-dir", &[(yaml, "[")]),
        ("rke2", &[(yaml, other), ("etc/rancher/rke2/config.yaml", "data-dir: /d 1")]),
        (
            "rke2",
            &[
                ("usr/lib/systemd/system/rke2-agent.service", "ExecStart=/bin/rke2 agent"),
                (
                    "usr/lib/systemd/system/rke2-server.service",
                    "ExecStart=/bin/rke2 server -d /other",
                ),
                (
                    "etc/systemd/system/rke2-server.service.d/a.conf",
                    "ExecStart=\nExecStart=/bin/rke2 server \"--data-dir=/d 1\"",
                ),
            ],
        ),
    ] {
        let root = temp_dir_with(
            &[files, &[("d 1/agent/etc/containerd/config.toml", "version = 3")]].concat(),
        );
        let mut arguments = Vec::from_iter(
            "install --dry-run --root . --target".split(' ').chain(target.split(' ')),
        );
        arguments.extend(target.ends_with("-dir").then_some("/d 1"));
        let result = wasmlsm(root.path(), &arguments);
        assert!(
            result.ok().contains("./d 1/agent/etc/containerd/config-v3.toml.tmpl"),
            "{files:?}"
        );
    }
}

#[test]
fn an_ambiguous_or_wrong_target_is_refused_with_a_remedy() {
    let rke2 = ("var/lib/rancher/rke2/agent/etc/containerd/config.toml", "version = 3");
    let yaml = "etc/rancher/k3s/config.yaml";
    let snap = [
        ("var/snap/microk8s/current/args/containerd-template.toml", "version = 2"),
        ("snap/microk8s/current/meta/snap.yaml", "confinement: strict"),
    ];
    for (target, files, message) in [
        ("containerd", &[rke2][..], "use `--target rke2`"),
        ("auto", &[rke2, ("etc/k0s/containerd.toml", "")], "both rke2 and k0s"),
        ("k3s", &[(yaml, "data-dir: [")], "so give `--data-dir`"),
        ("k3s", &[(yaml, "data-dir: data")], "`data` is not an absolute path"),
        ("docker --data-dir /d", &[], "is for k3s, rke2 and k0s"),
        ("k0s", &[], "start k0s once first"),
        ("microk8s", &[], "install MicroK8s first"),
        ("microk8s", &snap, "strictly confined"),
    ] {
        let root = temp_dir_with(files);
        wasmlsm_in_root(root.path(), &format!("install --target {target}")).fails(message);
        assert!(!root.path().join(SHIM).exists());
    }
}

#[test]
fn a_custom_config_path_or_an_unmanaged_k0s_config_is_edited_directly() {
    let unit = (
        "lib/systemd/system/containerd.service",
        "ExecStart=/bin/containerd --config /etc/k0s/containerd.toml",
    );
    for target in ["containerd", "k0s"] {
        let root = temp_dir_with(&[unit, ("etc/k0s/containerd.toml", "version = 3")]);
        let result = wasmlsm_in_root(root.path(), &format!("install --target {target} --dry-run"));
        assert!(result.ok().contains("Would write ./etc/k0s/containerd.toml "), "{result:?}");
    }
}

#[test]
fn the_wasmlsm_block_is_removed_after_an_editor_converts_it_to_crlf() {
    let root = temp_dir_with(&[(MAIN_CONFIG, "version = 3\n")]);
    let root = root.path();
    wasmlsm_in_root(root, "install --target containerd").ok();
    fs::write(root.join(MAIN_CONFIG), read(root, MAIN_CONFIG).replace('\n', "\r\n")).unwrap();
    wasmlsm_in_root(root, "uninstall --target containerd").ok();
    assert_eq!(read(root, MAIN_CONFIG), "version = 3\r\n");
}
