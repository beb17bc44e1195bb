//! A race in libcontainer 0.6. Init and the process that forks it write to one socket, and the
//! build fails unless init's pid arrives before init's first message. On a busy node it may not.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bundle::Bundle;

/// After this, a build is left to succeed or fail.
const PATIENCE: Duration = Duration::from_secs(10);

/// Without hooks, init's first message is that it is ready, which waits for our set-up. This holds
/// the set-up back until the pid has arrived, as the pid file shows.
pub fn await_pid(bundle: &Bundle) {
    let deadline = Instant::now() + PATIENCE;
    while !bundle.pid_file().exists() && Instant::now() < deadline {
        sleep(Duration::from_millis(1));
    }
}

/// With hooks, it is the request to run them, which comes before any code of ours. libcontainer
/// then removes what it has made. No hook has run, so `build` can be repeated.
pub fn repeat_if_early(build: impl Fn() -> Result<()>) -> Result<()> {
    // The error has no type that could be matched.
    const EARLY: &str = "HookRequest, expected: IntermediateReady";
    let mut pause = Duration::from_millis(10);
    loop {
        match build() {
            Err(error) if error.to_string().contains(EARLY) && pause < PATIENCE => sleep(pause),
            outcome => return outcome,
        }
        pause *= 2;
    }
}
