//! Sets a task's limits, at Create and on an update.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::limits::{Limits, Pairs, Setting, given};
use super::{Cgroup, systemd};
use crate::spec_fixups::items;

/// The file in which an update leaves its [`Pairs`] for the next.
const PAIRS: &str = "limits.json";

impl Cgroup {
    /// Rewrites `resources` to what libcontainer gets right before init runs. The limits that are
    /// returned are for [`Self::finish_limits`].
    pub fn rewrite_resources(&self, resources: &mut Value) -> Result<Limits> {
        let limits = Limits::parse(resources.clone()).context("cannot read `linux.resources`")?;
        let (settings, swap) = (self.settings(&limits)?, limits.memory_and_swap()?);
        let mut early = json!({ "devices": device_rules(resources["devices"].take()) });
        if self.is_unified {
            // Under either driver, libcgroups writes the files of `unified` as they are.
            let (optional, required): (Vec<_>, Vec<_>) =
                settings.into_iter().partition(|setting| setting.is_optional);
            let files = required.into_iter().map(|setting| (setting.file, setting.value.into()));
            early["unified"] = Map::from_iter(files).into();
            // In this form systemd learns of the swap limit, and the kernel may lack its file.
            if optional.iter().any(|setting| setting.file == "memory.swap.max") {
                early["memory"] = json!({ "limit": given(limits.memory.limit), "swap": swap });
            }
        } else {
            // These bound what init takes while it loads the workload.
            let cpu = &limits.cpu;
            early["memory"] =
                given(limits.memory.limit).map(|limit| json!({ "limit": limit })).into();
            early["cpu"] = json!({
                "quota": given(cpu.quota),
                "period": given(cpu.period),
                "cpus": given(cpu.cpus.as_str()),
                "mems": given(cpu.mems.as_str()),
            });
            early["network"] = resources["network"].take();
        }
        *resources = early;
        Ok(limits)
    }

    /// Sets the rest of `limits`, once libcontainer has made the cgroup and before the task starts.
    pub fn finish_limits(&self, limits: &Limits) -> Result<()> {
        let mut settings = self.settings(limits)?;
        settings.retain(|setting| !self.is_unified || setting.is_optional);
        settings.extend(self.block_io(limits));
        self.write(&settings)
    }

    /// Changes the limits that the JSON `resources` names. The task started with `original`, and
    /// `directory` is one that is removed with it.
    ///
    /// libcgroups is not used here, since it would replace every device program of the cgroup.
    pub fn update(&self, resources: &[u8], original: Value, directory: &Path) -> Result<()> {
        static UPDATING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = UPDATING.lock().unwrap_or_else(PoisonError::into_inner);

        let mut limits = Limits::parse(serde_json::from_slice(resources)?)?;
        let mut pairs = Pairs::default();
        match fs::read(directory.join(PAIRS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Limits::parse(original)?.complete(&mut pairs);
            }
            stored => pairs = serde_json::from_slice(&stored?)?,
        }
        limits.complete(&mut pairs);
        let mut settings = self.settings(&limits)?;
        settings.extend(self.block_io(&limits));
        self.check_memory_use(&limits)?;
        if let Some(unit) = self.unit() {
            let weights = self.io_weights()?;
            systemd::set_properties(&unit, &settings)?;
            settings.splice(..0, weights);
        }
        self.write(&settings)?;
        let staged = directory.join(PAIRS).with_extension("new");
        fs::write(&staged, serde_json::to_vec(&pairs)?)?;
        Ok(fs::rename(staged, directory.join(PAIRS))?)
    }

    fn settings(&self, limits: &Limits) -> Result<Vec<Setting>> {
        if self.is_unified { limits.version_2(self.is_systemd()) } else { limits.version_1() }
    }

    fn block_io(&self, limits: &Limits) -> Vec<Setting> {
        let mut settings = limits.block_io(self.is_unified, |file| self.file(file).exists());
        // What `unified` says of a file has the last word, so it is written again after these.
        let is_written = |file: &String| settings.iter().any(|setting| setting.file == *file);
        let again = limits.unified.clone().into_iter().filter(|(file, _)| is_written(file));
        let again = again.map(|(file, value)| Setting { file, value, is_optional: false });
        let again = Vec::from_iter(again);
        settings.extend(again);
        settings
    }

    /// The I/O weights as they are now. systemd resets them whenever any property changes.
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

    /// Cgroup v1 refuses a limit below what the task uses. Cgroup v2 would kill the task.
    fn check_memory_use(&self, limits: &Limits) -> Result<()> {
        let limit = limits.memory.limit;
        if self.is_unified && limits.memory.check_before_update && limit > 0 {
            let used: i64 = fs::read_to_string(self.file("memory.current"))?.trim().parse()?;
            ensure!(used < limit, "the task uses {used} bytes, which is over the limit {limit}");
        }
        Ok(())
    }

    /// The path of a file such as `memory.max`, whose name starts with its controller.
    fn file(&self, name: &str) -> PathBuf {
        self.directory_in(name.split('.').next().unwrap_or_default()).join(name)
    }

    fn write(&self, settings: &[Setting]) -> Result<()> {
        let write = |Setting { file, value, is_optional }: &Setting| -> io::Result<()> {
            let mut file = match File::options().write(true).open(self.file(file)) {
                Err(error) if *is_optional && error.kind() == ErrorKind::NotFound => return Ok(()),
                file => file?,
            };
            // The kernel takes one line from each write.
            value.split_inclusive('\n').try_for_each(|line| file.write_all(line.as_bytes()))
        };
        let cannot =
            |setting: &Setting| format!("cannot set {:?} to {:?}", setting.file, setting.value);
        // The kernel checks some values against others, such as memory against swap and the quota
        // against the burst, so one that it refuses may be right once the rest have been written.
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

/// The spec's device `rules`, for libcgroups, which appends those of the default devices.
fn device_rules(mut rules: Value) -> Vec<Value> {
    for rule in items(&mut rules).iter_mut().filter_map(Value::as_object_mut) {
        // To runc, -1 is any number and an empty type is any type.
        rule.retain(|name, value| *value != -1 && (name != "type" || *value != ""));
    }
    // runc starts from no device, and a new cgroup from all.
    let mut all = vec![json!({ "allow": false, "access": "rwm" })];
    all.extend_from_slice(items(&mut rules));
    all
}
