use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use crate::{Said, folder, wasmlsm};

const MAIN: &str = "etc/containerd/config.toml";
const SHIM: &str = "usr/local/bin/containerd-shim-wasmlsm-v1";
const OURS: &str = "runtimes.wasmlsm]";

fn k3s(name: &str) -> String {
    format!("var/lib/rancher/k3s/agent/etc/containerd/{name}")
}

fn call(root: &Path, line: &str) -> Said {
    wasmlsm(root, &[&line.split(' ').collect::<Vec<_>>()[..], &["--root", "."]].concat())
}

fn read(root: &Path, name: &str) -> String {
    fs::read_to_string(root.join(name)).expect(name)
}

/// Each file, with its inode.
fn files(folder: &Path) -> BTreeMap<String, u64> {
    let mut found = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files(&path));
        } else {
            found.insert(path.display().to_string(), path.metadata().unwrap().ino());
        }
    }
    found
}

#[test]
fn the_users_file_is_kept_to_the_byte_backed_up_and_restored() {
    for mine in
        ["# Mine.\r\nversion = 2 # old\r\n[debug]\r\n  level='warn'", "version = 3\n\n# The end.\n"]
    {
        let root = folder(&[(MAIN, mine)]);
        let root = root.path();
        fs::set_permissions(root.join(MAIN), fs::Permissions::from_mode(0o600)).unwrap();
        let before = files(root);
        assert!(
            call(root, "install --target containerd --dry-run")
                .ok()
                .contains("Would write ./etc/containerd/config.toml (backup: ")
        );
        assert_eq!(files(root), before);

        assert!(
            call(root, "install --target containerd").ok().contains("systemctl restart containerd")
        );
        assert!(read(root, MAIN).starts_with(mine) && read(root, MAIN).contains(OURS));
        assert_eq!(read(root, &format!("{MAIN}.backup-1")), mine);
        assert_eq!(
            [MAIN, SHIM].map(|name| root.join(name).metadata().unwrap().mode() & 0o777),
            [0o600, 0o755]
        );
        let installed = files(root);
        assert_eq!(call(root, "install --target containerd").ok(), "Nothing to change.\n");
        assert_eq!(files(root), installed);

        call(root, "uninstall --target containerd").ok();
        assert_eq!(read(root, MAIN), mine);
        assert!(!root.join(SHIM).exists());
        assert_eq!(call(root, "uninstall --target containerd").ok(), "Nothing to change.\n");
    }
}

#[test]
fn a_program_is_replaced_by_rename_so_that_a_running_one_keeps_its_file() {
    let root = folder(&[(SHIM, "old")]);
    let running = fs::File::open(root.path().join(SHIM)).unwrap();
    call(root.path(), "install --target docker").ok();
    assert_eq!(std::io::read_to_string(running).unwrap(), "old");
    assert!(fs::read(root.path().join(SHIM)).unwrap().starts_with(b"\x7fELF"));
}

#[test]
fn a_drop_in_is_used_where_one_is_imported_and_safe() {
    for (version, is_dropped_in) in [(3, true), (2, false)] {
        let mine = format!("version = {version}\nimports = ['/etc/containerd/conf.d/*.toml']\n");
        let root = folder(&[(MAIN, &mine)]);
        let drop_in = root.path().join("etc/containerd/conf.d/wasmlsm.toml");
        call(root.path(), "install --target containerd").ok();
        assert_eq!(
            (drop_in.exists(), read(root.path(), MAIN) == mine),
            (is_dropped_in, is_dropped_in)
        );
        assert_eq!(call(root.path(), "install --target containerd").ok(), "Nothing to change.\n");
        call(root.path(), "uninstall --target containerd").ok();
        assert!(!drop_in.exists() && read(root.path(), MAIN) == mine);
    }
}

#[test]
fn k3s_gets_the_file_that_it_really_reads() {
    let imports = "version = 3\nimports = ['/var/lib/rancher/k3s/agent/etc/containerd/config-v3.toml.d/*.toml']";
    for (generated, templates, changed, plugin) in [
        (imports, &[][..], "config-v3.toml.d/wasmlsm.toml", "cri.v1.runtime"),
        ("version = 3", &[], "config-v3.toml.tmpl", "cri.v1.runtime"),
        ("version = 2", &[], "config.toml.tmpl", "grpc.v1.cri"),
        // A new k3s reads an old template, unless there is a new one.
        ("version = 2", &["config.toml.tmpl"], "config.toml.tmpl", "grpc.v1.cri"),
        ("version = 3", &["config.toml.tmpl"], "config.toml.tmpl", "grpc.v1.cri"),
        (
            "version = 3",
            &["config.toml.tmpl", "config-v3.toml.tmpl"],
            "config-v3.toml.tmpl",
            "cri.v1.runtime",
        ),
    ] {
        let root = folder(&[(&k3s("config.toml"), generated)]);
        let (root, mine) = (root.path(), "{{ template \"base\" . }}\n# Mine.\n");
        templates.iter().for_each(|name| fs::write(root.join(k3s(name)), mine).unwrap());
        let said = call(root, "install --target k3s");
        assert_eq!(
            said.ok().matches("/rancher/").count(),
            1 + usize::from(!templates.is_empty()),
            "{said:?}"
        );
        assert!(
            read(root, &k3s(changed)).contains(&format!("{plugin}\".containerd.{OURS}")),
            "{generated} {templates:?}"
        );
        assert_eq!(call(root, "install --target k3s").ok(), "Nothing to change.\n");

        call(root, "uninstall --target k3s").ok();
        assert_eq!(
            fs::read_to_string(root.join(k3s(changed))).ok().as_deref(),
            (!templates.is_empty()).then_some(mine)
        );
    }
}

#[test]
fn docker_keeps_its_settings_and_the_programs_stay_while_another_target_has_them() {
    let mine = serde_json::json!({ "debug": true, "runtimes": { "other": { "path": "/x" } } });
    let root = folder(&[("etc/docker/daemon.json", &mine.to_string())]);
    let settings = || {
        serde_json::from_str::<serde_json::Value>(&read(root.path(), "etc/docker/daemon.json"))
            .unwrap()
    };
    call(root.path(), "install --target docker").ok();
    call(root.path(), "install --target containerd").ok();
    assert_eq!(settings()["runtimes"]["wasmlsm"]["runtimeType"], "io.containerd.wasmlsm.v1");
    call(root.path(), "uninstall --target docker").ok();
    assert_eq!((settings(), root.path().join(SHIM).exists()), (mine, true));
}

#[test]
fn a_file_that_cannot_be_changed_safely_stops_everything() {
    let cri = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd";
    for (target, name, text, message) in [
        ("containerd", MAIN, "version = ".into(), "is not valid TOML"),
        ("containerd", MAIN, "version = '3'".into(), "write it without quotes"),
        ("containerd", MAIN, "root = '/x'".into(), "is of version 1"),
        ("containerd", MAIN, format!("{cri}]\nruntimes = {{ runc = {{}} }}"), "inline table"),
        (
            "containerd",
            MAIN,
            format!("{cri}.runtimes.wasmlsm]\nruntime_type = 'io.containerd.wasmlsm.v1'"),
            "`pod_annotations",
        ),
        ("docker", "etc/docker/daemon.json", "{,}".into(), "is not a JSON object"),
        ("k3s", MAIN, String::new(), "start k3s once first"),
    ] {
        let root = folder(&[(name, &text)]);
        call(root.path(), &format!("install --target {target}")).fails(message);
        assert_eq!((files(root.path()).len(), read(root.path(), name)), (1, text));
    }
}

#[test]
fn a_link_is_followed_within_the_root_and_stays_a_link() {
    let root = folder(&[("elsewhere/real.toml", "version = 3\n"), ("etc/containerd/other", "")]);
    std::os::unix::fs::symlink("/elsewhere/real.toml", root.path().join(MAIN)).unwrap();
    call(root.path(), "install --target containerd").ok();
    assert!(
        root.path().join(MAIN).is_symlink()
            && read(root.path(), "elsewhere/real.toml").contains(OURS)
    );
}

#[test]
fn what_the_user_has_built_on_our_part_is_not_broken() {
    let root = folder(&[(MAIN, "version = 2\n")]);
    let (root, table) = (root.path(), "[plugins.'io.containerd.grpc.v1.cri'.containerd");
    call(root, "install --target containerd").ok();
    let extended =
        format!("{}{table}.runtimes.runc.options]\nSystemdCgroup = true\n", read(root, MAIN));
    fs::write(root.join(MAIN), format!("{extended}{table}]\ndefault_runtime_name = 'wasmlsm'"))
        .unwrap();
    assert_eq!(call(root, "install --target containerd").ok(), "Nothing to change.\n");
    call(root, "uninstall --target containerd").fails("is the `default_runtime_name`");

    fs::write(root.join(MAIN), extended).unwrap();
    call(root, "uninstall --target containerd").ok();
    let left = read(root, MAIN);
    assert!(
        left.contains("io.containerd.runc.v2")
            && !left.contains(OURS)
            && left.parse::<toml::Table>().is_ok()
    );
}

#[test]
fn uninstall_keeps_the_programs_if_they_are_another_targets_default_runtime() {
    let docker = r#"{"default-runtime": "wasmlsm", "runtimes": {"wasmlsm": {"runtimeType": "io.containerd.wasmlsm.v1"}}}"#;
    let root = folder(&[(SHIM, ""), ("etc/docker/daemon.json", docker)]);
    let said = call(root.path(), "uninstall --target containerd");
    assert!(said.status == 0 && said.stderr.contains("the programs are kept"), "{said:?}");
    assert!(root.path().join(SHIM).exists());
}

#[test]
fn imports_that_cannot_be_listed_are_an_error_and_missing_ones_are_not() {
    let root = folder(&[(MAIN, "version = 3\nimports = ['conf.d/*.toml']")]);
    call(root.path(), "uninstall --target containerd").ok();
    std::os::unix::fs::symlink("conf.d", root.path().join("etc/containerd/conf.d")).unwrap();
    call(root.path(), "uninstall --target containerd").fails("cannot list");
}

#[test]
fn the_data_dir_of_k3s_and_rke2_is_found_where_they_look_for_it() {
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
        let root =
            folder(&[files, &[("d 1/agent/etc/containerd/config.toml", "version = 3")]].concat());
        let mut words = Vec::from_iter(
            "install --dry-run --root . --target".split(' ').chain(target.split(' ')),
        );
        words.extend(target.ends_with("-dir").then_some("/d 1"));
        let said = wasmlsm(root.path(), &words);
        assert!(said.ok().contains("./d 1/agent/etc/containerd/config-v3.toml.tmpl"), "{files:?}");
    }
}

#[test]
fn a_target_that_is_unclear_or_wrong_is_refused_with_the_remedy() {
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
        let root = folder(files);
        call(root.path(), &format!("install --target {target}")).fails(message);
        assert!(!root.path().join(SHIM).exists());
    }
}

#[test]
fn a_file_that_the_operator_has_chosen_or_taken_over_is_the_one_that_is_changed() {
    let unit = (
        "lib/systemd/system/containerd.service",
        "ExecStart=/bin/containerd --config /etc/k0s/containerd.toml",
    );
    for target in ["containerd", "k0s"] {
        let root = folder(&[unit, ("etc/k0s/containerd.toml", "version = 3")]);
        let said = call(root.path(), &format!("install --target {target} --dry-run"));
        assert!(said.ok().contains("Would write ./etc/k0s/containerd.toml "), "{said:?}");
    }
}

#[test]
fn our_part_is_still_ours_after_an_editor_has_changed_the_line_ends() {
    let root = folder(&[(MAIN, "version = 3\n")]);
    let root = root.path();
    call(root, "install --target containerd").ok();
    fs::write(root.join(MAIN), read(root, MAIN).replace('\n', "\r\n")).unwrap();
    call(root, "uninstall --target containerd").ok();
    assert_eq!(read(root, MAIN), "version = 3\r\n");
}
