//! Starts a container that has been built.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use libcontainer::container::Container;
use libcontainer::notify_socket::NOTIFY_FILE;
use serde::{Deserialize, Serialize};

use super::libcontainer_call;
use crate::oci::bundle::Bundle;
use crate::worker::Job;

/// The job that lets init run its workload, and then runs the `poststart` hooks.
#[derive(Serialize, Deserialize)]
pub struct StartContainer(pub Bundle);

impl StartContainer {
    fn state_directory(&self) -> PathBuf {
        libcontainer_call::state_root(&self.0).join(&self.0.id)
    }

    /// Starts the container. A worker is needed only to wait for hooks: init itself continues as
    /// soon as anybody connects to libcontainer's notify socket.
    pub fn run(self) -> Result<()> {
        if self.0.hooks().poststart().iter().flatten().next().is_some() {
            let bundle = self.0.clone();
            return self.run_before_teardown(&bundle);
        }
        // The full path may be too long for a socket address.
        let connect = |state: File| {
            UnixStream::connect(format!("/proc/self/fd/{}/{NOTIFY_FILE}", state.as_raw_fd()))
        };
        let connected = File::open(self.state_directory()).and_then(connect);
        connected.map(drop).context("cannot start the container")
    }
}

impl Job for StartContainer {
    type Output = ();
    const DIES_WITH_SERVER: bool = true;

    fn execute(self) -> Result<()> {
        libcontainer_call::enter_bundle(&self.0)?;
        libcontainer_call::with_causes(|| Container::load(self.state_directory())?.start())
            .context("cannot start the container")
    }
}
