//! Renamed directories, and paths that are longer than `PATH_MAX`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use wasmlsm_e2e::{Guest, Tree, must};

use crate::{reviewed, snapshot, wasmlsm};

#[test]
fn a_renamed_directory_is_committed_without_copying_its_files() {
    for guest in [Guest::Module, Guest::Native] {
        let data = Tree::new("old/a=1 old/inner/b=2 old/gone=3");
        let inode = data.path("old/inner/b").metadata().unwrap().ino();
        let task = reviewed(&data, guest);
        let work =
            ["rename /data/old /data/new", "unlink /data/new/gone", "read /data/new/inner/b"];
        assert_eq!(task.run(&work).ok(), "ok\nok\nok 2");
        assert!(wasmlsm(&format!("diff {} /data/new/a", task.id)).ok().contains("\n+1"));
        wasmlsm(&format!("commit {}", task.id)).ok();
        assert_eq!(snapshot(data.root()), snapshot(Tree::new("new/a=1 new/inner/b=2").root()));
        assert_eq!(data.path("new/inner/b").metadata().unwrap().ino(), inode);
    }
}

#[test]
fn swapped_directories_lose_no_file_in_whichever_order_they_are_committed() {
    for first in ["/data/a", "/data/b", "/data/a/x"] {
        let data = Tree::new("a/same=1 a/x/y=2 b/same=3 b/x=4");
        let task = reviewed(&data, Guest::Native);
        task.run(&["rename /data/a /data/t", "rename /data/b /data/a", "rename /data/t /data/b"])
            .ok();
        wasmlsm(&format!("commit {} {first}", task.id)).ok();
        wasmlsm(&format!("commit {}", task.id)).ok();
        let swapped = Tree::new("b/same=1 b/x/y=2 a/same=3 a/x=4");
        assert_eq!(snapshot(data.root()), snapshot(swapped.root()), "{first}");
    }
}

#[test]
fn a_moved_file_that_changed_outside_stays_where_it_is() {
    let data = Tree::new("old/a=1");
    let task = reviewed(&data, Guest::Native);
    task.run(&["rename /data/old /data/new"]).ok();
    fs::write(data.path("old/a"), "outside").unwrap();
    wasmlsm(&format!("commit {}", task.id)).fails("the original has changed meanwhile");
    assert_eq!((&*data.read("old/a"), data.path("new/a").exists()), ("outside", false));
}

#[test]
fn paths_longer_than_path_max_are_reviewed_and_those_past_the_limit_are_refused() {
    for guest in [Guest::Module, Guest::Native] {
        let data = Tree::new("");
        let leaves = || must(&format!("find {} -name leaf -printf %s", data.root().display()));
        // The second task starts with the first one's deep tree in its original.
        for (top, sizes) in [("one", "4"), ("two", "44")] {
            let task = reviewed(&data, guest);
            assert_eq!(task.run(&[&format!("deep /data/{top} 30 200")]).ok(), "ok");
            assert!(wasmlsm(&format!("diff {}", task.id)).ok().contains("+deep"));
            wasmlsm(&format!("commit {}", task.id)).ok();
            assert_eq!(leaves(), sizes);
        }
    }
    let data = Tree::new("");
    let task = reviewed(&data, Guest::Native);
    task.run(&["deep /data/top 3000 20"]);
    wasmlsm(&format!("commit {}", task.id)).fails("longer than the 16384 bytes");
    wasmlsm(&format!("discard {}", task.id)).ok();
    assert!(snapshot(data.root()).is_empty());
}
