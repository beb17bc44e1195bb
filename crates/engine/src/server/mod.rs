//! Serves a WASI 0.2 or 0.3 HTTP handler over HTTP/1.0, HTTP/1.1 and h2c.
//!
//! The runtime's threads serve the connections and never run guest code, so nothing that a guest
//! does can delay a health check, a 503 or a timeout. A request passes through the files in this
//! order:
//!
//! | Files | Thread | Job |
//! |---|---|---|
//! | `connection`, `connection_table`, `socket` | The runtime's | Speak HTTP, and limit the connections |
//! | `dispatcher` | The runtime's | Answer the health check, limit the requests and their time |
//! | `exchange`, `body`, `run` | The runtime's | Pass on the response, and notice a client that leaves |
//! | `threads`, `handler`, `reuse` | The request's own | Run the guest in a new or a used instance |
//! | `memory`, `time_slices` | The request's own | Share the memory and the processors |
//!
//! `limits` and `pool` size all of this before the server starts.

mod body;
mod connection;
mod connection_table;
mod dispatcher;
mod exchange;
mod handler;
mod limits;
mod memory;
mod pool;
mod reuse;
mod run;
mod socket;
mod threads;
mod time_slices;

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use connection_table::ConnectionTable;
use dispatcher::{Dispatcher, STOP_TIMEOUT};
use handler::Handler;
pub use limits::ProcessLimits;
use limits::{InstanceSize, Limits};
pub(crate) use pool::with_instance_pool;
use rustix::io::Errno;
use tokio::net::{TcpListener, UnixStream};
use wasmlsm_policy::HttpLimits;
use wasmtime::component::InstancePre;
use wasmtime_wasi_http::handler::ProxyPre;
use wasmtime_wasi_http::{p2, p3};

use crate::context::GuestContext;
use crate::wasi::{ComponentHost, InstanceConfig};

/// How long the server waits for descriptors to be closed after it has failed to accept.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(5);
const P3_HANDLER: &str = "wasi:http/handler@";

/// Whether a component that exports the interface `name` is an HTTP handler.
pub(crate) fn is_handler_export(name: &str) -> bool {
    name.starts_with("wasi:http/incoming-handler@") || name.starts_with(P3_HANDLER)
}

/// The sockets of an HTTP server.
#[derive(Debug)]
pub struct Listener {
    /// The socket that clients connect to. It must already be bound and listening.
    pub socket: std::net::TcpListener,
    /// When this socket becomes readable, the server finishes its current requests and returns.
    pub stop: std::os::unix::net::UnixStream,
}

/// The settings of a server, as the user and the kernel give them.
#[derive(Default)]
pub(crate) struct Settings {
    pub http: HttpLimits,
    pub process: ProcessLimits,
    pub reuse: Option<NonZeroU32>,
}

/// A handler that can be served with its settings.
pub(crate) struct Server {
    proxy: ProxyPre<ComponentHost>,
    limits: Limits,
    reuse: Option<NonZeroU32>,
}

impl Server {
    /// Checks the handler and the settings. This starts no thread and runs no guest code.
    pub fn new(linked: &InstancePre<ComponentHost>, settings: &Settings) -> Result<Self> {
        let exports = linked.component().component_type();
        let proxy =
            if exports.exports(linked.engine()).any(|(name, _)| name.starts_with(P3_HANDLER)) {
                p3::bindings::ServicePre::new(linked.clone()).map(ProxyPre::P3)
            } else {
                p2::bindings::ProxyPre::new(linked.clone()).map(ProxyPre::P2)
            };
        let proxy = proxy.map_err(anyhow::Error::from).context(
            "its HTTP handler matches neither `wasi:http/incoming-handler` of WASI 0.2 nor \
             `wasi:http/handler` of WASI 0.3; build it for one of these",
        )?;
        let limits =
            Limits::new(&settings.http, settings.process, InstanceSize::of(linked.component()))?;
        Ok(Self { proxy, limits, reuse: settings.reuse })
    }

    /// Serves until `stop` becomes readable, and then waits for the current requests.
    pub async fn serve(
        self,
        Listener { socket, stop }: Listener,
        guest: Arc<GuestContext>,
        config: InstanceConfig,
    ) -> Result<()> {
        let Self { proxy, limits, reuse } = self;
        guest.gate.reporter().print_in_background()?;
        let table = ConnectionTable::new(limits.connections, limits.surplus_connections);
        let dispatcher = Dispatcher::new(Handler::new(proxy, guest, config, limits, reuse));
        dispatcher.instantiate_for_startup().await?;

        socket.set_nonblocking(true)?;
        stop.set_nonblocking(true)?;
        let (socket, stop) = (TcpListener::from_std(socket)?, UnixStream::from_std(stop)?);
        let accepting = tokio::spawn(accept(socket, table, dispatcher.clone()));
        let _ = stop.readable().await;

        // The listener stays open during the drain only to tell the health check about it.
        dispatcher.draining.send_replace(true);
        if dispatcher.limits().health.is_none() {
            accepting.abort();
        }
        let timeout = dispatcher.limits().timeout + 2 * STOP_TIMEOUT;
        if tokio::time::timeout(timeout, dispatcher.draining.closed()).await.is_err() {
            dispatcher.reporter().warn("the server stops with connections still open");
        }
        Ok(())
    }
}

async fn accept(
    socket: TcpListener,
    table: Arc<ConnectionTable>,
    dispatcher: Arc<Dispatcher>,
) -> Infallible {
    loop {
        table.wait_for_room().await;
        match socket.accept().await {
            Ok((stream, _)) => {
                let draining = Some(dispatcher.draining.subscribe()).filter(|flag| !*flag.borrow());
                let place = table.insert(draining.is_none());
                tokio::spawn(connection::serve(stream, place, dispatcher.clone(), draining));
            }
            Err(error) => {
                if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) {
                    table.remove_longest_idle();
                }
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}
