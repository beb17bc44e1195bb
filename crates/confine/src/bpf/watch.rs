//! The kernel's reports on one task: the user-space side of `bpf/watch.bpf.c`.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::mpsc;

use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType, RingBuffer, RingBufferBuilder};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{RepeatKey, WatchEntry};
use super::pins::{self, Pins, WATCHES};
use super::programs::{Family, is_unsupported, with_causes};
pub use super::sight::{FileSight, Seen, Sight};
use super::support::{Availability, Memo, check_node};
use crate::Result;
use crate::error::Doing;

/// How many sights are taken out of the ring at a time.
const BATCH: usize = 256;

/// What a task is to be watched for.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Interest {
    /// What the kernel allows it, as well as what it refuses.
    pub everything: bool,
    /// Addresses, as well as files.
    pub network: bool,
    /// What it is refused in dealing with other tasks.
    pub ipc: bool,
}

/// The programs that report on this node.
#[derive(Debug)]
pub struct Watchers {
    family: Family,
}

/// What [`Watch::open`] needs.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ticket {
    cgroup: u64,
    ring: u32,
    /// Whether the kernel can tell of what it allows. If not, it tells of Landlock's denials alone.
    pub can_see_everything: bool,
}

impl Watchers {
    /// Like [`Self::try_attach`], but a failure reads as a node that lacks the programs.
    pub fn attach(interest: Interest) -> Availability<Self> {
        Self::try_attach(interest).unwrap_or_else(|error| Err(error.to_string()))
    }

    /// Attaches what `interest` takes, unless it is attached or the node does not offer it.
    pub fn try_attach(interest: Interest) -> Result<Availability<Self>> {
        if let Err(why) = check_node()? {
            return Ok(Err(why));
        }
        let pins = pins::lock()?;
        match ensure_or_remember(&pins, Family::WatchFile)? {
            Ok(()) => {}
            Err(why) if interest.everything => return Ok(Err(why)),
            Err(why) => {
                let family = Family::WatchLandlock;
                return Ok(ensure_or_remember(&pins, family)?
                    .map(|()| Self { family })
                    .or(Err(why)));
            }
        }
        for (family, is_wanted) in
            [(Family::WatchNet, interest.network), (Family::WatchIpc, interest.ipc)]
        {
            if is_wanted && let Err(why) = ensure_or_remember(&pins, family)? {
                return Ok(Err(why));
            }
        }
        Ok(Ok(Self { family: Family::WatchFile }))
    }

    /// Has them report on `cgroup`. Its entries go once it is gone, as do the LSM's.
    pub fn enlist(&self, cgroup: u64, everything: bool) -> Result<Ticket> {
        let size = if everything { 4 << 20 } else { 128 << 10 };
        let options = libbpf_sys::bpf_map_create_opts {
            sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
            ..Default::default()
        };
        let ring = MapHandle::create(MapType::RingBuf, Some("wasmlsm_ring"), 0, 0, size, &options);
        let ring = ring.map_err(with_causes).doing("make a ring for the task's events")?;
        let entry = WatchEntry { everything: everything.into(), dropped: 0 };
        // First, since `collect` starts from this map. The second takes a grace period of the
        // kernel's, for which no other task should wait.
        pins::lock()?.insert(self.family, WATCHES, cgroup.as_bytes(), entry.as_bytes())?;
        let added = pins::own_map("rings")?.update(
            cgroup.as_bytes(),
            ring.as_fd().as_raw_fd().as_bytes(),
            MapFlags::ANY,
        );
        added.map_err(with_causes).doing("add the task to `rings`")?;
        let ring = ring.info().map_err(with_causes).doing("identify the ring")?.info.id;
        Ok(Ticket { cgroup, ring, can_see_everything: self.family == Family::WatchFile })
    }
}

/// Finding out that the kernel refuses a family takes a second, so the answer is kept until it reboots.
fn ensure_or_remember(pins: &Pins, family: Family) -> Result<Availability> {
    let memo = Memo::about(family.name());
    if let Some(why) = memo.read() {
        return Ok(Err(why));
    }
    match pins.ensure(family) {
        Err(error) if is_unsupported(&error) => {
            let why = format!(
                "this kernel refuses the programs that report ({error}); use one that lets root \
                 load fexit programs"
            );
            memo.write(&why);
            Ok(Err(why))
        }
        result => result.map(Ok),
    }
}

/// One task's ring.
pub struct Watch {
    cgroup: u64,
    ring: RingBuffer<'static>,
    taken: mpsc::Receiver<Option<Sight>>,
    watches: MapHandle,
    repeats: MapHandle,
    dropped: u64,
    /// How many counts of repeats could not be read. Each is reported as one dropped event.
    unread_counts: Cell<u64>,
}

impl Watch {
    /// Maps the ring of `ticket`.
    pub fn open(ticket: Ticket) -> Result<Self> {
        let (sender, taken) = mpsc::channel();
        let mut count = 0;
        // An error ends the taking, which a flood would otherwise keep up for ever.
        let take = move |bytes: &[u8]| {
            count = (count + 1) % BATCH;
            if sender.send(Sight::parse(bytes)).is_err() || count == 0 { -libc::EAGAIN } else { 0 }
        };
        let ring = MapHandle::from_map_id(ticket.ring).and_then(|map| {
            let mut builder = RingBufferBuilder::new();
            builder.add(&map, take)?;
            builder.build()
        });
        let ring = ring.map_err(with_causes).doing("map the ring of the task's events")?;
        let (watches, repeats) = (pins::own_map(WATCHES)?, pins::own_map("repeats")?);
        Ok(Self {
            cgroup: ticket.cgroup,
            ring,
            taken,
            watches,
            repeats,
            dropped: 0,
            unread_counts: Cell::new(0),
        })
    }

    /// Passes on some of what has come, and returns whether there may be more.
    pub fn read(&self, each: impl FnMut(Sight)) -> bool {
        let is_cut_short = self.ring.consume_raw() < 0;
        self.taken.try_iter().flatten().for_each(each);
        is_cut_short
    }

    /// How often `sight` has happened again. The next time, it comes through the ring anew.
    pub fn take_repeats(&self, sight: &Sight) -> u64 {
        let key = RepeatKey { cgroup: self.cgroup, sight: sight.key };
        let count = self.repeats.lookup_and_delete(key.as_bytes()).unwrap_or_else(|_| {
            self.unread_counts.update(|count| count + 1);
            None
        });
        count.and_then(|bytes| u64::read_from_bytes(&bytes).ok()).unwrap_or(0)
    }

    fn entry(&self) -> Result<Option<WatchEntry>> {
        let bytes = self.watches.lookup(self.cgroup.as_bytes(), MapFlags::ANY);
        let bytes = bytes.map_err(with_causes).doing("read what the task is watched for")?;
        Ok(bytes.and_then(|bytes| WatchEntry::read_from_bytes(&bytes).ok()))
    }

    /// How many events have been lost since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        // The kernel's count only grows, so the next call makes up for a read that fails.
        let total = self.entry().ok().flatten().map_or(self.dropped, |entry| entry.dropped);
        total.saturating_sub(std::mem::replace(&mut self.dropped, total))
            + self.unread_counts.take()
    }

    /// Says whether what the kernel allows is to be reported too.
    pub fn see_everything(&self, everything: bool) -> Result<()> {
        let entry = WatchEntry {
            everything: everything.into(),
            dropped: self.entry()?.map_or(0, |entry| entry.dropped),
        };
        let updated =
            self.watches.update(self.cgroup.as_bytes(), entry.as_bytes(), MapFlags::EXIST);
        updated.map_err(with_causes).doing("change what the task is watched for")
    }
}

/// It can be read when the ring has something.
impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns this descriptor, and keeps it open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw(self.ring.epoll_fd()) }
    }
}
