//! The disk of the cache, the logs or the reviews is full, read-only or damaged.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Task, Tree, must, node, records, run};

/// A small file system, which one section of the node's configuration names.
struct Disk {
    point: Tree,
    _node: node::Configured,
}

impl Disk {
    fn of(section: &str, more: &str) -> Self {
        let point = Tree::new("");
        must(&format!("mount -t tmpfs -o size=4m,mode=700 none {}", point.root().display()));
        let text = format!("[{section}]\ndir = '{}'\n{more}", point.root().display());
        Self { _node: node::configure(&[("config.toml", &text)]), point }
    }

    fn fill(&self) {
        fs::write(self.point.path("filler"), vec![1; 8 << 20]).unwrap_err();
    }

    fn make_read_only(&self) {
        must(&format!("mount -o remount,bind,ro {}", self.point.root().display()));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        run(["umount", "--lazy", self.point.root().to_str().unwrap()]);
    }
}

const FAULTS: [fn(&Disk); 2] = [Disk::fill, Disk::make_read_only];

/// Runs a module that exits with `status`, and whose code takes about 1 MiB.
fn run_module(status: i32) -> i32 {
    let data = Tree::new("");
    let text = format!(
        r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
            (memory (export "memory") 20) (data (i32.const 0) "{}")
            (func (export "_start") (call $exit (i32.const {status}))))"#,
        "x".repeat(1 << 20)
    );
    fs::write(data.path("app.wasm"), wat::parse_str(text).unwrap()).unwrap();
    Task::of("/data/app.wasm").mount(data.root(), "/data").run(&[]).status
}

fn entries() -> Vec<Value> {
    serde_json::from_str::<Value>(&must("wasmlsm cache ls --json")).unwrap()["entries"]
        .as_array()
        .unwrap()
        .clone()
}

#[test]
fn a_task_runs_though_the_cache_can_take_nothing() {
    for fault in FAULTS {
        let disk = Disk::of("cache", "");
        fault(&disk);
        assert_eq!((run_module(3), entries().len()), (3, 0));
        node::assert_clean();
    }
}

#[test]
fn a_task_is_refused_if_it_could_make_a_directory_of_the_node_that_the_shim_cannot() {
    for section in ["cache", "logs", "reviews"] {
        let disk = Disk::of(section, "");
        let configure = |name| {
            let text = format!("[{section}]\ndir = '{}'", disk.point.path(name).display());
            fs::write("/etc/wasmlsm/config.toml", text).unwrap();
        };
        disk.point.add("file=1");
        configure("file/dir");
        Task::new(Guest::Native).refused("Not a directory");

        // With no inode left, the disk has room again as soon as the task removes the file.
        must(&format!("mount -o remount,nr_inodes=2 {}", disk.point.root().display()));
        configure("dir");
        let task = Task::new(Guest::Native).mount(disk.point.root(), "/disk");
        task.with("fs-allow", "/disk:rw").refused("must exist to be kept from the task");
        assert_eq!(Task::new(Guest::Native).run(&["say hi"]).ok(), "ok hi");
    }
    node::assert_clean();
}

#[test]
fn the_cache_makes_room_on_a_full_disk_and_keeps_within_its_bound() {
    for (more, kept) in [("", 3), ("max-size = '2500KiB'", 2)] {
        let _disk = Disk::of("cache", more);
        assert_eq!(run_module(1), 1);
        let first = entries().remove(0);
        for status in 2..=5 {
            assert_eq!(run_module(status), status);
        }
        assert!(
            entries().len() == kept && entries().iter().all(|own| own["module"] != first["module"]),
            "{:#?}",
            entries()
        );
    }
}

#[test]
fn a_damaged_entry_is_compiled_anew() {
    let disk = Disk::of("cache", "");
    assert_eq!(run_module(3), 3);
    let code = must(&format!("find {} -name code", disk.point.root().display()));
    for damage in [
        "truncate -s 100 {}",
        "truncate -s 0 {}",
        "dd if=/dev/zero of={} bs=4096 count=2 conv=notrunc",
        "rm {}",
    ] {
        must(&damage.replace("{}", &code));
        assert_eq!(entries()[0]["usable"], false);
        assert_eq!((run_module(3), &entries()[0]["usable"]), (3, &json!(true)), "{damage}");
    }
}

#[test]
fn without_room_for_logs_rules_still_hold_and_audit_mode_is_refused() {
    for fault in FAULTS {
        let (disk, data) = (Disk::of("logs", ""), Tree::new("a=1 b=2"));
        fault(&disk);
        let task =
            || Task::new(Guest::Module).mount(data.root(), "/data").with("fs-allow", "/data/a:R");
        assert_eq!(
            task().run(&["read /data/a", "read /data/b"]).says("denied reading /data/b").ok(),
            "ok 1\nEACCES"
        );
        task().with("mode", "audit").refused("cannot write the task's audit log");
        node::assert_clean();
    }
    assert!(fs::read_to_string(node::LOG).unwrap().contains("audit records are being lost"));
}

#[test]
fn records_that_a_full_disk_cost_are_counted_once_there_is_room() {
    let disk = Disk::of("logs", "");
    let mut probe = Task::new(Guest::Module).start();
    let id = probe.expect("list / -> denied").id.clone();
    records::wait_for(&id, json!({ "op": "list" }));
    disk.fill();
    probe.expect("creates /new 200 -> ok 0");
    wasmlsm_e2e::eventually("it is noticed", || {
        fs::read_to_string(node::LOG)
            .unwrap()
            .contains(&format!("{id}: audit records are being lost"))
    });
    fs::remove_file(disk.point.path("filler")).unwrap();
    probe.finish().ok();
    let [written, dropped] = ["create", "drop"].map(|op| records::count(&id, json!({ "op": op })));
    assert!(written + dropped == 200 && dropped > 0, "{written} and {dropped}");
}

#[test]
fn without_room_for_reviews_nothing_reaches_the_original() {
    let data = Tree::new("a=1");
    let task = || {
        Task::new(Guest::Native)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data:rw")
            .with("fs-review", "/data")
    };
    for fault in FAULTS {
        let disk = Disk::of("reviews", "");
        fault(&disk);
        task().refused("cannot hold changes in");
    }
    let (_disk, filling) = (Disk::of("reviews", ""), task());
    assert_eq!(
        filling.run(&["replace /data/a 2", "fill /data/large 8"]).ok(),
        "ok\nNo space left on device"
    );
    node::assert_clean();
    assert_eq!((&*data.read("a"), data.path("large").exists()), ("1", false));
    must(&format!("wasmlsm commit {} /data/a", filling.id));
    assert_eq!(data.read("a"), "2");
}
