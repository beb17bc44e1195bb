//! `containerd-shim-wasmlsm-v1`: runs WebAssembly for containerd, under least privilege.
//!
//! Start reading at [`lifecycle`], which has the whole order from Create to the first guest code.

mod admission;
mod bootstrap;
mod bundle;
mod bundle_lock;
mod cgroups;
mod channel;
mod code;
mod complaints;
mod container;
mod daemon;
mod equip;
mod events;
mod features;
mod helper;
mod hooks;
mod image;
mod inside;
mod join;
mod lifecycle;
mod loopback;
mod names;
mod node_directories;
mod process;
mod reaper;
mod recording;
mod review;
mod rootfs;
mod service;
mod socket;
mod spec_fixups;
mod stdio;
mod task;
mod teardown;
mod ttrpc_call;
mod userns;
mod worker;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use containerd_shim::protos::protobuf::Message;
use wasmlsm_guest::compiler;

const RUNTIME: &str = "io.containerd.wasmlsm.v1";
const NAME: &str = env!("CARGO_PKG_NAME");
const VERSION: &str = env!("CARGO_PKG_VERSION");

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn usage() -> String {
    format!("{NAME} is started by containerd: use `ctr run --runtime {RUNTIME} …`")
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let flags = match containerd_shim::parse(&arguments) {
        Ok(flags) => flags,
        Err(error) => bail!("{error}\n{}", usage()),
    };
    if flags.version {
        println!("{NAME} {VERSION} (Wasmtime {})", wasmlsm_engine::WASMTIME_VERSION);
    } else if flags.info {
        std::io::stdout().write_all(&features::runtime_info()?.write_to_bytes()?)?;
    } else if flags.action == compiler::ACTION {
        compiler::main()?;
    } else if flags.action == "start" {
        daemon::start(&flags)?;
    } else if flags.namespace.is_empty() {
        bail!(usage());
    } else {
        daemon::run(&flags)?;
    }
    Ok(())
}
