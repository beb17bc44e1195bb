//! A task's audit records, as `wasmlsm` shows them.

use serde_json::Value;

use crate::{eventually, run};

/// The records of the task `id`; none if it has no log.
pub fn of(id: &str) -> Vec<Value> {
    let listed = run(["wasmlsm", "audit", "--json", id]).stdout;
    listed.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// Whether `record` has each field of `wanted`.
pub fn fits(record: &Value, wanted: &Value) -> bool {
    wanted.as_object().expect("fields").iter().all(|(key, value)| record[key] == *value)
}

/// The first record of `id`, which has ended, that has each field of `wanted`.
#[track_caller]
pub fn find(id: &str, wanted: Value) -> Value {
    let all = of(id);
    let found = all.iter().find(|record| fits(record, &wanted)).cloned();
    found.unwrap_or_else(|| {
        panic!("no {wanted} in {}", Vec::from_iter(all.iter().map(Value::to_string)).join("\n"))
    })
}

/// Waits until a task that runs has such a record.
pub fn wait_for(id: &str, wanted: Value) {
    eventually(&format!("{wanted} is recorded"), || of(id).iter().any(|own| fits(own, &wanted)));
}

/// How many events the records of `id` with each field of `wanted` stand for.
pub fn count(id: &str, wanted: Value) -> u64 {
    of(id).iter().filter(|own| fits(own, &wanted)).map(|own| own["count"].as_u64().unwrap()).sum()
}
