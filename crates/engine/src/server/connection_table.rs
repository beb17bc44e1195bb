//! Tracks the open connections, and chooses which to close at the limit.
//!
//! The server never stops accepting, because a health check would then wait in the backlog. At the
//! limit, the connection that has been idle for the longest time becomes *surplus*. If none is
//! idle, the new one does. A surplus connection stays open just long enough to get an answer to a
//! request that is already on its way: the health check's, or a 503.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

/// A surplus connection gets at least this long to send its request, even in a flood of others.
const MIN_SURPLUS_TIME: Duration = Duration::from_millis(50);
/// A request wakes its connection's task if the connection has been idle for this long.
pub(super) const WAKE_AFTER: Duration = Duration::from_secs(1);

pub(super) struct ConnectionTable {
    limit: usize,
    max_surplus: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    entries: HashMap<u64, Entry>,
    /// The connections that are idle and not surplus, by [`Entry::idle_since`] and id.
    idle: BTreeSet<(Instant, u64)>,
    /// The surplus connections, in the same order.
    surplus: BTreeSet<(Instant, u64)>,
}

struct Entry {
    requests: usize,
    /// When the connection was accepted, or its last request ended.
    idle_since: Instant,
    changed: Arc<Notify>,
}

/// The status of a connection. Each duration says how long it has had no request.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Status {
    Busy,
    Idle(Duration),
    Surplus(Duration),
    /// The connection must be closed at once.
    Removed,
}

/// A connection's place in the table. Dropping it frees the place.
pub(super) struct Place {
    table: Arc<ConnectionTable>,
    id: u64,
    /// Notified when the connection becomes surplus or is removed, and as [`WAKE_AFTER`] says.
    pub changed: Arc<Notify>,
}

/// Keeps a connection from counting as idle.
pub(super) struct ActiveRequest {
    table: Arc<ConnectionTable>,
    id: u64,
}

impl State {
    fn remove(&mut self, id: u64) {
        if let Some(Entry { idle_since, changed, .. }) = self.entries.remove(&id) {
            self.idle.remove(&(idle_since, id));
            self.surplus.remove(&(idle_since, id));
            changed.notify_one();
        }
    }
}

impl ConnectionTable {
    pub fn new(limit: usize, max_surplus: usize) -> Arc<Self> {
        Arc::new(Self { limit, max_surplus, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until a new connection would remove no other that has only just been accepted.
    pub async fn wait_for_room(&self) {
        loop {
            let oldest = {
                let state = self.state();
                state.surplus.first().copied().filter(|_| state.surplus.len() >= self.max_surplus)
            };
            if oldest.is_none_or(|(idle_since, _)| idle_since.elapsed() >= MIN_SURPLUS_TIME) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Adds a new connection, which is surplus from the start if `is_surplus` is set.
    pub fn insert(self: &Arc<Self>, is_surplus: bool) -> Place {
        let state = &mut *self.state();
        let (id, idle_since, changed) = (state.next_id, Instant::now(), Arc::new(Notify::new()));
        state.next_id += 1;
        state.entries.insert(id, Entry { requests: 0, idle_since, changed: changed.clone() });
        if is_surplus { &mut state.surplus } else { &mut state.idle }.insert((idle_since, id));
        if state.entries.len() - state.surplus.len() > self.limit
            && let Some(longest_idle) = state.idle.pop_first()
        {
            state.surplus.insert(longest_idle);
            state.entries[&longest_idle.1].changed.notify_one();
        }
        if state.surplus.len() > self.max_surplus
            && let Some((_, oldest)) = state.surplus.pop_first()
        {
            state.remove(oldest);
        }
        Place { table: self.clone(), id, changed }
    }

    /// Removes the connection that is least in use, unless all have a request in progress.
    pub fn remove_longest_idle(&self) {
        let mut state = self.state();
        if let Some(&(_, id)) = state.surplus.first().or(state.idle.first()) {
            state.remove(id);
        }
    }
}

impl Place {
    pub fn status(&self) -> Status {
        let state = self.table.state();
        match state.entries.get(&self.id) {
            None => Status::Removed,
            Some(entry) if entry.requests > 0 => Status::Busy,
            Some(entry) if state.surplus.contains(&(entry.idle_since, self.id)) => {
                Status::Surplus(entry.idle_since.elapsed())
            }
            Some(entry) => Status::Idle(entry.idle_since.elapsed()),
        }
    }

    /// Returns `None` if the connection is surplus.
    pub fn begin_request(&self) -> Option<ActiveRequest> {
        let state = &mut *self.table.state();
        let entry = state.entries.get_mut(&self.id)?;
        if entry.requests == 0 {
            state.idle.take(&(entry.idle_since, self.id))?;
            if entry.idle_since.elapsed() >= WAKE_AFTER {
                entry.changed.notify_one();
            }
        }
        entry.requests += 1;
        Some(ActiveRequest { table: self.table.clone(), id: self.id })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.table.state().remove(self.id);
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let state = &mut *self.table.state();
        let Some(entry) = state.entries.get_mut(&self.id) else { return };
        entry.requests -= 1;
        if entry.requests == 0 {
            entry.idle_since = Instant::now();
            state.idle.insert((entry.idle_since, self.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_limit_the_longest_idle_connection_gives_way_and_a_busy_one_never_does() {
        let table = ConnectionTable::new(2, 1);
        let [first, second] = [(); 2].map(|()| table.insert(false));
        drop(first.begin_request());
        let third = table.insert(false);
        assert!(matches!(second.status(), Status::Surplus(_)) && second.begin_request().is_none());

        let requests = [&first, &third].map(|place| place.begin_request().unwrap());
        let fourth = table.insert(false);
        assert!(matches!(fourth.status(), Status::Surplus(_)));
        assert_eq!([first.status(), second.status()], [Status::Busy, Status::Removed]);

        drop((requests, first));
        assert!(table.insert(false).begin_request().is_some());
        assert!(matches!(third.status(), Status::Idle(_)));
    }
}
