//! The flags of `wasmlsm run`, and their conversion to a plan, preopens and an invocation.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use wasmlsm_audit::Identity;
use wasmlsm_confine::landlock;
use wasmlsm_engine::TlsRoots;
use wasmlsm_guest::Invocation;
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{
    KernelSupport, Mode, PREFIX, Plan, Policy, Preopen, Rights, RuleDestination, Workload, limits,
    printable,
};

use super::guest_paths::GuestPaths;
use super::spin::SpinRun;
use crate::support::policy_input;

#[derive(clap::Args)]
pub struct Args {
    /// A `.wasm` or `.wat` file, `FILE#FUNCTION`, or the image archive of a Spin application
    module: String,
    /// Preopen this directory for the guest under the same path. The rules decide what the guest
    /// may do in it
    #[arg(long, short, value_name = "DIR")]
    dir: Vec<PathBuf>,
    /// Preopen a host directory for the guest under another path
    #[arg(long, short, value_name = "HOST:GUEST")]
    mapdir: Vec<String>,
    /// Allow file access, by host path, such as `./data:ro`
    #[arg(long, value_name = "RULE")]
    fs_allow: Vec<String>,
    #[arg(long, value_name = "RULE", hide = true)]
    fs_deny: Vec<String>,
    /// Allow network access, such as `connect tcp example.com:443`
    #[arg(long, value_name = "RULE")]
    net_allow: Vec<String>,
    /// Deny network access that another rule allows
    #[arg(long, value_name = "RULE")]
    net_deny: Vec<String>,
    /// A policy document, whose rules are added to those of the flags. Its paths may be the guest's,
    /// as in a container
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Whether the `allowed_outbound_hosts` of a Spin application also count as rules
    #[arg(long, value_name = "MODE", value_parser = ["ignore", "accept"], default_value = "ignore")]
    image_policy: String,
    /// Allow all access to the network and the preopened directories, and record it for `wasmlsm
    /// learn`
    #[arg(long)]
    audit: bool,
    /// Hold changes to the preopened directories for review, until `wasmlsm commit` applies them
    #[arg(long)]
    pub review: bool,
    /// Enforce file rules only in the gate (the policy check before each WASI call). With no file
    /// rule, allow all access to the preopened directories
    #[arg(long)]
    no_landlock: bool,
    /// Set an environment variable, or pass on its current value if there is no `=`. The guest
    /// inherits no other variables
    #[arg(long, short, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// The id of this run in the audit log and in `wasmlsm reviews`
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    name: Option<String>,
    /// How many HTTP requests one instance of the guest serves
    #[arg(long, value_name = "N")]
    http_reuse: Option<NonZeroU32>,
    /// The address on which an HTTP component listens [default: port 8080 of every address]
    #[arg(long, value_name = "ADDRESS:PORT")]
    http_listen: Option<String>,
    /// How long one HTTP request may take, such as `500ms` or `2m`
    #[arg(long, value_name = "DURATION")]
    http_timeout: Option<String>,
    /// The most HTTP requests in flight
    #[arg(long, value_name = "N")]
    http_concurrency: Option<String>,
    /// The most memory of one instance of an HTTP component, such as `256Mi`
    #[arg(long, value_name = "SIZE")]
    http_memory: Option<String>,
    /// The most open HTTP connections
    #[arg(long, value_name = "N")]
    http_connections: Option<String>,
    /// A path that the HTTP server answers itself, such as `/healthz`
    #[arg(long, value_name = "PATH")]
    http_health: Option<String>,
    /// The size of the guest's call stack, such as `8Mi` [default: 512Ki]
    #[arg(long, value_name = "SIZE")]
    wasm_stack: Option<String>,
    /// Trust the TLS root certificates in this file in addition to the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The guest's key-value stores, in the format of Spin's runtime configuration
    #[arg(long, value_name = "FILE")]
    pub runtime_config_file: Option<PathBuf>,
    /// The guest's arguments
    #[arg(value_name = "ARGS")]
    arguments: Vec<String>,
}

fn is_id_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

fn parse_id(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=76).contains(&text.len())
        && text.chars().all(is_id_character)
        && !text.starts_with('-');
    if is_valid { Ok(text.into()) } else { Err("use up to 76 letters, digits, `.`, `_` and `-`") }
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
                .with_context(|| format!("cannot open the directory {}", host.display()))?;
            ensure!(
                path.is_dir(),
                "{} is not a directory; give the directory that contains it",
                host.display()
            );
            Ok(Preopen::new(guest, &path))
        };
        pairs.into_iter().map(open).collect()
    }

    /// Combines the policy document with the rule flags, and plans the result for this kernel.
    ///
    /// Also returns where the user will put the rules that denials suggest, if denials and audit
    /// records are to name files by the guest's paths.
    pub(super) fn plan(
        &self,
        preopens: &[Preopen],
        guest_paths: &GuestPaths,
        spin: Option<&SpinRun>,
    ) -> Result<(Plan, Option<RuleDestination>)> {
        ensure!(
            self.fs_deny.is_empty(),
            "the kernel cannot enforce `--fs-deny`: it needs a mount, and none is made outside a \
             container; use narrower `--fs-allow` rules, or put the rule in a `--policy` document, \
             where the gate alone enforces it"
        );
        let mut policy = self
            .policy
            .as_deref()
            .map(policy_input::read_document)
            .transpose()?
            .unwrap_or_default()
            .0;
        let is_for_guest = guest_paths.translate(&mut policy)?;
        let lists = [
            ("fs-allow", &self.fs_allow),
            ("net-allow", &self.net_allow),
            ("net-deny", &self.net_deny),
        ];
        for (key, rules) in
            lists.into_iter().flat_map(|(key, list)| list.iter().map(move |rules| (key, rules)))
        {
            policy.add(Policy::from_annotations([(&*format!("{PREFIX}{key}"), &**rules)], None)?);
        }
        if let Some(spin) = spin.filter(|_| self.image_policy == "accept") {
            policy.add(spin.application.requested_policy());
        }
        limits::check_count(&policy)?;
        // A policy that is learned from nothing gets the guest's paths, so that it serves a container
        // too.
        let is_learning = self.audit && policy.file_grants().next().is_none();
        let destination = match is_for_guest {
            true => Some(RuleDestination::Document),
            false => is_learning.then_some(RuleDestination::Flag),
        };
        (policy.annotated, policy.http_reuse) = (true, self.http_reuse);
        self.set_limits(&mut policy)?;
        let everything = preopens
            .iter()
            .map(|preopen| FileRule::new(RulePath::of(preopen.path()), Rights::all(), false));
        if self.audit {
            policy = Policy { mode: Mode::Audit, ..policy }.into_audit_mode();
            policy.allow.fs = policy
                .requested()
                .file_grants()
                .map(|(_, rule)| rule.clone())
                .chain(everything)
                .collect();
        } else if self.no_landlock && policy.file_grants().next().is_none() {
            policy.allow.fs.extend(everything);
        }
        spin.map(|spin| spin.adjust(&mut policy)).transpose()?;
        let landlock =
            if self.no_landlock { Ok(KernelSupport::WITHOUT_LANDLOCK) } else { landlock::abi() };
        let support = KernelSupport {
            landlock,
            bpf: Err("`wasmlsm run` does not use the BPF LSM; run it as a container".into()),
        };
        support
            .usable_landlock()
            .map_err(|reason| anyhow!("{reason}, or run it with `--no-landlock`"))?;
        Ok((Plan::new(policy, Workload::Wasm, &support)?, destination))
    }

    /// Applies the flags that size the guest and its HTTP server.
    fn set_limits(&self, policy: &mut Policy) -> Result<()> {
        let flags = [
            ("http-listen", &self.http_listen),
            ("http-timeout", &self.http_timeout),
            ("http-concurrency", &self.http_concurrency),
            ("http-memory", &self.http_memory),
            ("http-connections", &self.http_connections),
            ("http-health", &self.http_health),
            ("wasm-stack", &self.wasm_stack),
        ];
        for (name, value) in flags {
            if let Some(value) = value {
                policy.set_limit(name, &format!("--{name}"), value)?;
            }
        }
        Ok(())
    }

    /// Builds the guest's arguments, environment and working directory. The guest starts in the
    /// current directory if a preopen contains it and all preopens have absolute names, and in `/`
    /// otherwise.
    pub(super) fn invocation(&self, preopens: &[Preopen]) -> Result<Invocation> {
        let host_cwd = std::env::current_dir().context("cannot find the working directory")?;
        let absolute = preopens.iter().filter(|preopen| preopen.name().starts_with('/'));
        let mut guest_cwds = absolute.filter_map(|preopen| {
            Some(
                Path::new(preopen.name())
                    .iter()
                    .chain(host_cwd.strip_prefix(preopen.path()).ok()?)
                    .collect(),
            )
        });
        let has_relative = preopens.iter().any(|preopen| !preopen.name().starts_with('/'));
        let cwd: PathBuf = guest_cwds.next().filter(|_| !has_relative).unwrap_or("/".into());
        let resolve_variable = |text: &String| {
            if text.contains('=') {
                Some(text.clone())
            } else {
                Some(format!("{text}={}", std::env::var(text).ok()?))
            }
        };
        let arguments = [&self.module].into_iter().chain(&self.arguments).cloned().collect();
        Invocation::new(
            arguments,
            &Vec::from_iter(self.env.iter().filter_map(resolve_variable)),
            &cwd,
        )
    }

    /// Returns the identity under which the run is logged: `--name`, or the module's name and the
    /// pid.
    pub(super) fn identity(&self) -> Identity {
        let stem = Path::new(&self.module).file_stem().unwrap_or_default().to_string_lossy();
        let stem: String = stem
            .chars()
            .filter(|character| is_id_character(*character))
            .skip_while(|character| *character == '-')
            .take(40)
            .collect();
        let container =
            self.name.clone().unwrap_or(if stem.is_empty() { "run".into() } else { stem });
        let task =
            self.name.clone().unwrap_or_else(|| format!("{container}-{}", std::process::id()));
        Identity { namespace: "run".into(), pod: None, container: task.clone(), task }
    }

    /// Returns the certificates in `--ca-file`, or an empty string without that flag.
    pub(super) fn extra_tls_roots(&self) -> Result<String> {
        let read = |file: &PathBuf| {
            TlsRoots::certificates_in(policy_input::read(file)?.as_bytes())
                .with_context(|| format!("`--ca-file {}`", file.display()))
        };
        Ok(self.ca_file.as_ref().map(read).transpose()?.unwrap_or_default())
    }
}
