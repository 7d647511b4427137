//! Removes the control groups that a killed node leaves. Hundreds would pile up in each run.

use crate::lab::entries;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Where a node that the tests start may make its groups, on either version of the kernel's interface.
fn parents() -> Vec<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    own.flat_map(|(controllers, path)| {
        let root = Path::new("/sys/fs/cgroup").join(controllers);
        Vec::from_iter(Path::new(path).ancestors().map(|above| root.join(above)))
    })
    .collect()
}

pub(super) fn remove(node_label: &str) {
    let prefix = format!("muster-{node_label}-");
    let is_its = |group: &PathBuf| group.file_name().unwrap().to_string_lossy().starts_with(&prefix);
    for group in parents().iter().flat_map(|parent| entries(parent)).filter(is_its) {
        // The kernel refuses until a sandbox's last process has exited.
        for pause in 0..9 {
            if fs::remove_dir(&group).is_ok() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1 << pause));
        }
    }
}
