//! Tests that `hack/test` skips on emulated machines, where they would take too long.

use std::fs;

use wasmlsm_e2e::{Task, TempTree, eventually, node, paths, run};

use crate::code::{image_forms, pack_and_import};

#[test]
fn esbuild_is_confined_and_so_is_its_compile() {
    let data = TempTree::new("secret.ts=1 out/");
    fs::write(data.path("in.ts"), "const answer: number = 6 * 7; console.log(answer)").unwrap();
    let module = paths::tool("esbuild/esbuild.wasm");
    let task = |(form, platform): (&str, &str)| {
        let task = Task::from_entrypoint("/esbuild.wasm")
            .image(&pack_and_import(&module, &format!("esbuild{form}"), form))
            .flags(platform);
        task.mount(data.root(), "/data")
            .with("fs-allow", "/data:RDir; /data/in.ts:R; /data/out:rw; /:RDir")
    };
    let line = task(image_forms()[0]).command_line(&["--version"]);
    let first = std::thread::spawn(|| run(line));
    let mut compiler = String::new();
    eventually("the compiler is running", || {
        compiler = run(["pgrep", "-x", "wasmlsm-compile"]).stdout.trim().into();
        !compiler.is_empty() && node::status_of(&compiler, "Threads") != "1"
    });
    assert!(node::status_of(&compiler, "Uid").starts_with("65534"));
    assert_eq!(
        [node::status_of(&compiler, "Seccomp"), node::status_of(&compiler, "CapPrm")],
        ["2", "0000000000000000"]
    );
    assert!(
        fs::read_to_string(format!("/proc/{compiler}/cgroup"))
            .unwrap()
            .contains("/wasmlsm-compile-0")
    );
    assert_eq!(first.join().unwrap().ok(), "0.27.2");

    let entries = node::cache_entries();
    for form in image_forms() {
        task(*form).run(&["/data/in.ts", "--minify", "--outfile=/data/out/in.js"]).ok();
        assert_eq!(data.read("out/in.js"), "const answer=42;console.log(42);\n");
        fs::remove_file(data.path("out/in.js")).unwrap();
        task(*form)
            .run(&["/data/secret.ts"])
            .assert_fails_with("wasmlsm: denied reading /data/secret.ts");
        task(*form)
            .run(&["/data/in.ts", "--outfile=/data/in.js"])
            .assert_fails_with("wasmlsm: denied creating /data/in.js");
    }
    assert_eq!(node::cache_entries(), entries);
}
