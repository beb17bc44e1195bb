//! What `wasi:sockets` does without asking about an address.

use wasmlsm_policy::rule::Protocol;
use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::sockets::network::{self, ErrorCode, IpAddressFamily};
use wasmtime_wasi::p2::bindings::sockets::{tcp_create_socket, udp_create_socket};
use wasmtime_wasi::p2::{Network, SocketError, SocketResult, TcpSocket, UdpSocket};
use wasmtime_wasi::sockets::WasiSocketsView;

use super::unchanged;
use crate::host::ComponentHost;

fn require(admitted: bool) -> SocketResult<()> {
    if admitted { Ok(()) } else { Err(ErrorCode::AccessDenied.into()) }
}

impl tcp_create_socket::Host for ComponentHost {
    fn create_tcp_socket(&mut self, family: IpAddressFamily) -> SocketResult<Resource<TcpSocket>> {
        require(self.world.gate.admits_socket(Protocol::Tcp))?;
        self.sockets().create_tcp_socket(family)
    }
}

impl udp_create_socket::Host for ComponentHost {
    async fn create_udp_socket(
        &mut self,
        family: IpAddressFamily,
    ) -> SocketResult<Resource<UdpSocket>> {
        require(self.world.gate.admits_socket(Protocol::Udp))?;
        self.sockets().create_udp_socket(family).await
    }
}

impl network::Host for ComponentHost {
    unchanged! { network::Host, sockets,
        fn convert_error_code(error: SocketError) -> Result<ErrorCode>;
        fn network_error_code(error: Resource<wasmtime::Error>) -> Result<Option<ErrorCode>>;
    }
}

impl network::HostNetwork for ComponentHost {
    unchanged! { network::HostNetwork, sockets,
        fn drop(network: Resource<Network>) -> Result<()>;
    }
}
