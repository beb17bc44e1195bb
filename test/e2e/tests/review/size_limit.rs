//! The limit on the size of a node's reviews.

use std::fs;
use std::os::unix::fs::MetadataExt;

use wasmlsm_e2e::{Guest, Guests, Task, TempTree, eventually, node, run_ok};

use crate::{reviewed, wasmlsm};

fn limit_to(store: &TempTree, size: &str) -> node::ConfigGuard {
    let text = format!("[reviews]\ndir = '{}'\nmax-size = '{size}'", store.root().display());
    node::configure(&[("config.toml", &text)])
}

fn names_in(store: &TempTree) -> String {
    run_ok(&format!("ls {}", store.root().display()))
}

#[test]
fn no_task_can_write_past_the_limit_and_one_that_tries_is_killed() {
    let (data, store) = (TempTree::new(""), TempTree::new(""));
    let _node = limit_to(&store, "4MiB");
    for guest in Guests(&[Guest::Module, Guest::P3, Guest::Native]) {
        let mut probe = reviewed(&data, guest).start();
        let id = probe.expect("fill /data/small 1 -> ok").id.clone();
        probe.send("fill /data/large 256");
        assert_eq!(probe.wait().status, 137);
        eventually("the review is marked too large", || {
            run_ok("wasmlsm reviews").contains("too-large")
        });
        let image = store.path("max-4194304.ext4").metadata().unwrap();
        assert!(image.blocks() * 512 <= 4 << 20);
        let stored_size =
            run_ok(&format!("find {} -name large -printf %s", store.root().display()));
        assert!((1..3 << 20).contains(&stored_size.parse::<u64>().unwrap()), "{stored_size}");

        reviewed(&data, guest).assert_refused("commit or discard some");
        wasmlsm(&format!("discard {id}")).ok();
        assert_eq!(names_in(&store), "");
    }
}

#[test]
fn reviews_outlive_an_unmount_and_a_change_of_the_limit() {
    let (data, store) = (TempTree::new(""), TempTree::new(""));
    let (first, second) = (reviewed(&data, Guest::Native), reviewed(&data, Guest::Native));
    let node = limit_to(&store, "4MiB");
    first.run(&["create /data/a 1"]).ok();
    node::assert_clean();
    // The unmount simulates a reboot.
    run_ok(&format!("umount {}", store.path("max-4194304").display()));
    drop(node);

    let _node = limit_to(&store, "32MiB");
    assert_eq!(second.run(&["fill /data/b 8"]).ok(), "ok");
    for task in [first, second] {
        assert_eq!(wasmlsm(&format!("commit {}", task.id)).stderr, "");
    }
    assert_eq!((&*data.read("a"), data.path("b").metadata().unwrap().len()), ("1", 8 << 20));
    assert_eq!(names_in(&store), "");
}

#[test]
fn a_full_disk_beneath_the_reviews_damages_no_earlier_review() {
    let (data, store) = (TempTree::new(""), TempTree::new(""));
    run_ok(&format!("mount -t tmpfs -o size=48m,mode=700 none {}", store.root().display()));
    let _node = limit_to(&store, "32MiB");
    let (earlier, later) = (reviewed(&data, Guest::Native), reviewed(&data, Guest::Native));
    earlier.run(&["create /data/a 1"]).ok();
    let mut probe = later.start();
    probe.expect("create /data/b 2 -> ok");
    fs::write(store.path("filler"), vec![1; 48 << 20]).unwrap_err();
    probe.request("fill /data/c 8");
    probe.finish();
    node::assert_clean();

    fs::remove_file(store.path("filler")).unwrap();
    assert_eq!(wasmlsm(&format!("commit {}", earlier.id)).ok(), "new      /data/a");
    assert_eq!(data.read("a"), "1");
    wasmlsm(&format!("diff {}", later.id)).assert_stderr_has("last writes may be missing");
    wasmlsm(&format!("discard {}", later.id)).ok();
    run_ok(&format!("umount {}", store.root().display()));
}

#[test]
fn no_rule_reaches_the_file_system_of_the_reviews() {
    let (data, store) = (TempTree::new(""), TempTree::new(""));
    let _node = limit_to(&store, "4MiB");
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/a 1"]).ok();
    Task::new(Guest::Native)
        .mount(store.path("max-4194304/v1"), "/held")
        .mount(data.root(), "/data")
        .with("fs-allow", "/held:rw; /data:rw")
        .start()
        .expect("mkdir /data/beside -> ok \n mkdir /held/forged -> denied");
    wasmlsm(&format!("discard {}", task.id)).ok();
}
