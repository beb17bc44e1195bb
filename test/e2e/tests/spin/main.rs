//! Spin applications, from their images to their responses.

mod calls;
mod commands;
mod images;
mod manifest_stores;
mod outbound;
mod probes;
mod redis;
mod redis_stores;
mod refusals;
mod routes;
mod rules;
mod sdk;
mod services;
mod whole_bodies;

use wasmlsm_e2e::paths;
use wasmlsm_e2e::spin::SpinComponent;

/// A component that runs the operation in its path, so that `/read+/a` answers with the file `/a`.
fn probe(id: &str) -> SpinComponent {
    SpinComponent::new(id, &paths::guests().join("server.wasm"))
}
