//! The audit crate, through its public functions.

mod learning;
mod logs;
mod messages;

use wasmlsm_audit::{Event, Layer, Op, Verdict};

/// What a gate says in audit mode of `op` on `path`, which takes the file rules `needs`.
fn event(op: Op, path: &str, needs: &str) -> Event {
    let needs = Some(format!("fs-allow={needs}"));
    let (path, verdict, layer) = (Some(path.into()), Some(Verdict::WouldDeny), Some(Layer::Gate));
    Event { path, verdict, layer, allow: needs.clone(), needs, ..Event::of(op) }
}

fn read(path: &str) -> Event {
    event(Op::Read, path, &format!("{path}:R"))
}
