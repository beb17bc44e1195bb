//! `wasi:sockets/ip-name-lookup`

use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::p2::bindings::sockets::ip_name_lookup::{
    self, HostResolveAddressStream, ResolveAddressStream,
};
use wasmtime_wasi::p2::bindings::sockets::network::{ErrorCode, IpAddress};
use wasmtime_wasi::p2::{DynPollable, Network, Pollable, SocketResult, subscribe};

use crate::gate::names::Unresolved;
use crate::host::ComponentHost;

type Answer = Result<Vec<IpAddr>, Unresolved>;

/// What stands in the table of resources in place of Wasmtime's own stream.
enum Lookup {
    Waiting(Pin<Box<dyn Future<Output = Answer> + Send>>),
    Done(Result<std::vec::IntoIter<IpAddr>, Unresolved>),
}

impl Lookup {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if let Self::Waiting(answer) = self {
            *self =
                Self::Done(std::task::ready!(answer.as_mut().poll(context)).map(Vec::into_iter));
        }
        Poll::Ready(())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Lookup {
    async fn ready(&mut self) {
        std::future::poll_fn(|context| self.poll(context)).await;
    }
}

fn code(why: Unresolved) -> ErrorCode {
    match why {
        Unresolved::Invalid => ErrorCode::InvalidArgument,
        Unresolved::Denied => ErrorCode::AccessDenied,
        Unresolved::Unknown => ErrorCode::NameUnresolvable,
        Unresolved::Busy => ErrorCode::TemporaryResolverFailure,
    }
}

impl ip_name_lookup::Host for ComponentHost {
    fn resolve_addresses(
        &mut self,
        _network: Resource<Network>,
        name: String,
    ) -> SocketResult<Resource<ResolveAddressStream>> {
        let gate = self.world.gate.clone();
        let host = gate.admit_host(&name, None).map_err(code)?;
        let lookup = Lookup::Waiting(Box::pin(async move { gate.resolve(&host).await }));
        Ok(Resource::new_own(self.table.push(lookup)?.rep()))
    }
}

impl HostResolveAddressStream for ComponentHost {
    fn resolve_next_address(
        &mut self,
        stream: Resource<ResolveAddressStream>,
    ) -> SocketResult<Option<IpAddress>> {
        let lookup: &mut Lookup = self.table.get_mut(&Resource::new_borrow(stream.rep()))?;
        let _ = lookup.poll(&mut Context::from_waker(Waker::noop()));
        match lookup {
            Lookup::Waiting(_) => Err(ErrorCode::WouldBlock.into()),
            Lookup::Done(Ok(addresses)) => Ok(addresses.next().map(IpAddress::from)),
            Lookup::Done(Err(why)) => Err(code(*why).into()),
        }
    }

    fn subscribe(
        &mut self,
        stream: Resource<ResolveAddressStream>,
    ) -> Result<Resource<DynPollable>> {
        subscribe(&mut self.table, Resource::<Lookup>::new_borrow(stream.rep()))
    }

    fn drop(&mut self, stream: Resource<ResolveAddressStream>) -> Result<()> {
        self.table.delete(Resource::<Lookup>::new_own(stream.rep()))?;
        Ok(())
    }
}
