//! Decides what happens to each request: the server answers it, refuses it, or admits it and stops
//! its guest when the time is up or the client has left.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{HOST, HeaderValue, RETRY_AFTER};
use hyper::{Request, Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};
use wasmtime_wasi_http::WasiBody;

use super::body::ResponseBody;
use super::connection_table::ActiveRequest;
use super::exchange::{self, Exchange, Failure};
use super::handler::Handler;
use super::limits::{Limits, MAX_BLOCKED_INSTANCES};
use super::run::Run;
use super::threads::RequestThreads;
use crate::gate::Reporter;

/// How long a request waits for another to end. The queue absorbs a burst, but not an overload.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_QUEUED_REQUESTS: usize = 1024;
/// A guest that has not stopped this long after it was told to is blocked in a system call.
pub(super) const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// The instance for the `startup` rules gets this long, however short `http-timeout` is.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);
/// The shortest time between two lines about overload.
const OVERLOAD_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Dispatcher {
    handler: Arc<Handler>,
    threads: Arc<RequestThreads<wasmtime::Result<()>>>,
    /// Has one permit for each request that may run at the same time.
    slots: Arc<Semaphore>,
    queue: Semaphore,
    blocked_instances: Semaphore,
    /// Whether the server is draining. It has drained when no receiver is left.
    pub draining: watch::Sender<bool>,
    next_overload_line: Mutex<Instant>,
}

impl Dispatcher {
    pub fn new(handler: Handler) -> Arc<Self> {
        Arc::new(Self {
            slots: Arc::new(Semaphore::new(handler.limits.concurrency as usize)),
            handler: Arc::new(handler),
            threads: RequestThreads::new(),
            queue: Semaphore::new(MAX_QUEUED_REQUESTS),
            blocked_instances: Semaphore::new(MAX_BLOCKED_INSTANCES as usize),
            draining: watch::Sender::new(false),
            next_overload_line: Mutex::new(Instant::now()),
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.handler.limits
    }

    pub fn reporter(&self) -> &Reporter {
        self.handler.guest.gate.reporter()
    }

    /// If the policy has startup rules, creates the first instance now. Its constructors then run
    /// before the first request taints the task.
    pub async fn instantiate_for_startup(&self) -> std::io::Result<()> {
        if self.handler.guest.gate.has_startup_rules() {
            let handler = self.handler.clone();
            let mut run =
                Run::start(&self.threads, async move { handler.instantiate_ahead().await })?;
            match timeout(self.limits().timeout.max(STARTUP_TIMEOUT), run.wait()).await {
                Ok(result) => result.unwrap_or_else(|error| self.report(&error.into())),
                Err(elapsed) => self.report(&Failure::Guest(elapsed.into())),
            }
        }
        Ok(())
    }

    /// Answers `request`. `active` is `None` if its connection is beyond the limit.
    pub async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        active: Option<ActiveRequest>,
    ) -> Response<ResponseBody> {
        let (limits, is_draining) = (self.limits(), *self.draining.borrow());
        if limits.health.as_deref() == Some(request.uri().path()) {
            let status = if is_draining { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
            return empty_response(status);
        }
        let Some(active) = active else {
            if is_draining {
                return empty_response(StatusCode::SERVICE_UNAVAILABLE);
            }
            return self.fail(&Failure::Overloaded(
                "it has too many connections; raise `http-connections`",
            ));
        };
        if request.uri().authority().is_none()
            && request.headers().get(HOST).is_none_or(|host| host.to_str().is_err())
        {
            return empty_response(StatusCode::BAD_REQUEST);
        }
        // The request waits here and not in the spawned task, so that it is dropped if its client
        // disconnects. It must have at least half of its time left when it starts.
        let deadline = Instant::now() + limits.timeout;
        let Some(slot) = self.wait_for_slot(QUEUE_TIMEOUT.min(limits.timeout / 2)).await else {
            return self.fail(&Failure::Overloaded(
                "it runs as many requests as it may; raise `http-concurrency`, or the task's memory limit, from which the default comes",
            ));
        };
        let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
        let (reply, response) = oneshot::channel();
        let delays_exit = self.draining.subscribe();
        // The guest goes on after it has set the response, so a task of its own follows it.
        tokio::spawn(async move {
            let run = self.supervise(request, active, reply, deadline).await;
            self.stop(run, slot, delays_exit).await;
        });
        response.await.unwrap_or_else(|_| empty_response(StatusCode::INTERNAL_SERVER_ERROR))
    }

    async fn wait_for_slot(&self, limit: Duration) -> Option<OwnedSemaphorePermit> {
        let _queued = self.queue.try_acquire().ok()?;
        timeout(limit, self.slots.clone().acquire_owned()).await.ok()?.ok()
    }

    /// Runs the request until it ends, fails or reaches `deadline`. Returns its guest, which may
    /// still be running.
    async fn supervise(
        &self,
        request: Request<WasiBody>,
        active: ActiveRequest,
        reply: oneshot::Sender<Response<ResponseBody>>,
        deadline: Instant,
    ) -> Option<Run> {
        let (handler, threads) = (&self.handler, &self.threads);
        let mut exchange =
            Exchange { handler, threads, reply: Some(reply), run: None, is_trial: Arc::default() };
        let completed = exchange.complete(request, active, |failure| self.report(failure));
        let result = timeout_at(deadline, completed).await.unwrap_or(Err(Failure::TimedOut));
        if let Err(failure) = &result {
            exchange.count_against_reuse(failure);
        }
        let Exchange { reply, mut run, .. } = exchange;
        if let Err(failure) = result {
            let response = self.fail(&failure);
            if let Some(reply) = reply {
                let _ = reply.send(response);
            }
            // A guest may go on after it has answered with an error, as after any other answer.
            if let (Failure::Guest(_), Some(run)) = (failure, &mut run) {
                let _ = timeout_at(deadline, run.wait()).await;
            }
        }
        run
    }

    /// Stops a request's guest and then frees its slot. A guest that is blocked in a system call
    /// cannot be stopped, so it gives up its slot first, unless too many others have done so.
    async fn stop(
        &self,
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
        self.reporter().report_failed_request(&wasmtime::format_err!(
            "it is blocked in a system call; look for a stalled mount, or an output that nobody reads"
        ));
        let _blocked = tokio::select! {
            _ = run.wait() => return,
            permit = self.blocked_instances.acquire() => permit,
        };
        drop(slot);
        let _ = run.wait().await;
    }

    /// Reports `failure`, and returns the response for it.
    fn fail(&self, failure: &Failure) -> Response<ResponseBody> {
        self.report(failure);
        empty_response(match failure {
            Failure::Overloaded(_) => StatusCode::SERVICE_UNAVAILABLE,
            Failure::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Failure::Guest(_) | Failure::ClientLeft => StatusCode::INTERNAL_SERVER_ERROR,
        })
    }

    fn report(&self, failure: &Failure) {
        match failure {
            Failure::ClientLeft => {}
            Failure::Guest(error) if exchange::is_error_code(error) => {
                self.reporter().report_failed_request(&wasmtime::format_err!(
                    "the handler answered with {}",
                    wasmlsm_policy::printable(&error.to_string())
                ))
            }
            Failure::Guest(error) => self.reporter().report_failed_request(error),
            Failure::TimedOut => self.reporter().report_failed_request(&wasmtime::format_err!(
                "it took over {:?}; raise `http-timeout` if it needs longer",
                self.limits().timeout
            )),
            Failure::Overloaded(reason) => {
                let mut next =
                    self.next_overload_line.lock().unwrap_or_else(PoisonError::into_inner);
                if Instant::now() >= *next {
                    *next = Instant::now() + OVERLOAD_LOG_INTERVAL;
                    let Limits { concurrency, connections, .. } = self.limits();
                    self.reporter().warn(&format!(
                        "the server answers 503, because {reason} (http-concurrency={concurrency}, \
                         http-connections={connections})"
                    ));
                }
            }
        }
    }
}

fn empty_response(status: StatusCode) -> Response<ResponseBody> {
    let mut response = Response::default();
    *response.status_mut() = status;
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
