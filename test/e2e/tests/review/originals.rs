//! A commit lands only in the very directory that the task saw.

use std::fs;

use wasmlsm_e2e::{Guest, Tree, must};

use crate::{reviewed, snapshot, wasmlsm};

#[test]
fn a_commit_is_refused_while_the_volume_is_unmounted_or_another_is_in_its_place() {
    let (data, images) = (Tree::new(""), Tree::new(""));
    let point = data.root().display().to_string();
    // The roots of these two have the same inode number, and most often the same birth time.
    let [volume, other] = ["volume", "other"].map(|name| {
        let image = images.path(name).display().to_string();
        must(&format!("mkfs.ext4 -q {image} 2M"));
        format!("mount -o loop {image} {point}")
    });
    must(&volume);
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/new x"]).ok();
    let commit = || wasmlsm(&format!("commit {}", task.id));

    must(&format!("umount {point}"));
    commit().fails("is not the directory that the task saw");
    assert!(snapshot(data.root()).is_empty());
    must(&other);
    commit().fails("mount its volume again");
    assert!(!data.path("new").exists());

    must(&format!("umount {point}"));
    must(&volume);
    assert_eq!(commit().ok(), "new      /data/new");
    assert_eq!(data.read("new"), "x");
    must(&format!("umount {point}"));
}

#[test]
fn a_directory_that_was_replaced_gets_nothing() {
    let data = Tree::new("inner/ kept/");
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/inner/new x", "create /data/kept/new x"]).ok();
    fs::rename(data.path("inner"), data.path("away")).unwrap();
    data.add("inner/");
    wasmlsm(&format!("commit {}", task.id)).fails("the original has changed meanwhile");
    assert_eq!(["inner/new", "kept/new"].map(|name| data.path(name).exists()), [false, true]);
    fs::rename(data.path("away"), data.path("inner")).unwrap();
    assert_eq!(wasmlsm(&format!("commit {}", task.id)).ok(), "new      /data/inner/new");
}

#[test]
fn a_review_whose_original_is_gone_can_still_be_discarded() {
    let data = Tree::new("");
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/new x"]).ok();
    drop(data);
    wasmlsm(&format!("commit {}", task.id)).fails("The changes stay held");
    wasmlsm(&format!("discard {}", task.id)).ok();
}
