//! Tests through `ctr` of exec, hooks, logs, resources, HTTP and the node's configuration.

mod config;
mod exec;
mod hooks;
mod outgoing;
mod resources;
mod server;
mod streams;
