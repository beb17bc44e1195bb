//! `wasmlsm trace`

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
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

impl Trace {
    fn task(&self) -> Result<PathBuf> {
        let describe = |folder: PathBuf| {
            Some((
                serde_json::from_slice::<Identity>(
                    &std::fs::read(folder.join(TRACE_IDENTITY)).ok()?,
                )
                .ok()?,
                folder,
            ))
        };
        let folders = Path::new(TRACEABLE).read_dir().into_iter().flatten().flatten();
        match &self
            .scope
            .pick(&self.id, folders.filter_map(|own| describe(own.path())).collect())?[..]
        {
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
            let is_over =
                !line.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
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
