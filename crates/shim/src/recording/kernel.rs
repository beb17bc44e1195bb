//! The kernel's reports on native and escaped code, turned into events.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use wasmlsm_audit::{Board, Event, Judge, Witness};
use wasmlsm_confine::bpf::Availability;
use wasmlsm_confine::bpf::watch::{Interest, Seen, Sight, Ticket, Watch, Watchers};
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::{BpfMode, NetAccess, Plan, Policy, Rights, Workload};

use crate::bundle::Bundle;
use crate::worker::Job;

/// How long the kernel counts the repeats of a sight before they are fetched.
const WINDOW: Duration = Duration::from_secs(1);
/// How many batches are left in a ring when it is full.
const LAST_BATCHES: usize = 512;

pub struct Kernel {
    enlist: Enlist,
    /// Only where the kernel's reports could be of use.
    witness: Option<Witness>,
    need: Need,
    watch: Option<(Ticket, Watch)>,
    /// Each with what it came to.
    repeating: Vec<(Sight, Option<Event>)>,
    due: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// `bpf=off`, or a Wasm guest, for which the gate reports.
    Never,
    OnlyToTrace,
    /// As far as the kernel can tell of them.
    Denials,
    Everything,
}

pub fn must_see_everything(policy: &Policy) -> bool {
    policy.records_what_is_allowed() || !policy.taint.is_empty()
}

impl Kernel {
    pub fn new(bundle: &Bundle, init: Pid, plan: &Plan, confinement: &Confinement) -> Self {
        let (policy, is_native) = (plan.policy(), plan.workload() == Workload::Native);
        let is_open = NetAccess::of(policy).is_open();
        let denies_nothing = is_open
            && policy.deny.is_empty()
            && confinement.access.granted("/".as_ref()) == Rights::all();
        let need = match policy.bpf {
            _ if is_native && must_see_everything(policy) => Need::Everything,
            BpfMode::Required => Need::Denials,
            BpfMode::Auto if is_native && denies_nothing => Need::OnlyToTrace,
            BpfMode::Auto if is_native => Need::Denials,
            BpfMode::Auto | BpfMode::Off => Need::Never,
        };
        let interest = Interest {
            everything: need == Need::Everything,
            network: !policy.allow.net.is_empty() || !policy.startup.net.is_empty(),
            ipc: policy.has_ipc_rules(),
        };
        let enlist = Enlist {
            init: init.as_raw_pid(),
            cgroup: bundle.cgroup.path().into(),
            interest,
            is_native,
            is_off: policy.bpf == BpfMode::Off,
        };
        let witness = (need != Need::Never).then(|| {
            Witness::new(
                Judge::new(policy, confinement.access.clone(), confinement.watched.clone()),
                plan.is_registered(),
            )
        });
        Self { enlist, witness, need, watch: None, repeating: Vec::new(), due: None }
    }

    pub fn watch_from_the_start(&mut self) -> Result<()> {
        match self.need {
            Need::Never | Need::OnlyToTrace => {}
            Need::Denials => match self.try_open() {
                Ok(Ok(())) => {}
                Ok(Err(why)) => log::debug!("the kernel reports no denial: {why}"),
                Err(error) => log::warn!("this task's denials will not be recorded: {error:#}"),
            },
            Need::Everything => self.open().context(
                "for a native program, audit mode and `audit` and `taint` rules need the kernel's reports",
            )?,
        }
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        self.try_open()?.map_err(|why| anyhow!(why))
    }

    fn try_open(&mut self) -> Result<Availability> {
        match self.enlist.clone().run()? {
            Ok(ticket) => self.watch = Some((ticket, Watch::open(ticket)?)),
            Err(why) => return Ok(Err(why)),
        }
        Ok(Ok(()))
    }

    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    pub fn sees_everything(&self) -> bool {
        self.need == Need::Everything
    }

    /// Has what a native task is allowed reported too, or no longer.
    pub fn trace(&mut self, is_tracing: bool) -> Result<()> {
        if !self.enlist.is_native || self.sees_everything() {
            return Ok(());
        }
        if is_tracing && !self.watch.as_ref().is_some_and(|(ticket, _)| ticket.can_see_everything) {
            self.enlist.interest.everything = true;
            self.open().context("tracing a native program needs the kernel's reports")?;
        }
        self.watch.iter().try_for_each(|(_, watch)| Ok(watch.see_everything(is_tracing)?))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.watch.as_ref().map(|(_, watch)| watch.as_fd())
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Passes on some of what has come or, with `all`, every sight and count so far.
    pub fn read(&mut self, board: &Board, all: bool, mut each: impl FnMut(Event)) {
        let (Some((_, watch)), Some(witness)) = (&mut self.watch, &self.witness) else { return };
        let mut take = |sight: Sight| {
            let (event, taint) = match &sight.seen {
                Seen::File(file) => witness.file(
                    file.operation(|path| witness.right_to_append(path)),
                    sight.error,
                    board,
                ),
                Seen::Net(operation, protocol, address) => {
                    witness.address(*operation, *protocol, *address, sight.error, board)
                }
                Seen::Ipc(kind) => (Witness::ipc(*kind), None),
            };
            event.iter().cloned().chain(taint).for_each(&mut each);
            self.repeating.push((sight, event));
        };
        let _ = (0..if all { LAST_BATCHES } else { 1 }).all(|_| watch.read(&mut take));
        let mut is_due =
            || *self.due.get_or_insert_with(|| Instant::now() + WINDOW) <= Instant::now();
        if !all && (self.repeating.is_empty() || !is_due()) {
            return;
        }
        self.due = None;
        for (sight, event) in std::mem::take(&mut self.repeating) {
            let count = watch.take_repeats(&sight);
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

/// Has the kernel report on the cgroup of a task's init.
#[derive(Clone, Serialize, Deserialize)]
struct Enlist {
    init: i32,
    cgroup: PathBuf,
    interest: Interest,
    is_native: bool,
    is_off: bool,
}

impl Job for Enlist {
    type Output = Availability<Ticket>;

    fn perform(self) -> Result<Self::Output> {
        anyhow::ensure!(!self.is_off, "`bpf=off` turns them off; remove that annotation");
        let watchers = match Watchers::try_attach(self.interest)? {
            Ok(watchers) => watchers,
            Err(why) => return Ok(Err(why)),
        };
        let cgroup = Hierarchy::try_find()?
            .context("cgroup v2 is gone")?
            .identify(self.init, &self.cgroup)?;
        Ok(Ok(watchers.enlist(cgroup, self.interest.everything)?))
    }
}
