//! Turns the failure of a request into a line on stderr and a status for its client.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hyper::header::{HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use tokio::time::Instant;

use super::body::ResponseBody;
use super::exchange::{self, Failure};
use super::limits::Limits;
use crate::gate::Reporter;

/// The shortest time between two lines about overload.
const OVERLOAD_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct FailureLog {
    limits: Limits,
    next_overload_line: Mutex<Instant>,
}

impl FailureLog {
    pub fn new(limits: Limits) -> Self {
        Self { limits, next_overload_line: Mutex::new(Instant::now()) }
    }

    /// Reports `failure`, and returns the response for it.
    pub fn respond(&self, reporter: &Reporter, failure: &Failure) -> Response<ResponseBody> {
        self.report(reporter, failure);
        empty_response(match failure {
            Failure::Overloaded(_) => StatusCode::SERVICE_UNAVAILABLE,
            Failure::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Failure::Guest(_) | Failure::ClientLeft => StatusCode::INTERNAL_SERVER_ERROR,
        })
    }

    pub fn report(&self, reporter: &Reporter, failure: &Failure) {
        match failure {
            Failure::ClientLeft => {}
            Failure::Guest(error) if exchange::is_error_code(error) => reporter
                .report_failed_request(&wasmtime::format_err!(
                    "the handler answered with {}",
                    wasmlsm_policy::printable(&error.to_string())
                )),
            Failure::Guest(error) => reporter.report_failed_request(error),
            Failure::TimedOut => reporter.report_failed_request(&wasmtime::format_err!(
                "it took over {:?}; raise `http-timeout` if it needs longer",
                self.limits.timeout
            )),
            Failure::Overloaded(reason) => {
                let mut next =
                    self.next_overload_line.lock().unwrap_or_else(PoisonError::into_inner);
                if Instant::now() >= *next {
                    *next = Instant::now() + OVERLOAD_LOG_INTERVAL;
                    let Limits { concurrency, connections, .. } = &self.limits;
                    reporter.warn(&format!(
                        "the server answers 503, because {reason} (http-concurrency={concurrency}, \
                         http-connections={connections})"
                    ));
                }
            }
        }
    }
}

pub(super) fn empty_response(status: StatusCode) -> Response<ResponseBody> {
    let mut response = Response::default();
    *response.status_mut() = status;
    if status == StatusCode::SERVICE_UNAVAILABLE {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}
