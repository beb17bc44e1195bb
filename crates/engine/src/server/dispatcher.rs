//! Decides what happens to each request: the server answers it, refuses it, or admits it and stops
//! its guest when the time is up or the client has left.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::HOST;
use hyper::{Request, Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};
use wasmtime_wasi_http::WasiBody;

use super::body::{ResponseBody, fixed_response};
use super::connection_table::ActiveRequest;
use super::exchange::{Exchange, Failure};
use super::failure_log::{FailureLog, empty_response};
use super::handler::Handler;
use super::limits::{self, Limits, MAX_BLOCKED_INSTANCES};
use super::run::Run;
use super::threads::GuestThreads;
use crate::application::Route;
use crate::gate::Reporter;
use crate::wasi::LocalServer;

/// How long a request waits for another to end. The queue absorbs a burst, but not an overload.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_QUEUED_REQUESTS: usize = 1024;
/// A guest that has not stopped this long after it was told to is blocked in a system call.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// The instance for the `startup` rules gets this long, however short `http-timeout` is.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a request comes from.
pub(super) enum Source {
    Client(ActiveRequest),
    /// Another component of the application, through `depth` nested calls.
    Call {
        depth: u32,
    },
}

pub(super) struct Dispatcher {
    /// One handler for each component.
    handlers: Vec<Arc<Handler>>,
    /// Present in an application. Without it, the only handler gets every request.
    local: Option<LocalServer>,
    limits: Limits,
    reporter: Reporter,
    failures: FailureLog,
    threads: Arc<GuestThreads>,
    /// Has one permit for each request of a client that may run at the same time.
    slots: Arc<Semaphore>,
    /// The same for the calls between components.
    call_slots: Arc<Semaphore>,
    queue: Semaphore,
    blocked_instances: Semaphore,
    /// Whether the server is draining. It has drained when no receiver is left.
    pub draining: watch::Sender<bool>,
}

impl Dispatcher {
    pub fn new(
        handlers: Vec<Arc<Handler>>,
        local: Option<LocalServer>,
        limits: Limits,
        reporter: Reporter,
    ) -> Arc<Self> {
        Arc::new(Self {
            handlers,
            local,
            failures: FailureLog::new(limits.clone()),
            threads: GuestThreads::start(),
            slots: Arc::new(Semaphore::new(limits.concurrency as usize)),
            call_slots: Arc::new(Semaphore::new(
                limits::concurrent_calls(limits.concurrency) as usize
            )),
            queue: Semaphore::new(MAX_QUEUED_REQUESTS),
            blocked_instances: Semaphore::new(MAX_BLOCKED_INSTANCES as usize),
            draining: watch::Sender::new(false),
            limits,
            reporter,
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    /// Whether the server may be asked for its health.
    pub fn has_health_check(&self) -> bool {
        self.limits.health.is_some() || self.local.is_some()
    }

    /// If the policy has startup rules, creates the first instance of each component now. Their
    /// constructors then run before the first request taints the task.
    pub async fn instantiate_for_startup(&self) -> std::io::Result<()> {
        for handler in self.handlers.iter().filter(|handler| handler.guest.gate.has_startup_rules())
        {
            let ahead = handler.clone();
            let mut run =
                Run::start(&self.threads, async move { ahead.instantiate_ahead().await })?;
            let report = |failure| self.failures.report(handler.reporter(), &failure);
            match timeout(self.limits.timeout.max(STARTUP_TIMEOUT), run.wait()).await {
                Ok(result) => result.unwrap_or_else(|error| report(error.into())),
                Err(elapsed) => report(Failure::Guest(elapsed.into())),
            }
        }
        Ok(())
    }

    /// Answers `request`. `active` is `None` if its connection is beyond the limit.
    pub async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        client: SocketAddr,
        active: Option<ActiveRequest>,
    ) -> Response<ResponseBody> {
        let (mut parts, body) = request.into_parts();
        let route = match &self.local {
            _ if self.limits.health.as_deref() == Some(parts.uri.path()) => {
                Route::HealthCheck(Response::default())
            }
            Some(server) => server.router.route(&mut parts, client),
            None => Route::Component(0),
        };
        let is_draining = *self.draining.borrow();
        let has_host = parts.uri.authority().is_some()
            || parts.headers.get(HOST).is_some_and(|host| host.to_str().is_ok());
        match (route, active) {
            (Route::HealthCheck(_), _) | (_, None) if is_draining => {
                empty_response(StatusCode::SERVICE_UNAVAILABLE)
            }
            (Route::HealthCheck(response), _) | (Route::Response(response), Some(_)) => {
                fixed_response(response, &parts.method)
            }
            (_, None) => self.failures.respond(
                &self.reporter,
                &Failure::Overloaded("it has too many connections; raise `http-connections`"),
            ),
            (Route::Component(_), _) if !has_host => empty_response(StatusCode::BAD_REQUEST),
            (Route::Component(index), Some(active)) => {
                let request = Request::from_parts(parts, body.map_err(Into::into).boxed_unsync());
                self.admit(index, request, Source::Client(active)).await
            }
        }
    }

    /// Has the component at `index` answer `request`, if a slot becomes free in time.
    pub async fn admit(
        self: Arc<Self>,
        index: usize,
        request: Request<WasiBody>,
        source: Source,
    ) -> Response<ResponseBody> {
        let Some(handler) = self.handlers.get(index).cloned() else {
            return empty_response(StatusCode::NOT_FOUND);
        };
        let (slots, overload) = match source {
            Source::Client(_) => (
                &self.slots,
                "it runs as many requests as it may; raise `http-concurrency`, or the task's memory limit, from which the default comes",
            ),
            Source::Call { .. } => (
                &self.call_slots,
                "it runs as many calls between components as it may; raise `http-concurrency`",
            ),
        };
        // The request waits here and not in the spawned task, so that it is dropped if its client
        // disconnects. It must have at least half of its time left when it starts.
        let deadline = Instant::now() + self.limits.timeout;
        let Some(slot) = self.wait_for_slot(slots).await else {
            return self.failures.respond(&self.reporter, &Failure::Overloaded(overload));
        };
        let (reply, response) = oneshot::channel();
        let delays_exit = self.draining.subscribe();
        // The guest goes on after it has set the response, so a task of its own follows it.
        tokio::spawn(async move {
            let run = self.supervise(&handler, request, source, reply, deadline).await;
            self.stop(&handler, run, slot, delays_exit).await;
        });
        response.await.unwrap_or_else(|_| empty_response(StatusCode::INTERNAL_SERVER_ERROR))
    }

    async fn wait_for_slot(&self, slots: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
        // Clients that fill the queue must not keep out the calls of requests that are running.
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            return Some(slot);
        }
        let _queued = self.queue.try_acquire().ok()?;
        let limit = QUEUE_TIMEOUT.min(self.limits.timeout / 2);
        timeout(limit, slots.clone().acquire_owned()).await.ok()?.ok()
    }

    /// Runs the request until it ends, fails or reaches `deadline`. Returns its guest, which may
    /// still be running.
    async fn supervise(
        &self,
        handler: &Arc<Handler>,
        request: Request<WasiBody>,
        source: Source,
        reply: oneshot::Sender<Response<ResponseBody>>,
        deadline: Instant,
    ) -> Option<Run> {
        let (active, depth) = match source {
            Source::Client(active) => (Some(active), 0),
            Source::Call { depth } => (None, depth),
        };
        let mut exchange = Exchange {
            handler,
            threads: &self.threads,
            local: self.local.clone().map(|server| LocalServer { depth, ..server }),
            reply: Some(reply),
            run: None,
            is_trial: Arc::default(),
        };
        let report = |failure: &Failure| self.failures.report(handler.reporter(), failure);
        let completed = exchange.complete(request, active, report);
        let result = timeout_at(deadline, completed).await.unwrap_or(Err(Failure::TimedOut));
        if let Err(failure) = &result {
            exchange.count_against_reuse(failure);
        }
        let Exchange { reply, mut run, .. } = exchange;
        if let Err(failure) = result {
            let may_go_on = match failure {
                // A guest may go on after it has answered with an error, as after any other answer.
                Failure::Guest(_) => true,
                // A caller that needs only the status drops the body, which no socket buffers.
                Failure::ClientLeft => depth > 0 && reply.is_none(),
                Failure::TimedOut | Failure::Overloaded(_) => false,
            };
            let response = self.failures.respond(handler.reporter(), &failure);
            if let Some(reply) = reply {
                let _ = reply.send(response);
            }
            if let Some(run) = run.as_mut().filter(|_| may_go_on)
                && let Ok(Err(error)) = timeout_at(deadline, run.wait()).await
                && matches!(failure, Failure::ClientLeft)
            {
                report(&error.into());
            }
        }
        run
    }

    /// Stops a request's guest and then frees its slot. A guest that is blocked in a system call
    /// cannot be stopped, so it gives up its slot first, unless too many others have done so.
    async fn stop(
        &self,
        handler: &Handler,
        run: Option<Run>,
        slot: OwnedSemaphorePermit,
        delays_exit: watch::Receiver<bool>,
    ) {
        let Some(mut run) = run else { return };
        run.cancel();
        if timeout(STOP_TIMEOUT, run.wait()).await.is_ok() {
            return;
        }
        drop(delays_exit);
        handler.reporter().report_failed_request(&wasmtime::format_err!(
            "it is blocked in a system call; look for a stalled mount, or an output that nobody reads"
        ));
        let _blocked = tokio::select! {
            _ = run.wait() => return,
            permit = self.blocked_instances.acquire() => permit,
        };
        drop(slot);
        let _ = run.wait().await;
    }
}
