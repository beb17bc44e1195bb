//! Log destinations and terminals.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, Terminal, eventually, node, run_ok};

fn run_detached(flags: &str) {
    let task = Task::new(Guest::Module);
    task.detach(flags, &["say out", "warn err"]).ok();
    eventually("the task has exited", || run_ok("ctr task list").contains("STOPPED"));
    run_ok(&format!("ctr task delete {}", task.id));
    run_ok(&format!("ctr container delete {}", task.id));
    node::assert_clean();
}

#[test]
fn a_file_log_has_both_streams_appended() {
    let logs = TempTree::new("old.log=before,");
    for (name, start) in [("old.log", "before,"), ("new/deep.log", "")] {
        run_detached(&format!("--log-uri file://{}", logs.path(name).display()));
        let text = logs.read(name);
        // The line of stderr can arrive between a line of stdout and its newline.
        let stdout = text.strip_prefix(start).unwrap().replacen("err", "", 1);
        assert_eq!(stdout.split_whitespace().collect::<Vec<_>>(), ["ok", "out", "ok"]);
        assert!(text.contains("err") && text.matches('\n').count() == 3, "{text}");
    }
}

#[test]
fn a_binary_log_gets_its_arguments_its_variables_and_each_stream() {
    let logs = TempTree::new("logger=");
    let script = "#!/bin/sh\ncd \"${0%/*}\"; echo \"$* $CONTAINER_NAMESPACE\" >called; exec 5>&-; cat <&3 >out & cat <&4 >err; wait";
    fs::write(logs.path("logger"), script).unwrap();
    run_detached(&format!("--log-uri binary://{}?--key=a%20b", logs.path("logger").display()));
    assert_eq!(
        ["called", "out", "err"].map(|name| logs.read(name)),
        ["--key a b default\n", "ok out\nok\n", "err\n"]
    );

    Task::new(Guest::Module)
        .flags("--log-uri binary:///absent")
        .assert_refused("cannot start the logger /absent");
    node::assert_clean();
}

#[test]
fn a_binary_v2_log_must_write_a_byte_before_the_task_starts() {
    let logs = TempTree::new("logger=");
    let flag = format!("--log-uri binary-v2://{}", logs.path("logger").display());
    let write_logger = |script| fs::write(logs.path("logger"), format!("#!/bin/sh\n{script}"));
    write_logger("cd \"${0%/*}\"; echo >&5; exec 5>&-; cat <&3 >out & cat <&4 >err; wait").unwrap();
    run_detached(&flag);
    assert_eq!(["out", "err"].map(|name| logs.read(name)), ["ok out\nok\n", "err\n"]);

    for script in ["exit 1", "echo $$ >\"${0%/*}/pid\"; exec sleep 1000 5>&-"] {
        write_logger(script).unwrap();
        Task::new(Guest::Module).flags(&flag).assert_refused("without writing the byte");
        node::assert_clean();
    }
    let process = format!("/proc/{}", logs.read("pid").trim());
    eventually("the logger has been stopped", || !fs::exists(&process).unwrap());
}

#[test]
fn a_binary_log_and_a_hook_inherit_no_descriptor_of_the_shim() {
    let (image, logs) = (TempTree::with_guests(""), TempTree::new("logger="));
    let script =
        "#!/bin/sh\nls /proc/self/fd >\"${0%/*}/logger-has\"; exec 5>&-; cat <&3 >/dev/null";
    fs::write(logs.path("logger"), script).unwrap();
    let hook = format!("ls /proc/self/fd >{}", logs.path("hook-has").display());
    // The shim keeps the first task's ruleset descriptors, which it received from a worker. They
    // must not be inherited.
    let pod_task = || Task::new(Guest::Module).annotation("io.kubernetes.cri.sandbox-id", "logged");
    let first = pod_task().start();
    let logged = pod_task().flags(&format!("--log-uri binary://{}", logs.path("logger").display()));
    logged.run(&["exit 0"]).ok();
    let hooked = pod_task().rootfs(image.root()).edit_spec(move |spec| {
        spec["hooks"]["createRuntime"] = json!([{ "path": "/bin/sh", "args": ["sh", "-c", hook] }]);
    });
    hooked.run(&["exit 0"]).ok();
    first.finish().ok();
    // The last descriptor in each list is the directory that `ls` is reading.
    assert_eq!(
        ["logger-has", "hook-has"].map(|name| logs.read(name).trim().replace('\n', " ")),
        ["0 1 2 3 4 5 6", "0 1 2 3"]
    );
}

#[test]
fn a_terminal_is_a_tty_and_ctrl_c_ends_the_guest() {
    for guest in Guest::WASM {
        let mut terminal = Terminal::run(Task::new(guest).flags("--tty").command_line(&[]));
        assert_eq!(terminal.value("isatty"), "1");
        assert_eq!(terminal.end_with("\x03"), 130);
    }
    Task::new(Guest::Module).start().expect("isatty -> ok 0");
}

#[test]
fn a_terminal_follows_the_clients_window_size_for_init_and_for_exec() {
    let task = Task::new(Guest::Native).flags("--tty");
    let mut init = Terminal::run(task.command_line(&[]));
    assert_eq!(init.value("isatty"), "1");
    let mut exec =
        Terminal::run(format!("ctr task exec --tty --exec-id more {} /probe", task.id).split(' '));
    for terminal in [&mut exec, &mut init] {
        eventually("the terminal has the first size", || terminal.value("winsize") == "100x30");
        eventually("the terminal has the second size", || {
            terminal.resize(90, 20);
            terminal.resize(91, 21);
            terminal.value("winsize") == "91x21"
        });
    }
    assert_eq!((exec.end_with("exit 4\n"), init.end_with("exit 5\n")), (4, 5));
    node::assert_clean();
}
