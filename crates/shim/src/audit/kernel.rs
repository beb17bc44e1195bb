//! Receives the BPF programs' reports about a task's accesses, and converts them to audit events.
//!
//! A native task gets these reports by default. A Wasm task gets them only with `bpf=required`, and
//! without them the denials of escaped code or of an exec'd native program are not logged.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::Pid;
use wasmlsm_audit::{Event, KernelEventMapper, SharedState};
use wasmlsm_confine::bpf::Availability;
use wasmlsm_confine::bpf::watch::{
    EventFilter, EventReader, KernelEvent, KernelOperation, Subscription,
};
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{BpfMode, NetAccess, Plan, Policy, Rights, Workload};

use super::subscribe::Subscribe;
use crate::oci::bundle::Bundle;
use crate::worker::Job;

/// How long the kernel counts the repeats of a report before the counts are fetched.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);
/// The number of batches that it takes to empty a full ring buffer.
const MAX_BATCHES: usize = 512;

/// One task's subscription to the kernel's reports.
pub struct KernelEvents {
    subscribe: Subscribe,
    /// This is `None` if the task can never need the kernel's reports.
    mapper: Option<KernelEventMapper>,
    reporting: Reporting,
    watch: Option<(Subscription, EventReader)>,
    /// The reports whose repeats the kernel is counting, each with the event that it was converted
    /// to.
    repeating: Vec<(KernelEvent, Option<Event>)>,
    due: Option<Instant>,
}

/// Which of the kernel's reports a task needs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reporting {
    /// The task has `bpf=off`, or is a Wasm guest, whose denials the gate reports.
    Never,
    /// The policy denies nothing, so reports are needed only while `wasmlsm trace` is connected.
    OnlyToTrace,
    /// Denials are recorded if this kernel can report them.
    Denials,
    /// Every access must be recorded, and the task does not start on a kernel that cannot report
    /// them.
    Everything,
}

/// Whether `policy` needs reports about allowed accesses as well as denied ones.
pub fn needs_allowed_accesses(policy: &Policy) -> bool {
    policy.records_allowed_operations() || !policy.taint.is_empty()
}

impl KernelEvents {
    pub fn new(bundle: &Bundle, init: Pid, plan: &Plan, confinement: &Confinement) -> Self {
        let (policy, is_native) = (plan.policy(), plan.workload() == Workload::Native);
        let is_open = NetAccess::of(policy).is_open();
        let denies_nothing = is_open
            && policy.deny.is_empty()
            && confinement.access.granted("/".as_ref()) == Rights::all();
        let reporting = match policy.bpf {
            _ if is_native && needs_allowed_accesses(policy) => Reporting::Everything,
            BpfMode::Required => Reporting::Denials,
            BpfMode::Auto if is_native && denies_nothing => Reporting::OnlyToTrace,
            BpfMode::Auto if is_native => Reporting::Denials,
            BpfMode::Auto | BpfMode::Off => Reporting::Never,
        };
        let filter = EventFilter {
            everything: reporting == Reporting::Everything,
            network: !policy.allow.net.is_empty() || !policy.startup.net.is_empty(),
            ipc: policy.has_ipc_rules(),
        };
        let subscribe = Subscribe {
            init: init.as_raw_pid(),
            cgroup: bundle.cgroup.path().into(),
            filter,
            is_native,
            is_bpf_off: policy.bpf == BpfMode::Off,
        };
        let mapper = (reporting != Reporting::Never).then(|| {
            KernelEventMapper::new(
                Evaluator::new(policy, confinement.access.clone(), confinement.watched.clone()),
                plan.is_registered(),
            )
        });
        Self { subscribe, mapper, reporting, watch: None, repeating: Vec::new(), due: None }
    }

    /// Subscribes to the reports that the task needs from its start.
    pub fn subscribe_if_needed(&mut self) -> Result<()> {
        match self.reporting {
            Reporting::Never | Reporting::OnlyToTrace => {}
            Reporting::Denials => match self.try_open() {
                Ok(Ok(())) => {}
                Ok(Err(reason)) => log::debug!("the kernel reports no denial: {reason}"),
                Err(error) => log::warn!("this task's denials will not be recorded: {error:#}"),
            },
            Reporting::Everything => self.open().context(
                "for a native program, audit mode and `audit` and `taint` rules need the kernel's reports",
            )?,
        }
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        self.try_open()?.map_err(|reason| anyhow!(reason))
    }

    fn try_open(&mut self) -> Result<Availability> {
        match self.subscribe.clone().run_in_worker()? {
            Ok(subscription) => self.watch = Some((subscription, EventReader::open(subscription)?)),
            Err(reason) => return Ok(Err(reason)),
        }
        Ok(Ok(()))
    }

    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    pub fn reports_all_accesses(&self) -> bool {
        self.reporting == Reporting::Everything
    }

    /// Turns the reports about a native task's allowed accesses on or off.
    pub fn trace(&mut self, is_tracing: bool) -> Result<()> {
        if !self.subscribe.is_native || self.reports_all_accesses() {
            return Ok(());
        }
        if is_tracing
            && !self.watch.as_ref().is_some_and(|(subscription, _)| subscription.can_see_everything)
        {
            self.subscribe.filter.everything = true;
            self.open().context("tracing a native program needs the kernel's reports")?;
        }
        self.watch.iter().try_for_each(|(_, watch)| Ok(watch.set_report_allowed(is_tracing)?))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(|(_, watch)| watch.as_fd())
    }

    /// The time at which the counts of repeats must next be fetched.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Passes one batch of reports to `each`. With `all`, it passes every pending report and every
    /// count of repeats.
    pub fn read(&mut self, shared_state: &SharedState, all: bool, mut each: impl FnMut(Event)) {
        let (Some((_, watch)), Some(mapper)) = (&mut self.watch, &self.mapper) else { return };
        let mut handle_report = |report: KernelEvent| {
            let (event, taint) = match &report.seen {
                KernelOperation::File(file) => mapper.map_file(
                    file.operation(|path| mapper.right_to_append(path)),
                    report.error,
                    shared_state,
                ),
                KernelOperation::Net(operation, protocol, address) => {
                    mapper.map_address(*operation, *protocol, *address, report.error, shared_state)
                }
                KernelOperation::Ipc(kind) => (KernelEventMapper::map_ipc(*kind), None),
            };
            event.iter().cloned().chain(taint).for_each(&mut each);
            self.repeating.push((report, event));
        };
        let _ = (0..if all { MAX_BATCHES } else { 1 }).all(|_| watch.read(&mut handle_report));
        let mut is_due =
            || *self.due.get_or_insert_with(|| Instant::now() + REPEAT_WINDOW) <= Instant::now();
        if !all && (self.repeating.is_empty() || !is_due()) {
            return;
        }
        self.due = None;
        for (report, event) in std::mem::take(&mut self.repeating) {
            let count = watch.take_repeats(&report);
            event
                .filter(|_| count > 0)
                .into_iter()
                .for_each(|event| each(Event { count, ..event }));
        }
        match watch.take_dropped() {
            0 => {}
            lost => each(Event::dropped(lost)),
        }
    }
}
