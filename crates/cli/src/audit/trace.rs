//! `wasmlsm trace`

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use wasmlsm_audit::log::Run;
use wasmlsm_audit::{Event, Identity, Op, Record, TRACE_IDENTITY, TRACE_SOCKET, TRACEABLE};
use wasmlsm_policy::printable;

use super::view::Form;
use super::{PAUSE, Tail};
use crate::pick::{self, Scope};
use crate::places::unless_root;

#[derive(clap::Args)]
pub struct Trace {
    /// A task's id, a container's name, POD or POD/CONTAINER
    id: String,
    /// How long to record, such as `30s` or `5m`
    #[arg(long = "for", visible_alias = "duration", value_name = "TIME", default_value = "10s", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    scope: Scope,
}

fn duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

/// The tasks that this user can see, each with its directory.
fn running_tasks() -> io::Result<Vec<(Identity, PathBuf)>> {
    let is_out_of_sight = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied)
    };
    let entries = match Path::new(TRACEABLE).read_dir() {
        Err(error) if is_out_of_sight(&error) => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut tasks = Vec::new();
    for entry in entries {
        let directory = entry?.path();
        match std::fs::read(directory.join(TRACE_IDENTITY)) {
            Err(error) if is_out_of_sight(&error) => {}
            // A task that is just starting may have written only a part of it.
            bytes => tasks
                .extend(serde_json::from_slice(&bytes?).ok().map(|identity| (identity, directory))),
        }
    }
    Ok(tasks)
}

impl Trace {
    fn task(&self) -> Result<PathBuf> {
        let tasks = running_tasks().with_context(|| format!("cannot read {TRACEABLE}"))?;
        match &self.scope.pick(&self.id, tasks)?[..] {
            [] => bail!(
                "no task `{}` is running under wasmlsm{}; check its id",
                printable(&self.id),
                unless_root()
            ),
            [(_, folder)] => Ok(folder.clone()),
            several => bail!(
                "that is several tasks; name one: {}",
                Vec::from_iter(several.iter().map(|(own, _)| pick::title(own))).join(", ")
            ),
        }
    }

    pub fn run(&self) -> Result<()> {
        let since = Record::new(Identity::default(), Event::default()).time;
        let folder = File::open(self.task()?)?;
        let line =
            UnixStream::connect(format!("/proc/self/fd/{}/{TRACE_SOCKET}", folder.as_raw_fd()));
        let mut line = line.with_context(|| {
            format!("{} has ended; `wasmlsm audit` shows its records", printable(&self.id))
        })?;
        let mut answer = String::new();
        BufReader::new(&line).read_line(&mut answer)?;
        let run = match answer.trim_end().split_once(' ') {
            Some(("ok", log)) => Run::at(log.into()).context("the shim has named no log")?,
            Some((_, why)) => bail!("{}", printable(why)),
            None => bail!("the task's shim has hung up; too many are tracing it, or it has ended"),
        };
        anstream::eprintln!(
            "Tracing {} for {}.",
            printable(&self.id),
            humantime::format_duration(self.duration)
        );

        let (mut tail, mut view, began) = (Tail::of(&run), self.form.view(), Instant::now());
        line.set_read_timeout(Some(PAUSE))?;
        loop {
            if began.elapsed() >= self.duration {
                let _ = line.shutdown(Shutdown::Write);
            }
            // The shim hangs up once it has written the last counts, or the task has ended.
            let is_over = match line.read(&mut [0]).map_err(|error| (error.kind(), error)) {
                Ok(_) | Err((ErrorKind::ConnectionReset, _)) => true,
                Err((ErrorKind::WouldBlock | ErrorKind::Interrupted, _)) => false,
                Err((_, error)) => return Err(error).context("cannot read from the task's shim"),
            };
            tail.read(|record| {
                if record.time >= since && record.event.op != Op::Start {
                    view.show(record)
                } else {
                    Ok(())
                }
            })?;
            view.flush()?;
            if is_over {
                return view.finish();
            }
        }
    }
}
