//! Reads a task's resource usage into the protobuf message that containerd expects for each cgroup
//! version.

use anyhow::{Context, Result};
use containerd_shim::protos::cgroups::metrics as v1;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::protobuf::{Message as _, MessageField};
use libcgroups::common::CgroupManager;
use libcgroups::stats::{BlkioDeviceStat, MemoryData, Stats};
use prost::Message;

use super::Cgroup;

impl Cgroup {
    pub fn metrics(&self) -> Result<Any> {
        let (version, value) = if self.is_unified {
            ("v2", self.v2_metrics()?.encode_to_vec())
        } else {
            (
                "v1",
                v1_metrics(&self.manager()?.stats().context("cannot read the task's cgroups")?)
                    .write_to_bytes()?,
            )
        };
        Ok(Any {
            type_url: format!("io.containerd.cgroups.{version}.Metrics"),
            value,
            ..Any::default()
        })
    }

    /// Reads the cgroup v2 metrics. The values of a controller that is not enabled are zero.
    fn v2_metrics(&self) -> Result<Metrics> {
        let directory = self.directory();
        let read = |name| match std::fs::read_to_string(directory.join(name)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(String::new()),
            text => text.with_context(|| format!("cannot read the task's {name}")),
        };
        let single = |name| match read(name)?.trim() {
            "" => Ok(0),
            "max" => Ok(u64::MAX),
            number => number.parse().with_context(|| format!("cannot read the task's {name}")),
        };
        let cpu = std::fs::read_to_string(directory.join("cpu.stat"))
            .context("cannot read the task's cgroup")?;
        let (memory, events) = (read("memory.stat")?, read("memory.events")?);
        let device = |line: &str| {
            let (major, minor) = line.split(' ').next()?.split_once(':')?;
            let pairs = line.replace(' ', "\n").replace('=', " ");
            Some(IoEntry {
                major: major.parse().ok()?,
                minor: minor.parse().ok()?,
                ..IoEntry::read(&pairs)
            })
        };
        Ok(Metrics {
            pids: Some(Pids { current: single("pids.current")?, limit: single("pids.max")? }),
            cpu: Some(Cpu::read(&cpu)),
            memory: Some(Memory {
                usage: single("memory.current")?,
                usage_limit: single("memory.max")?,
                swap_usage: single("memory.swap.current")?,
                swap_limit: single("memory.swap.max")?,
                max_usage: single("memory.peak")?,
                ..Memory::read(&memory)
            }),
            io: Some(Io { usage: read("io.stat")?.lines().filter_map(device).collect() }),
            memory_events: Some(MemoryEvents::read(&events)),
        })
    }
}

fn v1_metrics(stats: &Stats) -> v1::Metrics {
    let Stats { cpu, pids, blkio, memory, .. } = stats;
    let entry = |data: &MemoryData| {
        let MemoryData { usage, max_usage: max, fail_count: failcnt, limit } = *data;
        MessageField::some(v1::MemoryEntry { limit, usage, max, failcnt, ..Default::default() })
    };
    let devices = |list: &[BlkioDeviceStat]| {
        let device = |stat: &BlkioDeviceStat| {
            let op = stat.op_type.clone().unwrap_or_default();
            v1::BlkIOEntry {
                op,
                major: stat.major,
                minor: stat.minor,
                value: stat.value,
                ..Default::default()
            }
        };
        list.iter().map(device).collect()
    };
    let count = |name: &str| memory.stats.get(name).copied().unwrap_or(0);

    let mut metrics = v1::Metrics::new();
    let pids_metrics = metrics.mut_pids();
    (pids_metrics.current, pids_metrics.limit) = (pids.current, pids.limit);
    let usage = metrics.mut_cpu().mut_usage();
    // The kernel gives these two in hundredths of a second.
    (usage.user, usage.kernel) =
        (cpu.usage.usage_user * 10_000_000, cpu.usage.usage_kernel * 10_000_000);
    (usage.total, usage.per_cpu) = (cpu.usage.usage_total, cpu.usage.per_core_usage_total.clone());
    let throttling = metrics.mut_cpu().mut_throttling();
    (throttling.periods, throttling.throttled_periods) =
        (cpu.throttling.periods, cpu.throttling.throttled_periods);
    throttling.throttled_time = cpu.throttling.throttled_time;
    let blkio_metrics = metrics.mut_blkio();
    (blkio_metrics.io_service_bytes_recursive, blkio_metrics.io_serviced_recursive) =
        (devices(&blkio.service_bytes), devices(&blkio.serviced));
    metrics.set_memory(v1::MemoryStat {
        cache: count("cache"),
        rss: count("rss"),
        mapped_file: count("mapped_file"),
        pg_fault: count("pgfault"),
        pg_maj_fault: count("pgmajfault"),
        inactive_file: count("inactive_file"),
        active_file: count("active_file"),
        hierarchical_memory_limit: count("hierarchical_memory_limit"),
        total_cache: count("total_cache"),
        total_rss: count("total_rss"),
        total_pg_fault: count("total_pgfault"),
        total_pg_maj_fault: count("total_pgmajfault"),
        total_inactive_file: count("total_inactive_file"),
        total_active_file: count("total_active_file"),
        usage: entry(&memory.memory),
        swap: entry(&memory.memswap),
        kernel: entry(&memory.kernel),
        kernel_tcp: entry(&memory.kernel_tcp),
        ..Default::default()
    });
    metrics
}

/// Declares those messages of `io.containerd.cgroups.v2` that contain only numbers, because
/// `containerd-shim` 0.8 lacks them. The generated `read` takes each field from the line of a
/// cgroup file that starts with the field's name.
macro_rules! counters {
    ($($name:ident { $($field:ident = $tag:literal),* $(,)? })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        struct $name { $(#[prost(uint64, tag = $tag)] $field: u64,)* }

        impl $name {
            #[allow(dead_code)]
            fn read(text: &str) -> Self {
                let value = |name| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
                Self { $($field: value(stringify!($field)).unwrap_or(0),)* }
            }
        }
    )*};
}

counters! {
    Pids { current = "1", limit = "2" }
    Cpu { usage_usec = "1", user_usec = "2", system_usec = "3", nr_periods = "4", nr_throttled = "5", throttled_usec = "6" }
    Memory {
        anon = "1", file = "2", kernel_stack = "3", slab = "4", sock = "5", shmem = "6",
        file_mapped = "7", file_dirty = "8", file_writeback = "9", anon_thp = "10",
        inactive_anon = "11", active_anon = "12", inactive_file = "13", active_file = "14",
        unevictable = "15", pgfault = "18", pgmajfault = "19", usage = "32", usage_limit = "33",
        swap_usage = "34", swap_limit = "35", max_usage = "36",
    }
    IoEntry { major = "1", minor = "2", rbytes = "3", wbytes = "4", rios = "5", wios = "6" }
    MemoryEvents { low = "1", high = "2", max = "3", oom = "4", oom_kill = "5" }
}

#[derive(Clone, PartialEq, Message)]
struct Io {
    #[prost(message, repeated, tag = "1")]
    usage: Vec<IoEntry>,
}

#[derive(Clone, PartialEq, Message)]
struct Metrics {
    #[prost(message, optional, tag = "1")]
    pids: Option<Pids>,
    #[prost(message, optional, tag = "2")]
    cpu: Option<Cpu>,
    #[prost(message, optional, tag = "4")]
    memory: Option<Memory>,
    #[prost(message, optional, tag = "6")]
    io: Option<Io>,
    #[prost(message, optional, tag = "8")]
    memory_events: Option<MemoryEvents>,
}
