//! WASI 0.2 for components: Wasmtime's interfaces, with each function that reaches a file or the
//! network replaced by a wrapper that asks the gate first.

mod files;
mod lookup;
mod reserving_stream;
mod sockets;

use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Engine, Result};
use wasmtime_wasi::p2::bindings::sockets::{ip_name_lookup, tcp_create_socket, udp_create_socket};

use super::host::ComponentHost;

/// Returns a linker with all of WASI 0.2, including `wasi:http`, behind the gate.
pub(crate) fn linker(engine: &Engine) -> Result<Linker<ComponentHost>> {
    type Gated = HasSelf<ComponentHost>;
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    #[cfg(all(feature = "escape", debug_assertions))]
    super::escape::add_to_component_linker(&mut linker)?;
    files::add_to_linker(&mut linker)?;
    tcp_create_socket::add_to_linker::<_, Gated>(&mut linker, |host| host)?;
    udp_create_socket::add_to_linker::<_, Gated>(&mut linker, |host| host)?;
    ip_name_lookup::add_to_linker::<_, Gated>(&mut linker, |host| host)?;
    Ok(linker)
}
