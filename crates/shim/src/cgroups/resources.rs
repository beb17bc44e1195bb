//! Writes a task's limits to its cgroups, at Create and at Update.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::limits::{Limits, PairedLimits, Setting, non_zero};
use super::{Cgroup, systemd};
use crate::sys::json::items;

/// The file in which an update stores its [`PairedLimits`] for the next update.
const PAIRED_LIMITS_FILE: &str = "limits.json";

impl Cgroup {
    /// Reduces `resources` to the limits that libcontainer sets correctly before init runs. The
    /// returned limits must be passed to [`Self::finish_limits`] afterwards.
    pub fn rewrite_resources(&self, resources: &mut Value) -> Result<Limits> {
        let limits = Limits::parse(resources.clone()).context("cannot read `linux.resources`")?;
        let (settings, swap) = (self.settings(&limits)?, limits.memory_and_swap()?);
        let mut early = json!({ "devices": device_rules(resources["devices"].take()) });
        if self.is_unified {
            // Under both drivers, libcgroups writes the entries of `unified` without changing them.
            let (optional, required): (Vec<_>, Vec<_>) =
                settings.into_iter().partition(|setting| setting.is_optional);
            let files = required.into_iter().map(|setting| (setting.file, setting.value.into()));
            early["unified"] = Map::from_iter(files).into();
            // In this form the swap limit reaches systemd, and libcgroups tolerates a kernel that
            // lacks the file.
            if optional.iter().any(|setting| setting.file == "memory.swap.max") {
                early["memory"] = json!({ "limit": non_zero(limits.memory.limit), "swap": swap });
            }
        } else {
            // These limits must apply while init loads the workload.
            let cpu = &limits.cpu;
            early["memory"] =
                non_zero(limits.memory.limit).map(|limit| json!({ "limit": limit })).into();
            early["cpu"] = json!({
                "quota": non_zero(cpu.quota),
                "period": non_zero(cpu.period),
                "cpus": non_zero(cpu.cpus.as_str()),
                "mems": non_zero(cpu.mems.as_str()),
            });
            early["network"] = resources["network"].take();
        }
        *resources = early;
        Ok(limits)
    }

    /// Writes the remaining `limits`, after libcontainer has created the cgroup and before the task
    /// starts.
    pub fn finish_limits(&self, limits: &Limits) -> Result<()> {
        let mut settings = self.settings(limits)?;
        settings.retain(|setting| !self.is_unified || setting.is_optional);
        settings.extend(self.block_io(limits));
        self.write(&settings)
    }

    /// Changes the limits that the JSON `resources` names. `original` has the limits that the task
    /// started with, and `directory` is a directory that is removed with the task.
    ///
    /// libcgroups is not used here, because it would replace every device program of the cgroup.
    pub fn update(&self, resources: &[u8], original: Value, directory: &Path) -> Result<()> {
        static UPDATING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = UPDATING.lock().unwrap_or_else(PoisonError::into_inner);

        let mut limits = Limits::parse(serde_json::from_slice(resources)?)?;
        let mut pairs = PairedLimits::default();
        match fs::read(directory.join(PAIRED_LIMITS_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Limits::parse(original)?.complete_pairs(&mut pairs);
            }
            stored => pairs = serde_json::from_slice(&stored?)?,
        }
        limits.complete_pairs(&mut pairs);
        let mut settings = self.settings(&limits)?;
        settings.extend(self.block_io(&limits));
        self.check_memory_use(&limits)?;
        if let Some(unit) = self.unit() {
            let weights = self.io_weights()?;
            systemd::set_properties(&unit, &settings)?;
            settings.splice(..0, weights);
        }
        self.write(&settings)?;
        let staged = directory.join(PAIRED_LIMITS_FILE).with_extension("new");
        fs::write(&staged, serde_json::to_vec(&pairs)?)?;
        Ok(fs::rename(staged, directory.join(PAIRED_LIMITS_FILE))?)
    }

    fn settings(&self, limits: &Limits) -> Result<Vec<Setting>> {
        if self.is_unified { limits.v2_settings(self.is_systemd()) } else { limits.v1_settings() }
    }

    fn block_io(&self, limits: &Limits) -> Vec<Setting> {
        let mut settings = limits.block_io(self.is_unified, |file| self.file(file).exists());
        // An entry of `unified` takes precedence, so it is written again after these settings.
        let is_written = |file: &String| settings.iter().any(|setting| setting.file == *file);
        let again = limits.unified.clone().into_iter().filter(|(file, _)| is_written(file));
        let again = again.map(|(file, value)| Setting { file, value, is_optional: false });
        let again = Vec::from_iter(again);
        settings.extend(again);
        settings
    }

    /// Reads the current I/O weights, because systemd resets them whenever any property changes.
    fn io_weights(&self) -> Result<Vec<Setting>> {
        let mut weights = Vec::new();
        for file in ["io.weight", "io.bfq.weight"] {
            match fs::read_to_string(self.file(file)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                value => {
                    weights.push(Setting { file: file.into(), value: value?, is_optional: true })
                }
            }
        }
        Ok(weights)
    }

    /// Refuses a memory limit below the task's current use, if the request asks for that check.
    /// Cgroup v1 refuses such a limit itself, whereas cgroup v2 would kill the task.
    fn check_memory_use(&self, limits: &Limits) -> Result<()> {
        let limit = limits.memory.limit;
        if self.is_unified && limits.memory.check_before_update && limit > 0 {
            let used: i64 = fs::read_to_string(self.file("memory.current"))?.trim().parse()?;
            ensure!(used < limit, "the task uses {used} bytes, which is over the limit {limit}");
        }
        Ok(())
    }

    /// Returns the path of a cgroup file such as `memory.max`. The first part of the name is its
    /// controller.
    fn file(&self, name: &str) -> PathBuf {
        self.directory_in(name.split('.').next().unwrap_or_default()).join(name)
    }

    fn write(&self, settings: &[Setting]) -> Result<()> {
        let write = |Setting { file, value, is_optional }: &Setting| -> io::Result<()> {
            let mut file = match File::options().write(true).open(self.file(file)) {
                Err(error) if *is_optional && error.kind() == ErrorKind::NotFound => return Ok(()),
                file => file?,
            };
            // The kernel accepts only one line in each write.
            value.split_inclusive('\n').try_for_each(|line| file.write_all(line.as_bytes()))
        };
        let cannot =
            |setting: &Setting| format!("cannot set {:?} to {:?}", setting.file, setting.value);
        // The kernel checks some values against others, such as memory against swap and the quota
        // against the burst. A value that it refuses is therefore tried again after the others have
        // been written.
        let mut refused = Vec::new();
        for setting in settings {
            match write(setting) {
                Err(error) if error.kind() == ErrorKind::InvalidInput => refused.push(setting),
                written => written.with_context(|| cannot(setting))?,
            }
        }
        refused.into_iter().try_for_each(|setting| write(setting).with_context(|| cannot(setting)))
    }
}

/// Converts the spec's device `rules` for libcgroups, which appends the rules for the default
/// devices.
fn device_rules(mut rules: Value) -> Vec<Value> {
    for rule in items(&mut rules).iter_mut().filter_map(Value::as_object_mut) {
        // For runc, -1 means any device number, and an empty type means any type.
        rule.retain(|name, value| *value != -1 && (name != "type" || *value != ""));
    }
    // runc starts with all devices denied, whereas a new cgroup allows them all.
    let mut all = vec![json!({ "allow": false, "access": "rwm" })];
    all.extend_from_slice(items(&mut rules));
    all
}
