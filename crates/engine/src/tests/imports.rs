//! Every function that a guest can import must pass the gate, or be named here as harmless.
//!
//! A new version of Wasmtime that adds a function fails these tests until someone has read it. The
//! interfaces of `wasmlsm-services` are not listed, because that crate is given no file or socket of
//! WASI, only the gated HTTP sender. The last test shows that it links only what is imported.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use wasmtime::{Engine, Linker, Store, component};
use wit_bindgen_core::wit_parser::Resolve;

use super::fixture::{Fixture, GateConfig};
use super::guests::{Invocation, guest_context};
use crate::wasi::linker::{add_component_wrappers, defines};
use crate::wasi::{self, InstanceConfig, ModuleHost};

/// The harmless functions of WASI 0.1 and `wasi_unstable`.
const HARMLESS_IN_MODULES: [&str; 4] = [
    // These reach neither a file nor the network.
    "args_get args_sizes_get environ_get environ_sizes_get clock_res_get clock_time_get \
     poll_oneoff proc_raise random_get sched_yield",
    // These use a descriptor whose `open` was checked. Wasmtime does not support `fd_allocate`.
    "fd_advise fd_allocate fd_datasync fd_fdstat_get fd_fdstat_set_flags fd_fdstat_set_rights \
     fd_filestat_get fd_pread fd_prestat_dir_name fd_prestat_get fd_read fd_seek fd_sync fd_tell",
    // These read metadata, which Landlock does not restrict either.
    "path_filestat_get path_readlink",
    // A module has no socket to use these on.
    "sock_accept sock_recv sock_send sock_shutdown",
];

/// The interfaces of WASI 0.2 and 0.3 in which no function reaches a file or the network.
const HARMLESS_INTERFACES: &str = "cli/environment cli/exit cli/stdin cli/stdout cli/stderr \
    cli/terminal-stdin cli/terminal-stdout cli/terminal-stderr clocks/monotonic-clock \
    clocks/system-clock clocks/wall-clock http/types io/error io/poll io/streams random/insecure \
    random/insecure-seed random/random sockets/instance-network";

/// The harmless functions of the other interfaces, by resource.
const HARMLESS_IN_COMPONENTS: [(&str, &str); 8] = [
    // These use a descriptor whose `open` was checked.
    (
        "descriptor",
        "advise get-flags get-type is-same-object metadata-hash read read-via-stream stat sync \
         sync-data",
    ),
    // These read metadata, which Landlock does not restrict either.
    ("descriptor", "metadata-hash-at readlink-at stat-at"),
    // The listing was checked when the stream was made.
    ("directory-entry-stream", "read-directory-entry"),
    // These use a connection or finish a call whose address was checked, or concern an option.
    (
        "tcp-socket",
        "accept finish-bind finish-connect finish-listen receive send shutdown subscribe \
         address-family get-address-family is-listening get-is-listening local-address \
         get-local-address remote-address get-remote-address set-listen-backlog-size hop-limit \
         get-hop-limit set-hop-limit keep-alive-enabled get-keep-alive-enabled \
         set-keep-alive-enabled keep-alive-idle-time get-keep-alive-idle-time \
         set-keep-alive-idle-time keep-alive-interval get-keep-alive-interval \
         set-keep-alive-interval keep-alive-count get-keep-alive-count set-keep-alive-count \
         receive-buffer-size get-receive-buffer-size set-receive-buffer-size send-buffer-size \
         get-send-buffer-size set-send-buffer-size",
    ),
    (
        "udp-socket",
        "disconnect finish-bind subscribe address-family get-address-family local-address \
         get-local-address remote-address get-remote-address unicast-hop-limit \
         get-unicast-hop-limit set-unicast-hop-limit receive-buffer-size get-receive-buffer-size \
         set-receive-buffer-size send-buffer-size get-send-buffer-size set-send-buffer-size",
    ),
    ("incoming-datagram-stream", "subscribe"),
    ("outgoing-datagram-stream", "check-send subscribe"),
    // This only inspects an error.
    ("filesystem/types", "filesystem-error-code"),
];

/// The functions that have no wrapper because Wasmtime calls the gate for them: through
/// `socket_addr_check`, or through the hook that sends an HTTP request.
const GATED_BY_CALLBACK: [(&str, &str); 6] = [
    ("tcp-socket", "bind connect listen start-bind start-connect start-listen"),
    ("udp-socket", "bind connect receive send start-bind stream"),
    ("incoming-datagram-stream", "receive"),
    ("outgoing-datagram-stream", "send"),
    ("http/outgoing-handler", "handle"),
    ("http/client", "send"),
];

fn has_word(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

#[test]
fn every_import_of_a_module_is_gated_or_named_as_harmless() {
    let (engine, tree) = (Engine::default(), Fixture::new());
    let guest = guest_context(&tree, GateConfig::default());
    let config = InstanceConfig::new(&Invocation("_start"), &std::sync::Arc::default());
    let host = ModuleHost::new(&guest, &config).unwrap();
    let mut store = Store::new(&engine, host);
    let mut list = |linker: &Linker<ModuleHost>| -> BTreeSet<(String, String)> {
        linker.iter(&mut store).map(|(module, name, _)| (module.into(), name.into())).collect()
    };
    let mut wrappers = Linker::new(&engine);
    wasi::p1::add_wrappers(&mut wrappers).unwrap();
    let wrapped: BTreeSet<_> = list(&wrappers).into_iter().map(|(_, name)| name).collect();

    let mut imports = list(&wasi::module_linker(&engine).unwrap());
    assert!(imports.contains(&("wasi_unstable".into(), "path_open".into())));
    imports.retain(|(module, name)| {
        let is_harmless = HARMLESS_IN_MODULES.iter().any(|list| has_word(list, name));
        let is_wrapped = wrapped.contains(name);
        !match module.as_str() {
            "wasi_snapshot_preview1" => is_harmless || is_wrapped,
            "wasi_unstable" => is_harmless || (is_wrapped && has_word(wasi::p0::ALIASES, name)),
            "$root" => cfg!(all(feature = "escape", debug_assertions)) && name == "syscall",
            _ => false,
        }
    });
    assert!(imports.is_empty(), "neither gated nor named as harmless: {imports:#?}");
}

/// The WIT directories of every `wasmtime-wasi*` crate in the build.
fn wit_directories() -> Vec<PathBuf> {
    let metadata = Command::new(env!("CARGO"))
        .args(["metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    (metadata["packages"].as_array().unwrap().iter())
        .filter(|package| package["name"].as_str().unwrap().starts_with("wasmtime-wasi"))
        .map(|package| Path::new(package["manifest_path"].as_str().unwrap()))
        .flat_map(|manifest| {
            ["wit", "src/p2/wit", "src/p3/wit"].map(|name| manifest.with_file_name(name))
        })
        .filter(|directory| directory.exists())
        .collect()
}

/// Every interface and function that Wasmtime has bindings for, unstable ones included.
fn wit_functions() -> BTreeSet<(String, String)> {
    let mut functions = BTreeSet::new();
    for directory in wit_directories() {
        let mut resolve = Resolve { all_features: true, ..Resolve::default() };
        resolve.push_dir(directory).unwrap();
        for (id, interface) in &resolve.interfaces {
            let Some(name) = resolve.id_of(id) else { continue };
            functions.extend(interface.functions.keys().map(|key| (name.clone(), key.clone())));
        }
    }
    functions
}

/// Whether one of the lists above names `function` of `interface`.
fn is_listed(interface: &str, function: &str) -> bool {
    let interface = interface.trim_start_matches("wasi:").split('@').next().unwrap();
    let method = function.split_once(']').and_then(|(_, method)| method.split_once('.'));
    let (owner, name) = method.unwrap_or((interface, function));
    has_word(HARMLESS_INTERFACES, interface)
        || (HARMLESS_IN_COMPONENTS.iter().chain(&GATED_BY_CALLBACK))
            .any(|(listed, names)| *listed == owner && has_word(names, name))
}

/// A component linker cannot list its contents, so it is asked for each function in the WIT files.
#[test]
fn every_import_of_a_component_is_gated_or_named_as_harmless() {
    let engine = Engine::default();
    let mut linker = wasi::linker::component_linker(&engine).unwrap();
    let mut wrappers = component::Linker::new(&engine);
    add_component_wrappers(&mut wrappers).unwrap();

    let mut imports = wit_functions();
    imports.retain(|(interface, function)| defines(&mut linker, interface, function).unwrap());
    for version in ["@0.2.", "@0.3."] {
        let count = imports.iter().filter(|(interface, _)| interface.contains(version)).count();
        assert!(count > 100, "only {count} functions of {version} were found");
    }
    imports.retain(|(interface, function)| {
        !is_listed(interface, function) && !defines(&mut wrappers, interface, function).unwrap()
    });
    assert!(imports.is_empty(), "neither gated nor named as harmless: {imports:#?}");
}

#[test]
fn services_are_linked_only_on_demand_and_never_stand_in_for_wasi() {
    let engine = Engine::default();
    let text = r#"(component
        (import "spin:later/queue@1.0.0" (instance (export "push" (func))))
        (import "wasi:sockets/later@0.3.0" (instance (export "connect" (func)))))"#;
    let component = component::Component::new(&engine, wat::parse_str(text).unwrap()).unwrap();
    let mut linker = wasi::linker_for(&component).unwrap();
    assert!(defines(&mut linker, "spin:later/queue@1.0.0", "push").unwrap());
    assert!(!defines(&mut linker, "wasi:sockets/later@0.3.0", "connect").unwrap());
    assert!(!defines(&mut linker, "wasi:logging/logging", "log").unwrap());
}
