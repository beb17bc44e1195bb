//! Tests of the event channel, and of writing, reading, rotating and pruning logs.

use std::io::Write;
use std::path::Path;

use wasmlsm_audit::log::{self, Entry, Run, Writer};
use wasmlsm_audit::{Event, EventReceiver, Identity, Op, Record, Recorder};
use wasmlsm_policy::Mode;
use wasmlsm_policy::node::Storage;

use crate::read;

fn recorder(dir: &Path, max_size: u64, task: &str) -> Recorder {
    let identity = Identity { task: task.into(), ..Identity::default() };
    Recorder::new(
        Writer::new(Storage { dir: dir.into(), max_size }, identity, Event::of(Op::Start)),
        Mode::Enforce,
    )
}

/// Reads all events of a run. `None` stands for a gap that rotation has left.
fn events(run: &Run) -> Vec<Option<Event>> {
    let mut cursor = run.cursor();
    let next = || match cursor.next_entry().unwrap() {
        Entry::Line(line) => Some(Some(serde_json::from_slice::<Record>(line).unwrap().event)),
        Entry::Gap => Some(None),
        Entry::End => None,
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_run_without_events_has_no_log_and_repeats_become_one_record_with_a_count() {
    let dir = tempfile::tempdir().unwrap();
    recorder(dir.path(), 1 << 30, "quiet").finish();
    let mut busy = recorder(dir.path(), 1 << 30, "busy");
    (0..1000).for_each(|_| busy.record(read("/a")));
    busy.finish();
    let [run] = &log::runs(dir.path()).unwrap()[..] else { panic!("not one run") };
    assert_eq!(
        events(run),
        [Event::of(Op::Start), read("/a"), Event { count: 999, ..read("/a") }].map(Some)
    );
}

#[test]
fn rotation_keeps_the_first_and_latest_records_and_the_totals_count_all() {
    let dir = tempfile::tempdir().unwrap();
    let mut busy = recorder(dir.path(), 1 << 20, "busy");
    (0..2000).for_each(|number| busy.record(read(&format!("/{number}"))));
    busy.finish();
    let run = &log::runs(dir.path()).unwrap()[0];
    let kept = events(run);
    assert_eq!((&kept[1], kept.last().unwrap()), (&Some(read("/0")), &Some(read("/1999"))));
    assert!(kept.len() < 1000 && kept.contains(&None));
    assert_eq!(run.totals().unwrap().counts[0].3, 2000);
}

#[test]
fn pruning_removes_the_oldest_logs_but_not_the_log_of_a_running_task() {
    let dir = tempfile::tempdir().unwrap();
    let mut running = recorder(dir.path(), 512 << 10, "running");
    running.create_log().unwrap();
    for number in 0..20 {
        let mut next = recorder(dir.path(), 512 << 10, &number.to_string());
        (0..100).for_each(|number| next.record(read(&format!("/{number}"))));
        next.finish();
    }
    let tasks: Vec<_> = log::runs(dir.path()).unwrap().into_iter().map(|run| run.task).collect();
    assert!(
        tasks.len() <= 8 && tasks[0] == "running" && tasks.last().unwrap() == "19",
        "{tasks:?}"
    );
}

#[test]
fn a_malformed_line_is_counted_as_dropped_and_the_next_event_still_arrives() {
    let (receiver, sender) = EventReceiver::open(false).unwrap();
    let line = serde_json::to_string(&read("/a")).unwrap();
    write!(std::fs::File::from(sender.pipe), "{{\n{line}\n{{\"op\":\"read\"").unwrap();
    let mut all = Vec::new();
    receiver.finish(|event| all.push((event.op, event.count)));
    assert_eq!(all, [(Op::Read, 1), (Op::Drop, 1), (Op::Drop, 1)]);
}

#[test]
fn a_directory_whose_name_is_not_a_log_name_is_neither_listed_nor_pruned() {
    let dir = tempfile::tempdir().unwrap();
    let unrelated = ["0-old", "2026-backup", "saved-task", "99999999999999999999-task"];
    let unrelated = unrelated.map(|name| dir.path().join("v1").join(name));
    unrelated.iter().for_each(|path| std::fs::create_dir_all(path).unwrap());
    recorder(dir.path(), 1, "task").create_log().unwrap();
    assert!(unrelated.iter().all(|path| path.exists()));
    assert_eq!(log::runs(dir.path()).unwrap().len(), 1);
}

#[test]
fn a_log_that_cannot_be_opened_gives_an_error_and_counts_as_live() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("00000000000000000001-task");
    let run = Run::from_directory(path.clone()).unwrap();
    assert!(!run.is_live() && run.cursor().next_entry().unwrap() == Entry::End);
    std::os::unix::fs::symlink(&path, &path).unwrap();
    assert!(run.is_live() && run.cursor().next_entry().is_err());
    assert!(run.read_identity().is_err() && run.read_totals().is_err());
}

#[test]
fn a_cursor_continues_from_a_stored_position_even_within_an_unfinished_line() {
    let dir = tempfile::tempdir().unwrap();
    let directory = dir.path().join("00000000000000000001-task");
    std::fs::create_dir(&directory).unwrap();
    let write = |name, text| std::fs::write(directory.join(name), text).unwrap();
    let run = Run::from_directory(directory.clone()).unwrap();
    write("0.jsonl", "one\ntw");
    let mut cursor = run.cursor();
    assert_eq!(cursor.next_entry().unwrap(), Entry::Line(b"one\n"));
    assert_eq!(cursor.next_entry().unwrap(), Entry::End);
    let position = cursor.position().unwrap();

    write("0.jsonl", "one\ntwo\n");
    write("1.jsonl", "three\n");
    let mut cursor = run.cursor_at(position).unwrap();
    assert_eq!(cursor.next_entry().unwrap(), Entry::Line(b"two\n"));
    assert_eq!(cursor.next_entry().unwrap(), Entry::Line(b"three\n"));
    assert_eq!(cursor.position().unwrap(), run.end().unwrap());

    let position = run.end().unwrap();
    std::fs::rename(directory.join("1.jsonl"), directory.join("3.jsonl")).unwrap();
    assert_eq!(run.cursor_at(position).unwrap().next_entry().unwrap(), Entry::Gap);
}
