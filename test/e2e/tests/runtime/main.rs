//! Tests through `ctr` of exec, hooks, logs, resources, HTTP and the node's configuration.

mod config;
mod exec;
mod hooks;
mod limits;
mod outgoing;
mod overload;
mod pooling;
mod resources;
mod server;
mod streams;
