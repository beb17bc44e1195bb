//! The spec's `linux.resources` as runc reads it, and what that puts in each cgroup file.
//!
//! Clients send zero or an empty string for a limit that the user has not named. To runc that means
//! "leave it alone", while libcgroups refuses some such values and lifts the limit for others.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The kernel's period of the CPU quota, in microseconds.
pub(super) const DEFAULT_PERIOD: i64 = 100_000;
const MIN_SHARES: u64 = 2;
const MAX_SHARES: u64 = 262_144;
const UNLIMITED: i64 = -1;

/// The limits of a Create or an update. Device rules are not among them: no update changes those.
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
    /// This counts memory and swap together.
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

/// The values that the kernel needs in pairs, of which an update may name only one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Pairs {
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
    /// Whether nothing is lost if the kernel lacks the file.
    pub is_optional: bool,
}

/// Settings in the order in which to write them.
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

/// `value`, unless it is zero or empty.
pub(super) fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// The same in the words of cgroup v2, which has `max` for no limit.
fn given_or_max(value: i64) -> Option<String> {
    given(value).map(|value| if value == UNLIMITED { "max".into() } else { value.to_string() })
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

    /// Completes each pair of which these limits have only one half, and notes the outcome in `pairs`.
    pub(super) fn complete(&mut self, pairs: &mut Pairs) {
        let (memory, cpu) = (&mut self.memory, &mut self.cpu);
        pairs.memory = given(memory.limit).unwrap_or(pairs.memory);
        pairs.swap = memory.swap.unwrap_or(pairs.swap);
        if memory.limit != 0 || memory.swap.and_then(given).is_some() {
            (memory.limit, memory.swap) = (pairs.memory, Some(pairs.swap));
        }
        pairs.quota = given(cpu.quota).unwrap_or(pairs.quota);
        pairs.period = given(cpu.period).unwrap_or(pairs.period);
        if cpu.quota != 0 || cpu.period != 0 {
            (cpu.quota, cpu.period) = (pairs.quota, pairs.period);
        }
    }

    /// The limit of memory and swap together. Lifting the limit of memory alone lifts this too.
    pub(super) fn memory_and_swap(&self) -> Result<i64> {
        let (limit, swap) = (self.memory.limit, self.memory.swap.unwrap_or(0));
        ensure!(
            swap <= 0 || limit <= swap,
            "the swap limit {swap} includes memory, so it must be at least the memory limit {limit}"
        );
        Ok(if limit == UNLIMITED && swap == 0 { UNLIMITED } else { swap })
    }

    fn pids_max(&self) -> Option<String> {
        given_or_max(self.pids.limit.max(UNLIMITED))
    }

    fn add_hugepages(&self, settings: &mut Settings, suffix: &str) {
        for HugepageLimit { page_size, limit } in &self.hugepage_limits {
            settings.add(&format!("hugetlb.{page_size}.{suffix}"), Some(limit));
            settings.add_with(&format!("hugetlb.{page_size}.rsvd.{suffix}"), Some(limit), true);
        }
    }

    /// The settings of cgroup v1, without those of block devices.
    pub(super) fn version_1(&self) -> Result<Vec<Setting>> {
        let Self { memory, cpu, .. } = self;
        if let Some(file) = self.unified.keys().next() {
            anyhow::bail!("{file:?} under `unified` needs cgroup v2, and this node has cgroup v1");
        }
        // The kernel would take the nearest value without a word.
        ensure!(
            given(cpu.shares).is_none_or(|shares| (MIN_SHARES..=MAX_SHARES).contains(&shares)),
            "CPU shares must be from {MIN_SHARES} to {MAX_SHARES}"
        );
        let mut settings = Settings::default();
        let swap = self.memory_and_swap()?;
        settings.add("memory.limit_in_bytes", given(memory.limit));
        settings.add_with("memory.memsw.limit_in_bytes", given(swap), swap == UNLIMITED);
        settings.add("memory.soft_limit_in_bytes", given(memory.reservation));
        settings.add("memory.oom_control", memory.disable_oom_killer.then_some(1));
        // Clients send -1, as an unsigned number, for the node's swappiness.
        settings.add("memory.swappiness", memory.swappiness.filter(|value| *value != u64::MAX));
        settings.add("cpu.shares", given(cpu.shares));
        settings.add("cpu.cfs_period_us", given(cpu.period));
        settings.add("cpu.cfs_quota_us", given(cpu.quota));
        settings.add_with("cpu.cfs_burst_us", cpu.burst, true);
        settings.add("cpu.idle", cpu.idle);
        settings.add("cpu.rt_period_us", given(cpu.realtime_period));
        settings.add("cpu.rt_runtime_us", given(cpu.realtime_runtime));
        settings.add("cpuset.cpus", given(cpu.cpus.as_str()));
        settings.add("cpuset.mems", given(cpu.mems.as_str()));
        settings.add("pids.max", self.pids_max());
        self.add_hugepages(&mut settings, "limit_in_bytes");
        Ok(settings.0)
    }

    /// The settings of cgroup v2, without those of block devices.
    pub(super) fn version_2(&self, is_systemd: bool) -> Result<Vec<Setting>> {
        let Self { memory, cpu, .. } = self;
        let mut settings = Settings::default();
        let swap = match (self.memory_and_swap()?, memory.limit) {
            (swap @ ..=0, _) | (swap, UNLIMITED) => given_or_max(swap),
            (_, ..=0) => anyhow::bail!("a swap limit needs a memory limit; set both"),
            (swap, limit) => Some((swap - limit).to_string()),
        };
        // A kernel that has no swap keeps either of these.
        let is_optional = matches!(swap.as_deref(), Some("0" | "max"));
        settings.add_with("memory.swap.max", swap, is_optional);
        settings.add("memory.max", given_or_max(memory.limit));
        settings.add("memory.low", given_or_max(memory.reservation));
        settings.add("cpu.idle", cpu.idle);
        // An idle group has no weight, and the kernel refuses one.
        let is_idle =
            cpu.idle == Some(1) || self.unified.get("cpu.idle").is_some_and(|on| on == "1");
        settings.add("cpu.weight", given(cpu.shares).filter(|_| !is_idle).map(weight_of_shares));
        settings.add("cpu.max", cpu.max(is_systemd));
        settings.add("cpu.max.burst", cpu.burst);
        settings.add("cpuset.cpus", given(cpu.cpus.as_str()));
        settings.add("cpuset.mems", given(cpu.mems.as_str()));
        settings.add("pids.max", self.pids_max());
        self.add_hugepages(&mut settings, "max");

        settings.0.retain(|setting| !self.unified.contains_key(&setting.file));
        for (file, value) in &self.unified {
            settings.add(file, Some(value));
        }
        Ok(settings.0)
    }

    /// The settings of block devices. These depend on which files the cgroup `has`.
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
        if let Some(weight) = given(io.weight) {
            let (file, _) = weights();
            settings.add(file, Some(scaled(file, weight)));
        }
        for DeviceLimit { major, minor, weight, .. } in &io.weight_device {
            let (_, file) = weights();
            let line = |weight| format!("{major}:{minor} {}", scaled(file, weight));
            settings.add(file, given(*weight).map(line));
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
    /// The text of `cpu.max`.
    fn max(&self, is_systemd: bool) -> Option<String> {
        given(self.quota).or(given(self.period))?;
        let period = given(self.period).unwrap_or(DEFAULT_PERIOD);
        let quota = match self.quota {
            ..=0 => "max".into(),
            // systemd stores whole percents. A finer quota would change when it reloads.
            quota if is_systemd => (percent(quota, period) * i128::from(period) / 100).to_string(),
            quota => quota.to_string(),
        };
        Some(if self.period == 0 { quota } else { format!("{quota} {period}") })
    }
}

/// How many percent of one processor a quota is, rounded up. `period` must not be zero.
pub(super) fn percent(quota: i64, period: i64) -> i128 {
    (i128::from(quota) * 100 + i128::from(period) - 1) / i128::from(period)
}

/// runc's curve, which maps the least, the default and the most shares to those of `cpu.weight`.
fn weight_of_shares(shares: u64) -> String {
    let power = f64::from(u32::try_from(shares).unwrap_or(u32::MAX)).log2();
    let weight = 10_f64.powf((power * power + 125.0 * power) / 612.0 - 7.0 / 34.0);
    if shares <= MIN_SHARES { 1.0 } else { weight.ceil().min(10_000.0) }.to_string()
}

/// Go reads `null` as an absent field.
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
    fn the_least_default_and_most_shares_are_the_least_default_and_most_weight() {
        let shares = [1, 2, 1024, MAX_SHARES, u64::MAX];
        assert_eq!(shares.map(weight_of_shares), ["1", "1", "100", "10000", "10000"]);
    }

    #[test]
    fn a_limit_names_no_file_outside_the_cgroup() {
        assert!(Limits::parse(json!({ "unified": { "pids.max": "1" } })).is_ok());
        assert!(Limits::parse(json!({ "unified": { "../pids.max": "1" } })).is_err());
        let hugepages = json!({ "hugepageLimits": [{ "pageSize": "/../a", "limit": 1 }] });
        assert!(Limits::parse(hugepages).is_err());
    }
}
