//! Builds the programs of `test/guests` into `target/guests`. With the argument `python`, it builds
//! only the Python component of the benchmarks.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use wasi_preview1_component_adapter_provider as adapters;
use wasmlsm_e2e::paths;
use wit_bindgen_core::wit_parser::Resolve;
use wit_component::ComponentEncoder;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WASI: [&str; 2] = ["clang", "--target=wasm32-wasi"];
const COMMON: [&str; 3] = ["probe.c", "files.c", "work.c"];
/// The interfaces of `services.wit`, each with its name in `services.c`.
const SERVICES: [(&str, &str); 12] = [
    ("wasi:config/store@0.2.0-rc.1", "config"),
    ("wasi:keyvalue/store@0.2.0-draft", "old_store"),
    ("wasi:keyvalue/atomics@0.2.0-draft", "old_atomics"),
    ("wasi:keyvalue/batch@0.2.0-draft", "old_batch"),
    ("wasi:keyvalue/store@0.2.0-draft2", "store"),
    ("wasi:keyvalue/atomics@0.2.0-draft2", "atomics"),
    ("wasi:keyvalue/batch@0.2.0-draft2", "batch"),
    ("wasi:logging/logging@0.1.0-draft", "logging"),
    ("fermyon:spin/config", "spin_config"),
    ("fermyon:spin/key-value", "spin_store"),
    ("fermyon:spin/redis", "spin_redis"),
    ("spin:later/queue@9.0.0", "queue"),
];

fn main() -> Result<()> {
    if std::env::args().nth(1).is_some_and(|argument| argument == "python") {
        return build_python_guest();
    }
    let out = paths::guests();
    fs::create_dir_all(&out)?;
    let common_and = |more: &[&'static str]| [&COMMON[..], more].concat();
    let native = common_and(&["main.c", "cost.c", "linux.c", "ipc.c", "sockets_linux.c"]);
    compile(&["cc", "-static", "-D_GNU_SOURCE"], &native, &out.join("probe"))?;
    compile(&WASI, &common_and(&["main.c"]), &out.join("probe.wasm"))?;

    compile(&WASI, &common_and(&["main.c", "escape.c"]), &out.join("escape.wasm"))?;

    let client = common_and(&["main.c", "sockets_wasi.c", "http_client.c"]);
    build_component(
        "client",
        &WASI,
        &client,
        adapters::WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER,
        &out.join("component.wasm"),
    )?;
    let server = common_and(&["http_server.c", "sockets_wasi.c", "http_client.c"]);
    let reactor = [&WASI[..], &["-DSERVER", "-mexec-model=reactor"]].concat();
    let adapter = adapters::WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER;
    let escaping = [&server[..], &["escape.c"]].concat();
    build_component(
        "escaping-server",
        &reactor,
        &escaping,
        adapter,
        &out.join("escaping-server.wasm"),
    )?;
    let early = [&server[..], &["early.c"]].concat();
    build_component("server", &reactor, &early, adapter, &out.join("early-server.wasm"))?;
    build_component("server", &reactor, &server, adapter, &out.join("server.wasm"))?;
    let inbound = common_and(&["inbound_http.c"]);
    build_component("inbound", &reactor, &inbound, adapter, &out.join("inbound.wasm"))?;

    build_services_components()?;

    let command = ["-nostartfiles", "-Wl,--no-entry", "main.c", "p3/command.c"];
    build_p3_component("command", &command, &out.join("p3.wasm"))?;
    let server = ["-mexec-model=reactor", "p3/http_server.c"];
    build_p3_component("server", &server, &out.join("p3-server.wasm"))
}

/// Builds the probes that use configuration values, stores and logging: a command and a server.
fn build_services_components() -> Result<()> {
    let (out, shared) = (paths::guests(), [&COMMON[..], &["services.c", "escape.c"]].concat());
    let command = [&shared[..], &["main.c"]].concat();
    let adapter = adapters::WASI_SNAPSHOT_PREVIEW1_COMMAND_ADAPTER;
    build_component("services-client", &WASI, &command, adapter, &out.join("services.wasm"))?;
    let server = [&shared[..], &["http_server.c", "sockets_wasi.c", "http_client.c"]].concat();
    let reactor = [&WASI[..], &["-DSERVER", "-mexec-model=reactor"]].concat();
    let adapter = adapters::WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER;
    build_component(
        "services-server",
        &reactor,
        &server,
        adapter,
        &out.join("services-server.wasm"),
    )
}

/// Builds the Python component. It is too large for the image of all probes, so it is stored next
/// to componentize-py.
fn build_python_guest() -> Result<()> {
    let (tool, source) = (paths::tool("python"), paths::repository().join("test/guests"));
    let modified_time =
        |path: PathBuf| path.metadata().and_then(|metadata| metadata.modified()).ok();
    if modified_time(tool.join("app.wasm")) > modified_time(source.join("app.py")) {
        return Ok(());
    }
    // componentize-py writes bytecode next to the source, so it gets a copy.
    let scratch = tempfile::tempdir()?;
    fs::copy(source.join("app.py"), scratch.path().join("app.py"))?;
    let status = Command::new(tool.join("bin/componentize-py"))
        .args(["--quiet", "--world", "wasi:http/proxy@0.2.12", "--wit-path"])
        .arg(wasmtime_http_crate()?.join("wit"))
        .args(["componentize", "app", "--output"])
        .arg(tool.join("app.wasm"))
        .env("PYTHONPATH", &tool)
        .current_dir(&scratch)
        .status()?;
    if status.success() { Ok(()) } else { Err("cannot build app.py".into()) }
}

fn compile(compiler: &[&str], sources: &[&str], program: &Path) -> Result<()> {
    let status = Command::new(compiler[0])
        .args(&compiler[1..])
        .args(["-O1", "-Wall", "-Werror", "-I"])
        .arg(paths::guests())
        .args(sources)
        .arg("-o")
        .arg(program)
        .current_dir(paths::repository().join("test/guests"))
        .status()?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("cannot build {}", program.display()).into())
    }
}

fn build_component(
    world: &str,
    compiler: &[&str],
    sources: &[&str],
    adapter: &[u8],
    program: &Path,
) -> Result<()> {
    // `bindings.h` knows only `client` and `server`, so `escaping-server` is renamed to `server`.
    let rename_world = world.rsplit('-').next().map(String::from);
    let mut options = wit_bindgen_c::Opts { rename_world, ..Default::default() };
    let mut worlds = "worlds.wit";
    if world.starts_with("services-") {
        options.rename = SERVICES.map(|(name, short)| (name.into(), short.into())).into();
        worlds = "services.wit";
    }
    let bindings = generate_bindings("wit", worlds, world, options)?;
    let bindings: Vec<_> = bindings.iter().map(String::as_str).collect();
    compile(compiler, &[sources, &bindings].concat(), program)?;
    let encoder = ComponentEncoder::default().validate(true).module(&fs::read(program)?)?;
    Ok(fs::write(program, encoder.adapter("wasi_snapshot_preview1", adapter)?.encode()?)?)
}

/// Builds the probe for WASI 0.3. It needs no adapter, because `p3/libc_imports.c` provides what the
/// C library imports.
fn build_p3_component(world: &str, arguments: &[&str], program: &Path) -> Result<()> {
    let short_names = [
        ("filesystem/types", "filesystem"),
        ("http/types", "http"),
        ("sockets/types", "sockets"),
        ("sockets/ip-name-lookup", "lookup"),
    ];
    let mut options = wit_bindgen_c::Opts {
        rename_world: Some("p3".into()),
        rename: short_names
            .map(|(name, short)| (format!("wasi:{name}@0.3.0"), short.into()))
            .into(),
        ..Default::default()
    };
    // These functions use the asynchronous ABI. The others block, which is simpler in C.
    options.async_.push("wasi:filesystem/types@0.3.0#[method]descriptor.open-at");
    options.async_.push("wasi:http/client@0.3.0#send");
    options.async_.push("wasi:http/handler@0.3.0#handle");
    options.async_.push("-all");
    let bindings = generate_bindings("src/p3/wit", "p3/worlds.wit", world, options)?;
    let bindings: Vec<_> = bindings.iter().map(String::as_str).collect();
    let shared = ["p3/libc_imports.c", "p3/sockets.c", "p3/http_client.c"];
    compile(&WASI, &[arguments, &COMMON, &shared, &bindings].concat(), program)?;
    let encoder = ComponentEncoder::default().validate(true);
    Ok(fs::write(program, encoder.module(&fs::read(program)?)?.encode()?)?)
}

/// Writes the C bindings for `world`, and returns the files to compile. `interfaces` is the WIT
/// directory in Wasmtime's crate, and `worlds` the WIT file in `test/guests`.
fn generate_bindings(
    interfaces: &str,
    worlds: &str,
    world: &str,
    options: wit_bindgen_c::Opts,
) -> Result<Vec<String>> {
    let mut resolve = Resolve::default();
    resolve.push_dir(wasmtime_http_crate()?.join(interfaces))?;
    let package = resolve.push_file(paths::repository().join("test/guests").join(worlds))?;
    let world = resolve.select_world(&[package], Some(world))?;
    let mut files = wit_bindgen_core::Files::default();
    options.build().generate(&mut resolve, world, &mut files)?;
    let mut bindings = Vec::new();
    for (name, contents) in files.iter() {
        let path = paths::guests().join(name);
        fs::write(&path, contents)?;
        bindings.extend((!name.ends_with(".h")).then(|| path.display().to_string()));
    }
    Ok(bindings)
}

/// Returns the directory of the `wasmtime-wasi-http` crate, which has the WIT files of WASI.
fn wasmtime_http_crate() -> Result<PathBuf> {
    let metadata = Command::new(env!("CARGO"))
        .args(["metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"])
        .current_dir(paths::repository())
        .output()?;
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout)?;
    let package = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|package| package["name"] == "wasmtime-wasi-http");
    let manifest = package
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("no wasmtime-wasi-http")?;
    Ok(Path::new(manifest).with_file_name(""))
}
