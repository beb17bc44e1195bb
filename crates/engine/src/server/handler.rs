//! One request, in an instance of its own.

use std::io;
use std::sync::Arc;
use std::thread::Thread;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout_at;
use wasmtime::{Store, UpdateDeadline};
use wasmtime_wasi_http::p2::bindings::ProxyPre;
use wasmtime_wasi_http::p2::bindings::http::types::{ErrorCode, Scheme};
use wasmtime_wasi_http::{WasiBody, WasiHttpView};

use super::{REQUEST_MEMORY, REQUEST_TIME, REQUESTS};
use crate::World;
use crate::host::{Arguments, ComponentHost};

/// How long a busy guest keeps a thread from other requests.
const TIME_SLICE: Duration = Duration::from_millis(10);

type Outparam = oneshot::Sender<Result<Response<WasiBody>, ErrorCode>>;

pub(crate) struct Handler {
    proxy: ProxyPre<ComponentHost>,
    world: Arc<World>,
    arguments: Arguments,
    turns: Arc<Semaphore>,
    clock: Thread,
}

impl Handler {
    pub fn new(
        proxy: ProxyPre<ComponentHost>,
        world: Arc<World>,
        arguments: Arguments,
    ) -> io::Result<Self> {
        let turns = Arc::new(Semaphore::new(REQUESTS as usize));
        let (engine, taken) = (proxy.engine().clone(), turns.clone());
        // It ticks only while a request runs, so that an idle server takes no processor time.
        let clock = std::thread::Builder::new().spawn(move || {
            loop {
                std::thread::park();
                while taken.available_permits() < REQUESTS as usize {
                    std::thread::sleep(TIME_SLICE);
                    engine.increment_epoch();
                }
            }
        })?;
        Ok(Self { proxy, world, arguments, turns, clock: clock.thread().clone() })
    }

    /// Waits until no request runs.
    pub async fn idle(&self) {
        drop(self.turns.acquire_many(REQUESTS).await);
    }

    pub async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Response<WasiBody> {
        if request.uri().authority().is_none()
            && request.headers().get("host").is_none_or(|host| host.to_str().is_err())
        {
            return bare(StatusCode::BAD_REQUEST);
        }
        // It waits here, and not in a task, so that it is dropped if its client goes away.
        let deadline = tokio::time::Instant::now() + REQUEST_TIME;
        let Ok(Ok(turn)) = timeout_at(deadline, self.turns.clone().acquire_owned()).await else {
            return bare(StatusCode::GATEWAY_TIMEOUT);
        };
        let (outparam, response) = oneshot::channel();
        // The guest goes on writing the body after it has set the response.
        let work = tokio::spawn(async move {
            let _turn = turn;
            let (status, error) = match timeout_at(deadline, self.run(request, outparam)).await {
                Ok(Ok(())) => return StatusCode::INTERNAL_SERVER_ERROR,
                Ok(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error),
                Err(_) => (
                    StatusCode::GATEWAY_TIMEOUT,
                    wasmtime::format_err!("it took over {REQUEST_TIME:?}"),
                ),
            };
            self.world.gate.reporter().request_failed(&error);
            status
        });
        match response.await {
            Ok(Ok(response)) => response,
            Ok(Err(_)) => bare(StatusCode::INTERNAL_SERVER_ERROR),
            Err(_) => bare(work.await.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)),
        }
    }

    async fn run(&self, request: Request<Incoming>, outparam: Outparam) -> wasmtime::Result<()> {
        self.clock.unpark();
        let host = ComponentHost::new(&self.world, &self.arguments)
            .map_err(wasmtime::Error::from_anyhow)?;
        let mut store = Store::new(self.proxy.engine(), host);
        store.data_mut().allowance.0 = REQUEST_MEMORY;
        store.limiter(|host| &mut host.allowance);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|_| {
            Ok(UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now())))
        });

        let request = store.data_mut().http().new_incoming_request(Scheme::Http, request)?;
        let outparam = store.data_mut().http().new_response_outparam(outparam)?;
        let instance = self.proxy.instantiate_async(&mut store).await?;
        instance.wasi_http_incoming_handler().call_handle(&mut store, request, outparam).await
    }
}

fn bare(status: StatusCode) -> Response<WasiBody> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
