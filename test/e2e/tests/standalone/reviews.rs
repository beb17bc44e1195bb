//! `wasmlsm run --review` without root, where neither the overlay nor a file system does all the work.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use wasmlsm_e2e::{Outcome, Tree, must};

use crate::{as_user, home};

const MODULES: [&str; 2] = ["probe.wasm", "component.wasm"];

fn review(home: &Tree, module: &str, name: &str, work: &str) -> Outcome {
    let flags = format!("--dir data --fs-allow data:rw --review --name {name}");
    as_user(home, &format!("run {module} {flags} -- {work}"))
}

fn directory_of(home: &Tree, name: &str) -> PathBuf {
    let reviews = home.path(".local/state/wasmlsm/reviews/v1").read_dir().unwrap();
    let mut paths = reviews.map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_string_lossy().ends_with(name)).unwrap()
}

#[test]
fn a_directory_of_the_original_can_be_renamed() {
    for module in MODULES {
        let home = home();
        home.add("data/old/a=1 data/old/inner/b=2 data/old/closed/ data/old/l->a");
        must(&format!("chown -hR 1000:1000 {}", home.root().display()));
        must(&format!("chmod 550 {}", home.path("data/old/closed").display()));
        let work = "rename+data/old+data/new read+data/new/inner/b read+data/new/l stat+data/old";
        assert_eq!(review(&home, module, "edit", work).ok(), "ok\nok 2\nok 1\nENOENT");
        assert!(home.path("data/old/a").exists());
        as_user(&home, "commit edit").ok();
        assert_eq!(must(&format!("ls -A {}", home.path("data").display())), "a\nb\nnew");
        assert_eq!([home.read("data/new/l"), home.read("data/new/inner/b")], ["1", "2"]);
        assert_eq!(home.path("data/new/closed").metadata().unwrap().mode(), 0o40550);
    }
}

#[test]
fn no_way_of_writing_takes_a_review_past_the_limit() {
    const ROOM: u64 = 4 << 20;
    let home = home();
    fs::write(home.path("data/large"), vec![1; 8 << 20]).unwrap();
    must(&format!("chown -R 1000:1000 {}", home.root().display()));
    // A user's limit is fixed, so an earlier review takes nearly all of it.
    review(&home, "probe.wasm", "earlier", "create+data/c+x").ok();
    fs::write(directory_of(&home, "earlier").join("size"), ((10 << 30) - ROOM).to_string())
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
            assert_eq!(outcome.says("exceed 10240 MiB").status, 137, "{module} {work}");
            assert!(outcome.stdout.starts_with("ok\n"), "{outcome:?}");
            let usage = must(&format!("du -sB1 {}/0/upper", directory_of(&home, "edit").display()));
            let usage: u64 = usage.split('\t').next().unwrap().parse().unwrap();
            assert!(usage <= ROOM, "{module} {work} left {usage} bytes");
            as_user(&home, "discard edit").ok();
        }
        // Writing over the same bytes takes no more room.
        review(&home, module, "edit", &["fill+data/small+2"; 5].join(" ")).ok();
        as_user(&home, "discard edit").ok();
    }
}
