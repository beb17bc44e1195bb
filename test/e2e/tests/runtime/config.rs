//! The node's configuration, and annotations that apply to one container of a pod.

use std::fs;

use wasmlsm_e2e::image::{self, Image};
use wasmlsm_e2e::node::{self, configure};
use wasmlsm_e2e::{Guest, RUNTIME, Task, TempTree, paths, run_ok};

const TENANT: (&str, &str) = (
    "policies/tenant.yaml",
    "allow: {fs: ['/data:ro', '/data/out:rw', '/absent:rw'], net: ['connect tcp *:443']}\ndeny: {fs: ['/data/key:*']}",
);

fn task_with_data(data: &TempTree, guest: Guest) -> Task {
    Task::new(guest).mount(data.root(), "/data")
}

fn as_pause(task: Task) -> Task {
    let id = task.id.clone();
    task.annotation("io.kubernetes.cri.container-type", "sandbox")
        .annotation("io.kubernetes.cri.sandbox-id", &id)
}

fn in_pod(task: Task, namespace: &str, container: &str) -> Task {
    task.annotation("io.kubernetes.cri.sandbox-namespace", namespace)
        .annotation("io.kubernetes.cri.container-name", container)
}

#[test]
fn the_default_policy_applies_until_an_annotation_allows_something() {
    let _node = configure(&[
        ("config.toml", "default-policy = 'a'"),
        ("policies/a.toml", "allow.fs = ['/data:ro']"),
        ("policies/b.json", r#"{"allow": {"fs": ["/data/b:R"]}}"#),
    ]);
    let data = TempTree::new("a=1 b=2");
    let task = || task_with_data(&data, Guest::Module);
    task().start().expect("read /data/a -> ok \n read /data/b -> ok");
    task()
        .with("fs-deny", "/data/b:*")
        .start()
        .expect("read /data/a -> ok \n read /data/b -> denied");
    task().with("policy", "b").start().expect("read /data/a -> denied \n read /data/b -> ok");
    task().with("policy", "none").start().expect("read /data/a -> denied");
    task()
        .with("policy", "c")
        .assert_refused("no policy is called `c` on this node; use one of: none, container, a, b");
}

#[test]
fn a_rule_above_the_ceiling_fails_create_and_the_ceiling_is_a_ruleset_of_its_own() {
    let data = TempTree::new("in=1 key=s out/ out/up->../in");
    let task = |key, rule| task_with_data(&data, Guest::Native).with(key, rule);
    task("fs-allow", "/data:ro").start().expect("rulesets -> ok 1");

    let _node = configure(&[("config.toml", "ceiling = 'tenant'"), TENANT]);
    for (key, rule) in [
        ("fs-allow", "/data:rw"),
        ("fs-allow", "/probe.wasm:R"),
        ("fs-allow", "/data/key:R"),
        ("fs-allow", "/data/out/up:rw"),
        ("net-allow", "connect tcp *:443-444"),
        ("net-allow", "bind tcp *:443"),
        ("dev-allow", "terminal"),
        ("policy", "container"),
    ] {
        task(key, rule)
            .assert_refused(&format!("`{key}={rule}`: it is above this node's ceiling `tenant`"));
    }
    task("fs-allow", "/data:ro; /data/out:rw").start().expect(
        "read /data/in -> ok
         read /data/key -> denied
         mkdir /data/out/sub -> ok
         create /data/out/new x -> ok
         rename /data/out/new /data/out/sub/new -> ok
         rulesets -> ok 2",
    );
    task_with_data(&data, Guest::Component)
        .with("net-allow", "connect tcp example.com:443")
        .start()
        .expect("read /data/in -> denied");
}

#[test]
fn a_namespaces_ceiling_applies_as_well_and_an_exempt_image_has_its_own_policy() {
    node::ensure_ready();
    let listed = run_ok("ctr image list");
    let row = listed.lines().find(|row| row.starts_with(node::PROBES)).unwrap();
    let config = "ceiling = 'tenant'\n[namespaces.team-a]\nceiling = 'narrow'\n";
    let _node = configure(&[
        ("config.toml", config),
        TENANT,
        ("policies/narrow.yaml", "allow: {fs: ['/data/in:R', '/probe:R']}"),
    ]);
    let data = TempTree::new("in=1 key=s out/");
    let task = |namespace, rule| {
        in_pod(task_with_data(&data, Guest::Native), namespace, "app").with("fs-allow", rule)
    };
    task("team-b", "/data:ro").start().expect("list /data -> ok");
    task("team-a", "/data:ro").assert_refused("ceiling `narrow`");
    task("team-a", "/probe:R").assert_refused("ceiling `tenant`");
    task("team-a", "/data/in:R").start().expect("read /data/in -> ok \n rulesets -> ok 3");

    let digest = row.split_whitespace().nth(2).unwrap();
    fs::write(
        "/etc/wasmlsm/config.toml",
        format!("{config}[[exempt]]\nimage = '{digest}'\npolicy = 'container'"),
    )
    .unwrap();
    task("team-a", "/data/in:R").start().expect("read /data/key -> ok s");
    let other = TempTree::with_guests("");
    task("team-a", "/data/in:R").rootfs(other.root()).start().expect("read /data/key -> denied");

    // A container does not become exempt when its image's tag is later moved to the exempt image.
    Image::from_files("test.example/moved:1", &["/probe"], &[other.path("probe")]).import();
    let create =
        format!("ctr container create --runtime {RUNTIME} test.example/moved:1 task-moved /probe");
    wasmlsm_e2e::run(create.split(' ').chain(["list /"])).ok();
    run_ok(&format!("ctr image tag --force {} test.example/moved:1", node::PROBES));
    assert_eq!(run_ok("ctr task start task-moved"), "EACCES");
    run_ok("ctr container delete task-moved");
}

/// All images that consist of only a Wasm layer have the same empty root file system, so that
/// cannot identify them.
#[test]
fn a_pinned_wasm_layer_gains_no_exemption_when_its_tag_moves_to_an_exempt_image() {
    let name = "test.example/exempt-later:1";
    let data = TempTree::new("key=s");
    let task = Task::from_entrypoint("/probe.wasm").image(name).flags("--platform wasip1/wasm");
    let import = |archive| run_ok(&format!("ctr image import --all-platforms {archive}"));
    import(image::probe_layer(name));
    let task = task.mount(data.root(), "/data");
    task.detach("--null-io", &["read /data/key"]).ok();
    run_ok(&format!("ctr task delete --force {}", task.id));

    let exempt_current_image = || {
        let listed = run_ok(&format!("ctr image list name=={name}"));
        let digest = listed.split_whitespace().find(|word| word.starts_with("sha256:")).unwrap();
        let config = format!("[[exempt]]\nimage = '{digest}'\npolicy = 'container'");
        configure(&[("config.toml", &config)])
    };
    let start = format!("ctr task start {}", task.id);
    let node = exempt_current_image();
    assert_eq!(run_ok(&start), "ok s");
    drop(node);
    import(image::replacement_layer(name));
    let _node = exempt_current_image();
    assert_eq!(run_ok(&start), "EACCES");
    run_ok(&format!("ctr container delete {}", task.id));
}

#[test]
fn a_container_with_its_own_annotations_inherits_the_pods_denies_but_not_its_allows() {
    let data = TempTree::new("pod/file=1 own/file=2 own/key=s");
    let pod_task = |name| {
        let task = in_pod(task_with_data(&data, Guest::Module), "default", name)
            .with("fs-allow", "/data/pod:ro");
        task.with("fs-deny", "/data/own/key:*")
            .with("fs-allow.own", "/data/own:ro")
            .with("fs-allow.broken", "/data:Q")
    };
    pod_task("plain").start().expect("read /data/pod/file -> ok \n read /data/own/file -> denied");
    pod_task("own").start().expect("read /data/pod/file -> denied \n read /data/own/file -> ok \n read /data/own/key -> denied");
    pod_task("broken").assert_refused("wasmlsm.io/fs-allow.broken:1:7");
    as_pause(pod_task("plain")).start().expect("read /data/pod/file -> denied");
    task_with_data(&data, Guest::Module)
        .with("fs-allow.own", "/data:ro")
        .assert_refused("this task is in no pod");
}

#[test]
fn the_native_and_bpf_switches_are_enforced() {
    let _node = configure(&[("config.toml", "native = false")]);
    Task::new(Guest::Native).assert_refused("this node runs only Wasm");
    as_pause(Task::new(Guest::Native)).run(&["exit 0"]).ok();
    Task::new(Guest::Native)
        .annotation("io.kubernetes.cri.container-type", "sandbox")
        .assert_refused("which it is not");
    let task = Task::new(Guest::Module).with("fs-allow", "/probe:read").start();
    task.exec("", "/probe").wait().assert_fails_with("this node runs only Wasm");

    fs::write("/etc/wasmlsm/config.toml", "bpf = 'always'").unwrap();
    Task::new(Guest::Module).with("bpf", "off").assert_refused("this node registers every task");
    if node::has_bpf() {
        Task::new(Guest::Native).flags("--privileged").start().expect("bpf -> EPERM");
    } else {
        Task::new(Guest::Module).assert_refused("it needs the BPF LSM");
    }
}

#[test]
fn config_path_names_another_file_with_its_own_cache_and_compile_budget() {
    let directory = TempTree::new("");
    let task = |memory| {
        let config = format!(
            "[cache]\ndir = '{}'\n[compile]\nmemory = '{memory}'\ncpus = 1.5\nconcurrency = 1",
            directory.path("cache").display()
        );
        fs::write(directory.path("other.toml"), config).unwrap();
        let task = Task::from_entrypoint("/esbuild/esbuild.wasm")
            .mount_read_only(paths::tool("esbuild"), "/esbuild");
        task.flags(&format!("--runtime-config-path {}", directory.path("other.toml").display()))
    };
    task("32MiB").assert_refused("needing over 32 MiB; raise `memory` under `[compile]`");
    node::assert_clean();
    Task::new(Guest::Module)
        .flags(&format!("--runtime-config-path {}", directory.path("other.toml").display()))
        .run(&["exit 0"])
        .ok();
    assert_eq!(directory.path("cache/v1").read_dir().unwrap().count(), 1);
    Task::new(Guest::Module)
        .flags("--runtime-config-path /absent.toml")
        .assert_refused("/absent.toml:1:1: it cannot be read");
}

#[test]
fn a_broken_config_file_fails_create_with_its_line_and_column() {
    for (files, message) in [
        (
            [("config.toml", "version = 1\nceilling = 'x'"), TENANT],
            "/etc/wasmlsm/config.toml:2:1: unknown key `ceilling`; did you mean `ceiling`?",
        ),
        ([("config.toml", "\n\nnative = \n"), TENANT], "/etc/wasmlsm/config.toml:3:10"),
        (
            [("config.toml", "ceiling = 'a'"), ("policies/a.yaml", "allow:\n  fs: [/a:Q]")],
            "/etc/wasmlsm/policies/a.yaml:2:11",
        ),
    ] {
        let _node = configure(&files);
        Task::new(Guest::Module).assert_refused(message);
        assert!(
            wasmlsm_e2e::run(["wasmlsm", "doctor"])
                .stdout
                .contains(message.split(';').next().unwrap())
        );
    }
}

#[test]
fn each_bundled_policy_allows_its_workload_and_no_more() {
    let _node = configure(&[]);
    run_ok(&format!("cp -r {} /etc/wasmlsm", paths::repository().join("policies").display()));
    let (first, second) = (TempTree::new("page=1 app/.env=s app/.git/config=s"), TempTree::new(""));
    let task = |policy, at| {
        Task::new(Guest::Component)
            .mount(first.root(), at)
            .mount(second.root(), "/output")
            .with("policy", policy)
    };
    task("static-site", "/srv").start().expect(
        "read /srv/page -> ok 1
         write /srv/page x -> denied
         read /srv/app/.env -> denied
         read /srv/app/.git/config -> denied|ENOENT
         connect tcp 10.0.0.1:5432 -> EACCES",
    );
    task("batch-job", "/input").start().expect("read /input/page -> ok \n write /input/page x -> denied \n create /output/result x -> ok \n lookup example.com -> EACCES");
    run_ok("ip address replace 10.1.2.3/32 dev lo");
    let _database = std::net::TcpListener::bind("0.0.0.0:5432").unwrap();
    task("database-client", "/etc/database").flags("--net-host").start().expect(
        "read /etc/database/page -> ok
         connect tcp 10.1.2.3:5432 -> ok
         connect tcp 10.1.2.3:22 -> EACCES
         connect tcp 127.0.0.1:5432 -> EACCES
         create /output/new x -> denied",
    );
}
