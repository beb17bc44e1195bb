//! `wasmlsm`: the shim's companion command.

#[macro_use]
mod out;

mod audit;
mod bpf;
mod cache;
mod code;
mod convert;
mod doctor;
mod edit;
mod explain;
mod input;
mod install;
mod learn;
mod manifest;
mod manual;
mod pack;
mod pick;
mod places;
mod review;
mod run;
mod table;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use wasmlsm_guest::compiler;
use wasmlsm_policy::{Diagnostic, Diagnostics};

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
    /// Packs a module or a component as an OCI image archive
    Pack(pack::Args),
    /// Runs a module or a component here, with no containerd and no root
    Run(Box<run::Args>),
    /// Checks a policy document, a Kubernetes manifest or annotations, and underlines each error
    Check(input::Check),
    /// Shows what each rule comes to, and which layers enforce it on this node
    Explain(explain::Args),
    /// Writes the least policy under which recorded runs would have had no denial
    Learn(learn::Args),
    /// Edits and compares policy documents
    #[command(subcommand)]
    Policy(edit::Command),
    /// Turns another tool's policy into a document
    Convert(convert::Args),
    /// Shows the audit records of a task, or of all
    Audit(audit::Args),
    /// Records all that a running task does for a while, without loosening it
    Trace(audit::Trace),
    /// Writes denial counts in Prometheus's text format
    Metrics(audit::Metrics),
    /// Lists the changes that are held for review, by task
    Reviews(review::List),
    /// Shows what a task has changed, which is held for review
    Diff(review::Diff),
    /// Applies all or some of those changes to the original
    Commit(review::Commit),
    /// Drops those changes
    Discard(review::Discard),
    /// Shows and manages the compiled code
    Cache(cache::Args),
    /// Shows and manages the BPF LSM programs of this node
    #[command(subcommand)]
    Bpf(bpf::Command),
    /// Writes the completion script for a shell
    Completions(manual::Completions),
    /// Writes the man pages
    Man(manual::Man),
}

/// `Ok(false)` is a failure that has been reported.
fn run(command: Command) -> Result<bool> {
    match command {
        Command::Doctor(args) => return doctor::run(&args),
        Command::Check(check) => return check.run(),
        Command::Explain(args) => return explain::run(&args),
        Command::Policy(command) => return edit::run(&command),
        Command::Convert(args) => return convert::run(&args),
        Command::Commit(commit) => return commit.run(),
        Command::Run(args) => std::process::exit(run::run(&args)?),
        Command::Install(args) => install::install(&args),
        Command::Uninstall(args) => install::uninstall(&args),
        Command::Pack(args) => pack::run(&args),
        Command::Learn(args) => learn::run(&args),
        Command::Audit(args) => audit::run(&args),
        Command::Trace(trace) => trace.run(),
        Command::Metrics(metrics) => metrics.run(),
        Command::Reviews(list) => list.run(),
        Command::Diff(diff) => diff.run(),
        Command::Discard(discard) => discard.run(),
        Command::Cache(args) => cache::run(&args),
        Command::Bpf(command) => bpf::run(&command),
        Command::Completions(completions) => completions.run(),
        Command::Man(man) => man.run(),
    }
    .map(|()| true)
}

fn underline(errors: &[Diagnostic]) {
    for error in errors.iter().take(Diagnostics::MOST) {
        anstream::eprintln!("{}\n", error.underlined());
    }
    if errors.len() >= Diagnostics::MOST {
        anstream::eprintln!("Only the first {} errors are shown.", Diagnostics::MOST);
    }
}

fn report(error: &anyhow::Error) {
    match error.downcast_ref::<Diagnostics>() {
        Some(Diagnostics(errors)) => underline(errors),
        None => anstream::eprintln!("error: {error:#}"),
    }
}

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let outcome = match (words.next(), words.next()) {
        (Some(name), Some(action)) if name == code::COMPILER && action == compiler::ACTION => {
            Ok(compiler::main().inspect_err(|error| eprintln!("{error:#}")).is_ok())
        }
        _ => run(Command::parse()),
    };
    let is_unheard = |error: &anyhow::Error| {
        error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|own| own.kind() == std::io::ErrorKind::BrokenPipe)
    };
    match outcome {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) if is_unheard(&error) => return ExitCode::SUCCESS,
        Err(error) => report(&error),
    }
    ExitCode::FAILURE
}
