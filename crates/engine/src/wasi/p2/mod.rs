//! WASI 0.2 for components: the wrappers that ask the gate before a function of Wasmtime's reaches
//! a file or the network.

mod files;
mod listing;
mod lookup;
mod reserving_stream;
mod sockets;

pub(super) use files::TYPES as FILESYSTEM_TYPES;
use wasmtime::Result;
use wasmtime::component::{HasSelf, Linker};
use wasmtime_wasi::p2::bindings::sockets::{ip_name_lookup, tcp_create_socket, udp_create_socket};

use super::host::ComponentHost;

pub(super) fn add_wrappers(linker: &mut Linker<ComponentHost>) -> Result<()> {
    type Gated = HasSelf<ComponentHost>;
    files::add_to_linker(linker)?;
    tcp_create_socket::add_to_linker::<_, Gated>(linker, |host| host)?;
    udp_create_socket::add_to_linker::<_, Gated>(linker, |host| host)?;
    ip_name_lookup::add_to_linker::<_, Gated>(linker, |host| host)
}
