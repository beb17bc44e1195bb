//! Runs one request in an instance of a WASI 0.2 or 0.3 handler, on the request's own thread.
//!
//! Wasmtime's `handler` module instantiates and calls both versions, through [`ProxyPre`] and
//! [`Prepared`]. Its `ProxyHandler`, which would also choose the instance, is not used:
//!
//! - It runs instances as tasks on the runtime that calls it, so a guest that blocks in a system
//!   call stops other requests and the health check.
//! - It does not notice that a client has left, and has no way to stop one request.
//! - It cannot create an instance ahead of the first request, which `startup` rules need.
//! - It would reuse an instance that has left a WASI 0.2 body unfinished.

use std::any::Any;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hyper::header::HOST;
use hyper::{Request, Response, Uri};
use tokio::sync::oneshot;
use wasmtime::{AsContextMut, Store};
use wasmtime_wasi_http::handler::{Prepared, Proxy, ProxyPre};
use wasmtime_wasi_http::p2::body::HostOutgoingBody;
use wasmtime_wasi_http::p2::types::HostResponseOutparam;
use wasmtime_wasi_http::{WasiBody, WasiHttpView};

use super::limits::Limits;
use super::memory::{MemoryCharge, MemoryLimiter, SharedMemory};
use super::reuse::{self, Attempt, Idle, Reuse};
use super::time_slices::TimeSlices;
use crate::context::GuestContext;
use crate::wasi::{AbortingStore, ComponentHost, InstanceConfig};

/// One attempt at a request.
pub(super) struct Call {
    pub request: Request<WasiBody>,
    pub attempt: Attempt,
    /// Receives the response as soon as the guest has set its status and headers.
    pub response: futures_channel::oneshot::Sender<wasmtime::Result<Response<WasiBody>>>,
    /// The sender is dropped when the server needs no more of the response's body.
    pub body_sent: oneshot::Receiver<()>,
    /// The handler sets this if it gives the request to a used instance while reuse is on trial.
    pub is_trial: Arc<AtomicBool>,
}

pub(super) struct Handler {
    proxy: ProxyPre<ComponentHost>,
    pub guest: Arc<GuestContext>,
    pub limits: Limits,
    config: InstanceConfig,
    time_slices: Arc<TimeSlices>,
    pub memory: Arc<SharedMemory>,
    reuse: Arc<Reuse<Instance>>,
}

struct Instance {
    store: AbortingStore,
    proxy: Proxy,
    /// This comes after the store, so that the memory counts until it has been unmapped.
    _charge: Arc<MemoryCharge>,
}

impl Handler {
    pub fn new(
        proxy: ProxyPre<ComponentHost>,
        guest: Arc<GuestContext>,
        config: InstanceConfig,
        limits: Limits,
        max_requests: Option<NonZeroU32>,
    ) -> Self {
        let max_requests = max_requests.map_or(1, NonZeroU32::get);
        let is_doubtful = max_requests > 1 && reuse::has_fetch_event(component(&proxy));
        let reuse = Arc::new(Reuse::<Instance>::new(max_requests, is_doubtful));
        let idle_instances = Arc::downgrade(&reuse);
        let memory = SharedMemory::new(limits.total_memory, limits.response_reserve, move || {
            let oldest = idle_instances.upgrade().and_then(|reuse| reuse.take_oldest());
            // This runs on a guest's stack, which has no room to tear down another store.
            oldest.is_some_and(|idle| {
                std::thread::Builder::new()
                    .spawn(|| drop(idle))
                    .is_ok_and(|thread| thread.join().is_ok())
            })
        });
        let time_slices = TimeSlices::start(component(&proxy).engine().clone());
        Self { proxy, guest, limits, config, time_slices, memory, reuse }
    }

    /// Creates the instance that the first request will get.
    pub async fn instantiate_ahead(&self) -> wasmtime::Result<()> {
        self.reuse.put(Idle { instance: self.instantiate().await?, served: 0 });
        Ok(())
    }

    pub fn is_reuse_on_trial(&self) -> bool {
        self.reuse.is_on_trial()
    }

    /// Records that a used instance has failed a trial, and says so if that ends reuse.
    pub fn record_failed_trial(&self, new_instance_succeeded: bool) {
        if self.reuse.record_failure(new_instance_succeeded) {
            self.guest.gate.reporter().warn(
                "an instance of this component fails its second request, so each request now gets \
                 a new instance; remove `http-reuse`",
            );
        }
    }

    /// Runs `call` until the guest has finished. Dropping the future drops the instance, which
    /// aborts the bodies that the guest has not finished.
    pub async fn run(&self, call: Call) -> wasmtime::Result<()> {
        let Call { mut request, attempt, response, mut body_sent, is_trial } = call;
        self.guest.gate.taint_by_request();
        let mut idle = match self.reuse.take(attempt) {
            Some((idle, is_on_trial)) => {
                is_trial.store(is_on_trial, Ordering::Release);
                idle
            }
            None => Idle { instance: self.instantiate().await?, served: 0 },
        };
        let Instance { store: AbortingStore(store), proxy, .. } = &mut idle.instance;
        let (proxy, is_p3) = (&*proxy, matches!(proxy, Proxy::P3(_)));
        if is_p3 {
            make_uri_absolute(&mut request);
        }
        let _running = self.time_slices.apply_to(store);
        let sent = &mut body_sent;
        let handled = store.run_concurrent(async move |accessor| {
            let prepared = accessor.with(|mut store| {
                Prepared::new(store.as_context_mut(), proxy, request, ComponentHost::http, response)
            })?;
            prepared.run(accessor, std::future::pending()).await?;
            // A WASI 0.3 handler returns its response first, and writes the body afterwards. The
            // store must also keep running if the body is a stream that the host fills.
            if is_p3 {
                let _ = sent.await;
                std::future::poll_fn(|context| accessor.poll_no_interesting_tasks(context)).await;
            }
            wasmtime::Result::<()>::Ok(())
        });
        handled.await??;

        // A client would wait forever for a response or body that an idle instance has left
        // unfinished. Returning an error drops the instance, which aborts them.
        let is_unfinished = |resource: &mut (dyn Any + Send)| {
            resource.is::<HostResponseOutparam>() || resource.is::<HostOutgoingBody>()
        };
        wasmtime::ensure!(
            !store.data_mut().table.iter_mut().any(is_unfinished),
            "the handler returned before it had set its response and finished every body"
        );
        // The buffered part of the response counts as this instance's memory until it has been sent.
        if !is_p3 && self.limits.is_memory_limited {
            let _ = body_sent.await;
        }
        idle.served += 1;
        self.reuse.put(idle);
        Ok(())
    }

    async fn instantiate(&self) -> wasmtime::Result<Instance> {
        let charge = MemoryCharge::new(&self.memory, self.limits.stack)?;
        let mut host =
            ComponentHost::new(&self.guest, &self.config).map_err(wasmtime::Error::from_anyhow)?;
        let limit = self.limits.instance_memory;
        host.limiter = Box::new(MemoryLimiter { charge: charge.clone(), limit, used: 0 });
        let mut store = AbortingStore(Store::new(component(&self.proxy).engine(), host));
        store.0.limiter(|host| &mut *host.limiter);
        let _running = self.time_slices.apply_to(&mut store.0);
        let proxy = self.proxy.instantiate_async(&mut store.0).await?;
        Ok(Instance { store, proxy, _charge: charge })
    }
}

fn component(proxy: &ProxyPre<ComponentHost>) -> &wasmtime::component::Component {
    match proxy {
        ProxyPre::P2(proxy) => proxy.instance_pre().component(),
        ProxyPre::P3(service) => service.instance_pre().component(),
    }
}

/// Gives an HTTP/1 request the scheme and the authority that an HTTP/2 request has. Wasmtime does
/// this only for WASI 0.2.
fn make_uri_absolute(request: &mut Request<WasiBody>) {
    let mut parts = request.uri().clone().into_parts();
    let host = request.headers().get(HOST).and_then(|host| host.as_bytes().try_into().ok());
    parts.authority = parts.authority.or(host);
    parts.scheme.get_or_insert(hyper::http::uri::Scheme::HTTP);
    if let Ok(uri) = Uri::from_parts(parts) {
        *request.uri_mut() = uri;
    }
}
