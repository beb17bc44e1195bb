//! Applications that are built with Spin's own SDKs, from the sources in `test/guests/spin`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{Server, TempTree, paths, run, run_ok};

use crate::redis::{self, Redis, config_files, with_config};

fn source(name: &str) -> PathBuf {
    paths::repository().join("test/guests/spin").join(name)
}

/// Returns the component that `build` makes from the file `name`, in a directory with a copy of that
/// file. A component that is newer than both its source and `tool` is used again.
fn component(name: &str, tool: &str, build: impl FnOnce(&Path, &Path)) -> PathBuf {
    let directory = paths::guests().with_file_name("spin-guests");
    let (component, tool) = (directory.join(format!("{name}.wasm")), paths::tool(tool));
    let time = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if time(&component) < time(&source(name)).max(time(&tool.join(".done"))) {
        let scratch = tempfile::tempdir().unwrap();
        fs::copy(source(name), scratch.path().join(name)).unwrap();
        build(scratch.path(), &tool);
        fs::create_dir_all(directory).unwrap();
        fs::copy(scratch.path().join("out.wasm"), &component).expect("the SDK has written it");
    }
    component
}

fn python(version: u8, world: &str) -> PathBuf {
    component(&format!("python{version}.py"), &format!("spin-python{version}"), |scratch, tool| {
        run_ok(&format!(
            "env -C {} PYTHONPATH={tool} {tool}/bin/componentize-py --world {world} \
             componentize python{version} -p . -p {tool} -o out.wasm",
            scratch.display(),
            tool = tool.display()
        ));
    })
}

/// The SDK's `j2w` builds the component. Spin's interfaces come from the WIT files of the Python SDK.
fn javascript() -> PathBuf {
    component("app.js", "spin-js", |scratch, tool| {
        fs::copy(source("package.json"), scratch.join("package.json")).unwrap();
        symlink(tool.join("node_modules"), scratch.join("node_modules")).unwrap();
        run_ok(&format!(
            "cp -r {} {}",
            paths::tool("spin-python3/spin_sdk/wit").display(),
            scratch.display()
        ));
        let path = format!("PATH={}", std::env::var("PATH").unwrap());
        let j2w = "node_modules/.bin/j2w -i app.js -o out.wasm".split(' ');
        run(["env", "-C", scratch.to_str().unwrap(), &path].into_iter().chain(j2w)).ok();
    })
}

/// Building and compiling these components takes minutes, so one test makes all the checks.
#[test]
fn applications_of_each_sdk_serve_requests_with_variables_and_stores() {
    let components = [
        ("python3", python(3, "spin-http"), "fermyon:spin/mqtt@2.0.0"),
        ("python5", python(5, "spin:up/http-trigger@4.1.0"), "spin:mqtt/mqtt@3.0.0"),
        ("javascript", javascript(), "fermyon:spin/mqtt@2.0.0"),
    ];
    let mut application = SpinApp::new("sdks").variable("name", None);
    for (id, wasm, _) in &components {
        let component = SpinComponent::new(id, wasm).route(&format!("/{id}/..."));
        let component = component.variable("greeting", &format!("{id}-{{{{ name }}}}"));
        application = application.component(component.store("default").store("shared"));
    }
    let (redis, files) = (Redis::start(), config_files(&redis::url()));
    let data = TempTree::new("allowed=1 denied=2");
    let task = with_config(application.build().task(), &files)
        .flags("--net-host --env SPIN_VARIABLE_NAME=world")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data/allowed:R")
        .with("http-listen", "127.0.0.1:8093");
    let server = Server::start(&task, 8093);

    for ((id, _, mqtt), visits) in components.iter().zip(1..) {
        let ask = |path: &str| server.body(&format!("{id}/{path}"));
        let assert_has = |path, text: &str| {
            let answer = ask(path);
            assert!(answer.replace('-', "").to_lowercase().contains(text), "{id}/{path}: {answer}");
        };
        assert_eq!(ask("variable/greeting"), format!("{id}-world {id}-world"));
        assert_has("variable/name", "undefined");
        assert_eq!(ask("visit/default"), format!("{visits} {id} last,visits"));
        assert_eq!(ask("visit/shared"), format!("{visits} {id} last,visits"));
        assert_eq!(&redis.ask("GET last"), id);
        assert_has("visit/scratch", "accessdenied");
        assert_has("missing/broker", "other");
        assert_has("missing/broker", &format!("wasmlsm does not provide {mqtt}"));
    }
    // These calls use the release candidate of WASI 0.3, which must pass the gate too.
    assert_eq!(server.body("python5/open/allowed"), "opened");
    assert!(server.body("python5/open/denied").contains("Access"));

    let outcome = server.stop();
    outcome.assert_stderr_has("denied reading /data/denied");
    for (id, _, mqtt) in components {
        let line =
            format!("component `{id}`: a call failed, because wasmlsm does not provide {mqtt}");
        assert_eq!(outcome.stderr.matches(&line).count(), 1, "{}", outcome.stderr);
    }
}
