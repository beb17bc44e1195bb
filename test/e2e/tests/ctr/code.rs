//! The forms in which a workload can be shipped, and the code cache.

use std::fs;

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::{Guest, Task, TempTree, node, paths, run, run_ok};

/// Packs `module` with `wasmlsm pack`, imports the image, and returns the image's name.
pub fn pack_and_import(module: &std::path::Path, name: &str, flags: &str) -> String {
    node::ensure_ready();
    let name = format!("test.example/{name}:1");
    run_ok(
        format!("wasmlsm pack {} -t {name} -o /run/packed.tar {flags}", module.display()).trim(),
    );
    run_ok("ctr image import --all-platforms /run/packed.tar");
    name
}

/// Returns the `wasmlsm pack` flag and the `ctr run` flag for each image form. containerd 1.6
/// cannot import a Wasm layer, so it gets only the rootfs form.
pub fn image_forms() -> &'static [(&'static str, &'static str)] {
    let both = &[("", ""), ("--layer", "--platform wasip1/wasm")];
    &both[..node::containerd_version() as usize]
}

#[test]
fn a_packed_module_or_component_runs_confined_in_each_form() {
    let data = TempTree::new("a=1 b=2");
    for (form, platform) in image_forms() {
        for guest in Guest::WASM {
            let name = format!("{guest:?}{form}").to_lowercase();
            let image = pack_and_import(&paths::guests().join(&guest.path()[1..]), &name, form);
            let task = Task::new(guest).image(&image).flags(platform).mount(data.root(), "/data");
            task.with("fs-allow", "/data/a:R")
                .start()
                .expect("read /data/a -> ok 1 \n read /data/b -> denied");
        }
    }
    if node::containerd_version() > 1 {
        Image::behind_index(
            "test.example/index:1",
            &fs::read(paths::guests().join("probe.wasm")).unwrap(),
        )
        .import();
        let task = Task::from_entrypoint("/app.wasm")
            .image("test.example/index:1")
            .flags("--platform wasip1/wasm");
        assert_eq!(task.run(&["say hi"]).ok(), "ok hi");
    }
}

#[test]
fn a_text_module_runs_and_so_does_a_function_named_after_a_hash_sign() {
    let data = TempTree::new("a=text");
    fs::copy(paths::repository().join("test/guests/cat.wat"), data.path("cat.wat")).unwrap();
    let exits = r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32))) (memory (export "memory") 1)
        (func (export "_start") (call $exit (i32.const 3))) (func (export "other") (call $exit (i32.const 4))))"#;
    fs::write(data.path("exits.wat"), exits).unwrap();
    let task = |entrypoint| {
        Task::from_entrypoint(entrypoint).mount(data.root(), "/data").with("fs-allow", "/data/a:R")
    };
    assert_eq!(task("/data/cat.wat").run(&["/data/a"]).ok(), "text");
    assert_eq!(task("/data/exits.wat").run(&[]).status, 3);
    assert_eq!(task("exits.wat#other").flags("--cwd /data").run(&[]).status, 4);
}

#[test]
fn a_start_function_runs_only_after_start_and_under_the_rules() {
    let data = TempTree::new("a=text b=secret");
    let text = fs::read_to_string(paths::repository().join("test/guests/cat.wat")).unwrap();
    let text = text.replace(
        r#"(func (export "_start")"#,
        r#"(start $main) (func (export "_start")) (func $main"#,
    );
    fs::write(data.path("start.wat"), text).unwrap();
    let outcome = Task::from_entrypoint("/data/start.wat")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data/a:R")
        .run(&["/data/a", "/data/b"]);
    assert_eq!(outcome.assert_fails_with("denied reading /data/b").stdout, "text");
}

#[test]
fn code_is_cached_by_its_bytes_whatever_the_image_or_the_file() {
    let data = TempTree::new("");
    let exits = |status| {
        let text = format!(
            r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
            (memory (export "memory") 1) (func (export "_start") (call $exit (i32.const {status}))))"#
        );
        fs::write(data.path("app.wasm"), wat::parse_str(text).unwrap()).unwrap();
        Task::from_entrypoint("/data/app.wasm").mount(data.root(), "/data")
    };
    let before = node::cache_entries().len();
    assert_eq!(exits(41).run(&[]).status, 41);
    assert_eq!(exits(42).run(&[]).status, 42);
    let entries = node::cache_entries();
    assert_eq!(entries.len(), before + 2);

    for (form, platform) in image_forms() {
        let image = pack_and_import(&data.path("app.wasm"), &format!("cached{form}"), form);
        assert_eq!(
            Task::from_entrypoint("/app.wasm").image(&image).flags(platform).run(&[]).status,
            42
        );
    }
    assert_eq!(node::cache_entries(), entries);
}

#[test]
fn many_tasks_that_need_the_same_new_code_all_get_it() {
    let data = TempTree::new("");
    fs::write(data.path("app.wat"), r#"(module (func (export "_start")) (func (export "raced")))"#)
        .unwrap();
    let before = node::cache_entries().len();
    let lines = [(); 5].map(|()| {
        Task::from_entrypoint("/data/app.wat").mount(data.root(), "/data").command_line(&[])
    });
    for running in lines.map(|line| std::thread::spawn(|| run(line))) {
        running.join().unwrap().ok();
    }
    assert_eq!(node::cache_entries().len(), before + 1);
}
