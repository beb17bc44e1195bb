//! `wasmlsm learn`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use wasmlsm_audit::learn::{self, Learned, Learner, Widening};
use wasmlsm_audit::log::Run;
use wasmlsm_audit::text::{self, Line};
use wasmlsm_audit::{Event, Op};
use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{Mode, PREFIX, Policy, convert, printable};

use crate::audit::{Logs, Tail};
use crate::{input, table};

#[derive(clap::Args)]
pub struct Args {
    /// Tasks, as `audit` names them; `-` for the output of `kubectl logs` on stdin; or a file of that
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Add to the rules of this document
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
    /// Fold paths into their folders until there are at most this many rules
    #[arg(long, value_name = "N")]
    max_rules: Option<usize>,
    /// Give each file rule to the Wasm function that needed it
    #[arg(long)]
    by_function: bool,
    #[arg(long, value_enum, default_value = "yaml")]
    format: Output,
    /// Print JSON: the policy, with its widenings and warnings
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    /// A policy document
    Yaml,
    /// A client's flags, quoted for a shell
    Annotations,
    /// Dmng's JSON
    Dmng,
}

struct Lesson {
    learner: Learner,
    warnings: Vec<String>,
    has_functions: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let merged = args.merge.as_deref().map(input::read_document).transpose()?;
    let learner = Learner::new(
        merged.as_ref().map(|(own, _)| own.clone()).unwrap_or_default(),
        args.by_function,
    );
    let mut lesson = Lesson { learner, warnings: Vec::new(), has_functions: false };
    for id in &args.ids {
        if id == "-" {
            lesson.read_text("stdin", std::io::stdin())?;
        } else if Path::new(id).exists()
            && !Path::new(id).is_dir()
            && args.logs.find(id)?.is_empty()
        {
            lesson.read_text(id, File::open(id).with_context(|| format!("cannot read {id}"))?)?;
        } else {
            args.logs.require(id)?.iter().try_for_each(|run| lesson.read_log(run))?;
        }
    }
    let Lesson { learner, mut warnings, has_functions } = lesson;
    if learner.dropped > 0 {
        warnings.push(format!("{} events were dropped, so rules may be missing; run it again under this policy in audit mode, and `--merge`", learner.dropped));
    }
    if args.by_function && !has_functions {
        warnings.push("no record names a function; that takes the node's log of a Wasm guest with a name section".into());
    }
    warnings.extend(learner.unlearned.iter().map(|denial| format!("no rule would help: {denial}")));
    let Learned { policy, widenings, defeated } = match learner.finish(args.max_rules) {
        Err(error @ learn::Error::TooMany { .. }) if merged.is_some() => {
            bail!("{error}, or shorten the merged policy, whose own rules are never folded")
        }
        learned => learned?,
    };
    warnings.extend(
        defeated
            .iter()
            .map(|rule| format!("`{rule}` is needed, and a deny of the merged policy defeats it")),
    );

    let widened = |Widening { folder, rights, .. }: &Widening| FileRule::text_for(folder, *rights);
    if args.json {
        let widenings = Vec::from_iter(
            widenings.iter().map(|own| json!({ "rule": widened(own), "replaces": own.replaces })),
        );
        table::json(
            &json!({ "policy": as_json(&policy)?, "widenings": widenings, "warnings": warnings }),
        );
        return Ok(());
    }
    let text = match args.format {
        Output::Yaml => {
            let text = document::write(&policy, Style::Yaml);
            let commented =
                merged.filter(|_| args.merge.as_deref().map(Format::of) == Some(Format::Yaml));
            commented.map_or_else(
                || text.clone(),
                |(_, old)| document::keep_comments(&old, &text, Format::Yaml),
            )
        }
        Output::Annotations => annotations(&policy)?,
        Output::Dmng => {
            let (text, more) = convert::write_dmng(&policy, "learned").map_err(|rule| {
                anyhow!("Dmng's format cannot hold `{rule}`; use `--format yaml`")
            })?;
            warnings.extend(more.iter().map(|rule| {
                format!("Dmng has only read, write and exec, so it also gives `{rule}`")
            }));
            text
        }
    };
    for widening in &widenings {
        anstream::eprintln!(
            "widened: {} stands for {}",
            widened(widening),
            table::counted(widening.replaces, "rule")
        );
    }
    warnings.iter().for_each(|warning| anstream::eprintln!("warning: {warning}"));
    out!("{text}");
    Ok(())
}

impl Lesson {
    fn take(&mut self, event: &Event) -> Result<()> {
        self.has_functions |= event.function.is_some();
        Ok(self.learner.observe(event)?)
    }

    fn read_log(&mut self, run: &Run) -> Result<()> {
        let (task, is_live, mut tail) = (printable(&run.task), run.is_live(), Tail::of(run));
        tail.read_as(|event: Event| {
            if event.op == Op::Start && event.mode != Some(Mode::Audit) {
                self.warnings.push(format!("{task} did not run in audit mode, so only what it was denied, or traced, is known"));
            }
            self.take(&event)
        })?;
        self.warnings
            .extend(is_live.then(|| format!("{task} is still running, and may need more")));
        self.warnings.extend(
            tail.has_gaps
                .then(|| format!("the log of {task} is not whole, so rules may be missing")),
        );
        Ok(())
    }

    fn read_text(&mut self, name: &str, source: impl Read) -> Result<()> {
        let (name, mut found, mut unreadable, mut has_start, mut has_messages) =
            (printable(name), 0_u64, 0_u64, false, false);
        text::read(source, |line| {
            has_messages |= matches!(line, Line::Message(_));
            unreadable += u64::from(line == Line::Unreadable);
            let (Line::Record(event) | Line::Message(event)) = line else { return Ok(()) };
            found += 1;
            has_start |= event.mode == Some(Mode::Audit);
            self.take(&event)
        })
        .with_context(|| format!("cannot learn from {name}"))?;
        ensure!(
            found > 0,
            "{name} has no line of wasmlsm's that can be read; give the logs of a container that ran with `{PREFIX}mode=audit`, stderr included"
        );
        let warnings = [
            (unreadable > 0, format!("{unreadable} lines of {name} are damaged, or of a later version, so rules may be missing")),
            (!has_start, format!("{name} does not have the start of a run in audit mode, so lines may have been dropped, and rules be missing")),
            (has_messages, "a task can print such lines itself, and they leave out what its policy allowed: read the result, and `--merge` that policy".into()),
        ];
        self.warnings
            .extend(warnings.into_iter().filter_map(|(applies, text)| applies.then_some(text)));
        Ok(())
    }
}

pub fn as_json(policy: &Policy) -> Result<serde_json::Value> {
    Ok(serde_json::from_str(&document::write(policy, Style::Json))?)
}

/// One line of flags, in which nothing means anything to a shell.
fn annotations(policy: &Policy) -> Result<String> {
    let plain =
        Policy { allow: policy.allow.clone(), deny: policy.deny.clone(), ..Policy::default() };
    let mut pairs = Vec::new();
    if plain != *policy {
        pairs.push(format!("policy-inline={}", printable(&as_json(policy)?.to_string())));
    } else {
        for (effect, rules) in [("allow", &plain.allow), ("deny", &plain.deny)] {
            pairs.extend(
                rules
                    .texts()
                    .into_iter()
                    .map(|(kind, rules)| format!("{kind}-{effect}={}", rules.join(";"))),
            );
        }
    }
    pairs.extend((!policy.grants_anything()).then(|| "policy=none".into()));
    let flags =
        pairs.iter().map(|pair| format!("--annotation '{PREFIX}{}'", pair.replace('\'', r"'\''")));
    Ok(flags.collect::<Vec<_>>().join(" ") + "\n")
}
