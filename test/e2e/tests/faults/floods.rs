//! A guest tries to exhaust memory, its stack, its descriptors or stdout.

use std::fs;

use wasmlsm_e2e::{Guest, Task, TempTree, eventually, node, run, run_ok};

use crate::{delete_task_and_container, shim_of};

#[test]
fn a_guest_that_fills_its_memory_or_a_table_is_killed_and_one_that_fills_its_stack_traps() {
    let data = TempTree::new("");
    for (body, status) in [
        (
            "(loop (memory.fill (i32.shl (memory.grow (i32.const 1)) (i32.const 16)) (i32.const 1) (i32.const 65536)) (br 0))",
            137,
        ),
        ("(loop (drop (table.grow (ref.func 0) (i32.const 100000))) (br 0))", 137),
        ("(call 0)", 134),
    ] {
        let text =
            format!(r#"(module (memory 1) (table 1 funcref) (func (export "_start") {body}))"#);
        fs::write(data.path("app.wat"), text).unwrap();
        let outcome = Task::from_entrypoint("/data/app.wat")
            .mount(data.root(), "/data")
            .flags("--memory-limit 67108864")
            .run(&[]);
        assert_eq!(outcome.status, status, "{body}: {outcome:?}");
    }
    node::assert_clean();
}

#[test]
fn a_guest_that_fills_its_descriptor_table_gets_an_error_and_stays_confined() {
    for guest in Guest::WASM {
        let data = TempTree::new("a=1 b=2");
        let mut probe =
            Task::new(guest).mount(data.root(), "/data").with("fs-allow", "/data/a:R").start();
        assert!((100..1024).contains(&probe.value("hoard /data/a").parse::<u32>().unwrap()));
        probe.expect("read /data/a -> ok 1 \n read /data/b -> denied");
        probe.finish().ok();
    }
    node::assert_clean();
}

#[test]
fn a_guest_that_fills_stdout_costs_the_shim_no_memory_and_can_be_stopped() {
    let task = Task::new(Guest::Module);
    task.detach("--null-io", &["flood"]).ok();
    let pid = run(["pgrep", "-x", "wasmlsm-guest"]).ok().parse().unwrap();
    let written = || {
        let counts = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
        counts
            .lines()
            .find_map(|line| line.strip_prefix("wchar: "))
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    eventually("much has been written", || written() > 64 << 20);
    let kibibytes: u64 =
        node::status_of(shim_of(pid), "RssAnon").trim_end_matches(" kB").parse().unwrap();
    assert!(kibibytes < 16 << 10, "{kibibytes} KiB");
    run_ok(&format!("ctr task kill {}", task.id));
    eventually("the task has exited", || run_ok("ctr task list").contains("STOPPED"));
    run(["ctr", "task", "delete", &task.id]).assert_stderr_has("exit code 143");
    delete_task_and_container(&task.id);
    node::assert_clean();
}

#[test]
fn a_module_over_the_size_limit_is_refused_without_being_read() {
    let data = TempTree::new("");
    fs::write(data.path("app.wasm"), b"\0asm\x01\0\0\0").unwrap();
    fs::File::options().write(true).open(data.path("app.wasm")).unwrap().set_len(1 << 40).unwrap();
    Task::from_entrypoint("/data/app.wasm")
        .mount(data.root(), "/data")
        .assert_refused("it is larger than 512 MiB");
}
