//! `wasmlsm learn`: writes a policy that allows what the recorded runs of a task did.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use wasmlsm_audit::learn::{self, Learned, Learner, Resource, format};
use wasmlsm_audit::log::Run;
use wasmlsm_audit::text::{self, Line};
use wasmlsm_audit::{Event, Op};
use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::{Mode, PREFIX, Policy, convert, printable};

use crate::support::audit_logs::{LogReader, LogSelector};
use crate::support::{output, policy_input};

/// The name of a `SandboxPolicy` if the user gives none.
const DEFAULT_NAME: &str = "learned";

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
    /// The name of the SandboxPolicy [default: learned]
    #[arg(long)]
    name: Option<String>,
    /// Print JSON with the policy, the rules that were widened, and the warnings
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    logs: LogSelector,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum OutputFormat {
    /// A policy document
    Yaml,
    /// `--annotation` flags for a container client, quoted for a shell
    Annotations,
    /// The `metadata` of a pod or a pod template, with annotations for each container
    Pod,
    /// A SandboxPolicy for `kubectl apply`
    #[value(alias = "sandboxpolicy")]
    SandboxPolicy,
    /// A policy in Dmng's JSON format
    Dmng,
}

/// Feeds logs to the learners, and collects warnings about logs that may be incomplete.
struct LogCollector<'a> {
    args: &'a Args,
    base: Policy,
    /// For `--format pod`, one learner for each container of a pod. All other events go to the key
    /// `None`.
    learners: BTreeMap<Option<String>, Learner>,
    /// The Kubernetes namespaces of the tasks.
    namespaces: BTreeSet<String>,
    warnings: Vec<String>,
    has_functions: bool,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.name.is_none() || args.format == OutputFormat::SandboxPolicy,
        "`--name` names a SandboxPolicy; add `--format sandbox-policy`"
    );
    let merged = args.merge.as_deref().map(policy_input::read_document).transpose()?;
    let (base, old_text) = merged.unzip();
    let LogCollector { learners, namespaces, mut warnings, .. } =
        LogCollector::read_all(args, base.unwrap_or_default())?;
    let mut by_container = Vec::new();
    for (container, learner) in learners {
        let learned = match learner.finish(args.max_rules) {
            Err(error @ learn::Error::TooMany { .. }) if old_text.is_some() => {
                bail!("{error}, or shorten the merged policy, whose own rules are never folded")
            }
            learned => learned?,
        };
        warnings.extend(learned.cautions.iter().cloned());
        by_container.push((container, learned));
    }
    let (_, learned) = by_container.first().context("the logs have no record")?;
    let policy = &learned.policy;
    if args.json {
        return print_json(learned, &warnings);
    }
    let text = match args.format {
        OutputFormat::Yaml => {
            let text = document::write(policy, Style::Yaml);
            match old_text.filter(|_| args.merge.as_deref().map(Format::of) == Some(Format::Yaml)) {
                Some(old) => document::keep_comments(&old, &text, Format::Yaml),
                None => text,
            }
        }
        OutputFormat::Annotations => format::client_flags(policy),
        OutputFormat::Pod => format::pod_metadata(
            by_container.iter().map(|(container, learned)| (container.as_deref(), &learned.policy)),
        )?,
        OutputFormat::SandboxPolicy => {
            let name = args.name.as_deref().unwrap_or(DEFAULT_NAME);
            let namespace = namespaces.first().filter(|_| namespaces.len() == 1);
            let resource = Resource { name, namespace: namespace.map(String::as_str) };
            format::sandbox_policy(policy, &resource)?
        }
        OutputFormat::Dmng => {
            let (text, extra_rules) =
                convert::write_dmng(policy, DEFAULT_NAME).map_err(|rule| {
                    anyhow!("Dmng's format cannot express `{rule}`; use `--format yaml`")
                })?;
            warnings.extend(extra_rules.iter().map(|rule| {
                format!("Dmng has only read, write and exec, so it also gives `{rule}`")
            }));
            text
        }
    };
    let widened = by_container.iter().flat_map(|(_, learned)| learned.widened());
    widened.for_each(|message| anstream::eprintln!("widened: {message}"));
    warnings.iter().for_each(|warning| anstream::eprintln!("warning: {warning}"));
    out!("{text}");
    Ok(())
}

fn print_json(learned: &Learned, warnings: &[String]) -> Result<()> {
    let folds = (learned.widenings.iter())
        .map(|widening| json!({ "rule": widening.rule(), "replaces": widening.replaces }));
    let stand_ins = learned.stand_ins.iter().map(|stand_in| {
        json!({
            "rule": stand_in.rule,
            "replaces": stand_in.count,
            "example": stand_in.example,
            "reason": stand_in.reason.to_string(),
        })
    });
    let (policy, widenings) =
        (output::policy_to_json(&learned.policy)?, Vec::from_iter(folds.chain(stand_ins)));
    output::print_json(&json!({ "policy": policy, "widenings": widenings, "warnings": warnings }));
    Ok(())
}

impl<'a> LogCollector<'a> {
    /// Reads the logs that `args` name, and learns the rules that `base` lacks.
    fn read_all(args: &'a Args, base: Policy) -> Result<Self> {
        let (learners, namespaces, warnings) = Default::default();
        let mut collector =
            Self { args, base, learners, namespaces, warnings, has_functions: false };
        for id in &args.ids {
            let is_file = Path::new(id).exists() && !Path::new(id).is_dir();
            if id == "-" {
                collector.read_text("stdin", std::io::stdin())?;
            } else if is_file && args.logs.find(id)?.is_empty() {
                let file = File::open(id).with_context(|| format!("cannot read {id}"))?;
                collector.read_text(id, file)?;
            } else {
                args.logs.require(id)?.iter().try_for_each(|run| collector.read_log(run))?;
            }
        }
        if args.by_function && !collector.has_functions {
            collector.warnings.push("no record names a function; `--by-function` needs the node's audit log of a Wasm guest that has a name section".into());
        }
        Ok(collector)
    }

    fn observe(&mut self, container: Option<&str>, event: &Event) -> Result<()> {
        self.has_functions |= event.function.is_some();
        let learner = self.learners.entry(container.map(String::from));
        let learner =
            learner.or_insert_with(|| Learner::new(self.base.clone(), self.args.by_function));
        Ok(learner.observe(event)?)
    }

    /// Learns from the node's audit log of one run.
    fn read_log(&mut self, run: &Run) -> Result<()> {
        let (task, is_live, mut reader) =
            (printable(&run.task), run.is_live(), LogReader::new(run));
        let in_pod = run.identity().filter(|identity| identity.pod.is_some());
        self.namespaces.extend(in_pod.as_ref().map(|identity| identity.namespace.clone()));
        let container = in_pod.filter(|_| self.args.format == OutputFormat::Pod);
        let container = container.map(|identity| identity.container);
        reader.read_as(|event: Event| {
            if event.op == Op::Start && event.mode != Some(Mode::Audit) {
                self.warnings.push(learn::not_audited_warning(&task));
            }
            self.observe(container.as_deref(), &event)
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
            self.observe(None, &event)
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
