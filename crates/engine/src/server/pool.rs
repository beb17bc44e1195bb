//! Configures Wasmtime's pooling allocator for an HTTP server, so that a request does not have to
//! map and unmap memory.

use wasmtime::component::Component;
use wasmtime::{Config, PoolingAllocationConfig};

use super::limits::{MAX_CONCURRENT_REQUESTS, MAX_IDLE_INSTANCES, MAX_INSTANCE_MEMORY};

/// The most memories that a pooled component may have. Each memory reserves over 4 GiB of address
/// space, and a process has 128 TiB.
const MAX_MEMORIES: u32 = 4;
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
pub(crate) fn with_instance_pool(mut config: Config, component: &Component) -> Option<Config> {
    let needs = component.resources_required()?;
    if needs.num_memories > MAX_MEMORIES || needs.num_tables > MAX_TABLES {
        return None;
    }
    let instances = MAX_CONCURRENT_REQUESTS + MAX_IDLE_INSTANCES;
    let elements = TABLE_ELEMENTS.max(needs.max_initial_table_size.unwrap_or(0));
    let is_small = needs.max_initial_memory_size.is_none_or(|pages| pages <= SMALL_MEMORY_PAGES);
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(u32::MAX)
        .total_core_instances(u32::MAX)
        .total_stacks(instances)
        .total_gc_heaps(instances)
        // Each instance gets one extra memory, in case it has a garbage-collected heap.
        .total_memories(instances * (needs.num_memories + 1))
        .total_tables(instances * needs.num_tables.max(1))
        .max_memories_per_module(needs.num_memories.max(1))
        .max_tables_per_module(needs.num_tables.max(1))
        .table_elements(elements.try_into().ok()?)
        .max_memory_size(MAX_INSTANCE_MEMORY)
        .max_unused_warm_slots(8)
        .linear_memory_keep_resident(if is_small { KEEP_RESIDENT_SMALL } else { KEEP_RESIDENT })
        .table_keep_resident(16 << 10);
    config.allocation_strategy(pool);
    Some(config)
}
