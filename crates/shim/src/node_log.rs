//! Copies a Wasm guest's denials to containerd's log. A guest that has escaped can write here too.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use wasmlsm_policy::printable;

const LONGEST_LINE: u64 = 16 << 10;
/// This many lines may come at once, and then one for each `PACE`.
const BURST: u32 = 200;
const PACE: Duration = Duration::from_millis(250);

/// A pipe for the task `id`. What does not fit in it is lost, so the task never waits.
pub fn open(id: &str) -> io::Result<OwnedFd> {
    let (reader, writer) = io::pipe()?;
    rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK)?;
    let id = id.to_owned();
    std::thread::Builder::new().spawn(move || copy(&id, BufReader::new(reader)))?;
    Ok(writer.into())
}

fn copy(id: &str, mut lines: impl BufRead) {
    let mut paid_at = Instant::now();
    let mut line = Vec::new();
    while lines
        .by_ref()
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)
        .is_ok_and(|length| length > 0)
    {
        log::warn!("task {id}: {}", printable(String::from_utf8_lossy(&line).trim_end()));
        line.clear();
        let now = Instant::now();
        paid_at = paid_at.max(now) + PACE;
        std::thread::sleep(paid_at.saturating_duration_since(now + PACE * BURST));
    }
}
