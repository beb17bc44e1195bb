//! The limits that keep clients and guests from exhausting an HTTP server.

use std::time::Duration;

/// The most requests that run at the same time, each in an instance. Further requests wait.
pub(super) const MAX_CONCURRENT_REQUESTS: u32 = 128;
/// The most instances that are kept for a later request, if instances are reused.
pub(super) const MAX_IDLE_INSTANCES: u32 = 32;
/// The most bytes that the memories and tables of one instance may use.
pub(super) const MAX_INSTANCE_MEMORY: usize = 256 << 20;
/// The most connections that are open at the same time. Further ones wait in the listen backlog.
pub(super) const MAX_CONNECTIONS: usize = 512;
/// How long a request may take, from its headers to the end of its response.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an HTTP/1.1 client may take to send the headers of its next request.
pub(super) const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// A connection is closed if no request begins on it for this long. This exceeds
/// [`REQUEST_TIMEOUT`], so such a connection has no request in progress.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
