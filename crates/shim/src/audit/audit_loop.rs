//! The loop of a task's audit thread. Every denial that reaches the audit log or containerd's log
//! passes through [`AuditLoop::handle`].

use std::fs::File;
use std::io::{PipeReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use wasmlsm_audit::{DenialLogger, Event, EventReceiver, Layer, Op, Recorder, SharedState};
use wasmlsm_policy::Policy;

use super::calls::Listener;
use super::cgroup::CgroupEvents;
use super::kernel::KernelEvents;
use super::requests::{Request, Requests};
use super::trace_socket::TraceSocket;

/// The number of reads that it takes to empty a full event pipe.
const MAX_READS: usize = 64;

pub struct AuditLoop {
    id: String,
    recorder: Recorder,
    /// Writes each denial to containerd's log.
    node_logger: DenialLogger,
    /// Writes the denials that the kernel reports to the task's stderr. The gate prints its own
    /// denials there.
    task_logger: Option<(DenialLogger, File)>,
    requests: Requests,
    /// The seccomp listeners of init and of the exec'd processes.
    listeners: Vec<Listener>,
}

impl AuditLoop {
    pub fn new(
        id: &str,
        policy: &Policy,
        recorder: Recorder,
        stderr: Option<File>,
        requests: Requests,
    ) -> Self {
        let task_logger = stderr.map(|stderr| (DenialLogger::new(policy), stderr));
        let (node_logger, listeners) = (DenialLogger::for_node(policy), Vec::new());
        Self { id: id.into(), recorder, node_logger, task_logger, requests, listeners }
    }

    /// Records events until `stop` becomes readable.
    pub fn run(
        mut self,
        mut receiver: EventReceiver,
        mut kernel: KernelEvents,
        mut cgroup: Option<CgroupEvents>,
        mut trace_socket: TraceSocket,
        stop: &PipeReader,
    ) {
        loop {
            let sources = [receiver.as_fd(), self.requests.as_fd()]
                .into_iter()
                .chain(self.listeners.iter().map(AsFd::as_fd))
                .chain(kernel.descriptor())
                .chain(cgroup.as_ref().map(CgroupEvents::descriptor))
                .chain(trace_socket.descriptors());
            let due = [
                self.recorder.next_flush_at(),
                kernel.due(),
                cgroup.as_ref().and_then(CgroupEvents::due),
            ];
            let due = due.into_iter().flatten().min();
            if wait(stop, sources, due.map(|due| due.saturating_duration_since(Instant::now()))) {
                break;
            }
            let began = Instant::now();
            self.take_requests(&mut kernel);
            receiver.read(|event| self.handle(event));
            kernel.read(receiver.shared_state(), false, |event| self.handle(event));
            self.read_cgroup(&mut cgroup, &receiver, false);
            self.answer_listeners(&kernel, receiver.shared_state());
            trace_socket.handle_clients(|is_tracing| {
                // The events from before the switch are recorded first, so that they are not mixed
                // into the trace.
                let _ = (0..MAX_READS).all(|_| receiver.read(|event| self.handle(event)));
                kernel.read(receiver.shared_state(), true, |event| self.handle(event));
                self.read_cgroup(&mut cgroup, &receiver, true);
                kernel.trace(is_tracing)?;
                cgroup
                    .iter()
                    .try_for_each(|cgroup| cgroup.trace(is_tracing && !kernel.has_fexit()))?;
                let log = self.recorder.create_log()?.to_owned();
                self.recorder.reset_deduplication();
                receiver.shared_state().set_tracing(is_tracing);
                Ok(log)
            });
            let pause = self.recorder.flush_and_throttle(began);
            if !pause.is_zero() && wait(stop, [], Some(pause)) {
                break;
            }
        }
        self.take_requests(&mut kernel);
        kernel.read(receiver.shared_state(), true, |event| self.handle(event));
        self.read_cgroup(&mut cgroup, &receiver, true);
        receiver.finish(|event| self.handle(event));
        self.node_logger.finish(|line| write_to_shim_log(&self.id, line));
        if let Some((logger, stderr)) = &mut self.task_logger {
            logger.finish(|line| _ = write_to_stderr(stderr, line));
        }
        self.recorder.finish();
    }

    fn take_requests(&mut self, kernel: &mut KernelEvents) {
        for request in self.requests.take_all() {
            match request {
                Request::Record(event) => self.handle(*event),
                Request::Listen(listener) => self.listeners.push(listener),
                Request::Watch(subscription) => *kernel = *subscription,
            }
        }
    }

    fn answer_listeners(&mut self, kernel: &KernelEvents, state: &SharedState) {
        let mut listeners = std::mem::take(&mut self.listeners);
        listeners
            .retain(|listener| listener.answer(kernel.mapper(), state, |event| self.handle(event)));
        self.listeners = listeners;
    }

    fn read_cgroup(
        &mut self,
        cgroup: &mut Option<CgroupEvents>,
        receiver: &EventReceiver,
        all: bool,
    ) {
        if let Some(cgroup) = cgroup {
            cgroup.read(receiver.shared_state(), all, |event| self.handle(event));
        }
    }

    /// Logs `event` if it is a denial, and appends it to the audit log.
    fn handle(&mut self, event: Event) {
        self.node_logger.log(&event, |line| write_to_shim_log(&self.id, line));
        if let Some((logger, stderr)) =
            self.task_logger.as_mut().filter(|_| event.layer != Some(Layer::Gate))
        {
            let mut lost = if event.op == Op::Drop { event.count } else { 0 };
            logger.log(&event, |line| lost += u64::from(!write_to_stderr(stderr, line)));
            logger.count_suppressed(lost);
        }
        self.recorder.record(event);
    }
}

fn write_to_shim_log(id: &str, line: &str) {
    log::warn!("task {id}: wasmlsm: {line}");
}

fn write_to_stderr(mut stderr: &File, line: &str) -> bool {
    stderr.write_all(format!("wasmlsm: {line}\n").as_bytes()).is_ok()
}

/// Waits until one of `sources` is readable or `timeout` has passed, and returns whether `stop` is
/// readable.
fn wait<'a>(
    stop: &'a PipeReader,
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> bool {
    let poll_fds = [stop.as_fd()].into_iter().chain(sources);
    let mut poll_fds: Vec<_> =
        poll_fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let _ = rustix::event::poll(
        &mut poll_fds,
        timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
    );
    !poll_fds[0].revents().is_empty()
}
