//! The recorder's thread.

use std::fs::File;
use std::io::{PipeReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use wasmlsm_audit::{Event, Inbox, Layer, Op, Recorder, Teller};
use wasmlsm_policy::Policy;

use super::kernel::Kernel;
use super::tracers::Tracers;

/// How many readings empty an inbox that is full.
const DRAINED: usize = 64;

pub struct Scribe {
    id: String,
    recorder: Recorder,
    to_node: Teller,
    /// For what the kernel reports. A gate tells of its own denials.
    to_task: Option<(Teller, File)>,
}

impl Scribe {
    pub fn new(id: &str, policy: &Policy, recorder: Recorder, stderr: Option<File>) -> Self {
        let to_task = stderr.map(|stderr| (Teller::new(policy), stderr));
        Self { id: id.into(), recorder, to_node: Teller::for_node(policy), to_task }
    }

    /// Records until `stop` can be read.
    pub fn run(
        mut self,
        mut inbox: Inbox,
        mut kernel: Kernel,
        mut tracers: Tracers,
        stop: &PipeReader,
    ) {
        loop {
            let sources =
                [inbox.as_fd()].into_iter().chain(kernel.descriptor()).chain(tracers.descriptors());
            let due = self.recorder.due().into_iter().chain(kernel.due()).min();
            if wait(stop, sources, due.map(|due| due.saturating_duration_since(Instant::now()))) {
                break;
            }
            let began = Instant::now();
            inbox.read(|event| self.take(event));
            kernel.read(inbox.board(), false, |event| self.take(event));
            tracers.attend(|is_tracing| {
                let _ = (0..DRAINED).all(|_| inbox.read(|event| self.take(event)));
                kernel.read(inbox.board(), true, |event| self.take(event));
                kernel.trace(is_tracing)?;
                let log = self.recorder.create()?.to_owned();
                self.recorder.forget();
                inbox.board().set_tracing(is_tracing);
                Ok(log)
            });
            let rest = self.recorder.settle(began);
            if !rest.is_zero() && wait(stop, [], Some(rest)) {
                break;
            }
        }
        kernel.read(inbox.board(), true, |event| self.take(event));
        inbox.finish(|event| self.take(event));
        self.to_node.finish(|line| say_to_node(&self.id, line));
        if let Some((teller, stderr)) = &mut self.to_task {
            teller.finish(|line| _ = say_to_task(stderr, line));
        }
        self.recorder.finish();
    }

    fn take(&mut self, event: Event) {
        self.to_node.tell(&event, |line| say_to_node(&self.id, line));
        if let Some((teller, stderr)) =
            self.to_task.as_mut().filter(|_| event.layer != Some(Layer::Gate))
        {
            let mut lost = if event.op == Op::Drop { event.count } else { 0 };
            teller.tell(&event, |line| lost += u64::from(!say_to_task(stderr, line)));
            teller.missed(lost);
        }
        self.recorder.record(event);
    }
}

fn say_to_node(id: &str, line: &str) {
    log::warn!("task {id}: wasmlsm: {line}");
}

fn say_to_task(mut stderr: &File, line: &str) -> bool {
    stderr.write_all(format!("wasmlsm: {line}\n").as_bytes()).is_ok()
}

/// Waits for any of `sources`, and returns whether it is time to `stop`.
fn wait<'a>(
    stop: &'a PipeReader,
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    limit: Option<Duration>,
) -> bool {
    let all = [stop.as_fd()].into_iter().chain(sources);
    let mut all: Vec<_> = all.map(|own| PollFd::from_borrowed_fd(own, PollFlags::IN)).collect();
    let _ =
        rustix::event::poll(&mut all, limit.and_then(|own| Timespec::try_from(own).ok()).as_ref());
    !all[0].revents().is_empty()
}
