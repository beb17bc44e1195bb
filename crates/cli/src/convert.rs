//! `wasmlsm convert`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use wasmlsm_policy::convert::{self, Converted, Tool};
use wasmlsm_policy::document::{self, Format, Style};

use crate::{input, learn, table};

#[derive(clap::Args)]
pub struct Args {
    /// The tool whose policy it is
    #[arg(long, value_enum)]
    from: Source,
    /// The policy; `-` for stdin
    file: PathBuf,
    /// Which policy to take, of a file with several
    #[arg(long)]
    name: Option<String>,
    /// Leave out what has no equal here, in place of failing
    #[arg(long)]
    leave_out: bool,
    /// Print JSON: the policy, with what was left out and the notes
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
        &input::read(file)?,
        Format::of(file),
        name.as_deref(),
    )?;
    if !left_out.is_empty() && !leave_out {
        crate::underline(&left_out);
        anstream::eprintln!(
            "`--leave-out` converts the rest. A deny that is left out no longer holds."
        );
        return Ok(false);
    }
    let left_out: Vec<_> = left_out.iter().map(ToString::to_string).collect();
    if *json {
        table::json(
            &json!({ "policy": learn::as_json(&policy)?, "left_out": left_out, "notes": notes }),
        );
        return Ok(true);
    }
    left_out.iter().for_each(|own| anstream::eprintln!("left out: {own}"));
    notes.iter().for_each(|note| anstream::eprintln!("note: {note}"));
    out!("{}", document::write(&policy, Style::Yaml));
    Ok(true)
}
