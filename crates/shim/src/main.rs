//! `containerd-shim-wasmlsm-v1` runs WebAssembly for containerd under least privilege.
//!
//! This one program runs as several processes. Each directory below belongs to one process or does
//! one job, and its `mod.rs` says which process runs it and with what privilege. A directory may
//! import only from those that come later in the table.
//!
//! | Directory | Runs in | Job |
//! |---|---|---|
//! | [`start`] | The `start` action, as root | Finds or spawns the server of a pod |
//! | [`server`] | The server, as root | Serves containerd's ttrpc requests |
//! | [`delete`] | The `delete` action, as root | Cleans up after a server that has died |
//! | [`task`] | The server; the teardown also in a worker or `delete` | Creates, starts and deletes tasks |
//! | [`audit`] | The server; subscribing in a worker | Writes a task's audit log |
//! | [`code`] | The server; its clean-up also in `delete` | Finds or compiles a task's code |
//! | [`stores`] | The server; the store process in a worker, as `nobody` | Connects a guest's stores to Redis |
//! | [`spin`] | The server | Loads the Spin application of a task's image |
//! | [`dns`] | The server; each lookup in a worker, as `nobody` | Resolves host names for a guest |
//! | [`stdio`] | The server | Copies a task's streams |
//! | [`sandbox`] | Workers and the server, as root | Turns a policy into mounts, rulesets and BPF rules |
//! | [`runtime`] | Workers and the server, as root | Builds the container as runc would |
//! | [`init`] | The container, as the spec's user | Confines itself, then runs the workload |
//! | [`protocol`] | The server and init | Carries the messages between the two |
//! | [`worker`] | The server and workers | Runs a job in a single-threaded process |
//! | [`oci`], [`cgroups`], [`containerd`], [`sys`] | Several | Provide shared support |
//!
//! The compiler is one more process, whose code is in [`wasmlsm_guest::compiler`].
//!
//! Start reading at `task/lifecycle.rs`, which has every step from Create to the first instruction
//! of the workload.

mod audit;
mod cgroups;
mod code;
mod containerd;
mod delete;
mod dns;
mod init;
mod oci;
mod protocol;
mod runtime;
mod sandbox;
mod server;
mod spin;
mod start;
mod stdio;
mod stores;
mod sys;
mod task;
mod worker;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use containerd_shim::protos::protobuf::Message;
use wasmlsm_guest::compiler;

use crate::containerd::{BINARY_NAME, VERSION, features, usage};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let flags = match containerd_shim::parse(&arguments) {
        Ok(flags) => flags,
        Err(error) => bail!("{error}\n{}", usage()),
    };
    if flags.version {
        println!("{BINARY_NAME} {VERSION} (Wasmtime {})", wasmlsm_engine::WASMTIME_VERSION);
    } else if flags.info {
        std::io::stdout().write_all(&features::runtime_info()?.write_to_bytes()?)?;
    } else if flags.action == compiler::ACTION {
        compiler::main()?;
    } else if flags.action == "start" {
        start::run(&flags)?;
    } else if flags.namespace.is_empty() {
        bail!(usage());
    } else {
        server::run(&flags)?;
    }
    Ok(())
}
