//! Finds the limits that the kernel puts on an HTTP server's process.

use std::fs;
use std::path::Path;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use wasmlsm_engine::ProcessLimits;
use wasmlsm_policy::HttpLimits;

const CGROUPS: &str = "/sys/fs/cgroup";
/// cgroup v1 shows the absence of a limit as a number above this.
const NO_LIMIT: u64 = 1 << 62;
/// The number of descriptors that a server should have besides those of its connections.
const SPARE_DESCRIPTORS: u64 = 1024;

/// Returns this process's limits, and adapts the process to them. If `http-connections` needs more
/// descriptors than the soft limit allows, this raises that limit as far as the hard one.
pub fn prepare(http: &HttpLimits, memory: Option<u64>) -> ProcessLimits {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = http.connections.map(|count| u64::from(count.get()) + SPARE_DESCRIPTORS);
    if let Some(wanted) = wanted.filter(|wanted| current.is_some_and(|current| current < *wanted)) {
        let current = Some(wanted.min(maximum.unwrap_or(u64::MAX)));
        // If this fails, the server refuses the number of connections and says why.
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    }
    let limits = ProcessLimits::of_this_process(memory);
    if limits.memory.is_some() {
        crate::heap::release_large_blocks();
    }
    if limits.address_space.is_some() {
        // Each arena of the allocator would reserve 64 MiB.
        crate::heap::share_among_threads();
    }
    limits
}

/// The lowest memory limit of the cgroup of `process` and of that cgroup's ancestors.
pub fn memory_limit(process: Pid) -> Option<u64> {
    let membership = fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    lowest_memory_limit(Path::new(CGROUPS), &membership)
}

fn lowest_memory_limit(root: &Path, membership: &str) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, cgroup) = line.split_once(':')?.1.split_once(":/")?;
        let file = match controllers {
            "" => "memory.max",
            _ if controllers.split(',').any(|name| name == "memory") => "memory.limit_in_bytes",
            _ => return None,
        };
        let read = |cgroup| fs::read_to_string(root.join(controllers).join(cgroup).join(file));
        Path::new(cgroup)
            .ancestors()
            .filter_map(|cgroup| read(cgroup).ok()?.trim().parse().ok())
            .min()
    };
    membership.lines().filter_map(limit_of).min().filter(|limit| *limit < NO_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_limit_is_the_lowest_of_a_cgroup_and_its_ancestors_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "100\n"),
            ("pod/task/memory.max", "max\n"),
            ("free/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/a:b/memory.limit_in_bytes", "200\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        let limit = |membership| lowest_memory_limit(root.path(), membership);
        assert_eq!(limit("0::/pod/task\n"), Some(100));
        assert_eq!(limit("5:pids:/pod\n4:memory:/a:b\n0::/\n"), Some(200));
        assert_eq!([limit("0::/free\n"), limit("4:memory:/\n")], [None; 2]);
    }
}
