//! Tells systemd about a unit's new limits, so that it does not restore the old ones when it
//! reloads.
//!
//! This runs `systemctl`, because libcgroups can set properties only together with new device
//! rules, and keeps its D-Bus client private.

use std::io::Read;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

use super::limits::{DEFAULT_PERIOD, Setting, percent};
use crate::sys::reaper::{self, ExitMonitor};

/// The cgroup files that correspond to exactly one systemd property.
const PROPERTIES: [(&str, &str); 9] = [
    ("cpu.weight", "CPUWeight"),
    ("cpuset.cpus", "AllowedCPUs"),
    ("cpuset.mems", "AllowedMemoryNodes"),
    ("memory.high", "MemoryHigh"),
    ("memory.low", "MemoryLow"),
    ("memory.max", "MemoryMax"),
    ("memory.min", "MemoryMin"),
    ("memory.swap.max", "MemorySwapMax"),
    ("pids.max", "TasksMax"),
];

pub(super) fn set_properties(unit: &str, settings: &[Setting]) -> Result<()> {
    let (mut assignments, mut is_idle) = (Vec::new(), false);
    for Setting { file, value, .. } in settings {
        let value = value.trim();
        if let Some((_, property)) = PROPERTIES.iter().find(|(name, _)| name == file) {
            let value = if value == "max" { "infinity" } else { value };
            assignments.push(format!("{property}={value}"));
        } else if file == "cpu.max" {
            let quota = cpu_quota(value);
            assignments.extend(quota.with_context(|| format!("{value:?} is no value of cpu.max"))?);
        }
        is_idle |= file == "cpu.idle" && value == "1";
    }
    if !assignments.is_empty() {
        systemctl(unit, &assignments)?;
    }
    // Before version 252, systemd does not know this weight, and does not touch `cpu.idle` either.
    if is_idle && let Err(error) = systemctl(unit, &["CPUWeight=idle".into()]) {
        log::warn!("{error:#}");
    }
    Ok(())
}

/// Converts a value of `cpu.max` to property assignments.
fn cpu_quota(text: &str) -> Option<Vec<String>> {
    let positive = |word: &str| word.trim().parse::<i64>().ok().filter(|number| *number > 0);
    let (quota, period) = match text.split_once(' ') {
        Some((quota, period)) => (quota, Some(positive(period)?)),
        None => (text, None),
    };
    let quota = match quota {
        "max" => "CPUQuota=".into(),
        _ => format!("CPUQuota={}%", percent(positive(quota)?, period.unwrap_or(DEFAULT_PERIOD))),
    };
    let period = period.map(|period| format!("CPUQuotaPeriodSec={period}us"));
    Some([quota].into_iter().chain(period).collect())
}

fn systemctl(unit: &str, assignments: &[String]) -> Result<()> {
    let mut command = Command::new("systemctl");
    command.args(["set-property", "--runtime", "--", unit]).args(assignments);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let exits = ExitMonitor::subscribe()?;
    let (mut child, _) = reaper::spawn(&mut command)
        .context("cannot run systemctl, which must be on containerd's PATH")?;
    let mut errors = Vec::new();
    let read = child.stderr.take().map(|mut stderr| stderr.read_to_end(&mut errors));
    let status = exits.wait(Pid::from_child(&child));
    read.transpose()?;
    ensure!(status == 0, "systemd refuses the limits: {}", String::from_utf8_lossy(&errors).trim());
    Ok(())
}
