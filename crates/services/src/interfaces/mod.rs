//! Defines, in a linker, the interfaces of this crate that one component imports.
//!
//! Each is defined under the very name that the component uses, and only if it uses it, so a
//! component without such imports pays only for a look at their names. Wasmtime checks the type of
//! each function against the component's when it links them.

mod caller;
mod config;
mod functions;
mod logging;
mod missing;
mod spin_key_value;
mod wasi_key_value;

pub use caller::{Caller, ServicesView, Warn};
use functions::Functions;
use wasmtime::Result;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{Component, Linker};

/// The beginnings of the names of the interfaces that Spin's SDKs import whether or not the program
/// calls them. Those that are not implemented here answer with an error.
const OF_SPIN: [&str; 3] = ["fermyon:spin/", "spin:", "wasi:otel/"];
const OF_WASI: [&str; 3] = ["wasi:config/", "wasi:keyvalue/", "wasi:logging/"];

/// Adds the configuration, key-value and logging interfaces that `component` imports to `linker`,
/// and also any other interface of Spin that it imports.
pub fn add_to_linker<T: ServicesView>(linker: &mut Linker<T>, component: &Component) -> Result<()> {
    let (engine, component) = (component.engine(), component.component_type());
    let is_among = |list: &[&str], name: &str| list.iter().any(|start| name.starts_with(start));
    let mut names = component.imports(engine).map(|(name, _)| name);
    if !names.any(|name| is_among(&OF_SPIN, name) || is_among(&OF_WASI, name)) {
        return Ok(());
    }
    let mut known_resources = Vec::new();
    for (name, import) in component.imports(engine) {
        let ComponentItem::ComponentInstance(instance) = import.ty else { continue };
        let mut items =
            Vec::from_iter(instance.exports(engine).map(|(name, item)| (name, item.ty)));
        // A resource is defined only by the first interface that mentions it.
        items.retain(|(_, item)| match item {
            ComponentItem::Resource(resource) if known_resources.contains(resource) => false,
            ComponentItem::Resource(resource) => {
                known_resources.push(*resource);
                true
            }
            _ => true,
        });
        if let Some(define) = implementation(name) {
            define(&mut Functions { instance: linker.instance(name)?, imported: &items })?;
        } else if is_among(&OF_SPIN, name) {
            missing::define(&mut linker.instance(name)?, name, &items)?;
        }
    }
    Ok(())
}

type Define<T> = fn(&mut Functions<'_, T>) -> Result<()>;

fn implementation<T: ServicesView>(name: &str) -> Option<Define<T>> {
    let (interface, version) = name.split_once('@').unwrap_or((name, ""));
    let major = version.split('.').next()?;
    Some(match (interface, version, major) {
        ("wasi:config/store", "0.2.0-draft" | "0.2.0-draft-2024-09-27" | "0.2.0-rc.1", _) => {
            config::define_wasi
        }
        ("wasi:logging/logging", "" | "0.1.0-draft", _) => logging::define,

        ("wasi:keyvalue/store", "0.2.0-draft", _) => wasi_key_value::first_store,
        ("wasi:keyvalue/store", "0.2.0-draft2", _) => wasi_key_value::second_store,
        ("wasi:keyvalue/atomics", "0.2.0-draft", _) => wasi_key_value::first_atomics,
        ("wasi:keyvalue/atomics", "0.2.0-draft2", _) => wasi_key_value::second_atomics,
        ("wasi:keyvalue/batch", "0.2.0-draft" | "0.2.0-draft2", _) => wasi_key_value::batch,

        ("fermyon:spin/config", "", _) => config::define_spin_1,
        ("fermyon:spin/variables", _, "2") | ("spin:variables/variables", _, "3") => {
            config::define_spin
        }
        ("fermyon:spin/key-value", "", _) => spin_key_value::define_1,
        ("fermyon:spin/key-value", _, "2") => spin_key_value::define_2,
        ("spin:key-value/key-value", _, "3") => spin_key_value::define_3,
        _ => return None,
    })
}
