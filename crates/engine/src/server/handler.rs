//! One request, in an instance that has no other meanwhile.

use std::any::Any;
use std::io;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_LENGTH;
use hyper::{Method, Request, Response, StatusCode};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout_at;
use wasmtime::{Store, UpdateDeadline};
use wasmtime_wasi_http::p2::bindings::http::types::{ErrorCode, Scheme};
use wasmtime_wasi_http::p2::bindings::{Proxy, ProxyPre};
use wasmtime_wasi_http::p2::body::HostOutgoingBody;
use wasmtime_wasi_http::p2::types::HostResponseOutparam;
use wasmtime_wasi_http::{WasiBody, WasiHttpView};

use super::{AbortingStore, IDLE_INSTANCES, REQUEST_MEMORY, REQUEST_TIME, REQUESTS};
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
    /// How many requests an instance takes.
    reuse: u32,
    waiting: Mutex<Vec<Instance>>,
}

struct Instance {
    store: AbortingStore,
    proxy: Proxy,
    served: u32,
}

impl Handler {
    pub fn new(
        proxy: ProxyPre<ComponentHost>,
        world: Arc<World>,
        arguments: Arguments,
        reuse: Option<NonZeroU32>,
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
        let (clock, reuse) = (clock.thread().clone(), reuse.map_or(1, NonZeroU32::get));
        Ok(Self { proxy, world, arguments, turns, clock, reuse, waiting: Mutex::default() })
    }

    fn waiting(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the first instance now, if its constructors are to run under `startup` rules.
    pub async fn prepare(&self) {
        if !self.world.gate.has_startup_rules() {
            return;
        }
        let _turn = self.turns.acquire().await;
        self.clock.unpark();
        match tokio::time::timeout(REQUEST_TIME, self.instantiate()).await {
            Ok(Ok(instance)) => self.waiting().push(instance),
            Ok(Err(error)) => self.report(&error),
            Err(late) => self.report(&late.into()),
        }
    }

    /// Says on stderr why a request has failed.
    pub fn report(&self, error: &wasmtime::Error) {
        self.world.gate.reporter().request_failed(error);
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
        let (handler, is_head) = (self.clone(), request.method() == Method::HEAD);
        // The guest goes on writing the body after it has set the response.
        let work = tokio::spawn(async move {
            let _turn = turn;
            let (status, error) = match timeout_at(deadline, handler.run(request, outparam)).await {
                Ok(Ok(())) => return StatusCode::INTERNAL_SERVER_ERROR,
                Ok(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error),
                Err(_) => (
                    StatusCode::GATEWAY_TIMEOUT,
                    wasmtime::format_err!("it took over {REQUEST_TIME:?}"),
                ),
            };
            handler.report(&error);
            status
        });
        match response.await {
            Ok(Ok(response)) if !is_head && lacks_announced_body(&response) => {
                self.report(&wasmtime::format_err!(
                    "its response has a content-length and no body"
                ));
                bare(StatusCode::INTERNAL_SERVER_ERROR)
            }
            Ok(Ok(response)) => response,
            Ok(Err(_)) => bare(StatusCode::INTERNAL_SERVER_ERROR),
            Err(_) => bare(work.await.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)),
        }
    }

    async fn run(&self, request: Request<Incoming>, outparam: Outparam) -> wasmtime::Result<()> {
        self.clock.unpark();
        self.world.gate.taint_by_request();
        let waiting = self.waiting().pop();
        let mut instance = match waiting {
            Some(instance) => instance,
            None => self.instantiate().await?,
        };
        let Instance { store: AbortingStore(store), proxy, served } = &mut instance;
        store.set_epoch_deadline(1);
        let request = store.data_mut().http().new_incoming_request(Scheme::Http, request)?;
        let outparam = store.data_mut().http().new_response_outparam(outparam)?;

        proxy.wasi_http_incoming_handler().call_handle(&mut *store, request, outparam).await?;
        *served += 1;
        // A client would wait for ever on what an idle instance has left unfinished, so such an
        // instance is dropped.
        let is_unfinished = |held: &mut (dyn Any + Send)| {
            held.is::<HostResponseOutparam>() || held.is::<HostOutgoingBody>()
        };
        wasmtime::ensure!(
            !store.data_mut().table.iter_mut().any(is_unfinished),
            "the handler returned before it had set its response and finished every body"
        );
        if *served < self.reuse {
            let mut waiting = self.waiting();
            if waiting.len() < IDLE_INSTANCES as usize {
                waiting.push(instance);
            }
        }
        Ok(())
    }

    async fn instantiate(&self) -> wasmtime::Result<Instance> {
        let host = ComponentHost::new(&self.world, &self.arguments)
            .map_err(wasmtime::Error::from_anyhow)?;
        let mut aborting = AbortingStore(Store::new(self.proxy.engine(), host));
        let store = &mut aborting.0;
        store.data_mut().allowance.0 = REQUEST_MEMORY;
        store.limiter(|host| &mut host.allowance);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|_| {
            Ok(UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now())))
        });
        let proxy = self.proxy.instantiate_async(store).await?;
        Ok(Instance { store: aborting, proxy, served: 0 })
    }
}

/// Whether the guest has announced some bytes and never opened the body. Over HTTP/1, hyper would
/// correct the header and send a complete, empty response.
fn lacks_announced_body(response: &Response<WasiBody>) -> bool {
    let mut lengths = response.headers().get_all(CONTENT_LENGTH).iter();
    response.is_end_stream()
        && !matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        && lengths.any(|length| length.as_bytes().iter().any(|digit| *digit != b'0'))
}

fn bare(status: StatusCode) -> Response<WasiBody> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
