//! Runs each HTTP request in an instance that handles no other request at the same time.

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

use super::limits::{
    MAX_CONCURRENT_REQUESTS, MAX_IDLE_INSTANCES, MAX_INSTANCE_MEMORY, REQUEST_TIMEOUT,
};
use crate::context::GuestContext;
use crate::wasi::{AbortingStore, ComponentHost, InstanceConfig};

/// How long a busy guest may run before it yields its thread to other requests.
const TIME_SLICE: Duration = Duration::from_millis(10);

type Outparam = oneshot::Sender<Result<Response<WasiBody>, ErrorCode>>;

pub(crate) struct Handler {
    proxy: ProxyPre<ComponentHost>,
    guest: Arc<GuestContext>,
    config: InstanceConfig,
    /// Has one permit for each request that may run at the same time.
    request_slots: Arc<Semaphore>,
    /// The thread that advances the engine's epoch, which makes busy guests yield.
    epoch_thread: Thread,
    /// The number of requests that one instance handles before it is dropped.
    reuse: u32,
    idle_instances: Mutex<Vec<Instance>>,
}

struct Instance {
    store: AbortingStore,
    proxy: Proxy,
    served: u32,
}

impl Handler {
    pub fn new(
        proxy: ProxyPre<ComponentHost>,
        guest: Arc<GuestContext>,
        config: InstanceConfig,
        reuse: Option<NonZeroU32>,
    ) -> io::Result<Self> {
        let request_slots = Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS as usize));
        let (engine, slots) = (proxy.engine().clone(), request_slots.clone());
        // The thread is parked while no request runs, so that an idle server uses no CPU time.
        let epoch_thread = std::thread::Builder::new().spawn(move || {
            loop {
                std::thread::park();
                while slots.available_permits() < MAX_CONCURRENT_REQUESTS as usize {
                    std::thread::sleep(TIME_SLICE);
                    engine.increment_epoch();
                }
            }
        })?;
        let (epoch_thread, reuse) =
            (epoch_thread.thread().clone(), reuse.map_or(1, NonZeroU32::get));
        Ok(Self {
            proxy,
            guest,
            config,
            request_slots,
            epoch_thread,
            reuse,
            idle_instances: Mutex::default(),
        })
    }

    fn idle_instances(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.idle_instances.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If the policy has startup rules, creates the first instance now. Its constructors then run
    /// before the first request taints the task.
    pub async fn instantiate_for_startup(&self) {
        if !self.guest.gate.has_startup_rules() {
            return;
        }
        let _slot = self.request_slots.acquire().await;
        self.epoch_thread.unpark();
        match tokio::time::timeout(REQUEST_TIMEOUT, self.instantiate()).await {
            Ok(Ok(instance)) => self.idle_instances().push(instance),
            Ok(Err(error)) => self.report_failure(&error),
            Err(elapsed) => self.report_failure(&elapsed.into()),
        }
    }

    /// Prints on stderr why a request failed.
    pub fn report_failure(&self, error: &wasmtime::Error) {
        self.guest.gate.reporter().report_failed_request(error);
    }

    /// Waits until no request is running.
    pub async fn wait_until_idle(&self) {
        drop(self.request_slots.acquire_many(MAX_CONCURRENT_REQUESTS).await);
    }

    pub async fn respond(self: Arc<Self>, request: Request<Incoming>) -> Response<WasiBody> {
        if request.uri().authority().is_none()
            && request.headers().get("host").is_none_or(|host| host.to_str().is_err())
        {
            return empty_response(StatusCode::BAD_REQUEST);
        }
        // The request waits for a slot here and not in the spawned task, so that it is dropped if
        // its client disconnects.
        let deadline = tokio::time::Instant::now() + REQUEST_TIMEOUT;
        let Ok(Ok(slot)) = timeout_at(deadline, self.request_slots.clone().acquire_owned()).await
        else {
            return empty_response(StatusCode::GATEWAY_TIMEOUT);
        };
        let (outparam, response) = oneshot::channel();
        let (handler, is_head) = (self.clone(), request.method() == Method::HEAD);
        // The guest runs in a task of its own, because it goes on writing the body after it has set
        // the response.
        let task = tokio::spawn(async move {
            let _slot = slot;
            let (status, error) = match timeout_at(deadline, handler.run(request, outparam)).await {
                Ok(Ok(())) => return StatusCode::INTERNAL_SERVER_ERROR,
                Ok(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error),
                Err(_) => (
                    StatusCode::GATEWAY_TIMEOUT,
                    wasmtime::format_err!("it took over {REQUEST_TIMEOUT:?}"),
                ),
            };
            handler.report_failure(&error);
            status
        });
        match response.await {
            Ok(Ok(response)) if !is_head && lacks_announced_body(&response) => {
                self.report_failure(&wasmtime::format_err!(
                    "its response has a content-length and no body"
                ));
                empty_response(StatusCode::INTERNAL_SERVER_ERROR)
            }
            Ok(Ok(response)) => response,
            Ok(Err(_)) => empty_response(StatusCode::INTERNAL_SERVER_ERROR),
            Err(_) => empty_response(task.await.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)),
        }
    }

    async fn run(&self, request: Request<Incoming>, outparam: Outparam) -> wasmtime::Result<()> {
        self.epoch_thread.unpark();
        self.guest.gate.taint_by_request();
        let reusable = self.idle_instances().pop();
        let mut instance = match reusable {
            Some(instance) => instance,
            None => self.instantiate().await?,
        };
        let Instance { store: AbortingStore(store), proxy, served } = &mut instance;
        store.set_epoch_deadline(1);
        let request = store.data_mut().http().new_incoming_request(Scheme::Http, request)?;
        let outparam = store.data_mut().http().new_response_outparam(outparam)?;

        proxy.wasi_http_incoming_handler().call_handle(&mut *store, request, outparam).await?;
        *served += 1;
        // A client would wait forever for a response or body that an idle instance has left
        // unfinished. Returning an error drops the instance, which aborts them.
        let is_unfinished = |resource: &mut (dyn Any + Send)| {
            resource.is::<HostResponseOutparam>() || resource.is::<HostOutgoingBody>()
        };
        wasmtime::ensure!(
            !store.data_mut().table.iter_mut().any(is_unfinished),
            "the handler returned before it had set its response and finished every body"
        );
        if *served < self.reuse {
            let mut idle_instances = self.idle_instances();
            if idle_instances.len() < MAX_IDLE_INSTANCES as usize {
                idle_instances.push(instance);
            }
        }
        Ok(())
    }

    async fn instantiate(&self) -> wasmtime::Result<Instance> {
        let host =
            ComponentHost::new(&self.guest, &self.config).map_err(wasmtime::Error::from_anyhow)?;
        let mut aborting = AbortingStore(Store::new(self.proxy.engine(), host));
        let store = &mut aborting.0;
        store.data_mut().memory_budget.0 = MAX_INSTANCE_MEMORY;
        store.limiter(|host| &mut host.memory_budget);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|_| {
            Ok(UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now())))
        });
        let proxy = self.proxy.instantiate_async(store).await?;
        Ok(Instance { store: aborting, proxy, served: 0 })
    }
}

/// Whether the guest set a nonzero `content-length` but never opened the body. Over HTTP/1, hyper
/// would correct the header and send an empty response that looks complete.
fn lacks_announced_body(response: &Response<WasiBody>) -> bool {
    let mut lengths = response.headers().get_all(CONTENT_LENGTH).iter();
    response.is_end_stream()
        && !matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        && lengths.any(|length| length.as_bytes().iter().any(|digit| *digit != b'0'))
}

fn empty_response(status: StatusCode) -> Response<WasiBody> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
