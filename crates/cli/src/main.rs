//! `wasmlsm`, the command-line tool that accompanies the containerd shim.
//!
//! This file defines the subcommands and dispatches to them. The rest of the crate has three parts:
//!
//! - [`commands`] has a module for each subcommand, or for each group of related subcommands.
//! - [`run`] is `wasmlsm run`, the only subcommand that starts and confines a guest.
//! - [`support`] has the code that several subcommands share. It imports neither of the others.

#[macro_use]
mod support;

mod commands;
mod run;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use commands::{
    audit, bpf, cache, check, convert, doctor, explain, install, learn, manual, pack, policy,
    review,
};
use support::{compilation, errors};
use wasmlsm_guest::compiler;

/// Runs WebAssembly under containerd with kernel-enforced least privilege.
#[derive(Parser)]
#[command(name = "wasmlsm", version)]
enum Command {
    /// Checks whether this node can run tasks, and gives a remedy for each problem
    Doctor(doctor::Args),
    /// Installs the binaries, and adds the runtime to containerd, Docker or Kubernetes
    Install(install::Args),
    /// Undoes `install`
    Uninstall(install::Args),
    /// Packs a module or a component as an OCI image archive
    Pack(pack::Args),
    /// Runs a module or a component in a sandbox, without containerd or root
    Run(Box<run::Args>),
    /// Checks a policy document, a Kubernetes manifest, annotations, a module or an image archive
    Check(check::Args),
    /// Shows the rights that each rule grants, and which layers enforce it on this node
    Explain(explain::Args),
    /// Writes the narrowest policy that allows everything that the recorded runs did
    Learn(learn::Args),
    /// Edits and compares policy documents
    #[command(subcommand)]
    Policy(policy::Command),
    /// Converts another tool's policy to a wasmlsm policy document
    Convert(convert::Args),
    /// Shows the audit records of one task or of all tasks
    Audit(audit::records::Args),
    /// Records the operations of a running task for a while, with its policy still enforced
    Trace(audit::trace::Args),
    /// Prints denial counts in Prometheus's text format
    Metrics(audit::metrics::Args),
    /// Lists the tasks whose file changes are held for review
    Reviews(review::list::Args),
    /// Shows the file changes of a task that are held for review
    Diff(review::diff::Args),
    /// Applies all or some of a task's held changes to the original directories
    Commit(review::commit::Args),
    /// Deletes a task's held changes without applying them
    Discard(review::discard::Args),
    /// Shows and manages the cache of compiled code
    Cache(cache::Args),
    /// Shows and manages the BPF LSM programs of this node
    #[command(subcommand)]
    Bpf(bpf::Command),
    /// Prints the completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Writes the man pages
    Man(manual::ManArgs),
}

/// Runs a subcommand. `Ok(false)` means that it failed and has already printed the reason.
fn dispatch(command: Command) -> Result<bool> {
    match command {
        Command::Doctor(args) => return doctor::run(&args),
        Command::Check(args) => return args.run(),
        Command::Explain(args) => return explain::run(&args),
        Command::Policy(command) => return policy::run(&command),
        Command::Convert(args) => return convert::run(&args),
        Command::Commit(args) => return args.run(),
        Command::Run(args) => std::process::exit(run::run(&args)?),
        Command::Install(args) => install::install(&args),
        Command::Uninstall(args) => install::uninstall(&args),
        Command::Pack(args) => pack::run(&args),
        Command::Learn(args) => learn::run(&args),
        Command::Audit(args) => audit::records::run(&args),
        Command::Trace(args) => args.run(),
        Command::Metrics(args) => args.run(),
        Command::Reviews(args) => args.run(),
        Command::Diff(args) => args.run(),
        Command::Discard(args) => args.run(),
        Command::Cache(args) => cache::run(&args),
        Command::Bpf(command) => bpf::run(&command),
        Command::Completions(args) => args.run(Command::command()),
        Command::Man(args) => args.run(Command::command()),
    }
    .map(|()| true)
}

/// Returns whether `error` only means that a reader such as `head` has stopped reading our output.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let outcome = match (arguments.next(), arguments.next()) {
        // `compilation::compile` starts this executable again as the confined compiler process.
        (Some(name), Some(action))
            if name == compilation::COMPILER_ARG0 && action == compiler::ACTION =>
        {
            Ok(compiler::main().inspect_err(|error| eprintln!("{error:#}")).is_ok())
        }
        _ => dispatch(Command::parse()),
    };
    match outcome {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) if is_broken_pipe(&error) => return ExitCode::SUCCESS,
        Err(error) => errors::report(&error),
    }
    ExitCode::FAILURE
}
