//! File rules that need the BPF LSM: devices denied by number, exceptions for single rights, and
//! `append`.

use wasmlsm_e2e::{Guest, Session, TempTree, paths};

use crate::task;

#[test]
fn a_device_is_denied_by_its_number_at_any_path_and_for_that_task_alone() {
    let data = TempTree::new("");
    let with = |denied| {
        task(Guest::Native)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data:*")
            .with("dev-deny", denied)
            .start()
    };
    let (mut first, mut second) = (with("random; c 1:5 w"), with("c 1:3"));
    first.expect(
        "open /dev/urandom -> denied
         open /dev/random -> denied
         mknod /data/alias c 1:9 -> ok
         open /data/alias -> denied
         open /dev/zero -> ok
         write /dev/zero x -> denied
         write /dev/null x -> ok",
    );
    second.expect("open /data/alias -> ok \n write /dev/zero x -> ok \n open /dev/null -> denied");
    Session::on_the_node().expect("open /dev/urandom -> ok \n write /dev/null x -> ok");
    for guest in Guest::WASM {
        task(guest)
            .with("dev-deny", "random")
            .start()
            .expect("open /dev/urandom -> denied \n open /dev/zero -> ok");
    }
}

#[test]
fn an_exception_removes_only_the_rights_that_it_names() {
    for guest in Guest::ALL {
        let data =
            TempTree::new("drop/file=s keep/file=k keep/empty/ closed/file=c flat/ twin/file=t");
        let limited = task(guest)
            .mount(data.root(), "/data")
            .mount(data.path("drop"), "/alias")
            .with("fs-allow", "/data:rw; /alias:rw");
        let mut limited = limited
            .with(
                "fs-deny",
                "/data/drop:R; /data/keep:D,DDir; /data/closed:RDir,W; /data/flat:MDir,MSym",
            )
            .start();
        limited.expect(
            "read /data/drop/file -> denied
             read /alias/file -> denied
             create /data/drop/new x -> ok
             list /data/drop -> ok 2
             unlink /data/keep/file -> denied
             rename /data/keep/file /data/keep/other -> denied
             rmdir /data/keep/empty -> denied
             write /data/keep/file K -> ok
             list /data/closed -> denied
             read /data/closed/file -> ok c
             write /data/closed/file x -> denied
             truncate /data/closed/file -> denied
             mkdir /data/flat/new -> denied
             symlink x /data/flat/new -> denied
             create /data/flat/new x -> ok
             read /data/twin/file -> ok t
             unlink /data/twin/file -> ok",
        );
        if guest == Guest::Native {
            let mut other = task(guest)
                .mount(data.root(), "/data")
                .with("fs-allow", "/data:rw")
                .with("fs-deny", "/data/flat:R")
                .start();
            other.expect("read /data/drop/file -> ok s \n unlink /data/keep/file -> ok \n read /data/flat/new -> denied");
            assert_eq!(data.read("drop/file"), "s");
        }
    }
}

#[test]
fn executing_and_ioctl_can_be_denied_by_an_exception() {
    let data = TempTree::with_guests("bin/");
    std::fs::copy(paths::guests().join("probe"), data.path("bin/probe")).unwrap();
    let task = task(Guest::Native)
        .mount(data.root(), "/data")
        .with("fs-allow", "/data:read; /dev:R,Ioctl");
    task.with("fs-deny", "/data/bin:X; /dev/urandom:Ioctl").start().expect(
        "execute /data/probe -> ok
         execute /data/bin/probe -> denied
         open /data/bin/probe -> ok
         ioctl /dev/random -> ok
         ioctl /dev/urandom -> denied",
    );
}

#[test]
fn a_denied_file_stays_denied_when_its_parent_is_renamed_and_cannot_be_linked_or_moved_out() {
    let table = |at: &str| {
        format!(
            "read {at}/sub/key -> denied
             link {at}/sub/key {at}/linked -> denied|EXDEV
             rename {at}/sub/key {at}/moved -> denied|EBUSY
             rename {at}/sub {at}/renamed -> ok|EXDEV"
        )
    };
    for guest in [Guest::Native, Guest::Module] {
        let data = TempTree::new("sub/key=s sub/open=o");
        let mut probe = task(guest)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data:rw")
            .with("fs-deny", "/data/sub/key:R")
            .start();
        probe.expect(&table("/data")).expect(
            "read /data/renamed/key -> denied
             write /data/renamed/key S -> ok
             read /data/renamed/open -> ok o",
        );
    }
    // The image is on overlayfs, whose inodes differ from those of the underlying files.
    task(Guest::Native).with("fs-allow", "/:rw").with("fs-deny", "/probe.wasm:R").start().expect(
        "open /probe.wasm -> denied
         link /probe.wasm /linked -> denied|EXDEV
         append /probe.wasm x -> ok
         open /probe.wasm -> denied
         open /component.wasm -> ok
         unshare mount -> EPERM",
    );
}

#[test]
fn append_adds_at_the_end_and_cannot_change_existing_data() {
    for guest in Guest::ALL {
        let data = TempTree::new("log=a free=f");
        let mut probe = task(guest)
            .mount(data.root(), "/data")
            .with("fs-allow", "/data/log:R,append; /data/free:rw")
            .start();
        probe.expect(
            "append /data/log b -> ok
             write /data/log X -> denied|EBADF
             replace /data/log X -> denied
             truncate /data/log -> denied
             write /data/free F -> ok
             truncate /data/free -> ok",
        );
        if guest == Guest::Native {
            probe.expect(
                "tamper /data/log fcntl -> denied
                 tamper /data/log ftruncate -> denied
                 tamper /data/log mmap -> denied
                 tamper /data/log punch -> ENOTSUP
                 tamper /data/log noappend -> ENOTSUP
                 read_truncating /data/log -> denied
                 tamper /data/free fcntl -> ok
                 tamper /data/free mmap -> ok
                 share_memory -> ok",
            );
        }
        assert_eq!(data.read("log"), "ab", "{guest:?}");
    }
}
