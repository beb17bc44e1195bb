//! `wasmlsm doctor`

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use serde::Serialize;
use wasmlsm_confine::bpf::verify::{self, Objects, Report};
use wasmlsm_confine::bpf::{self, Keep};
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_confine::landlock::{self, Feature};
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Diagnostics, Support, printable};

use crate::{install, table};

pub const SHIM: &str = "containerd-shim-wasmlsm-v1";

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Tasks run, but some rules or images are refused.
    Warning,
    /// No task runs, or tasks fail that this node should be able to run.
    Error,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    found: String,
    remedy: Option<String>,
}

/// What was found, and for a problem how bad it is and what to do.
type Finding = (String, Option<(Status, String)>);

fn problem(status: Status, found: impl Into<String>, remedy: impl Into<String>) -> Finding {
    (found.into(), Some((status, remedy.into())))
}

/// A reason from `confine` is a cause and a remedy, with a semicolon between.
fn explained(status: Status, why: &str) -> Finding {
    let (found, remedy) = why.rsplit_once("; ").unwrap_or((why, "try again"));
    problem(status, found, remedy)
}

/// Returns whether tasks can run.
pub fn run(args: &Args) -> Result<bool> {
    let (bpf, bpf_finding) = match bpf::try_probe(Keep::Nothing) {
        Ok(bpf) => (bpf.clone(), bpf_lsm(&bpf)),
        Err(error) => (Err(error.to_string()), explained(Status::Error, &error.to_string())),
    };
    let support = Support { landlock: landlock::abi(), bpf };
    let config = node::load(None, &PolicyFolder::default());
    let reported = landlock::reported_abi().ok();
    let missing = landlock::missing_features(reported.unwrap_or(0));
    let is_optional = config.as_ref().is_ok_and(|config| config.landlock_is_optional);
    let findings = [
        ("kernel", kernel()),
        ("landlock", landlock(&support, reported.unwrap_or(0), &missing, is_optional)),
        ("bpf-lsm", bpf_finding),
        ("bpf-programs", bpf_programs(support.bpf.is_ok())),
        ("cgroups", cgroups()),
        ("containerd", containerd()),
        ("shim", shim()),
        ("config", configuration(&config)),
    ];
    let checks = findings.map(|(name, (found, problem))| {
        let (status, remedy) = problem.unzip();
        Check { name, status: status.unwrap_or(Status::Ok), found, remedy }
    });
    let ok = checks.iter().all(|check| check.status != Status::Error);
    if args.json {
        let missing = Vec::from_iter(missing.iter().map(|feature| feature.name()));
        outln!(
            "{:#}",
            serde_json::json!({
                "ok": ok,
                "landlock_abi": reported,
                "landlock_missing": missing,
                "bpf_lsm": support.bpf.is_ok(),
                "checks": checks,
            })
        );
        return Ok(ok);
    }
    let mut rows = Vec::new();
    for Check { name, status, found, remedy } in checks {
        let status = match status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Error => "error",
        };
        rows.push([status.into(), name.into(), found]);
        rows.extend(
            remedy.map(|remedy| [String::new(), String::new(), format!("remedy: {remedy}")]),
        );
    }
    table::print(&rows);
    Ok(ok)
}

/// The version decides nothing, because distributions backport features: RHEL 9 is Linux 5.14.
fn kernel() -> Finding {
    (format!("Linux {}", rustix::system::uname().release().to_string_lossy()), None)
}

fn landlock(support: &Support, reported: u32, missing: &[Feature], is_optional: bool) -> Finding {
    let abi = match support.usable_landlock() {
        Ok(abi) => abi,
        Err(why) => {
            return explained(if is_optional { Status::Warning } else { Status::Error }, &why);
        }
    };
    if missing.is_empty() {
        return (format!("ABI {abi}"), None);
    }
    let names = Vec::from_iter(missing.iter().map(|feature| feature.name())).join(", ");
    let effect = match abi < reported {
        true => format!("rules are accepted as under ABI {abi}"),
        false => "tasks run with the rest".into(),
    };
    problem(
        Status::Warning,
        format!("ABI {reported} without {names}, so {effect}"),
        format!("for the whole of ABI {reported}, update the kernel"),
    )
}

fn bpf_lsm(availability: &bpf::Availability) -> Finding {
    match availability {
        Ok(()) => ("it denied the canary".into(), None),
        Err(why) => explained(Status::Warning, &format!("rules that need it are refused: {why}")),
    }
}

fn bpf_programs(has_lsm: bool) -> Finding {
    let Report { loaded, rejected } = match verify::load_all(Objects::BuiltIn, has_lsm) {
        Ok(Ok(report)) => report,
        Ok(Err(why)) => return explained(Status::Warning, &format!("none was loaded: {why}")),
        Err(error) => return problem(Status::Error, error.to_string(), "try again"),
    };
    if let Some((_, first_error)) = rejected.first() {
        let names = Vec::from_iter(rejected.iter().map(|(name, _)| *name)).join(", ");
        return problem(
            Status::Error,
            format!("the kernel rejected {names} ({first_error})"),
            "run `WASMLSM_BPF_DEBUG=1 wasmlsm doctor` for the verifier's log; unless it shows a \
             kernel setting such as lockdown, report it as a bug",
        );
    }
    if loaded.is_empty() {
        return problem(
            Status::Warning,
            "this kernel offers none of their hooks, so a native program's denials are not recorded",
            "use a kernel that lets root load fexit programs",
        );
    }
    (format!("the kernel accepted {}", loaded.join(", ")), None)
}

fn configuration(config: &Result<Config, Diagnostics>) -> Finding {
    match config {
        Ok(_) if Path::new(node::CONFIG).exists() => (node::CONFIG.into(), None),
        Ok(_) => ("none, so the defaults hold".into(), None),
        Err(errors) => explained(Status::Error, &errors.0[0].to_string()),
    }
}

fn cgroups() -> Finding {
    let hierarchy = match Hierarchy::try_find() {
        Ok(hierarchy) => hierarchy,
        Err(error) => return problem(Status::Error, error.to_string(), "try again"),
    };
    match hierarchy {
        Some(Hierarchy::Unified) => ("v2".into(), None),
        Some(Hierarchy::Hybrid) => ("v1 and v2 (hybrid)".into(), None),
        None if Path::new("/sys/fs/cgroup/devices").exists() => problem(
            Status::Warning,
            "v1 alone, which the BPF LSM cannot use",
            "boot with `systemd.unified_cgroup_hierarchy=1`",
        ),
        None => {
            problem(Status::Error, "none is mounted", "run `mount -t cgroup2 none /sys/fs/cgroup`")
        }
    }
}

fn containerd() -> Finding {
    let Some(program) = find("containerd").or_else(install::bundled_containerd) else {
        return problem(Status::Error, "not on the PATH", "install containerd 1.6 or later");
    };
    let said = match output(&program, "--version") {
        Ok(said) => said,
        Err(why) => return problem(Status::Error, why, "install it again"),
    };
    let Some(version @ [major, minor, patch]) = said.split_whitespace().find_map(version_in) else {
        return problem(
            Status::Warning,
            format!("{} tells no version", program.display()),
            "install it again",
        );
    };
    let found = format!("{major}.{minor}.{patch} at {}", program.display());
    match version {
        _ if version < [1, 6, 0] => problem(Status::Error, found, "use containerd 1.6 or later"),
        [1, 6, ..25] | [1, 7, ..7] => problem(
            Status::Warning,
            format!("{found}, which cannot import Wasm layers"),
            "use rootfs images, or containerd 1.7.7 or later",
        ),
        _ => (found, None),
    }
}

fn shim() -> Finding {
    let Some(program) = find(SHIM) else {
        return problem(
            Status::Error,
            format!("{SHIM} is not on the PATH"),
            "run `wasmlsm install --target containerd`",
        );
    };
    let said = match output(&program, "-v") {
        Ok(said) => said,
        Err(why) => {
            return problem(Status::Error, why, "install libseccomp and libelf, which it needs");
        }
    };
    match said.split_whitespace().nth(1) {
        Some(env!("CARGO_PKG_VERSION")) => (program.display().to_string(), None),
        Some(other) => problem(
            Status::Warning,
            format!("{} is version {other}", program.display()),
            "install both programs from one release",
        ),
        None => problem(
            Status::Error,
            format!("{} tells no version", program.display()),
            "install it again",
        ),
    }
}

fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut places = std::env::split_paths(&path).map(|folder| folder.join(name));
    places.find(|file| {
        file.metadata().is_ok_and(|own| own.is_file() && own.permissions().mode() & 0o111 != 0)
    })
}

/// What `program` prints, or else why it does not run.
fn output(program: &Path, flag: &str) -> Result<String, String> {
    let cause = match Command::new(program).arg(flag).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Ok(output) => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            stderr.lines().next().map_or_else(|| output.status.to_string(), printable)
        }
        Err(error) => error.to_string(),
    };
    Err(format!("{} does not run ({cause})", program.display()))
}

/// The numbers of a version such as `v1.6.20~ds1`.
fn version_in(word: &str) -> Option<[u32; 3]> {
    let mut numbers = word
        .trim_start_matches('v')
        .split(|c: char| !c.is_ascii_digit())
        .map(|part| part.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)])
}
