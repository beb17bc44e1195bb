//! Reads a task's audit records through `wasmlsm audit --json`.

use serde_json::Value;

use crate::{eventually, run};

/// Returns the records of the task `id`. The list is empty if the task has no log.
pub fn read_all(id: &str) -> Vec<Value> {
    let output = run(["wasmlsm", "audit", "--json", id]).stdout;
    output.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// Returns whether `record` has every key of the JSON object `fields`, with the same value.
pub fn has_fields(record: &Value, fields: &Value) -> bool {
    fields.as_object().expect("fields").iter().all(|(key, value)| record[key] == *value)
}

/// Returns the first record of the task `id` that has `fields`, and panics if there is none. It
/// does not wait, so the task must have ended.
#[track_caller]
pub fn find(id: &str, fields: Value) -> Value {
    let records = read_all(id);
    let found = records.iter().find(|record| has_fields(record, &fields)).cloned();
    found.unwrap_or_else(|| {
        panic!("no {fields} in {}", Vec::from_iter(records.iter().map(Value::to_string)).join("\n"))
    })
}

/// Waits until the running task `id` has a record with `fields`.
pub fn wait_for(id: &str, fields: Value) {
    eventually(&format!("{fields} is recorded"), || {
        read_all(id).iter().any(|record| has_fields(record, &fields))
    });
}

/// Returns the number of events in the records of `id` that have `fields`. One record can stand for
/// several identical events.
pub fn count(id: &str, fields: Value) -> u64 {
    read_all(id)
        .iter()
        .filter(|record| has_fields(record, &fields))
        .map(|record| record["count"].as_u64().unwrap())
        .sum()
}
