//! The flags of `wasmlsm run`, and the plan that they come to.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use wasmlsm_audit::Identity;
use wasmlsm_confine::landlock;
use wasmlsm_engine::Roots;
use wasmlsm_guest::Invocation;
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{
    Mode, PREFIX, Plan, Policy, Preopen, Rights, Support, Workload, limits, printable,
};

use crate::input;

#[derive(clap::Args)]
pub struct Args {
    /// A `.wasm` or `.wat` file, or `FILE#FUNCTION`
    module: String,
    /// Hand the guest this folder, under this name. What it may do there is for the rules to say
    #[arg(long, short, value_name = "DIR")]
    dir: Vec<PathBuf>,
    /// Hand the guest a folder under another name
    #[arg(long, short, value_name = "HOST:GUEST")]
    mapdir: Vec<String>,
    /// File rules, by this machine's paths, such as `./data:ro`
    #[arg(long, value_name = "RULE")]
    fs_allow: Vec<String>,
    #[arg(long, value_name = "RULE", hide = true)]
    fs_deny: Vec<String>,
    /// Network rules, such as `connect tcp example.com:443`
    #[arg(long, value_name = "RULE")]
    net_allow: Vec<String>,
    /// Exceptions to those
    #[arg(long, value_name = "RULE")]
    net_deny: Vec<String>,
    /// A policy document, whose rules add to these
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Allow the network and all in those folders, and record it for `wasmlsm learn`
    #[arg(long)]
    audit: bool,
    /// Hold the changes to those folders until `wasmlsm commit`
    #[arg(long)]
    pub review: bool,
    /// Leave the file rules to the gate alone. With no file rule, allow all in those folders
    #[arg(long)]
    no_landlock: bool,
    /// Set a variable, or with no `=` pass ours on. The guest has no other
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// The id of this run in the log and among the reviews
    #[arg(long, value_name = "ID", value_parser = id)]
    name: Option<String>,
    /// How many HTTP requests an instance serves
    #[arg(long, value_name = "N")]
    http_reuse: Option<NonZeroU32>,
    /// More TLS roots than this machine's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The guest's arguments
    #[arg(value_name = "ARGS")]
    arguments: Vec<String>,
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

fn id(text: &str) -> Result<String, &'static str> {
    let is_good =
        (1..=76).contains(&text.len()) && text.chars().all(is_plain) && !text.starts_with('-');
    if is_good { Ok(text.into()) } else { Err("use up to 76 letters, digits, `.`, `_` and `-`") }
}

impl Args {
    pub(super) fn preopens(&self) -> Result<Vec<Preopen>> {
        let mut pairs: Vec<_> = self.dir.iter().map(|dir| (&**dir, &**dir)).collect();
        for text in &self.mapdir {
            let pair = text
                .rsplit_once("::")
                .or(text.rsplit_once(':'))
                .filter(|(host, guest)| !host.is_empty() && !guest.is_empty());
            let (host, guest) = pair.with_context(|| {
                format!("`--mapdir {}` needs two paths; write HOST:GUEST", printable(text))
            })?;
            pairs.push((host.as_ref(), guest.as_ref()));
        }
        let open = |(host, guest): (&Path, &Path)| {
            let path = host
                .canonicalize()
                .with_context(|| format!("cannot open the folder {}", host.display()))?;
            ensure!(
                path.is_dir(),
                "{} is not a folder; name the one that it is in",
                host.display()
            );
            Ok(Preopen::new(guest, &path))
        };
        pairs.into_iter().map(open).collect()
    }

    pub(super) fn plan(&self, preopens: &[Preopen]) -> Result<Plan> {
        let mut policy =
            self.policy.as_deref().map(input::read_document).transpose()?.unwrap_or_default().0;
        let lists = [
            ("fs-allow", &self.fs_allow),
            ("fs-deny", &self.fs_deny),
            ("net-allow", &self.net_allow),
            ("net-deny", &self.net_deny),
        ];
        for (key, rules) in
            lists.into_iter().flat_map(|(key, list)| list.iter().map(move |rules| (key, rules)))
        {
            policy.add(Policy::from_annotations([(&*format!("{PREFIX}{key}"), &**rules)], None)?);
        }
        limits::check_count(&policy)?;
        (policy.annotated, policy.http_reuse) = (true, self.http_reuse);
        let everything = preopens
            .iter()
            .map(|own| FileRule::new(RulePath::of(own.path()), Rights::all(), false));
        if self.audit {
            policy = Policy { mode: Mode::Audit, ..policy }.put_on_trial();
            policy.allow.fs = policy
                .stated()
                .file_grants()
                .map(|(_, rule)| rule.clone())
                .chain(everything)
                .collect();
        } else if self.no_landlock && policy.file_grants().next().is_none() {
            policy.allow.fs.extend(everything);
        }
        let landlock =
            if self.no_landlock { Ok(Support::WITHOUT_LANDLOCK) } else { landlock::abi() };
        let support = Support {
            landlock,
            bpf: Err("`wasmlsm run` does not use that; run it as a container".into()),
        };
        support
            .usable_landlock()
            .map_err(|why| anyhow!("{why}, or run it with `--no-landlock`"))?;
        Ok(Plan::new(policy, Workload::Wasm, &support)?)
    }

    /// The guest starts where this process is, if it has that folder under an absolute name.
    pub(super) fn invocation(&self, preopens: &[Preopen]) -> Result<Invocation> {
        let here = std::env::current_dir().context("cannot find the working directory")?;
        let absolute = preopens.iter().filter(|own| own.name().starts_with('/'));
        let mut places = absolute.filter_map(|own| {
            Some(Path::new(own.name()).iter().chain(here.strip_prefix(own.path()).ok()?).collect())
        });
        let has_relative = preopens.iter().any(|own| !own.name().starts_with('/'));
        let cwd: PathBuf = places.next().filter(|_| !has_relative).unwrap_or("/".into());
        let pair = |text: &String| {
            if text.contains('=') {
                Some(text.clone())
            } else {
                Some(format!("{text}={}", std::env::var(text).ok()?))
            }
        };
        let arguments = [&self.module].into_iter().chain(&self.arguments).cloned().collect();
        Invocation::new(arguments, &Vec::from_iter(self.env.iter().filter_map(pair)), &cwd)
    }

    pub(super) fn identity(&self) -> Identity {
        let stem = Path::new(&self.module).file_stem().unwrap_or_default().to_string_lossy();
        let stem: String = stem
            .chars()
            .filter(|own| is_plain(*own))
            .skip_while(|own| *own == '-')
            .take(40)
            .collect();
        let container =
            self.name.clone().unwrap_or(if stem.is_empty() { "run".into() } else { stem });
        let task =
            self.name.clone().unwrap_or_else(|| format!("{container}-{}", std::process::id()));
        Identity { namespace: "run".into(), pod: None, container: task.clone(), task }
    }

    pub(super) fn own_roots(&self) -> Result<String> {
        let read = |file: &PathBuf| {
            Roots::certificates_in(input::read(file)?.as_bytes())
                .with_context(|| format!("`--ca-file {}`", file.display()))
        };
        Ok(self.ca_file.as_ref().map(read).transpose()?.unwrap_or_default())
    }
}
