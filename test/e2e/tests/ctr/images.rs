//! Images that `wasmlsm pack` has made from a whole application, and the policies that they carry.

use std::fs;

use wasmlsm_e2e::{Guest, Task, TempTree, image, node, paths, run, run_ok};

const HINT: &str = "the image's policy would have allowed that";
const POLICY_FILE: &str = "wasmlsm-policy.yaml";

fn application() -> Task {
    let (name, task) = ("test.example/application:1", Task::new(Guest::Module));
    run_ok(&format!("ctr image import {}", image::application(name, "")));
    task.image(name)
}

/// Returns a task whose root file system has the probes, `/a`, `/b` and `policy` as its policy file.
fn with_policy_file(guest: Guest, policy: Option<&str>) -> (Task, TempTree) {
    let root = TempTree::with_guests("a=1 b=2");
    if let Some(policy) = policy {
        fs::write(root.path(POLICY_FILE), policy).unwrap();
    }
    (Task::new(guest).rootfs(root.root()), root)
}

#[test]
fn an_accepted_image_policy_is_enforced_together_with_the_deployers_rules() {
    let task = application().with("image-policy", "accept");
    let task = task.with("fs-allow", "/probe.wasm:R").with("fs-deny", "/app/static/page:*");
    let mut probe = task.start();
    probe.expect(
        "read /app/config -> ok packed
         create /tmp/new x -> ok
         open /probe.wasm -> ok
         read /app/secret -> EACCES
         read /app/static/page -> EACCES
         create /app/new x -> denied",
    );
    assert!(!probe.finish().stderr.contains(HINT));
}

#[test]
fn an_ignored_image_policy_grants_nothing_and_the_first_denial_that_it_covers_says_so() {
    let work = ["open /probe.wasm", "read /app/secret", "read /app/config", "create /tmp/new x"];
    let outcome = application().run(&work);
    assert_eq!(outcome.ok(), "EACCES\nEACCES\nEACCES\nEACCES");
    let lines = Vec::from_iter(outcome.stderr.lines());
    assert_eq!(lines.len(), 5, "{lines:#?}");
    assert!(lines[2].contains("denied reading /app/config"), "{lines:#?}");
    assert!(lines[3].contains(HINT) && lines[3].ends_with("wasmlsm.io/image-policy=accept"));
}

#[test]
fn the_node_can_accept_bound_or_forbid_an_image_policy() {
    let task = |consent: Option<&str>| {
        let (task, root) = with_policy_file(Guest::Module, Some("allow: {fs: '/a:R'}"));
        (consent.into_iter().fold(task, |task, consent| task.with("image-policy", consent)), root)
    };
    let read = |consent| task(consent).0.run(&["read /a", "read /b"]);

    let _config = node::configure(&[("config.toml", "image-policy = 'accept'")]);
    assert_eq!(read(None).ok(), "ok 1\nEACCES");
    assert_eq!(read(Some("ignore")).ok(), "EACCES\nEACCES");

    let ceiling = ("policies/top.yaml", "allow: {fs: '/b:R'}");
    let _config = node::configure(&[("config.toml", "ceiling = 'top'"), ceiling]);
    task(Some("accept")).0.assert_refused("above this node's ceiling `top`");
    assert_eq!(read(None).ok(), "EACCES\nEACCES");

    let _config = node::configure(&[("config.toml", "image-policy = 'forbid'")]);
    task(Some("accept")).0.assert_refused("`image-policy=accept`: this node does not allow it");
    assert_eq!(read(None).assert_stderr_has("this node forbids").ok(), "EACCES\nEACCES");
    node::assert_clean();
}

#[test]
fn a_broken_image_policy_stops_only_a_task_that_accepts_it() {
    let (task, root) = with_policy_file(Guest::Module, Some("allow: {fs: '/a:Wrte'}"));
    assert_eq!(task.run(&["say ran"]).ok(), "ok ran");
    let task = task.with("image-policy", "accept");
    task.assert_refused("/wasmlsm-policy.yaml:1:17: unknown flag `Wrte`");

    let on_node = TempTree::new("policy=version:");
    fs::remove_file(root.path(POLICY_FILE)).unwrap();
    std::os::unix::fs::symlink(on_node.path("policy"), root.path(POLICY_FILE)).unwrap();
    task.assert_refused("not a regular file");
    node::assert_clean();
}

#[test]
fn a_task_cannot_write_the_policy_that_its_next_start_would_accept() {
    for (guest, policy) in [(Guest::Native, Some("version: 1")), (Guest::Module, None)] {
        let (task, root) = with_policy_file(guest, policy);
        let task = task.with("image-policy", "accept").with("fs-allow", "/:rw");
        for _ in 0..2 {
            let mut probe = task.start();
            probe.expect(&format!(
                "replace /a x -> ok
                 replace /{POLICY_FILE} x -> denied
                 unlink /{POLICY_FILE} -> denied|EBUSY
                 rename /a /{POLICY_FILE} -> denied|EBUSY"
            ));
            probe.finish().ok();
        }
        assert_eq!(root.read(POLICY_FILE), policy.unwrap_or_default());
    }
}

#[test]
fn one_policy_file_gives_the_same_results_in_a_container_and_under_wasmlsm_run() {
    let home = TempTree::new("app/config=packed app/secret=hidden app/static/page=hello tmp/");
    fs::write(home.path("policy.yaml"), image::APPLICATION_POLICY).unwrap();
    let work = [
        "read /app/config",
        "read /app/static/page",
        "read /app/secret",
        "create /tmp/new x",
        "create /app/new x",
    ];
    let standalone = format!(
        "env -C {0} HOME={0} wasmlsm run {1} --mapdir app:/app --mapdir tmp:/tmp --policy policy.yaml --",
        home.root().display(),
        paths::guests().join("probe.wasm").display()
    );
    let in_container = application().with("image-policy", "accept").run(&work);
    for outcome in [in_container, run(standalone.split(' ').chain(work))] {
        outcome.assert_stderr_has("denied creating /app/new; allow with fs-allow=/app:");
        assert_eq!(outcome.ok(), "ok packed\nok hello\nEACCES\nok\nEACCES");
    }
}
