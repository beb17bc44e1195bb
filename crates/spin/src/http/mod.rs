//! Spin's HTTP trigger, as a router and an outbound filter for the engine's server.
//!
//! | Module | Job |
//! |---|---|
//! | `trigger` | Parses the settings of one trigger |
//! | `pattern` | Matches a path against one route |
//! | `routes` | Chooses who answers each request |
//! | `headers` | Sets the `spin-*` headers, and removes those that the sender has set |
//! | `local_host` | Recognises the hosts that stand for the application itself |
//! | `outbound` | Holds a component to its `allowed_outbound_hosts` |

mod headers;
mod local_host;
mod outbound;
mod pattern;
mod routes;
#[cfg(test)]
mod tests;
mod trigger;

pub use routes::Routes;
