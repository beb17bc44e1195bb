//! `wasmlsm convert`: translates a Dmng, BPFContain or landlockconfig policy into a wasmlsm policy.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use wasmlsm_policy::convert::{self, Converted, Tool};
use wasmlsm_policy::document::{self, Format, Style};

use crate::support::{errors, output, policy_input};

#[derive(clap::Args)]
pub struct Args {
    /// The tool that the policy was written for
    #[arg(long, value_enum)]
    from: Source,
    /// The policy file, or `-` for stdin
    file: PathBuf,
    /// The policy to convert, if the file contains several
    #[arg(long)]
    name: Option<String>,
    /// Skip rules that wasmlsm cannot express, instead of failing
    #[arg(long)]
    leave_out: bool,
    /// Print JSON with the policy, the skipped rules and the notes
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Source {
    Dmng,
    Bpfcontain,
    Landlockconfig,
}

pub fn run(Args { from, file, name, leave_out, json }: &Args) -> Result<bool> {
    let tool = match from {
        Source::Dmng => Tool::Dmng,
        Source::Bpfcontain => Tool::BpfContain,
        Source::Landlockconfig => Tool::LandlockConfig,
    };
    let Converted { policy, left_out, notes } = convert::convert(
        tool,
        &file.to_string_lossy(),
        &policy_input::read(file)?,
        Format::of(file),
        name.as_deref(),
    )?;
    if !left_out.is_empty() && !leave_out {
        errors::print_diagnostics(&left_out);
        anstream::eprintln!(
            "`--leave-out` converts the rest. A deny rule that is left out is no longer enforced."
        );
        return Ok(false);
    }
    let left_out: Vec<_> = left_out.iter().map(ToString::to_string).collect();
    if *json {
        output::print_json(
            &json!({ "policy": output::policy_to_json(&policy)?, "left_out": left_out, "notes": notes }),
        );
        return Ok(true);
    }
    left_out.iter().for_each(|rule| anstream::eprintln!("left out: {rule}"));
    notes.iter().for_each(|note| anstream::eprintln!("note: {note}"));
    out!("{}", document::write(&policy, Style::Yaml));
    Ok(true)
}
