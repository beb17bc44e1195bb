//! Slots for a server's instances, so that a request maps and unmaps nothing.

use wasmtime::component::Component;
use wasmtime::{Config, PoolingAllocationConfig};

use super::{IDLE_INSTANCES, REQUEST_MEMORY, REQUESTS};

/// Each memory reserves over 4 GiB of addresses, of which a process has 128 TiB.
const MOST_MEMORIES: u32 = 4;
const MOST_TABLES: u32 = 64;
const TABLE_ELEMENTS: u64 = 1 << 20;
/// This much of a slot is reset by writing it, which is quicker than having the kernel do it.
const KEPT_RESIDENT: usize = 128 << 10;
/// A memory that starts with no more pages is likely to be reset wholly so, if more is kept.
const SMALL_PAGES: u64 = 4;
const KEPT_OF_SMALL: usize = 512 << 10;

/// `config` with room for as many instances of `component` as a server has, if that can be known.
pub(crate) fn pooled(mut config: Config, component: &Component) -> Option<Config> {
    let needs = component.resources_required()?;
    if needs.num_memories > MOST_MEMORIES || needs.num_tables > MOST_TABLES {
        return None;
    }
    let instances = REQUESTS + IDLE_INSTANCES;
    let elements = TABLE_ELEMENTS.max(needs.max_initial_table_size.unwrap_or(0));
    let is_small = needs.max_initial_memory_size.is_none_or(|pages| pages <= SMALL_PAGES);
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(u32::MAX)
        .total_core_instances(u32::MAX)
        .total_stacks(instances)
        .total_gc_heaps(instances)
        // One more for each, in case it has a garbage-collected heap.
        .total_memories(instances * (needs.num_memories + 1))
        .total_tables(instances * needs.num_tables.max(1))
        .max_memories_per_module(needs.num_memories.max(1))
        .max_tables_per_module(needs.num_tables.max(1))
        .table_elements(elements.try_into().ok()?)
        .max_memory_size(REQUEST_MEMORY)
        .max_unused_warm_slots(8)
        .linear_memory_keep_resident(if is_small { KEPT_OF_SMALL } else { KEPT_RESIDENT })
        .table_keep_resident(16 << 10);
    config.allocation_strategy(pool);
    Some(config)
}
