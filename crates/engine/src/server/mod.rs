//! Serves a WASI 0.2 or 0.3 HTTP handler, or an application of several, over HTTP/1.0, HTTP/1.1
//! and h2c.
//!
//! The runtime's threads serve the connections and never run guest code, so nothing that a guest
//! does can delay a health check, a 503 or a timeout. A request passes through the files in this
//! order:
//!
//! | Files | Thread | Job |
//! |---|---|---|
//! | `connection`, `connection_table`, `socket` | The runtime's | Speak HTTP, and limit the connections |
//! | `calls` | The runtime's | Receive the requests of other components, which need no connection |
//! | `dispatcher`, `failure_log` | The runtime's | Route, answer the health check, limit the requests and their time |
//! | `exchange`, `body`, `run` | The runtime's | Pass on the response, and notice a client that leaves |
//! | `threads`, `handler`, `export`, `whole_request`, `reuse` | The guests' | Run the guest in a new or a used instance |
//! | `memory`, `time_slices` | The guests' | Share the memory and the processors |
//!
//! `limits` and `pool` size all of this before the server starts.

mod body;
mod calls;
mod connection;
mod connection_table;
mod dispatcher;
mod exchange;
mod export;
mod failure_log;
mod handler;
mod limits;
mod memory;
mod pool;
mod reuse;
mod run;
mod socket;
mod threads;
mod time_slices;
mod whole_request;

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use connection_table::ConnectionTable;
use dispatcher::{Dispatcher, STOP_TIMEOUT};
use export::Export;
pub(crate) use export::is_handler_export;
use handler::Handler;
pub(crate) use handler::ServedComponent;
pub use limits::ProcessLimits;
use limits::{InstanceSize, Limits};
pub use pool::{open_pagemap, use_pagemap};
pub(crate) use pool::{with_application_pool, with_instance_pool};
use rustix::io::Errno;
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::mpsc;
use wasmlsm_policy::{HttpLimits, printable};
use wasmtime::component::InstancePre;

use crate::application::Router;
use crate::gate::Reporter;
use crate::wasi::{ComponentHost, LocalServer};

/// How long the server waits for descriptors to be closed after it has failed to accept.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(5);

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

/// The handlers of one or more components, which can be served with their settings.
pub(crate) struct Server {
    components: Vec<(ServedComponent, Export)>,
    router: Option<Arc<dyn Router>>,
    limits: Limits,
    reuse: Option<NonZeroU32>,
}

/// Finds the handler of `linked`, and checks that an instance of it fits in `http`.
fn check_handler(linked: &InstancePre<ComponentHost>, http: &HttpLimits) -> Result<Export> {
    let export = Export::find(linked)?;
    InstanceSize::of(linked.component()).check(http)?;
    Ok(export)
}

impl Server {
    /// Checks the handlers and the settings. This starts no thread and runs no guest code. Without
    /// a `router`, the first component gets every request.
    pub fn new(
        served: &[ServedComponent],
        router: Option<Arc<dyn Router>>,
        settings: &Settings,
    ) -> Result<Self> {
        let mut components = Vec::new();
        for component in served {
            let export = check_handler(&component.linked, &settings.http);
            let export = match component.guest.gate.reporter().component() {
                Some(name) => export.with_context(|| format!("component `{}`", printable(name)))?,
                None => export?,
            };
            components.push((component.clone(), export));
        }
        let sizes = served.iter().map(|served| InstanceSize::of(served.linked.component()));
        let size = sizes.fold(InstanceSize::default(), InstanceSize::max);
        let limits = Limits::new(&settings.http, settings.process, size)?;
        Ok(Self { components, router, limits, reuse: settings.reuse })
    }

    /// Serves until `stop` becomes readable, and then waits for the current requests.
    pub async fn serve(
        self,
        Listener { socket, stop }: Listener,
        reporter: &Reporter,
    ) -> Result<()> {
        let Self { components, router, limits, reuse } = self;
        reporter.print_in_background()?;
        let table = ConnectionTable::new(limits.connections, limits.surplus_connections);
        let handlers = Handler::for_each(components, &limits, reuse);
        let (calls, received_calls) = mpsc::unbounded_channel();
        let local = router.clone().map(|router| LocalServer { router, calls, depth: 0 });
        let dispatcher = Dispatcher::new(handlers, local, limits, reporter.clone());
        if let Some(router) = router {
            tokio::spawn(calls::serve(received_calls, router, dispatcher.clone()));
        }
        dispatcher.instantiate_for_startup().await?;

        socket.set_nonblocking(true)?;
        stop.set_nonblocking(true)?;
        let (socket, stop) = (TcpListener::from_std(socket)?, UnixStream::from_std(stop)?);
        let accepting = tokio::spawn(accept(socket, table, dispatcher.clone()));
        let _ = stop.readable().await;

        // The listener stays open during the drain only to tell the health check about it.
        dispatcher.draining.send_replace(true);
        if !dispatcher.has_health_check() {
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
            Ok((stream, client)) => {
                let draining = Some(dispatcher.draining.subscribe()).filter(|flag| !*flag.borrow());
                let place = table.insert(draining.is_none());
                tokio::spawn(connection::serve(
                    stream,
                    client,
                    place,
                    dispatcher.clone(),
                    draining,
                ));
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
