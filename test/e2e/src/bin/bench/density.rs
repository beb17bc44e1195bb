//! The memory of idle containers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use crate::contender::*;
use crate::row::Target::{AtMost, Unset};
use crate::row::{Row, Series};

fn processes() -> BTreeSet<PathBuf> {
    let all = fs::read_dir("/proc").expect("it is mounted").flatten();
    let numbered = all.filter(|own| own.file_name().to_string_lossy().parse::<u32>().is_ok());
    numbered.map(|own| own.path()).collect()
}

/// The sum of `field` in KiB, over the mappings whose file name ends in `name`.
fn total(maps: &str, field: &str, name: &str) -> f64 {
    let (mut counts, mut sum) = (false, 0.0);
    for line in maps.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some(key) if !key.ends_with(':') => counts = line.ends_with(name),
            Some(key) if counts && key == field => {
                sum += words.next().and_then(|own| own.parse().ok()).unwrap_or(0.0);
            }
            _ => {}
        }
    }
    sum
}

/// The mappings of every process that `count` idle containers bring, shims included.
fn mappings(contender: &Contender, count: u32) -> String {
    crate::row::timed(&contender.run(PROBE, "say warm"));
    let before = processes();
    let _tasks = Vec::from_iter((0..count).map(|_| contender.detach(PROBE, "sleep 10000")));
    thread::sleep(Duration::from_secs(2));
    let read = |process: &PathBuf| fs::read_to_string(process.join("smaps")).unwrap_or_default();
    processes().difference(&before).map(read).collect()
}

pub fn idle(field: &Field) -> Vec<Row> {
    let of = |count: u32, rounds| {
        let share = move |own: &Contender| {
            total(&mappings(own, count), "Pss:", "") / 1024.0 / f64::from(count)
        };
        let all = each(field.pick(&[OURS, RUNC, PEER, PEER_LAYER]), share);
        Row::alternate(&format!("PSS of each of {count} idle containers"), "MiB", rounds, all)
            .ratio(OURS, PEER, AtMost(0.6))
            .ratio(OURS, PEER_LAYER, AtMost(0.6))
    };
    let maps = mappings(&field.ours(), 20);
    let series = [("resident", "Rss:"), ("proportional", "Pss:")]
        .map(|(name, field)| Series::new(name, vec![total(&maps, field, "/code") / 20.0]));
    let shared = Row::new("Compiled code in each of 20", "KiB", series.into()).ratio(
        "proportional",
        "resident",
        Unset,
    );
    vec![of(20, 3).charted(), of(200, 1), shared]
}
