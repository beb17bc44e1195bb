//! Works out the limits of an HTTP server from its settings and from what its task may use.

use std::time::Duration;

use anyhow::{Result, ensure};
use wasmlsm_policy::HttpLimits;
use wasmtime::component::Component;

use super::memory::response_buffers;

const MIB: u64 = 1 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// The default of `http-concurrency`, if the task's memory can hold that many instances.
pub(super) const DEFAULT_CONCURRENCY: u32 = 128;
pub(super) const DEFAULT_INSTANCE_MEMORY: u64 = 256 * MIB;
const DEFAULT_CONNECTIONS: u64 = 512;

/// The most instances that may be blocked in a system call after their requests have ended, without
/// counting against `http-concurrency`.
pub(super) const MAX_BLOCKED_INSTANCES: u32 = 64;
/// The most calls between the components of an application that may be nested in each other.
pub(super) const MAX_CALL_DEPTH: u32 = 16;
/// The fewest such calls that may run at the same time, however low `http-concurrency` is.
const MIN_CONCURRENT_CALLS: u32 = 64;
/// The most connections beyond `http-connections` that are kept open to be told 503.
const MAX_SURPLUS_CONNECTIONS: u64 = 256;
/// The number of descriptors that connections must leave for the engine and the instances.
const RESERVED_DESCRIPTORS: u64 = 128;

/// The memory that the process needs with no connection and no instance.
const BASE_MEMORY: u64 = 8 * MIB;
/// The buffers of the connections get this fraction of the task's memory.
const CONNECTION_MEMORY_DIVISOR: u64 = 8;
const MIN_CONNECTION_BUFFER: u64 = 64 << 10;
const MAX_CONNECTION_BUFFER: u64 = MIB;
/// The memory that one request's thread, store and pool slot keep, even after the request.
const SLOT_MEMORY: u64 = MIB / 2;
/// Without `http-memory`, the default concurrency assumes that an instance grows by this much.
const TYPICAL_GROWTH: u64 = MIB;
/// The address space that the process needs for its heap and its own threads.
const BASE_ADDRESS_SPACE: u64 = 64 * MIB;
/// The address space that one request needs for its thread and its tables.
const SLOT_ADDRESS_SPACE: u64 = 4 * MIB;

/// The most calls between components that run at the same time in a server with `concurrency`.
pub(super) fn concurrent_calls(concurrency: u32) -> u32 {
    concurrency.saturating_mul(2).max(MIN_CONCURRENT_CALLS)
}

/// The limits that the kernel puts on a guest's process. `None` means that there is no limit.
#[derive(Debug, Clone, Copy, Default)]
pub struct ProcessLimits {
    /// The memory limit of the process's cgroup, in bytes.
    pub memory: Option<u64>,
    /// The bytes of address space that are still free under `RLIMIT_AS`.
    pub address_space: Option<u64>,
    /// `RLIMIT_NOFILE`.
    pub open_files: Option<u64>,
}

impl ProcessLimits {
    /// The limits of this process, whose cgroup allows it `memory` bytes.
    pub fn of_this_process(memory: Option<u64>) -> Self {
        let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        Self { memory, address_space: crate::address_space::available(), open_files }
    }
}

/// What one instance of a component needs before it grows, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct InstanceSize {
    largest_memory: u64,
    all_memories: u64,
    stack: u64,
    address_space: u64,
}

impl InstanceSize {
    pub fn of(component: &Component) -> Self {
        let (engine, needs) = (component.engine(), component.resources_required());
        let memories = needs.as_ref().map_or(1, |needs| u64::from(needs.num_memories));
        let pages = needs.and_then(|needs| needs.max_initial_memory_size).unwrap_or(0);
        let largest_memory = pages.saturating_mul(64 << 10);
        let reservation = (engine.get_memory_reservation())
            .max(largest_memory.saturating_add(engine.get_memory_reservation_for_growth()))
            .saturating_add(2 * engine.get_memory_guard_size());
        Self {
            largest_memory,
            all_memories: largest_memory.saturating_mul(memories),
            stack: engine.get_max_wasm_stack() as u64,
            address_space: (reservation.saturating_mul(memories))
                .saturating_add(engine.get_async_stack_size() as u64 + SLOT_ADDRESS_SPACE),
        }
    }

    /// A size that has room for either instance.
    pub fn max(self, other: Self) -> Self {
        Self {
            largest_memory: self.largest_memory.max(other.largest_memory),
            all_memories: self.all_memories.max(other.all_memories),
            stack: self.stack.max(other.stack),
            address_space: self.address_space.max(other.address_space),
        }
    }

    /// Fails if an instance would start with more memory than `http` lets it have.
    pub fn check(&self, http: &HttpLimits) -> Result<()> {
        let instance_memory = http.memory_or(DEFAULT_INSTANCE_MEMORY);
        ensure!(
            self.largest_memory <= instance_memory,
            "its memory starts at {} KiB, and an instance may have {} KiB; raise `http-memory`",
            self.largest_memory >> 10,
            instance_memory >> 10
        );
        Ok(())
    }
}

/// The limits that keep clients and guests from exhausting an HTTP server.
#[derive(Debug, Clone)]
pub(super) struct Limits {
    /// How long a request may take, from its headers to the end of its response.
    pub timeout: Duration,
    /// The most requests that run at the same time, each in an instance.
    pub concurrency: u32,
    /// The most bytes that the memories and tables of one instance may use.
    pub instance_memory: u64,
    /// The most bytes that the memories, tables and stacks of all instances may use together.
    pub total_memory: u64,
    /// The bytes beyond `total_memory` that responses may hold until their clients read them.
    pub response_reserve: u64,
    /// The bytes of `total_memory` that each instance takes for its stack.
    pub stack: u64,
    /// Whether the task has a limit on its memory or its address space.
    pub is_memory_limited: bool,
    pub connections: usize,
    pub surplus_connections: usize,
    /// The most bytes that a connection buffers in each direction.
    pub connection_buffer: u32,
    /// The path that the server answers itself.
    pub health: Option<String>,
}

impl Limits {
    /// Fails if the process cannot have that many connections.
    pub fn new(http: &HttpLimits, process: ProcessLimits, size: InstanceSize) -> Result<Self> {
        let instance_memory = http.memory_or(DEFAULT_INSTANCE_MEMORY);
        let memory = process.memory.unwrap_or(u64::MAX);
        let connection_memory = memory / CONNECTION_MEMORY_DIVISOR;
        let (connections, surplus_connections) =
            connection_limits(http, process, connection_memory)?;

        let available = (memory - connection_memory).saturating_sub(BASE_MEMORY);
        let per_instance = match http.memory {
            Some(_) => instance_memory + response_buffers(instance_memory),
            None => {
                size.all_memories.saturating_add(TYPICAL_GROWTH).min(instance_memory)
                    + response_buffers(size.all_memories)
            }
        };
        let by_memory = available / (per_instance + size.stack + SLOT_MEMORY);
        // Half of the address space is for creating instances and half for their growth. A memory
        // that moves when it grows is mapped twice for a moment.
        let address_space =
            process.address_space.unwrap_or(u64::MAX).saturating_sub(BASE_ADDRESS_SPACE);
        let by_address_space = address_space / 2 / size.address_space.max(1);
        let default = by_memory.clamp(1, DEFAULT_CONCURRENCY.into());
        let concurrency =
            u64::from(http.concurrency_or(default.try_into()?)).min(by_address_space.max(1));

        // An interpreter's initial memory is mostly pages of its file that it never writes to, so
        // one instance is always allowed, with some room to grow.
        let overhead = size.stack + response_buffers(u64::MAX);
        let one_instance = size
            .all_memories
            .saturating_add(overhead + (available.min(address_space) / 4).max(TYPICAL_GROWTH));
        let slots = (concurrency * SLOT_MEMORY).min(available / 2);
        let total_memory = (available - slots).min(address_space / 4).max(one_instance);
        Ok(Self {
            timeout: http.timeout_or(DEFAULT_TIMEOUT),
            concurrency: concurrency.try_into()?,
            instance_memory: instance_memory.min(total_memory - overhead),
            total_memory,
            response_reserve: connection_memory,
            stack: size.stack,
            is_memory_limited: process.memory.or(process.address_space).is_some(),
            connections: connections.try_into()?,
            surplus_connections: surplus_connections.try_into()?,
            connection_buffer: (connection_memory / connections)
                .clamp(MIN_CONNECTION_BUFFER, MAX_CONNECTION_BUFFER)
                .try_into()?,
            health: http.health.clone(),
        })
    }
}

/// Returns the number of connections that are served, and the number of surplus ones.
fn connection_limits(
    http: &HttpLimits,
    process: ProcessLimits,
    connection_memory: u64,
) -> Result<(u64, u64)> {
    let open_files = process.open_files.unwrap_or(u64::MAX);
    let surplus = (open_files / 8).clamp(1, MAX_SURPLUS_CONNECTIONS);
    let default = (open_files / 2).min(connection_memory / MIN_CONNECTION_BUFFER);
    let connections = http.connections_or(default.clamp(1, DEFAULT_CONNECTIONS).try_into()?).into();
    let max = open_files.saturating_sub(surplus + RESERVED_DESCRIPTORS).max(open_files / 2);
    ensure!(
        connections <= max,
        "`http-connections` is {connections}, and the task's limit of {open_files} open files has \
         room for {max}; lower it, or raise RLIMIT_NOFILE"
    );
    Ok((connections, surplus))
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;

    fn limits(http: &HttpLimits, process: ProcessLimits, initial: u64) -> Result<Limits> {
        let (stack, address_space) = (MIB / 2, 4200 * MIB);
        let size =
            InstanceSize { largest_memory: initial, all_memories: initial, stack, address_space };
        size.check(http).and_then(|()| Limits::new(http, process, size))
    }

    fn memory(mebibytes: u64) -> ProcessLimits {
        ProcessLimits { memory: Some(mebibytes * MIB), ..ProcessLimits::default() }
    }

    #[test]
    fn the_default_concurrency_is_what_the_memory_limit_can_hold() {
        let mut http = HttpLimits::default();
        let concurrency = |http: &HttpLimits, process, initial| {
            limits(http, process, initial).unwrap().concurrency
        };
        assert_eq!(concurrency(&http, ProcessLimits::default(), 20 * MIB), 128);
        assert_eq!(concurrency(&http, memory(64), 0), 24);
        assert_eq!(concurrency(&http, memory(256), 20 * MIB), 9);
        assert_eq!(concurrency(&http, memory(4), 20 * MIB), 1);
        http.memory = Some(64 * MIB);
        assert_eq!(concurrency(&http, memory(256), 20 * MIB), 3);
        http.concurrency = NonZeroU32::new(300);
        assert_eq!(concurrency(&http, memory(256), 20 * MIB), 300);
        let narrow = ProcessLimits { address_space: Some(20_000 * MIB), ..memory(256) };
        assert_eq!(concurrency(&http, narrow, 20 * MIB), 2);
    }

    #[test]
    fn all_instances_together_get_less_than_the_memory_limit_but_one_always_fits() {
        let http = HttpLimits::default();
        let small = limits(&http, memory(64), MIB).unwrap();
        assert_eq!((small.total_memory, small.connections), (87 * MIB / 2, 128));
        assert!(small.instance_memory < small.total_memory);
        assert!(limits(&http, memory(64), 100 * MIB).unwrap().instance_memory > 100 * MIB);
    }

    #[test]
    fn settings_that_cannot_work_are_refused_with_a_remedy() {
        let mut http = HttpLimits::default();
        let process = ProcessLimits { open_files: Some(1024), ..ProcessLimits::default() };
        let error = limits(&http, process, 257 * MIB).unwrap_err();
        assert!(error.to_string().contains("raise `http-memory`"), "{error}");
        http.connections = NonZeroU32::new(768);
        assert_eq!(limits(&http, process, 256 * MIB).unwrap().connections, 768);
        http.connections = NonZeroU32::new(769);
        let error = limits(&http, process, MIB).unwrap_err();
        assert!(error.to_string().contains("has room for 768"), "{error}");
    }
}
