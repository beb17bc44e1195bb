//! Checks the creation of sockets in `wasi:sockets`, and has the gate look up host names.

use wasmlsm_policy::rule::Protocol;
use wasmtime::component::Linker;
use wasmtime::{Result, StoreContextMut};
use wasmtime_wasi::p3::bindings::sockets::ip_name_lookup::ErrorCode as LookupErrorCode;
use wasmtime_wasi::p3::bindings::sockets::types::{
    ErrorCode, HostTcpSocket, HostUdpSocket, IpAddress,
};
use wasmtime_wasi::p3::sockets::SocketResult;
use wasmtime_wasi::sockets::WasiSocketsView;

use crate::gate::{Gate, LookupError};
use crate::wasi::host::ComponentHost;

const TYPES: &str = "wasi:sockets/types@0.3.0";
const LOOKUP: &str = "wasi:sockets/ip-name-lookup@0.3.0";

type Store<'a> = StoreContextMut<'a, ComponentHost>;

pub(super) fn add_to_linker(linker: &mut Linker<ComponentHost>) -> Result<()> {
    let mut types = linker.instance(TYPES)?;
    types.func_wrap("[static]tcp-socket.create", |mut store: Store<'_>, (family,)| {
        let host = store.data_mut();
        if !host.guest.gate.allows_socket(Protocol::Tcp) {
            return Ok((Err(ErrorCode::AccessDenied),));
        }
        to_guest_result(HostTcpSocket::create(&mut host.sockets(), family))
    })?;
    types.func_wrap_async("[static]udp-socket.create", |mut store: Store<'_>, (family,)| {
        Box::new(async move {
            let host = store.data_mut();
            if !host.guest.gate.allows_socket(Protocol::Udp) {
                return Ok((Err(ErrorCode::AccessDenied),));
            }
            to_guest_result(HostUdpSocket::create(&mut host.sockets(), family).await)
        })
    })?;

    linker.instance(LOOKUP)?.func_wrap_concurrent(
        "resolve-addresses",
        |store, (name,): (String,)| {
            let gate = store.with(|mut store| store.get().guest.gate.clone());
            Box::pin(async move { Ok((resolve(&gate, &name).await.map_err(lookup_error_code),)) })
        },
    )
}

/// Converts `result` to the value that the guest gets, or to a trap.
fn to_guest_result<T>(result: SocketResult<T>) -> Result<(Result<T, ErrorCode>,)> {
    Ok((match result {
        Ok(value) => Ok(value),
        Err(error) => Err(error.downcast()?),
    },))
}

async fn resolve(gate: &Gate, name: &str) -> Result<Vec<IpAddress>, LookupError> {
    let addresses = gate.resolve_host(&gate.check_host(name)?).await?;
    Ok(addresses.into_iter().map(IpAddress::from).collect())
}

fn lookup_error_code(error: LookupError) -> LookupErrorCode {
    match error {
        LookupError::Invalid => LookupErrorCode::InvalidArgument,
        LookupError::Denied => LookupErrorCode::AccessDenied,
        LookupError::NotFound => LookupErrorCode::NameUnresolvable,
        LookupError::Busy => LookupErrorCode::TemporaryResolverFailure,
    }
}
