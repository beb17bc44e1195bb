//! The description of an application: several HTTP components that one server runs.
//!
//! The engine gives each component its own environment, preopens and view of the gate. Everything
//! that depends on the application's format is behind [`Router`] and [`OutboundFilter`].

use std::net::SocketAddr;
use std::sync::Arc;

use hyper::Response;
use hyper::body::Bytes;
use hyper::http::request::Parts;
use wasmlsm_policy::Preopen;
use wasmlsm_services::Services;

pub use crate::gate::{NetworkAccess, OutboundFilter};

/// The components of a server, and the router that chooses among them.
pub struct Application {
    /// The components, in the order by which [`Route::Component`] names them.
    pub components: Vec<ComponentConfig>,
    /// Decides which component gets each request.
    pub router: Arc<dyn Router>,
}

/// What one component of an [`Application`] runs with.
pub struct ComponentConfig {
    /// The name of the component in messages and audit records.
    pub name: String,
    /// The whole environment, as `NAME=VALUE` strings.
    pub env: Vec<String>,
    /// The only directories that the component can reach. The task's rules apply to them too.
    pub preopens: Vec<Preopen>,
    /// Narrows what the task's network rules allow.
    pub outbound: Arc<dyn OutboundFilter>,
    /// The component's variables, and the stores that it may open.
    pub services: Arc<Services>,
}

/// Chooses who answers each request, and may change the request's URI and headers.
///
/// The methods run on the threads that serve the connections, so they must not block.
pub trait Router: Send + Sync {
    /// Routes a request that has come from `client` over the network.
    fn route(&self, request: &mut Parts, client: SocketAddr) -> Route;

    /// Whether a component's request to `host` is a call to the application itself. Such a call
    /// stays in the process, so it needs no rule of the task.
    fn is_local(&self, host: &str) -> bool;

    /// Routes a call that the caller's [`OutboundFilter`] has allowed.
    fn route_call(&self, request: &mut Parts) -> Route;
}

/// Who answers a request.
#[derive(Debug)]
pub enum Route {
    /// The component with this index in [`Application::components`].
    Component(usize),
    /// The server sends this response itself.
    Response(Response<Bytes>),
    /// The server sends this response even when it is overloaded, and 503 while it drains.
    HealthCheck(Response<Bytes>),
}
