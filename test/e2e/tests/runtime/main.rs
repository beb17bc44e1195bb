//! Through `ctr`: the rest of the task API, HTTP, and the node's configuration.

mod config;
mod exec;
mod hooks;
mod outgoing;
mod resources;
mod server;
mod streams;
