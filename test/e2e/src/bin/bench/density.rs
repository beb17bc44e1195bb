//! Measures the memory use of idle containers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use crate::row::Target::{AtMost, Unset};
use crate::row::{Row, Series};
use crate::runtimes::*;

fn processes() -> BTreeSet<PathBuf> {
    let all = fs::read_dir("/proc").expect("/proc is mounted").flatten();
    let numbered = all.filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok());
    numbered.map(|entry| entry.path()).collect()
}

/// Sums `smaps_key`, in KiB, over the mappings whose file name ends in `name`.
fn sum_kib(maps: &str, smaps_key: &str, name: &str) -> f64 {
    let (mut is_selected, mut sum) = (false, 0.0);
    for line in maps.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some(key) if !key.ends_with(':') => is_selected = line.ends_with(name),
            Some(key) if is_selected && key == smaps_key => {
                sum += words.next().and_then(|value| value.parse().ok()).unwrap_or(0.0);
            }
            _ => {}
        }
    }
    sum
}

/// Starts `count` idle containers and returns the `smaps` of every new process, including shims.
fn mappings(runtime: &Runtime, count: u32) -> String {
    crate::row::timed(&runtime.run(PROBE, "say warm"));
    let before = processes();
    let _tasks = Vec::from_iter((0..count).map(|_| runtime.detach(PROBE, "sleep 10000")));
    thread::sleep(Duration::from_secs(2));
    let read = |process: &PathBuf| fs::read_to_string(process.join("smaps")).unwrap_or_default();
    processes().difference(&before).map(read).collect()
}

pub fn idle(setup: &BenchSetup) -> Vec<Row> {
    let row_for = |count: u32, rounds| {
        let share = move |runtime: &Runtime| {
            sum_kib(&mappings(runtime, count), "Pss:", "") / 1024.0 / f64::from(count)
        };
        let all = samplers_for(setup.pick(&[WASMLSM, RUNC, PEER, PEER_LAYER]), share);
        Row::alternate(&format!("PSS of each of {count} idle containers"), "MiB", rounds, all)
            .ratio(WASMLSM, PEER, AtMost(0.6))
            .ratio(WASMLSM, PEER_LAYER, AtMost(0.6))
    };
    let maps = mappings(&setup.wasmlsm(), 20);
    let series = [("resident", "Rss:"), ("proportional", "Pss:")].map(|(name, smaps_key)| {
        Series::new(name, vec![sum_kib(&maps, smaps_key, "/code") / 20.0])
    });
    let shared = Row::new("Compiled code in each of 20", "KiB", series.into()).ratio(
        "proportional",
        "resident",
        Unset,
    );
    vec![row_for(20, 3).charted(), row_for(200, 1), shared]
}
