//! Tests of the audit crate through its public interface, and the helpers that they share.

mod events;
mod hints;
mod lasting;
mod learning;
mod logs;
mod messages;
mod suggestions;

use wasmlsm_audit::{Event, Layer, Op, Verdict};

/// The event that the gate reports in audit mode for `op` on `path`, which needs the file rules
/// `needs`.
fn event(op: Op, path: &str, needs: &str) -> Event {
    let needs = Some(format!("fs-allow={needs}"));
    let (path, verdict, layer) = (Some(path.into()), Some(Verdict::WouldDeny), Some(Layer::Gate));
    Event { path, verdict, layer, allow: needs.clone(), needs, ..Event::of(op) }
}

fn read(path: &str) -> Event {
    event(Op::Read, path, &format!("{path}:R"))
}
