//! Parses the spec's `linux.resources` as runc does, and computes the value of each cgroup file.
//!
//! Clients send zero or an empty string for a limit that the user has not set. runc leaves such a
//! limit unchanged, whereas libcgroups refuses some of these values and removes the limit for
//! others.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The kernel's default period for the CPU quota, in microseconds.
pub(super) const DEFAULT_PERIOD: i64 = 100_000;
const MIN_SHARES: u64 = 2;
const MAX_SHARES: u64 = 262_144;
const UNLIMITED: i64 = -1;

/// The limits of a Create or an Update. Device rules are not included, because no update changes
/// them.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    pub(super) memory: Memory,
    pub(super) cpu: Cpu,
    pids: Pids,
    #[serde(rename = "blockIO")]
    block_io: BlockIo,
    hugepage_limits: Vec<HugepageLimit>,
    pub(super) unified: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Memory {
    pub limit: i64,
    /// The limit for memory and swap together.
    pub swap: Option<i64>,
    reservation: i64,
    swappiness: Option<u64>,
    #[serde(rename = "disableOOMKiller")]
    disable_oom_killer: bool,
    pub check_before_update: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Cpu {
    shares: u64,
    pub quota: i64,
    pub period: i64,
    burst: Option<u64>,
    idle: Option<i64>,
    realtime_runtime: i64,
    realtime_period: i64,
    pub cpus: String,
    pub mems: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Pids {
    limit: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BlockIo {
    weight: u16,
    weight_device: Vec<DeviceLimit>,
    throttle_read_bps_device: Vec<DeviceLimit>,
    throttle_write_bps_device: Vec<DeviceLimit>,
    #[serde(rename = "throttleReadIOPSDevice")]
    throttle_read_iops_device: Vec<DeviceLimit>,
    #[serde(rename = "throttleWriteIOPSDevice")]
    throttle_write_iops_device: Vec<DeviceLimit>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct DeviceLimit {
    major: i64,
    minor: i64,
    weight: u16,
    rate: u64,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HugepageLimit {
    page_size: String,
    limit: u64,
}

/// The limits that must be written in pairs, although an update may name only one half of a pair.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct PairedLimits {
    memory: i64,
    swap: i64,
    quota: i64,
    period: i64,
}

/// A value for one file of a cgroup.
#[derive(Debug)]
pub(super) struct Setting {
    pub file: String,
    pub value: String,
    /// Whether the setting may be skipped on a kernel that lacks the file.
    pub is_optional: bool,
}

/// A list of settings, in the order in which they must be written.
#[derive(Default)]
struct Settings(Vec<Setting>);

impl Settings {
    fn add(&mut self, file: &str, value: Option<impl ToString>) {
        self.add_with(file, value, false);
    }

    fn add_with(&mut self, file: &str, value: Option<impl ToString>, is_optional: bool) {
        let value = value.map(|value| value.to_string());
        self.0.extend(value.map(|value| Setting { file: file.into(), value, is_optional }));
    }
}

/// Returns `value`, unless it is zero or empty.
pub(super) fn non_zero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// Like [`non_zero`], but in the syntax of cgroup v2, where `max` means no limit.
fn non_zero_or_max(value: i64) -> Option<String> {
    non_zero(value).map(|value| if value == UNLIMITED { "max".into() } else { value.to_string() })
}

impl Limits {
    /// Reads the JSON of `linux.resources`.
    pub fn parse(mut resources: serde_json::Value) -> Result<Self> {
        if resources.is_null() {
            return Ok(Self::default());
        }
        remove_nulls(&mut resources);
        let limits: Self = serde_json::from_value(resources)?;
        let sizes = limits.hugepage_limits.iter().map(|limit| &limit.page_size);
        for name in limits.unified.keys().chain(sizes) {
            ensure!(!name.contains('/'), "{name:?} is no name of a cgroup file; remove the slash");
        }
        Ok(limits)
    }

    /// Where these limits have only one half of a pair, takes the other half from `pairs`. It also
    /// stores the new values in `pairs`.
    pub(super) fn complete_pairs(&mut self, pairs: &mut PairedLimits) {
        let (memory, cpu) = (&mut self.memory, &mut self.cpu);
        pairs.memory = non_zero(memory.limit).unwrap_or(pairs.memory);
        pairs.swap = memory.swap.unwrap_or(pairs.swap);
        if memory.limit != 0 || memory.swap.and_then(non_zero).is_some() {
            (memory.limit, memory.swap) = (pairs.memory, Some(pairs.swap));
        }
        pairs.quota = non_zero(cpu.quota).unwrap_or(pairs.quota);
        pairs.period = non_zero(cpu.period).unwrap_or(pairs.period);
        if cpu.quota != 0 || cpu.period != 0 {
            (cpu.quota, cpu.period) = (pairs.quota, pairs.period);
        }
    }

    /// Returns the limit for memory and swap together. Removing the memory limit without naming
    /// swap removes this limit too.
    pub(super) fn memory_and_swap(&self) -> Result<i64> {
        let (limit, swap) = (self.memory.limit, self.memory.swap.unwrap_or(0));
        ensure!(
            swap <= 0 || limit <= swap,
            "the swap limit {swap} includes memory, so it must be at least the memory limit {limit}"
        );
        Ok(if limit == UNLIMITED && swap == 0 { UNLIMITED } else { swap })
    }

    fn pids_max(&self) -> Option<String> {
        non_zero_or_max(self.pids.limit.max(UNLIMITED))
    }

    fn add_hugepages(&self, settings: &mut Settings, suffix: &str) {
        for HugepageLimit { page_size, limit } in &self.hugepage_limits {
            settings.add(&format!("hugetlb.{page_size}.{suffix}"), Some(limit));
            settings.add_with(&format!("hugetlb.{page_size}.rsvd.{suffix}"), Some(limit), true);
        }
    }

    /// Returns the settings for cgroup v1, except those of block devices.
    pub(super) fn v1_settings(&self) -> Result<Vec<Setting>> {
        let Self { memory, cpu, .. } = self;
        if let Some(file) = self.unified.keys().next() {
            anyhow::bail!("{file:?} under `unified` needs cgroup v2, and this node has cgroup v1");
        }
        // The kernel would silently use the nearest valid value.
        ensure!(
            non_zero(cpu.shares).is_none_or(|shares| (MIN_SHARES..=MAX_SHARES).contains(&shares)),
            "CPU shares must be from {MIN_SHARES} to {MAX_SHARES}"
        );
        let mut settings = Settings::default();
        let swap = self.memory_and_swap()?;
        settings.add("memory.limit_in_bytes", non_zero(memory.limit));
        settings.add_with("memory.memsw.limit_in_bytes", non_zero(swap), swap == UNLIMITED);
        settings.add("memory.soft_limit_in_bytes", non_zero(memory.reservation));
        settings.add("memory.oom_control", memory.disable_oom_killer.then_some(1));
        // Clients send -1, as an unsigned number, to keep the node's swappiness.
        settings.add("memory.swappiness", memory.swappiness.filter(|value| *value != u64::MAX));
        settings.add("cpu.shares", non_zero(cpu.shares));
        settings.add("cpu.cfs_period_us", non_zero(cpu.period));
        settings.add("cpu.cfs_quota_us", non_zero(cpu.quota));
        settings.add_with("cpu.cfs_burst_us", cpu.burst, true);
        settings.add("cpu.idle", cpu.idle);
        settings.add("cpu.rt_period_us", non_zero(cpu.realtime_period));
        settings.add("cpu.rt_runtime_us", non_zero(cpu.realtime_runtime));
        settings.add("cpuset.cpus", non_zero(cpu.cpus.as_str()));
        settings.add("cpuset.mems", non_zero(cpu.mems.as_str()));
        settings.add("pids.max", self.pids_max());
        self.add_hugepages(&mut settings, "limit_in_bytes");
        Ok(settings.0)
    }

    /// Returns the settings for cgroup v2, except those of block devices.
    pub(super) fn v2_settings(&self, is_systemd: bool) -> Result<Vec<Setting>> {
        let Self { memory, cpu, .. } = self;
        let mut settings = Settings::default();
        let swap = match (self.memory_and_swap()?, memory.limit) {
            (swap @ ..=0, _) | (swap, UNLIMITED) => non_zero_or_max(swap),
            (_, ..=0) => anyhow::bail!("a swap limit needs a memory limit; set both"),
            (swap, limit) => Some((swap - limit).to_string()),
        };
        // A kernel without swap satisfies both of these values, although it lacks the file.
        let is_optional = matches!(swap.as_deref(), Some("0" | "max"));
        settings.add_with("memory.swap.max", swap, is_optional);
        settings.add("memory.max", non_zero_or_max(memory.limit));
        settings.add("memory.low", non_zero_or_max(memory.reservation));
        settings.add("cpu.idle", cpu.idle);
        // An idle cgroup has no weight, and the kernel refuses to set one.
        let is_idle =
            cpu.idle == Some(1) || self.unified.get("cpu.idle").is_some_and(|on| on == "1");
        settings.add("cpu.weight", non_zero(cpu.shares).filter(|_| !is_idle).map(weight_of_shares));
        settings.add("cpu.max", cpu.max(is_systemd));
        settings.add("cpu.max.burst", cpu.burst);
        settings.add("cpuset.cpus", non_zero(cpu.cpus.as_str()));
        settings.add("cpuset.mems", non_zero(cpu.mems.as_str()));
        settings.add("pids.max", self.pids_max());
        self.add_hugepages(&mut settings, "max");

        settings.0.retain(|setting| !self.unified.contains_key(&setting.file));
        for (file, value) in &self.unified {
            settings.add(file, Some(value));
        }
        Ok(settings.0)
    }

    /// Returns the settings of block devices. They depend on which files the cgroup `has`.
    pub(super) fn block_io(&self, is_unified: bool, has: impl Fn(&str) -> bool) -> Vec<Setting> {
        let (io, mut settings) = (&self.block_io, Settings::default());
        let weights = || match is_unified {
            true if has("io.bfq.weight") => ("io.bfq.weight", "io.bfq.weight"),
            true => ("io.weight", "io.weight"),
            false if has("blkio.weight") => ("blkio.weight", "blkio.weight_device"),
            false => ("blkio.bfq.weight", "blkio.bfq.weight_device"),
        };
        // The spec's weights are from 10 to 1000, and those of `io.weight` from 1 to 10000.
        let scaled = |file, weight: u16| match file {
            "io.weight" => 1 + (i64::from(weight) - 10) * 9999 / 990,
            _ => weight.into(),
        };
        if let Some(weight) = non_zero(io.weight) {
            let (file, _) = weights();
            settings.add(file, Some(scaled(file, weight)));
        }
        for DeviceLimit { major, minor, weight, .. } in &io.weight_device {
            let (_, file) = weights();
            let line = |weight| format!("{major}:{minor} {}", scaled(file, weight));
            settings.add(file, non_zero(*weight).map(line));
        }
        for (devices, name, key) in [
            (&io.throttle_read_bps_device, "read_bps", "rbps"),
            (&io.throttle_write_bps_device, "write_bps", "wbps"),
            (&io.throttle_read_iops_device, "read_iops", "riops"),
            (&io.throttle_write_iops_device, "write_iops", "wiops"),
        ] {
            for DeviceLimit { major, minor, rate, .. } in devices {
                let (file, rate) = match is_unified {
                    true if *rate == 0 => ("io.max".into(), format!("{key}=max")),
                    true => ("io.max".into(), format!("{key}={rate}")),
                    false => (format!("blkio.throttle.{name}_device"), rate.to_string()),
                };
                settings.add(&file, Some(format!("{major}:{minor} {rate}")));
            }
        }
        settings.0
    }
}

impl Cpu {
    /// Returns the value for `cpu.max`.
    fn max(&self, is_systemd: bool) -> Option<String> {
        non_zero(self.quota).or(non_zero(self.period))?;
        let period = non_zero(self.period).unwrap_or(DEFAULT_PERIOD);
        let quota = match self.quota {
            ..=0 => "max".into(),
            // systemd stores the quota in whole percent, so a finer value would change when systemd
            // reloads.
            quota if is_systemd => (percent(quota, period) * i128::from(period) / 100).to_string(),
            quota => quota.to_string(),
        };
        Some(if self.period == 0 { quota } else { format!("{quota} {period}") })
    }
}

/// Returns a quota as a percentage of one processor, rounded up. `period` must not be zero.
pub(super) fn percent(quota: i64, period: i64) -> i128 {
    (i128::from(quota) * 100 + i128::from(period) - 1) / i128::from(period)
}

/// Converts CPU shares to `cpu.weight` with runc's formula, which maps the minimum, the default and
/// the maximum onto each other.
fn weight_of_shares(shares: u64) -> String {
    let power = f64::from(u32::try_from(shares).unwrap_or(u32::MAX)).log2();
    let weight = 10_f64.powf((power * power + 125.0 * power) / 612.0 - 7.0 / 34.0);
    if shares <= MIN_SHARES { 1.0 } else { weight.ceil().min(10_000.0) }.to_string()
}

/// Removes the fields that are `null`, because Go treats them as absent.
fn remove_nulls(value: &mut serde_json::Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(remove_nulls);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_minimum_default_and_maximum_shares_map_to_the_same_weights_as_under_runc() {
        let shares = [1, 2, 1024, MAX_SHARES, u64::MAX];
        assert_eq!(shares.map(weight_of_shares), ["1", "1", "100", "10000", "10000"]);
    }

    #[test]
    fn a_limit_cannot_name_a_file_outside_the_cgroup() {
        assert!(Limits::parse(json!({ "unified": { "pids.max": "1" } })).is_ok());
        assert!(Limits::parse(json!({ "unified": { "../pids.max": "1" } })).is_err());
        let hugepages = json!({ "hugepageLimits": [{ "pageSize": "/../a", "limit": 1 }] });
        assert!(Limits::parse(hugepages).is_err());
    }

    fn v2_files(limits: &Limits) -> Vec<String> {
        let settings = limits.v2_settings(false).unwrap();
        settings.iter().map(|setting| format!("{}={}", setting.file, setting.value)).collect()
    }

    #[test]
    fn a_limit_of_zero_or_null_changes_no_file() {
        let unset = json!({ "memory": { "limit": 0 }, "cpu": { "cpus": "", "quota": null } });
        assert_eq!(v2_files(&Limits::parse(unset).unwrap()), [""; 0]);
        let removed = json!({ "pids": { "limit": -1 } });
        assert_eq!(v2_files(&Limits::parse(removed).unwrap()), ["pids.max=max"]);
    }

    #[test]
    fn the_swap_limit_of_cgroup_v2_excludes_memory() {
        let limits =
            |swap| Limits::parse(json!({ "memory": { "limit": 100, "swap": swap } })).unwrap();
        assert_eq!(v2_files(&limits(150)), ["memory.swap.max=50", "memory.max=100"]);
        assert!(limits(99).v2_settings(false).is_err());
    }

    #[test]
    fn an_update_of_the_quota_keeps_the_period() {
        let mut pairs = PairedLimits::default();
        let original = json!({ "cpu": { "quota": 1000, "period": 5000 } });
        Limits::parse(original).unwrap().complete_pairs(&mut pairs);
        let mut update = Limits::parse(json!({ "cpu": { "quota": 2000 } })).unwrap();
        update.complete_pairs(&mut pairs);
        assert_eq!(v2_files(&update), ["cpu.max=2000 5000"]);
    }
}
