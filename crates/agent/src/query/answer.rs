//! Answers a namespace's questions from the files that the shim writes on this node.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use k8s_openapi::ByteString;
use serde::Serialize;
use wasmlsm_audit::log::{self, Entry, Position, Run};
use wasmlsm_audit::{Event, Identity, Op, Record, TASK_POLICY, TRACE_IDENTITY, VERSION};
use wasmlsm_policy::Mode;

use super::resource::{Answer, LogItem, PodNames};

/// With one more record and in base64, this stays below the 1.5 MiB that etcd stores.
const MAX_PAGE_BYTES: usize = 512 << 10;
/// One answer reads about this much of the logs, so that other tenants' queries get their turn.
const MAX_READ_BYTES: usize = 16 << 20;
const BAD_CONTINUE: &str = "`continue` is not from an earlier answer to this question";

/// The directories that the answers come from.
#[derive(Debug, Clone)]
pub struct NodeFiles {
    /// The audit logs.
    pub logs: PathBuf,
    /// The descriptions of the running tasks.
    pub tasks: PathBuf,
}

/// The items of one answer.
#[derive(Default)]
pub(super) struct Page(Vec<u8>);

impl Page {
    pub fn push(&mut self, item: &impl Serialize) -> serde_json::Result<()> {
        serde_json::to_writer(&mut self.0, item)?;
        self.0.push(b'\n');
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.0.len() >= MAX_PAGE_BYTES
    }

    pub fn finish(self, continue_from: Option<String>) -> Answer {
        Answer { items: ByteString(self.0), continue_from, error: None }
    }
}

/// The pod of `task`, if that pod is in `namespace`. This is the check that keeps tenants apart. A
/// task that has no pod never passes it, because its namespace is one of containerd's.
fn pod_in<'a>(namespace: &str, task: &'a Identity) -> Option<&'a str> {
    task.pod.as_deref().filter(|_| task.namespace == namespace)
}

impl NodeFiles {
    /// The rules of the running task `task` of `namespace`.
    pub(super) fn policy(
        &self,
        namespace: &str,
        task: &str,
        from: Option<String>,
    ) -> Result<Answer> {
        let directory = self.task_directory(namespace, task)?.context(
            "this node runs no such container under wasmlsm; check that the pod is running and has \
             `runtimeClassName: wasmlsm`",
        )?;
        let file = File::open(directory.join(TASK_POLICY)).context(
            "the container's rules were not recorded, as happens if an earlier release started it; \
             replace the pod",
        )?;
        let skipped = from.map_or(Ok(0), |from| from.parse()).context(BAD_CONTINUE)?;
        let mut page = Page::default();
        for (number, line) in BufReader::new(file).lines().enumerate().skip(skipped) {
            if page.is_full() {
                return Ok(page.finish(Some(number.to_string())));
            }
            page.0.extend(line?.bytes().chain([b'\n']));
        }
        Ok(page.finish(None))
    }

    /// Searches for the task, so that no text of the query becomes part of a path.
    fn task_directory(&self, namespace: &str, task: &str) -> Result<Option<PathBuf>> {
        let entries = match self.tasks.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            entries => entries.context("cannot list the node's tasks")?,
        };
        // A task whose identity cannot be read is being created or removed.
        let is_wanted = |directory: &PathBuf| {
            let identity = fs::read(directory.join(TRACE_IDENTITY)).unwrap_or_default();
            serde_json::from_slice(&identity).is_ok_and(|identity: Identity| {
                identity.task == task && pod_in(namespace, &identity).is_some()
            })
        };
        Ok(entries.flatten().map(|entry| entry.path()).find(is_wanted))
    }

    /// The records of the runs in audit mode of `pods` in `namespace`, the oldest first. Runs from
    /// before the namespace was `created` belong to an earlier tenant that had the same name.
    pub(super) fn records(
        &self,
        (namespace, created): (&str, SystemTime),
        pods: &PodNames,
        from: Option<String>,
    ) -> Result<Answer> {
        let from = from.map(|from| serde_json::from_str::<(String, Position)>(&from));
        let from = from.transpose().context(BAD_CONTINUE)?;
        let mut resumed = from.as_ref();
        let (mut page, mut seen, mut bytes_read) = (Page::default(), HashSet::new(), 0);
        for run in log::runs(&self.logs).context("cannot list the audit logs")? {
            if run.started() < created || resumed.is_some_and(|(name, _)| *name != name_of(&run)) {
                continue;
            }
            let Some(pod) = selected_pod(&run, namespace, pods) else { continue };
            let position = resumed.take().map(|(_, position)| *position);
            let mut cursor = run.cursor_at(position.unwrap_or_default())?;
            loop {
                if page.is_full() || bytes_read >= MAX_READ_BYTES {
                    let next = serde_json::to_string(&(name_of(&run), cursor.position()?))?;
                    return Ok(page.finish(Some(next)));
                }
                let record = match cursor.next_entry().context("cannot read an audit log")? {
                    Entry::End => break,
                    Entry::Gap => None,
                    Entry::Line(line) => {
                        bytes_read += line.len();
                        serde_json::from_slice::<Record>(line).ok()
                    }
                };
                match record.filter(|record| record.version == VERSION) {
                    None => page.push(&LogItem::Incomplete(pod.clone()))?,
                    Some(record) if is_repeat(&record.event, &mut seen) => {}
                    Some(record) => page.push(&LogItem::Record(record.into()))?,
                }
            }
        }
        ensure!(resumed.is_none(), "a log was pruned while it was being read; try again");
        Ok(page.finish(None))
    }
}

fn name_of(run: &Run) -> String {
    run.directory().file_name().unwrap_or_default().to_string_lossy().into()
}

/// The pod of `run`, if the run was in audit mode and is one that was asked for.
fn selected_pod(run: &Run, namespace: &str, pods: &PodNames) -> Option<String> {
    // Nothing says whose log an unreadable one is, so only the operator is told of it.
    let warn = |error: &_| tracing::warn!("cannot read {}: {error}", run.directory().display());
    let Record { identity, event, .. } = run.read_start().inspect_err(warn).ok()??;
    let pod = pod_in(namespace, &identity)?;
    (event.mode == Some(Mode::Audit) && pods.contains(pod, &identity.container)).then(|| pod.into())
}

/// Whether `event` adds nothing to what can be learned from `seen`, to which it is added.
fn is_repeat(event: &Event, seen: &mut HashSet<Event>) -> bool {
    !matches!(event.op, Op::Start | Op::Drop) && !seen.insert(Event { count: 1, ..event.clone() })
}
