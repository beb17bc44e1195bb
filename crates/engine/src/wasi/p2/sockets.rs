//! Checks the creation of sockets in `wasi:sockets`.
//!
//! Wasmtime asks the gate about each address through a callback, which `ComponentHost::new`
//! installs. It has no such callback for creating a socket, so those two functions are wrapped
//! here.

use wasmlsm_policy::rule::Protocol;
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::sockets::network::{self, ErrorCode, IpAddressFamily};
use wasmtime_wasi::p2::bindings::sockets::{tcp_create_socket, udp_create_socket};
use wasmtime_wasi::p2::{Network, SocketError, SocketResult, TcpSocket, UdpSocket};
use wasmtime_wasi::sockets::WasiSocketsView;

use crate::wasi::host::ComponentHost;

/// Implements methods of `$trait` by forwarding to Wasmtime's, through the view `$view`.
macro_rules! delegate {
    ($trait:path, $view:ident, $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $($arg: $type),*) -> $result {
            <_ as $trait>::$name(&mut self.$view(), $($arg),*)
        }
    )*};
}

fn require_allowed(is_allowed: bool) -> SocketResult<()> {
    if is_allowed { Ok(()) } else { Err(ErrorCode::AccessDenied.into()) }
}

impl tcp_create_socket::Host for ComponentHost {
    fn create_tcp_socket(&mut self, family: IpAddressFamily) -> SocketResult<Resource<TcpSocket>> {
        require_allowed(self.guest.gate.allows_socket(Protocol::Tcp))?;
        self.sockets().create_tcp_socket(family)
    }
}

impl udp_create_socket::Host for ComponentHost {
    async fn create_udp_socket(
        &mut self,
        family: IpAddressFamily,
    ) -> SocketResult<Resource<UdpSocket>> {
        require_allowed(self.guest.gate.allows_socket(Protocol::Udp))?;
        self.sockets().create_udp_socket(family).await
    }
}

impl network::Host for ComponentHost {
    delegate! { network::Host, sockets,
        fn convert_error_code(error: SocketError) -> Result<ErrorCode>;
        fn network_error_code(error: Resource<wasmtime::Error>) -> Result<Option<ErrorCode>>;
    }
}

impl network::HostNetwork for ComponentHost {
    delegate! { network::HostNetwork, sockets,
        fn drop(network: Resource<Network>) -> Result<()>;
    }
}
