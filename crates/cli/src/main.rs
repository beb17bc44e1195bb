//! `wasmlsm`: checks a node and a policy, installs the shim, and packs a module as an image.

mod bpf;
mod doctor;
mod explain;
mod input;
mod install;
mod manifest;
mod pack;
mod table;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use wasmlsm_policy::Diagnostics;

/// Runs WebAssembly under containerd with kernel-enforced least privilege.
#[derive(Parser)]
#[command(name = "wasmlsm", version)]
enum Command {
    /// Says whether this node can run tasks, and what to do if not
    Doctor(doctor::Args),
    /// Puts the programs in place, and adds the runtime to a configuration
    Install(install::Args),
    /// Undoes `install`
    Uninstall(install::Args),
    /// Checks a policy document, a Kubernetes manifest or annotations, and underlines each error
    Check(input::Check),
    /// Shows what each rule comes to, and which layers enforce it on this node
    Explain(explain::Args),
    /// Packs a module or a component as an OCI image archive
    Pack(pack::Args),
    /// Shows and manages the BPF LSM programs of this node
    #[command(subcommand)]
    Bpf(bpf::Command),
}

/// `Ok(false)` is a failure that has been reported.
fn run(command: Command) -> Result<bool> {
    match command {
        Command::Doctor(args) => doctor::run(&args),
        Command::Install(args) => install::install(&args).map(|()| true),
        Command::Uninstall(args) => install::uninstall(&args).map(|()| true),
        Command::Check(check) => check.run(),
        Command::Explain(args) => explain::run(&args),
        Command::Pack(args) => pack::run(&args).map(|()| true),
        Command::Bpf(command) => bpf::run(&command).map(|()| true),
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) => match error.downcast_ref::<Diagnostics>() {
            Some(errors) => {
                errors.0.iter().for_each(|error| anstream::eprintln!("{}\n", error.underlined()))
            }
            None => anstream::eprintln!("error: {error:#}"),
        },
    }
    ExitCode::FAILURE
}
