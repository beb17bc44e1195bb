//! Which changes `wasmlsm commit` applies, and which it refuses.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use wasmlsm_e2e::{Guest, SeededRng, Task, TempTree, command, node, paths, run};

use crate::{reviewed, snapshot, wasmlsm};

#[test]
fn some_paths_can_be_committed_by_name_or_interactively() {
    let data = TempTree::new("a=1 b=2 c=3");
    let task = reviewed(&data, Guest::Native);
    task.run(&[
        "replace /data/a x",
        "replace /data/b y",
        "unlink /data/c",
        "mkdir /data/d",
        "create /data/d/e z",
        "create /data/d/f z",
    ])
    .ok();
    wasmlsm(&format!("commit {} /data/absent", task.id)).assert_fails_with("no change is held at");
    assert_eq!(
        wasmlsm(&format!("commit {} /data/d/e", task.id)).ok(),
        "new      /data/d/\nnew      /data/d/e"
    );
    run(["sh", "-c", &format!("printf 'n\\ny\\nq\\n' | wasmlsm commit --interactive {}", task.id)])
        .ok();
    assert_eq!(["a", "b", "c", "d/e"].map(|name| data.read(name)), ["1", "y", "3", "z"]);
    let remaining = "changed  /data/a\ndeleted  /data/c\nnew      /data/d/f";
    assert_eq!(wasmlsm(&format!("diff --name-only {}", task.id)).ok(), remaining);
}

#[test]
fn a_file_that_changed_outside_is_refused_and_no_symlink_is_followed() {
    let (data, elsewhere) = (TempTree::new("both=1 gone=2 own=3 folder/a=4"), TempTree::new("a=4"));
    let task = reviewed(&data, Guest::Native);
    let work = [
        "replace /data/both x",
        "unlink /data/gone",
        "replace /data/own x",
        "create /data/new x",
        "replace /data/folder/a x",
        "create /data/folder/b x",
    ];
    task.run(&work).ok();
    data.add("both=outside gone=outside new=outside");
    fs::remove_dir_all(data.path("folder")).unwrap();
    symlink(elsewhere.root(), data.path("folder")).unwrap();
    let untouched = snapshot(elsewhere.root());

    let outcome = wasmlsm(&format!("commit {}", task.id));
    assert_eq!(
        outcome.assert_fails_with("the original has changed meanwhile").stdout,
        "changed  /data/own\n"
    );
    assert_eq!(
        ["both", "gone", "new", "own"].map(|name| data.read(name)),
        ["outside", "outside", "outside", "x"]
    );
    assert_eq!(snapshot(elsewhere.root()), untouched);
    assert!(wasmlsm(&format!("diff {}", task.id)).ok().contains("\n+x"));
}

#[test]
fn a_relative_path_starts_at_the_working_directory() {
    let data = TempTree::new("a=1 gone=2 d/a=3 d/b=4");
    let task = reviewed(&data, Guest::Native);
    task.run(&["replace /data/a x", "unlink /data/gone", "replace /data/d/b x"]).ok();
    let directory = data.path("d").display().to_string();
    let commit = |path| run(["env", "-C", &directory, "wasmlsm", "commit", &task.id, path]);
    commit("a").assert_fails_with("no change is held at a");
    assert_eq!(commit(".").ok(), "changed  /data/d/b");
    assert_eq!(["a", "gone", "d/b"].map(|name| data.read(name)), ["1", "2", "x"]);
}

#[test]
fn half_of_a_rename_is_not_committed_unless_it_is_named() {
    let data = TempTree::new("a=1");
    let task = reviewed(&data, Guest::Native);
    task.run(&["rename /data/a /data/b"]).ok();
    data.add("b=outside");
    wasmlsm(&format!("commit {}", task.id)).assert_fails_with("it may be half of a rename");
    assert_eq!(["a", "b"].map(|name| data.read(name)), ["1", "outside"]);
    assert_eq!(wasmlsm(&format!("commit {} /data/a", task.id)).ok(), "deleted  /data/a");
}

#[test]
fn a_mode_that_was_set_on_a_directory_from_outside_is_kept() {
    let data = TempTree::new("d/a=1");
    let set = |mode| fs::set_permissions(data.path("d"), fs::Permissions::from_mode(mode)).unwrap();
    set(0o755);
    let task = reviewed(&data, Guest::Native);
    task.run(&["chmod /data/d", "replace /data/d/a x"]).ok();
    set(0o751);
    wasmlsm(&format!("commit {}", task.id)).assert_fails_with("the original has changed meanwhile");
    assert_eq!((data.path("d").metadata().unwrap().mode(), &*data.read("d/a")), (0o40751, "x"));
}

#[test]
fn no_setuid_bit_or_device_is_carried_over() {
    let (data, image) = (TempTree::new(""), TempTree::new(""));
    fs::copy(paths::tool("busybox/bin/busybox"), image.path("sh")).unwrap();
    let task = Task::from_entrypoint("/sh")
        .rootfs(image.root())
        .mount(data.root(), "/data")
        .with("policy", "container")
        .with("fs-review", "/data");
    task.run(&[
        "-c",
        "cd /data && echo x >tool && chmod 6755 tool && mknod null c 1 3 && mkfifo fifo",
    ])
    .ok();
    wasmlsm(&format!("commit {}", task.id)).assert_stderr_has("never committed").ok();
    assert_eq!(data.path("tool").metadata().unwrap().mode(), 0o100755);
    assert!(!data.path("null").exists() && data.path("fifo").exists());
}

mod slow {
    use super::*;

    const START: &str = "a=1 b=2 d/a=3 d/b=4 d/d/a=5 e/ l->d/a";

    fn random_change(rng: &mut SeededRng) -> String {
        let mut path = || {
            let depth = 1 + rng.below(3);
            (0..depth).fold("/data".into(), |path: String, _| {
                format!("{path}/{}", rng.pick(&["a", "b", "d", "d", "e", "l"]))
            })
        };
        let (one, other) = (path(), path());
        match rng.pick(&[
            "create", "append", "replace", "unlink", "unlink", "mkdir", "rmdir", "rename",
            "rename", "symlink", "chmod", "truncate",
        ]) {
            "rename" => format!("rename {one} {other}"),
            "symlink" => format!("symlink {} {one}", rng.pick(&["a", "d", "absent"])),
            operation => format!("{operation} {one} text{}", rng.below(100)),
        }
    }

    #[test]
    fn random_changes_once_committed_equal_the_same_changes_made_directly() {
        for seed in 0..node::scaled(12, 300) as u64 {
            let (mut rng, original, direct) =
                (SeededRng::new(seed), TempTree::new(START), TempTree::new(START));
            let mut reviewed = reviewed(&original, Guest::Native).start();
            let mut plain = Task::new(Guest::Native)
                .mount(direct.root(), "/data")
                .with("fs-allow", "/data:rw")
                .start();
            for _ in 0..200 {
                let change = random_change(&mut rng);
                let answer = reviewed.request(&change);
                assert_eq!(plain.request(&change), answer, "seed {seed}: {change}");
            }
            let id = reviewed.id.clone();
            reviewed.finish().ok();
            assert_eq!(snapshot(original.root()), snapshot(TempTree::new(START).root()));
            wasmlsm(&format!("commit {id}")).ok();
            assert_eq!(snapshot(original.root()), snapshot(direct.root()), "seed {seed}");
        }
    }

    #[test]
    fn a_commit_that_is_killed_at_any_call_leaves_whole_files_and_can_be_run_again() {
        let work = [
            "replace /data/a new",
            "unlink /data/b",
            "mkdir /data/b",
            "create /data/b/c x",
            "unlink /data/d/d/a",
            "rmdir /data/d/d",
            "create /data/d/d y",
            "unlink /data/l",
            "symlink a /data/l",
            "rename /data/d/a /data/e/moved",
            "rename /data/d /data/renamed",
            "create /data/d z",
        ];
        let direct = TempTree::new(START);
        Task::new(Guest::Native)
            .mount(direct.root(), "/data")
            .with("fs-allow", "/data:rw")
            .run(&work)
            .ok();
        let (before, after) = (snapshot(TempTree::new(START).root()), snapshot(direct.root()));
        let mut kills = 0;
        for call in ["renameat,renameat2", "unlinkat", "fchmod", "write"] {
            for nth in (1..).step_by(node::scaled(3, 1)) {
                let data = TempTree::new(START);
                let task = reviewed(&data, Guest::Native);
                task.run(&work).ok();
                let line = format!(
                    "strace -o /dev/null -e inject={call}:signal=KILL:when={nth} wasmlsm commit {}",
                    task.id
                );
                // `output` waits until every process that shares the command's stdout has exited.
                if command(line.split(' ')).output().unwrap().status.success() {
                    break;
                }
                kills += 1;
                for (path, now) in &snapshot(data.root()) {
                    assert!(
                        [before.get(path), after.get(path)].contains(&Some(now)),
                        "{line}: {path:?} is {now}"
                    );
                }
                let again = wasmlsm(&format!("commit {}", task.id));
                assert!(again.status == 0 || again.stderr.contains("is held"), "{again:?}");
                assert_eq!(snapshot(data.root()), after, "{line}");
            }
        }
        assert!(kills > 8);
    }
}
