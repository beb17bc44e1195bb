//! Subscribes to the kernel's events for one task and reads them. This is the user-space side of
//! `bpf/watch.bpf.c`.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::mpsc;

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, RingBuffer, RingBufferBuilder};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

pub use super::event::{DeviceEvent, FileEvent, KernelEvent, KernelOperation, parse_address};
use super::failed_calls::{self, CallKind, PathArguments};
use super::layout::{RepeatKey, WatchEntry};
use super::pins::{self, Pins};
use super::probe::{Availability, UnsupportedCache, check_node};
use super::programs::{Family, is_unsupported, with_causes};
use super::skeletons::map_names::{REPEATS, RINGS, WATCHES};
use crate::Result;
#[allow(deprecated)]
pub use crate::deprecated::{FileSight, Interest, Seen, Sight, Ticket, Watch, Watchers};
use crate::error::Context;

/// The maximum number of events that one call of [`EventReader::read`] takes from the ring buffer.
const BATCH_SIZE: usize = 256;

/// Which events are wanted for a task. Denied file operations are always reported.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct EventFilter {
    /// Whether to report allowed operations too.
    pub everything: bool,
    /// Whether to report network operations.
    pub network: bool,
    /// Whether to report denied IPC with other tasks.
    pub ipc: bool,
}

/// The reporting programs, once they are attached on this node.
#[derive(Debug)]
pub struct EventSource {
    family: Family,
    /// The other families that the task needs.
    others: Vec<Family>,
}

/// Identifies a task's ring buffer, so that another process can read it with [`EventReader::open`].
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Subscription {
    cgroup: u64,
    ring: u32,
    /// Whether the kernel can report allowed operations. If not, it reports only Landlock's
    /// denials.
    pub can_see_everything: bool,
    /// Whether failed calls are reported only while an
    /// [`ExitLink`](super::failed_calls::ExitLink) is open.
    pub needs_exit_link: bool,
}

impl Subscription {
    /// Also reports the `calls` that a mount makes fail. `has_covers` says whether a mount of the
    /// task hides files.
    pub fn report_failed_calls<'a>(
        &self,
        calls: impl Iterator<Item = (libc::c_long, CallKind, &'a [PathArguments])>,
        has_covers: bool,
    ) -> Result<()> {
        failed_calls::report(self.cgroup, calls, has_covers)
    }
}

impl EventSource {
    /// Like [`Self::try_attach`], but treats an error as a node that does not support the programs.
    pub fn attach(filter: EventFilter) -> Availability<Self> {
        Self::try_attach(filter).unwrap_or_else(|error| Err(error.to_string()))
    }

    /// Attaches the programs that `filter` needs, unless they are already attached. The inner error
    /// says why the node does not support them.
    pub fn try_attach(filter: EventFilter) -> Result<Availability<Self>> {
        if let Err(reason) = check_node()? {
            return Ok(Err(reason));
        }
        let pins = pins::lock()?;
        match attach_or_cache(&pins, Family::WatchFile)? {
            Ok(()) => {}
            Err(reason) if filter.everything => return Ok(Err(reason)),
            Err(reason) => {
                let has_landlock = attach_or_cache(&pins, Family::WatchLandlock)?.is_ok();
                let has_exit_program = attach_or_cache(&pins, Family::WatchExit)?.is_ok();
                let family = if has_landlock { Family::WatchLandlock } else { Family::WatchExit };
                let others = Vec::from_iter(has_exit_program.then_some(Family::WatchExit));
                let source = (has_landlock || has_exit_program).then_some(Self { family, others });
                return Ok(source.ok_or(reason));
            }
        }
        let others =
            [filter.network.then_some(Family::WatchNet), filter.ipc.then_some(Family::WatchIpc)];
        let others = Vec::from_iter(others.into_iter().flatten());
        for family in &others {
            if let Err(reason) = attach_or_cache(&pins, *family)? {
                return Ok(Err(reason));
            }
        }
        Ok(Ok(Self { family: Family::WatchFile, others }))
    }

    /// Starts reporting the events of `cgroup` to a new ring buffer. As with the LSM, the map
    /// entries are removed after the cgroup is.
    pub fn subscribe(&self, cgroup: u64, report_allowed: bool) -> Result<Subscription> {
        let ring = create_ring(report_allowed)?;
        let entry = WatchEntry { report_allowed: report_allowed.into(), dropped: 0 };
        // `watches` is updated first, because `remove_stale_entries` finds a task's other entries
        // through it. Updating `rings` waits for an RCU grace period, so that is done without the
        // lock, for which other tasks would have to wait.
        let pins = pins::lock()?;
        // The end of the node's last task may have detached them since they were tried.
        self.others.iter().try_for_each(|family| pins.ensure_attached(*family))?;
        pins.insert(self.family, WATCHES, cgroup.as_bytes(), entry.as_bytes())?;
        drop(pins);
        add_ring(RINGS, cgroup, &ring)?;
        let ring = ring.info().map_err(with_causes).context("identify the ring buffer")?.info.id;
        Ok(Subscription {
            cgroup,
            ring,
            can_see_everything: self.family == Family::WatchFile,
            needs_exit_link: self.others.contains(&Family::WatchExit),
        })
    }
}

pub(super) fn create_ring(report_allowed: bool) -> Result<MapHandle> {
    let size = if report_allowed { 4 << 20 } else { 128 << 10 };
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        ..Default::default()
    };
    let ring = MapHandle::create(MapType::RingBuf, Some("wasmlsm_ring"), 0, 0, size, &options);
    ring.map_err(with_causes).context("create a ring buffer for the task's events")
}

/// Makes `ring` the ring buffer of `cgroup` in the map `rings`.
pub(super) fn add_ring(rings: &str, cgroup: u64, ring: &MapHandle) -> Result<()> {
    let descriptor = ring.as_fd().as_raw_fd();
    let added = pins::open_current_map(rings)?.update(
        cgroup.as_bytes(),
        descriptor.as_bytes(),
        MapFlags::ANY,
    );
    added.map_err(with_causes).context(&format!("add the task to `{rings}`"))
}

/// Attaches `family`. Finding out that the kernel rejects it takes a second, so that answer is
/// cached until the next boot.
fn attach_or_cache(pins: &Pins, family: Family) -> Result<Availability> {
    let cache = UnsupportedCache::for_programs(family.name());
    if let Some(reason) = cache.read() {
        return Ok(Err(reason));
    }
    match pins.ensure_attached(family) {
        Err(error) if is_unsupported(&error) => {
            let reason = format!(
                "this kernel rejects the BPF programs that report events ({error}); use one that \
                 lets root load fexit programs"
            );
            cache.write(&reason);
            Ok(Err(reason))
        }
        result => result.map(Ok),
    }
}

/// Reads the events of one task from its ring buffer.
pub struct EventReader {
    cgroup: u64,
    ring: RingBuffer<'static>,
    received: mpsc::Receiver<Option<KernelEvent>>,
    watches: MapHandle,
    repeats: MapHandle,
    /// The kernel's count of dropped events when it was last read.
    dropped: u64,
    /// How many repeat counts could not be read. Each is reported as one dropped event.
    unread_counts: Cell<u64>,
}

impl EventReader {
    /// Maps the ring buffer of `subscription` into this process.
    pub fn open(subscription: Subscription) -> Result<Self> {
        let ring = MapHandle::from_map_id(subscription.ring).map_err(with_causes);
        Self::new(
            subscription.cgroup,
            &ring.context("open the ring buffer of the task's events")?,
            WATCHES,
        )
    }

    /// `watches` names the map that has the reporting state of `cgroup`.
    pub(super) fn new(cgroup: u64, ring: &MapHandle, watches: &str) -> Result<Self> {
        let (sender, received) = mpsc::channel();
        let mut count = 0;
        // Returning an error ends `consume_raw`, which a flood of events would otherwise keep
        // running forever.
        let on_record = move |bytes: &[u8]| {
            count = (count + 1) % BATCH_SIZE;
            if sender.send(KernelEvent::parse(bytes)).is_err() || count == 0 {
                -libc::EAGAIN
            } else {
                0
            }
        };
        let mut builder = RingBufferBuilder::new();
        let ring = builder.add(ring, on_record).map(drop).and_then(|()| builder.build());
        let ring = ring.map_err(with_causes).context("map the ring buffer of the task's events")?;
        let (watches, repeats) =
            (pins::open_current_map(watches)?, pins::open_current_map(REPEATS)?);
        Ok(Self {
            cgroup,
            ring,
            received,
            watches,
            repeats,
            dropped: 0,
            unread_counts: Cell::new(0),
        })
    }

    /// Calls `on_event` for one batch of pending events, and returns whether there may be more.
    pub fn read(&self, on_event: impl FnMut(KernelEvent)) -> bool {
        let is_cut_short = self.ring.consume_raw() < 0;
        self.received.try_iter().flatten().for_each(on_event);
        is_cut_short
    }

    /// Returns how often `event` has been repeated, and resets the count. The next occurrence
    /// arrives through the ring buffer again.
    pub fn take_repeats(&self, event: &KernelEvent) -> u64 {
        let key = RepeatKey { cgroup: self.cgroup, event: event.key };
        let count = self.repeats.lookup_and_delete(key.as_bytes()).unwrap_or_else(|_| {
            self.unread_counts.update(|count| count + 1);
            None
        });
        count.and_then(|bytes| u64::read_from_bytes(&bytes).ok()).unwrap_or(0)
    }

    fn entry(&self) -> Result<Option<WatchEntry>> {
        let bytes = self.watches.lookup(self.cgroup.as_bytes(), MapFlags::ANY);
        let bytes = bytes.map_err(with_causes).context("read the task's event filter")?;
        Ok(bytes.and_then(|bytes| WatchEntry::read_from_bytes(&bytes).ok()))
    }

    /// Returns how many events have been lost since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        // The kernel's count only grows, so the next call makes up for a failed read.
        let total = self.entry().ok().flatten().map_or(self.dropped, |entry| entry.dropped);
        total.saturating_sub(std::mem::replace(&mut self.dropped, total))
            + self.unread_counts.take()
    }

    /// Sets whether allowed operations are reported too.
    pub fn set_report_allowed(&self, report_allowed: bool) -> Result<()> {
        let entry = WatchEntry {
            report_allowed: report_allowed.into(),
            dropped: self.entry()?.map_or(0, |entry| entry.dropped),
        };
        let updated =
            self.watches.update(self.cgroup.as_bytes(), entry.as_bytes(), MapFlags::EXIST);
        updated.map_err(with_causes).context("change the task's event filter")
    }
}

/// The descriptor becomes readable when the ring buffer has events.
impl AsFd for EventReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring buffer owns this descriptor and keeps it open, and the result borrows
        // `self`.
        unsafe { BorrowedFd::borrow_raw(self.ring.epoll_fd()) }
    }
}
