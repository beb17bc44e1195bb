//! `wasmlsm trace`: asks the shim of a running task to record allowed operations too, and prints
//! the records. The policy stays enforced.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use wasmlsm_audit::log::Run;
use wasmlsm_audit::{Event, Identity, Op, Record, TRACE_DIRECTORY, TRACE_IDENTITY, TRACE_SOCKET};
use wasmlsm_policy::printable;

use super::printer::{POLL_INTERVAL, PrintOptions};
use crate::support::audit_logs::LogReader;
use crate::support::directories::non_root_hint;
use crate::support::task_selector::{self, TaskSelector};

#[derive(clap::Args)]
pub struct Args {
    /// A task id, a container name, POD or POD/CONTAINER
    id: String,
    /// How long to record, such as `30s` or `5m`
    #[arg(long = "for", visible_alias = "duration", value_name = "TIME", default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    #[command(flatten)]
    print_options: PrintOptions,
    #[command(flatten)]
    tasks: TaskSelector,
}

/// Parses a duration. A number without a unit means seconds.
pub(super) fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

/// Returns the running tasks that this user can see, each with the directory of its trace socket.
fn running_tasks() -> io::Result<Vec<(Identity, PathBuf)>> {
    let is_inaccessible = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
    };
    let entries = match Path::new(TRACE_DIRECTORY).read_dir() {
        Err(error) if is_inaccessible(&error) => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut tasks = Vec::new();
    for entry in entries {
        let directory = entry?.path();
        match std::fs::read(directory.join(TRACE_IDENTITY)) {
            Err(error) if is_inaccessible(&error) => {}
            // A task that is still starting may have written only part of the file, and is skipped.
            bytes => tasks
                .extend(serde_json::from_slice(&bytes?).ok().map(|identity| (identity, directory))),
        }
    }
    Ok(tasks)
}

impl Args {
    fn task_directory(&self) -> Result<PathBuf> {
        let tasks = running_tasks().with_context(|| format!("cannot read {TRACE_DIRECTORY}"))?;
        match &self.tasks.select(&self.id, tasks)?[..] {
            [] => bail!(
                "no task `{}` is running under wasmlsm{}; check its id",
                printable(&self.id),
                non_root_hint()
            ),
            [(_, directory)] => Ok(directory.clone()),
            several => bail!(
                "that name matches several tasks; name one: {}",
                Vec::from_iter(
                    several.iter().map(|(identity, _)| task_selector::display_name(identity))
                )
                .join(", ")
            ),
        }
    }

    pub fn run(&self) -> Result<()> {
        let since = Record::new(Identity::default(), Event::default()).time;
        let directory = File::open(self.task_directory()?)?;
        let socket =
            UnixStream::connect(format!("/proc/self/fd/{}/{TRACE_SOCKET}", directory.as_raw_fd()));
        let mut socket = socket.with_context(|| {
            format!("{} has ended; `wasmlsm audit` shows its records", printable(&self.id))
        })?;
        let mut reply = String::new();
        BufReader::new(&socket).read_line(&mut reply)?;
        let run = match reply.trim_end().split_once(' ') {
            Some(("ok", log)) => Run::from_directory(log.into())
                .context("the shim's reply does not name a valid log")?,
            Some((_, reason)) => bail!("{}", printable(reason)),
            None => bail!(
                "the task's shim closed the connection; too many clients are tracing the task, or it has exited"
            ),
        };
        anstream::eprintln!(
            "Tracing {} for {}.",
            printable(&self.id),
            humantime::format_duration(self.duration)
        );

        let (mut reader, mut printer, started) =
            (LogReader::new(&run), self.print_options.printer(), Instant::now());
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        loop {
            if started.elapsed() >= self.duration {
                let _ = socket.shutdown(Shutdown::Write);
            }
            // The shim closes the connection once it has written the final counts or the task has
            // exited.
            let is_closed = match socket.read(&mut [0]).map_err(|error| (error.kind(), error)) {
                Ok(_) | Err((ErrorKind::ConnectionReset, _)) => true,
                Err((ErrorKind::WouldBlock | ErrorKind::Interrupted, _)) => false,
                Err((_, error)) => return Err(error).context("cannot read from the task's shim"),
            };
            reader.read(|record| {
                if record.time >= since && record.event.op != Op::Start {
                    printer.print(record)
                } else {
                    Ok(())
                }
            })?;
            printer.flush()?;
            if is_closed {
                return printer.finish();
            }
        }
    }
}
