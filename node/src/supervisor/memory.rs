//! Holds a sandbox that has no cgroup to its limit on memory, by looking at its processes.

use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) const OUT_OF_MEMORY: &str = "ran out of memory; raise --memory";
const POLL: Duration = Duration::from_millis(50);

pub(crate) struct MemoryWatch {
    limit: u64,
    pub next_look: Instant,
}

impl MemoryWatch {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit, next_look: Instant::now() + POLL }
    }

    /// It looks only when that is due.
    pub(crate) fn is_over_limit(&mut self) -> bool {
        let began = Instant::now();
        if began < self.next_look {
            return false;
        }
        // The quick sum counts a page once for each process that shares it, so the slow one has the last word.
        let quick = |process: &Path| bytes(&process.join("status"), &["RssAnon:", "RssShmem:", "VmSwap:"]);
        let exact = |process: &Path| {
            bytes(&process.join("smaps_rollup"), &["Pss_Anon:", "Pss_Shmem:", "SwapPss:"])
                .or_else(|| quick(process))
        };
        let is_over = used(quick) > self.limit && used(exact) > self.limit;
        self.next_look = Instant::now() + POLL.max(began.elapsed() * 4);
        is_over
    }
}

/// The sandbox's `/proc` shows its own processes and no others.
fn used(measure: impl Fn(&Path) -> Option<u64>) -> u64 {
    let is_of_job = |entry: &std::fs::DirEntry| {
        entry.file_name().to_str().and_then(|name| name.parse::<u32>().ok()) > Some(1)
    };
    let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten().filter(is_of_job);
    let in_files = rustix::fs::statvfs("/dev/shm")
        .map_or(0, |shared| (shared.f_blocks - shared.f_bfree) * shared.f_frsize);
    processes.filter_map(|process| measure(&process.path())).sum::<u64>() + in_files
}

fn bytes(file: &Path, fields: &[&str]) -> Option<u64> {
    let text = std::fs::read(file).ok()?;
    let kilobytes = |line: &str| {
        fields
            .iter()
            .find_map(|field| line.strip_prefix(field))?
            .trim()
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
    };
    Some(String::from_utf8_lossy(&text).lines().filter_map(kilobytes).sum::<u64>() * 1024)
}
