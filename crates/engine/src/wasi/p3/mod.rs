//! WASI 0.3 for components: the wrappers that ask the gate before a function of Wasmtime's reaches
//! a file or the network.
//!
//! Addresses and outgoing HTTP requests need no wrapper. Wasmtime checks them through the same
//! callbacks as for WASI 0.2, which `ComponentHost::new` installs.

mod file_error;
mod files;
mod reserving_writer;
mod sockets;
mod standard_streams;

pub(super) use files::TYPES as FILESYSTEM_TYPES;
use wasmtime::Result;
use wasmtime::component::Linker;

use super::host::ComponentHost;

pub(super) fn add_wrappers(linker: &mut Linker<ComponentHost>) -> Result<()> {
    files::add_to_linker(linker)?;
    sockets::add_to_linker(linker)?;
    // A guest without an initial directory starts in `/`. WASI's conformance tests expect none then.
    linker.instance("wasi:cli/environment@0.3.0")?.func_wrap("get-initial-cwd", |store, ()| {
        Ok((Some(store.data().guest.cwd.clone()).filter(|cwd| cwd != "/"),))
    })
}
