//! Writes audit logs for tests, with the shim's own writer.

use std::path::Path;
use std::time::Instant;

use wasmlsm_audit::log::Writer;
use wasmlsm_audit::{Event, Identity, Op, Recorder, Verdict};
use wasmlsm_policy::Mode;
use wasmlsm_policy::node::Storage;

/// The container `app` of the pod `NAMESPACE/POD`, or a task outside Kubernetes for `NAMESPACE`.
pub fn task(name: &str) -> Identity {
    let (namespace, pod) = name.split_once('/').map_or((name, None), |(a, b)| (a, Some(b.into())));
    Identity {
        namespace: namespace.into(),
        pod,
        container: "app".into(),
        task: name.replace('/', "-"),
    }
}

pub fn denied(path: &str) -> Event {
    let (path, allow) = (Some(path.into()), Some(format!("fs-allow={path}:R")));
    Event { path, allow, verdict: Some(Verdict::Denied), ..Event::of(Op::Read) }
}

/// Starts the log of [`task`] `name`. The run ends when the recorder is dropped.
pub fn start_log(logs: &Path, name: &str, mode: Mode) -> Recorder {
    let start = Event { mode: Some(mode), ..Event::of(Op::Start) };
    Recorder::new(
        Writer::new(Storage { dir: logs.into(), max_size: 1 << 30 }, task(name), start),
        mode,
    )
}

pub fn log_denials(log: &mut Recorder, paths: impl IntoIterator<Item = impl AsRef<str>>) {
    paths.into_iter().for_each(|path| log.record(denied(path.as_ref())));
    log.flush_and_throttle(Instant::now());
}
