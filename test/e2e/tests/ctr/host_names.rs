//! Rules with host names: what the kernel enforces of them, and which files a lookup reads.

use std::fs;

use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_e2e::network::probe_without_routes;
use wasmlsm_e2e::{Guest, Task, TempTree};

fn task_with_hosts(files: &TempTree, hosts: &str, rules: &str) -> Task {
    fs::write(files.path("hosts"), hosts).unwrap();
    Task::new(Guest::Component).mount(files.path("hosts"), "/etc/hosts").with("net-allow", rules)
}

#[test]
fn the_kernel_allows_a_host_name_rules_port_only_at_the_addresses_that_lookups_returned() {
    let files = TempTree::new("");
    let hosts =
        "127.0.0.2 db.test\nfd00::2 db.test\n127.0.0.3 a.web.test\n127.0.0.4 db.test b.web.test\n";
    let task =
        task_with_hosts(&files, hosts, "connect tcp db.test:5432; connect any *.web.test:443");
    let mut guest = task.with("net-deny", "connect udp 127.0.0.4:*").start();
    // Only the BPF programs restrict this probe. It has no routes, so an allowed call fails too.
    let mut probe = probe_without_routes();
    let cgroup = Hierarchy::find().unwrap().root().join("default").join(&guest.id);
    fs::write(cgroup.join("cgroup.procs"), probe.value("pid")).unwrap();
    let mut expect =
        |table: &str| _ = probe.expect(&table.replace("allowed", "ENETUNREACH|EADDRNOTAVAIL"));

    expect("connect tcp 127.0.0.2:5432 -> EACCES");
    guest.expect("lookup db.test -> ok");
    expect(
        "connect tcp 127.0.0.2:5432 -> allowed
         connect tcp [::ffff:127.0.0.2]:5432 -> allowed
         connect tcp [fd00::2]:5432 -> allowed
         connect tcp [7f00:2::]:5432 -> EACCES
         connect tcp 127.0.0.2:443 -> EACCES
         connect tcp 127.0.0.3:5432 -> EACCES
         connect tcp 127.0.0.4:443 -> EACCES
         connect tcp 0.0.0.0:5432 -> EACCES",
    );
    guest.expect("lookup a.web.test -> ok \n lookup b.web.test -> ok");
    expect(
        "send udp 127.0.0.3:443 -> allowed
         connect tcp 127.0.0.3:5432 -> EACCES
         connect tcp 127.0.0.4:443 -> allowed
         connect tcp 127.0.0.4:5432 -> allowed
         send udp 127.0.0.4:443 -> EACCES",
    );
}

#[test]
fn a_lookup_sees_what_the_client_has_written_to_the_hosts_file_since_the_start() {
    let files = TempTree::new("");
    let mut guest =
        task_with_hosts(&files, "127.0.0.2 shop_db_1\n", "connect tcp shop_db_1:1").start();
    guest.expect("lookup shop_db_1 -> ok 127.0.0.2");
    fs::write(files.path("hosts"), "127.0.0.3 shop_db_1\n").unwrap();
    guest.expect("lookup shop_db_1 -> ok 127.0.0.3");
    fs::write(files.path("hosts"), "\u{feff}127.0.0.4 Shop_DB_1\r\n").unwrap();
    guest.expect("lookup shop_db_1 -> ok 127.0.0.4");
}

#[test]
fn a_task_that_can_write_its_hosts_file_cannot_redirect_a_host_name() {
    for path in ["/etc/hosts", "/data/hosts"] {
        let files = TempTree::new("");
        let task = task_with_hosts(&files, "127.0.0.2 db.test\n", "connect tcp db.test:1");
        let task = task.mount(files.root(), "/data").with("fs-allow", &format!("{path}:rw"));
        let mut guest = task.start();
        guest.expect(&format!("write {path} 127.0.0.9 -> ok \n lookup db.test -> ok 127.0.0.2"));
        assert_eq!(fs::read_to_string(files.path("hosts")).unwrap(), "127.0.0.9 db.test\n");
    }
}
