//! WASI 0.2: Wasmtime's interfaces, with those that reach a file or the network wrapped.

mod files;
mod http;
mod lookup;
mod sockets;
mod stream;

pub(crate) use http::Sender;
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Engine, Result};

use wasmtime_wasi::p2::bindings::sockets::{ip_name_lookup, tcp_create_socket, udp_create_socket};

use crate::host::ComponentHost;

pub(crate) fn linker(engine: &Engine) -> Result<Linker<ComponentHost>> {
    type Gated = HasSelf<ComponentHost>;
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
    #[cfg(all(feature = "escape", debug_assertions))]
    crate::escape::offer_to_components(&mut linker)?;
    files::shadow(&mut linker)?;
    tcp_create_socket::add_to_linker::<_, Gated>(&mut linker, |host| host)?;
    udp_create_socket::add_to_linker::<_, Gated>(&mut linker, |host| host)?;
    ip_name_lookup::add_to_linker::<_, Gated>(&mut linker, |host| host)?;
    Ok(linker)
}

/// Implements methods of `$trait` by calling Wasmtime's, through the view `$view`.
macro_rules! unchanged {
    ($trait:path, $view:ident, $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($arg: $type),*) -> $result {
            <_ as $trait>::$name(&mut self.$view(), $($arg),*)
        }
    )*};
}
use unchanged;
