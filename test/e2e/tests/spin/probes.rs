//! Applications whose components are the probe. `PATH?do=OPERATION` asks the one at that route for
//! an operation.

use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{Task, paths};

/// The probe as a handler of WASI 0.2 and of WASI 0.3.
pub const HANDLERS: [&str; 2] = ["server.wasm", "p3-server.wasm"];
/// The port on which an application listens by default.
pub const PORT: u16 = 80;

/// A component whose environment has its `name` as `NAME`.
pub fn probe(name: &str, handler: &str) -> SpinComponent {
    SpinComponent::new(name, &paths::guests().join(handler)).env("NAME", name)
}

pub fn task_of(application: SpinApp) -> Task {
    application.build().task()
}
