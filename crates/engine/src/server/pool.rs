//! Configures Wasmtime's pooling allocator for an HTTP server, so that a request does not have to
//! map and unmap memory.

use wasmlsm_policy::HttpLimits;
use wasmtime::component::Component;
use wasmtime::{Config, PoolingAllocationConfig};

use super::limits::{DEFAULT_CONCURRENCY, DEFAULT_INSTANCE_MEMORY, MAX_BLOCKED_INSTANCES};

/// The most memories that a pooled component may have. Each memory reserves over 4 GiB of address
/// space, and a process has 128 TiB.
const MAX_MEMORIES: u32 = 4;
/// A composed component, or one of WASI 0.3, can have several calls suspended at once.
const STACKS_PER_INSTANCE: u32 = 4;
const MAX_TABLES: u32 = 64;
const TABLE_ELEMENTS: u64 = 1 << 20;
/// This many bytes of a memory stay resident and are reset by overwriting them, which is faster
/// than having the kernel do it.
const KEEP_RESIDENT: usize = 128 << 10;
/// A memory that starts with at most this many pages keeps `KEEP_RESIDENT_SMALL` bytes resident,
/// which is likely to cover all of it.
const SMALL_MEMORY_PAGES: u64 = 4;
const KEEP_RESIDENT_SMALL: usize = 512 << 10;

/// Adds to `config` a pool with room for all of a server's instances of `component`. Returns `None`
/// if the component's needs are unknown or too large for a pool.
pub(crate) fn with_instance_pool(
    mut config: Config,
    component: &Component,
    http: &HttpLimits,
) -> Option<Config> {
    let needs = component.resources_required()?;
    if needs.num_memories > MAX_MEMORIES || needs.num_tables > MAX_TABLES {
        return None;
    }
    // An instance is created only if none is idle, so the idle ones need no room of their own.
    let instances = http.concurrency_or(DEFAULT_CONCURRENCY) + MAX_BLOCKED_INSTANCES + 1;
    let elements = TABLE_ELEMENTS.max(needs.max_initial_table_size.unwrap_or(0));
    let is_small = needs.max_initial_memory_size.is_none_or(|pages| pages <= SMALL_MEMORY_PAGES);
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(u32::MAX)
        .total_core_instances(u32::MAX)
        .total_stacks(instances * STACKS_PER_INSTANCE)
        .total_gc_heaps(instances)
        // Each instance gets one extra memory, in case it has a garbage-collected heap.
        .total_memories(instances * (needs.num_memories + 1))
        .total_tables(instances * needs.num_tables.max(1))
        .max_memories_per_module(needs.num_memories.max(1))
        .max_tables_per_module(needs.num_tables.max(1))
        .table_elements(elements.try_into().ok()?)
        .max_memory_size(http.memory_or(DEFAULT_INSTANCE_MEMORY).try_into().ok()?)
        .max_unused_warm_slots(8)
        .linear_memory_keep_resident(if is_small { KEEP_RESIDENT_SMALL } else { KEEP_RESIDENT })
        .table_keep_resident(16 << 10);
    config.allocation_strategy(pool);
    Some(config)
}
