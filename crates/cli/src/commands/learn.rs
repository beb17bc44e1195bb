//! `wasmlsm learn`: writes a policy that allows what the recorded runs of a task did.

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

use crate::support::audit_logs::{LogReader, LogSelector};
use crate::support::{output, policy_input};

#[derive(clap::Args)]
pub struct Args {
    /// Tasks, named as for `wasmlsm audit`; files with the output of `kubectl logs`; or `-` to read
    /// that output from stdin
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Add the learned rules to those of this policy document
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
    /// Replace paths with their parent directories until there are at most this many rules
    #[arg(long, value_name = "N")]
    max_rules: Option<usize>,
    /// Grant each file rule only to the Wasm function that needed it
    #[arg(long)]
    by_function: bool,
    /// The format in which to print the policy
    #[arg(long, value_enum, default_value = "yaml")]
    format: OutputFormat,
    /// Print JSON with the policy, the rules that were widened, and the warnings
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    logs: LogSelector,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum OutputFormat {
    /// A policy document
    Yaml,
    /// `--annotation` flags for a container client, quoted for a shell
    Annotations,
    /// A policy in Dmng's JSON format
    Dmng,
}

/// Feeds logs to the learner, and collects warnings about logs that may be incomplete.
struct LogCollector {
    learner: Learner,
    warnings: Vec<String>,
    has_functions: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let merged = args.merge.as_deref().map(policy_input::read_document).transpose()?;
    let learner = Learner::new(
        merged.as_ref().map(|(policy, _)| policy.clone()).unwrap_or_default(),
        args.by_function,
    );
    let mut collector = LogCollector { learner, warnings: Vec::new(), has_functions: false };
    for id in &args.ids {
        if id == "-" {
            collector.read_text("stdin", std::io::stdin())?;
        } else if Path::new(id).exists()
            && !Path::new(id).is_dir()
            && args.logs.find(id)?.is_empty()
        {
            collector
                .read_text(id, File::open(id).with_context(|| format!("cannot read {id}"))?)?;
        } else {
            args.logs.require(id)?.iter().try_for_each(|run| collector.read_log(run))?;
        }
    }
    let LogCollector { learner, mut warnings, has_functions } = collector;
    if learner.dropped > 0 {
        warnings.push(format!("{} events were dropped, so rules may be missing; run the task again in audit mode under this policy, and add the new rules with `--merge`", learner.dropped));
    }
    if args.by_function && !has_functions {
        warnings.push("no record names a function; `--by-function` needs the node's audit log of a Wasm guest that has a name section".into());
    }
    warnings.extend(learner.unlearned.iter().map(|denial| format!("no rule would help: {denial}")));
    let Learned { policy, widenings, defeated } = match learner.finish(args.max_rules) {
        Err(error @ learn::Error::TooMany { .. }) if merged.is_some() => {
            bail!("{error}, or shorten the merged policy, whose own rules are never folded")
        }
        learned => learned?,
    };
    warnings.extend(defeated.iter().map(|rule| {
        format!("`{rule}` is needed, but a deny rule of the merged policy overrides it")
    }));

    let widened = |widening: &Widening| FileRule::text_for(&widening.folder, widening.rights);
    if args.json {
        let widenings =
            Vec::from_iter(widenings.iter().map(
                |widening| json!({ "rule": widened(widening), "replaces": widening.replaces }),
            ));
        output::print_json(
            &json!({ "policy": output::policy_to_json(&policy)?, "widenings": widenings, "warnings": warnings }),
        );
        return Ok(());
    }
    let text = match args.format {
        OutputFormat::Yaml => {
            let text = document::write(&policy, Style::Yaml);
            let merged_yaml =
                merged.filter(|_| args.merge.as_deref().map(Format::of) == Some(Format::Yaml));
            merged_yaml.map_or_else(
                || text.clone(),
                |(_, old)| document::keep_comments(&old, &text, Format::Yaml),
            )
        }
        OutputFormat::Annotations => format_annotations(&policy)?,
        OutputFormat::Dmng => {
            let (text, extra_rules) = convert::write_dmng(&policy, "learned").map_err(|rule| {
                anyhow!("Dmng's format cannot express `{rule}`; use `--format yaml`")
            })?;
            warnings.extend(extra_rules.iter().map(|rule| {
                format!("Dmng has only read, write and exec, so it also gives `{rule}`")
            }));
            text
        }
    };
    for widening in &widenings {
        anstream::eprintln!(
            "widened: {} stands for {}",
            widened(widening),
            output::format_count(widening.replaces, "rule")
        );
    }
    warnings.iter().for_each(|warning| anstream::eprintln!("warning: {warning}"));
    out!("{text}");
    Ok(())
}

impl LogCollector {
    fn observe(&mut self, event: &Event) -> Result<()> {
        self.has_functions |= event.function.is_some();
        Ok(self.learner.observe(event)?)
    }

    /// Learns from the node's audit log of one run.
    fn read_log(&mut self, run: &Run) -> Result<()> {
        let (task, is_live, mut reader) =
            (printable(&run.task), run.is_live(), LogReader::new(run));
        reader.read_as(|event: Event| {
            if event.op == Op::Start && event.mode != Some(Mode::Audit) {
                self.warnings.push(format!("{task} did not run in audit mode, so its log has only the operations that were denied or traced"));
            }
            self.observe(&event)
        })?;
        self.warnings
            .extend(is_live.then(|| format!("{task} is still running, and may need more rules")));
        self.warnings.extend(
            reader
                .has_gaps
                .then(|| format!("the log of {task} is incomplete, so rules may be missing")),
        );
        Ok(())
    }

    /// Learns from text such as the output of `kubectl logs`, in which wasmlsm's lines are mixed
    /// with the task's output.
    fn read_text(&mut self, name: &str, source: impl Read) -> Result<()> {
        let (name, mut found, mut unreadable, mut has_start, mut has_messages) =
            (printable(name), 0_u64, 0_u64, false, false);
        text::read(source, |line| {
            has_messages |= matches!(line, Line::Message(_));
            unreadable += u64::from(line == Line::Unreadable);
            let (Line::Record(event) | Line::Message(event)) = line else { return Ok(()) };
            found += 1;
            has_start |= event.mode == Some(Mode::Audit);
            self.observe(&event)
        })
        .with_context(|| format!("cannot learn from {name}"))?;
        ensure!(
            found > 0,
            "{name} has no readable wasmlsm line; give the logs of a container that ran with `{PREFIX}mode=audit`, stderr included"
        );
        let warnings = [
            (unreadable > 0, format!("{unreadable} lines of {name} are damaged, or of a later version, so rules may be missing")),
            (!has_start, format!("{name} does not have the start of a run in audit mode, so lines may have been dropped and rules may be missing")),
            (has_messages, "a task can print such lines itself, and they omit the operations that its policy allowed: check the result, and `--merge` that policy".into()),
        ];
        self.warnings
            .extend(warnings.into_iter().filter_map(|(applies, text)| applies.then_some(text)));
        Ok(())
    }
}

/// Formats `policy` as one line of `--annotation` flags, quoted so that a shell expands nothing. A
/// policy with more than allow and deny rules becomes one `policy-inline` annotation.
fn format_annotations(policy: &Policy) -> Result<String> {
    let rules_only =
        Policy { allow: policy.allow.clone(), deny: policy.deny.clone(), ..Policy::default() };
    let mut pairs = Vec::new();
    if rules_only != *policy {
        pairs.push(format!(
            "policy-inline={}",
            printable(&output::policy_to_json(policy)?.to_string())
        ));
    } else {
        for (effect, rules) in [("allow", &rules_only.allow), ("deny", &rules_only.deny)] {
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
