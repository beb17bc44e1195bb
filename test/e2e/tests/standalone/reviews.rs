//! `wasmlsm run --review` without root, where overlayfs cannot rename directories and no separate
//! file system enforces the size limit.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use wasmlsm_e2e::{Outcome, TempTree, run, run_ok};

use crate::{MODULES, as_user, home};

fn review(home: &TempTree, module: &str, name: &str, work: &str) -> Outcome {
    let flags = format!("--dir data --fs-allow data:rw --review --name {name}");
    as_user(home, &format!("run {module} {flags} -- {work}"))
}

fn directory_of(home: &TempTree, name: &str) -> PathBuf {
    let reviews = home.path(".local/state/wasmlsm/reviews/v1").read_dir().unwrap();
    let mut paths = reviews.map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_string_lossy().ends_with(name)).unwrap()
}

#[test]
fn a_directory_of_the_original_can_be_renamed() {
    for module in MODULES {
        let home = home();
        home.add("data/old/a=1 data/old/inner/b=2 data/old/closed/ data/old/l->a");
        run_ok(&format!("chown -hR 1000:1000 {}", home.root().display()));
        run_ok(&format!("chmod 550 {}", home.path("data/old/closed").display()));
        let work = "rename+data/old+data/new read+data/new/inner/b read+data/new/l stat+data/old";
        assert_eq!(review(&home, module, "edit", work).ok(), "ok\nok 2\nok 1\nENOENT");
        assert!(home.path("data/old/a").exists());
        as_user(&home, "commit edit").ok();
        assert_eq!(run_ok(&format!("ls -A {}", home.path("data").display())), "a\nb\nnew");
        assert_eq!([home.read("data/new/l"), home.read("data/new/inner/b")], ["1", "2"]);
        assert_eq!(home.path("data/new/closed").metadata().unwrap().mode(), 0o40550);
    }
}

#[test]
fn no_way_of_writing_takes_a_review_past_the_limit() {
    const FREE_BYTES: u64 = 4 << 20;
    let home = home();
    fs::write(home.path("data/large"), vec![1; 8 << 20]).unwrap();
    run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
    // A user's limit cannot be configured, so an earlier review is made to use nearly all of it.
    review(&home, "probe.wasm", "earlier", "create+data/c+x").ok();
    fs::write(directory_of(&home, "earlier").join("size"), ((10 << 30) - FREE_BYTES).to_string())
        .unwrap();

    for module in MODULES {
        for work in [
            "fill+data/new+64",
            "append+data/large+x",
            "creates+data/many+5000",
            "fill_unlinked+data/new+64",
        ] {
            let outcome =
                review(&home, module, "edit", &format!("fill+data/small+1 {work} say+on"));
            assert_eq!(
                outcome.assert_stderr_has("exceed 10240 MiB").status,
                137,
                "{module} {work}"
            );
            assert!(outcome.stdout.starts_with("ok\n"), "{outcome:?}");
            let usage =
                run_ok(&format!("du -sB1 {}/0/upper", directory_of(&home, "edit").display()));
            let usage: u64 = usage.split('\t').next().unwrap().parse().unwrap();
            assert!(usage <= FREE_BYTES, "{module} {work} left {usage} bytes");
            as_user(&home, "discard edit").ok();
        }
        // Overwriting the same bytes uses no more space.
        review(&home, module, "edit", &["fill+data/small+2"; 5].join(" ")).ok();
        as_user(&home, "discard edit").ok();
    }
}

#[test]
fn a_file_of_a_renamed_directory_counts_before_it_is_copied() {
    let home = home();
    home.add("data/old/");
    fs::write(home.path("data/old/large"), vec![1; 8 << 20]).unwrap();
    // As root, overlayfs renames a directory without copying it.
    let as_root = |name: &str, work: &str| {
        let line = format!(
            "env -C {0} HOME={0} wasmlsm run probe.wasm --dir data --fs-allow data:rw --review --name {name} -- {work}",
            home.root().display()
        );
        run(line.split(' ').map(|word| word.replace('+', " ")))
    };
    as_root("earlier", "create+data/c+x").ok();
    fs::write(
        directory_of(&home, "earlier").join("size"),
        ((10_u64 << 30) - (4 << 20)).to_string(),
    )
    .unwrap();
    let outcome = as_root("edit", "rename+data/old+data/new append+data/new/large+x");
    assert_eq!((outcome.status, &*outcome.stdout), (137, "ok\n"));
    assert!(!directory_of(&home, "edit").join("0/upper/new/large").exists());
}

#[test]
fn a_run_that_is_stopped_during_a_directory_rename_commits_no_partial_rename() {
    for signal in ["TERM", "KILL"] {
        let home = home();
        home.add(&Vec::from_iter((0..20).map(|name| format!("data/old/{name}=x"))).join(" "));
        run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
        // The signal comes at the tenth rename of the thread that copies the directory.
        let line = format!(
            "strace -f -o /dev/null -e inject=renameat:signal={signal}:when=10 \
             setpriv --reuid 1000 --regid 1000 --clear-groups env -C {0} HOME={0} ./wasmlsm \
             run probe.wasm --dir data --fs-allow data:rw --review --name edit --",
            home.root().display()
        );
        let outcome = run(line.split(' ').chain(["rename data/old data/new"]));
        // A killed process closes its sockets before its child gets the signal, so the guest may
        // still learn that the rename has failed.
        assert!(matches!(outcome.stdout.trim(), "" | "EXDEV"), "{outcome:?}");
        let commit = as_user(&home, "commit edit");
        if signal == "KILL" {
            commit.assert_fails_with("half renamed");
        }
        assert_eq!(run_ok(&format!("ls -A {}", home.path("data").display())), "a\nb\nold");
        assert_eq!(home.path("data/old").read_dir().unwrap().count(), 20);
    }
}
