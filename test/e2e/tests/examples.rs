//! Builds and runs each program in `examples` with the commands of its README.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use wasmlsm_e2e::learning::assert_learned_policy_is_minimal;
use wasmlsm_e2e::walkthrough::{assert_works, python_shell, shell};
use wasmlsm_e2e::{Server, Task, paths, run};

/// Copies the example `name` into a temporary directory, and returns that and the README.
fn copy_example(name: &str) -> (TempDir, String) {
    let (source, copy) = (paths::repository().join("examples").join(name), TempDir::new().unwrap());
    run(["cp".as_ref(), "-rT".as_ref(), source.as_os_str(), copy.path().as_os_str()]).ok();
    (copy, fs::read_to_string(source.join("README.md")).unwrap())
}

/// Returns the directory on this process's `PATH` that has `program`.
fn directory_of(program: &str) -> PathBuf {
    std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .find(|directory| directory.join(program).exists())
        .unwrap_or_else(|| panic!("{program} is not on the PATH"))
}

#[test]
fn the_javascript_service_reaches_only_its_server_and_answers_every_request_under_http_reuse() {
    let (directory, readme) = copy_example("javascript");
    // This stands for the reader's `npm install`, and replaces one that was made in the checkout.
    let modules = directory.path().join("node_modules");
    let _ = fs::remove_dir_all(&modules);
    std::os::unix::fs::symlink(paths::tool("jco/node_modules"), modules).unwrap();
    assert_works(&readme, &mut shell(directory.path(), &["node", "python3"].map(directory_of)));

    // This part shares the test so that the large component is built and compiled only once.
    let task = Task::from_entrypoint("/example/app.wasm").with("http-reuse", "100");
    let server = Server::start(&task.mount_read_only(directory.path(), "/example"), 8080);
    for flags in [" --data text", " --data text", "", "", "", "", " --data text", " --data text"] {
        let response = server.get(flags);
        let expected = "{\"error\":\"name a page with ?url=\"}\n|400|1.1";
        assert_eq!(response, expected, "{flags}: {}", server.session.stderr());
    }
    server.stop().assert_stderr_has("each request now gets a new instance").ok();
}

#[test]
fn the_python_service_starts_cold_in_a_small_pod_and_serves_the_same_under_its_learned_policy() {
    let (directory, readme) = copy_example("python");
    assert_works(&readme, python_shell(directory.path()).env("WASI_WIT", paths::tool("wasi-wit")));

    // This part shares the test so that the large component is built and compiled only once.
    let serve = |key: &str, value: &str| {
        let task = Task::from_entrypoint("/app/app.wasm")
            .mount_read_only(directory.path(), "/app")
            .mount_read_only(directory.path().join("data"), "/data")
            .flags("--cpus 0.1 --memory-limit 67108864 --cwd /app");
        Server::start(&task.with(key, value), 8080)
    };
    let policy = assert_learned_policy_is_minimal(|key, value| {
        let server = serve(key, value);
        let (id, page) = (server.session.id.clone(), server.get("spices"));
        assert!(key != "mode" || page.starts_with("<h1>Salt &amp; pepper</h1>"), "{page}");
        server.stop().ok();
        (id, page)
    });
    let server = serve("policy-inline", &policy);
    assert_eq!(server.get("../orders/1001"), "Permission denied.\n|403|1.1");
    server.stop().ok();
}

#[test]
fn the_go_command_writes_its_report_but_not_its_input() {
    let (directory, readme) = copy_example("go");
    assert_works(&readme, &mut shell(directory.path(), &[directory_of("go")]));
}
