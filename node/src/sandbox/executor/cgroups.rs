//! Limits a host sandbox with a control group of its own, on either version of the kernel's interface.

use crate::base::confine::Mount;
use crate::base::resources::{Limits, out_of_memory_kills};
use anyhow::{Context, Result};
use muster_common::fleet::attestation::LimitedBy;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;
/// Version 2 lets only a group without processes have limited children, so the daemon moves into this child.
const DAEMON_GROUP: &str = "daemon";

/// The places where this node may make groups.
pub(super) struct Cgroups {
    /// Version 2 has one for all controllers, and version 1 has one for each.
    parents: Vec<Parent>,
    /// It starts the name of each of this node's groups.
    prefix: String,
}

struct Parent {
    folder: PathBuf,
    /// `None` for version 2.
    controller: Option<&'static str>,
}

/// What a sandbox needs in order to join its groups and to see them.
#[derive(Default)]
pub(super) struct Groups {
    pub member_files: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
}

fn may_write(path: &Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok()
}

impl Cgroups {
    /// `None` unless memory can be limited.
    pub(super) fn find(node_label: &str) -> Option<Self> {
        let parents = parents(Path::new(ROOT), &fs::read_to_string("/proc/self/cgroup").ok()?)?;
        Some(Self { parents, prefix: format!("muster-{node_label}-") })
    }

    pub(super) fn kind(&self) -> LimitedBy {
        if self.parents[0].controller.is_some() { LimitedBy::CgroupV1 } else { LimitedBy::CgroupV2 }
    }

    fn folders(&self, name: &str) -> impl Iterator<Item = (&Parent, PathBuf)> {
        self.parents.iter().map(move |parent| (parent, parent.folder.join(format!("{}{name}", self.prefix))))
    }

    pub(super) fn create(&self, name: &str, limits: Limits) -> Result<Groups> {
        let (memory, quota) =
            (limits.memory_bytes.to_string(), limits.millicpus * CPU_PERIOD_MICROSECONDS / 1000);
        let mut groups = Groups::default();
        for (parent, folder) in self.folders(name) {
            fs::create_dir_all(&folder)
                .with_context(|| format!("cannot make the cgroup {}", folder.display()))?;
            let settings = match parent.controller {
                None => vec![
                    ("memory.max", memory.clone()),
                    ("memory.swap.max", "0".to_owned()),
                    ("pids.max", limits.processes.to_string()),
                    ("cpu.max", format!("{quota} {CPU_PERIOD_MICROSECONDS}")),
                ],
                Some("memory") => vec![
                    ("memory.limit_in_bytes", memory.clone()),
                    ("memory.memsw.limit_in_bytes", memory.clone()),
                ],
                Some("pids") => vec![("pids.max", limits.processes.to_string())],
                Some(_) => vec![
                    ("cpu.cfs_period_us", CPU_PERIOD_MICROSECONDS.to_string()),
                    ("cpu.cfs_quota_us", quota.to_string()),
                ],
            };
            // A kernel may lack any of these. The probes in each sandbox show which limits hold.
            for (file, value) in settings.into_iter().filter(|(file, _)| folder.join(file).exists()) {
                let _ = fs::write(folder.join(file), value);
            }
            // Moving one thread takes no lock that the whole machine shares.
            groups.member_files.push(folder.join(if parent.controller.is_some() {
                "tasks"
            } else {
                "cgroup.procs"
            }));
            let target = parent.controller.map_or(ROOT.into(), |controller| Path::new(ROOT).join(controller));
            groups.mounts.push(Mount { source: folder, target, writable: false });
        }
        Ok(groups)
    }

    /// Returns whether the kernel had killed a process there for lack of memory.
    pub(super) async fn remove(&self, name: &str) -> bool {
        let ran_out = self.folders(name).any(|(_, folder)| out_of_memory_kills(&folder) > 0);
        for (_, folder) in self.folders(name) {
            // The sandbox's last processes take a moment to exit. `sweep` gets what this gives up on.
            for pause in 0..10 {
                if fs::remove_dir(&folder).is_ok() || !folder.exists() {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(1 << pause)).await;
            }
        }
        ran_out
    }

    /// Removes the groups that an earlier daemon left. The kernel refuses for one that has a process.
    pub(super) fn sweep(&self) {
        for folder in self
            .parents
            .iter()
            .flat_map(|parent| crate::base::folders::entries(&parent.folder).unwrap_or_default())
        {
            if folder
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(self.prefix.as_bytes()))
            {
                let _ = fs::remove_dir(folder);
            }
        }
    }
}

/// `membership` is the text of `/proc/self/cgroup`.
fn parents(root: &Path, membership: &str) -> Option<Vec<Parent>> {
    let own = |controller: &str| {
        membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|listed| listed == controller).then_some(path)
        })
    };
    if root.join("cgroup.controllers").exists() {
        return Some(vec![Parent { folder: unified_parent(root, &root.join(own("")?))?, controller: None }]);
    }
    let parent = |controller| {
        // In a container the mount's root is the container's own group.
        let folders = [root.join(controller).join(own(controller)?), root.join(controller)];
        let folder = folders.into_iter().find(|folder| folder.exists()).filter(|folder| may_write(folder))?;
        Some(Parent { folder, controller: Some(controller) })
    };
    let parents: Vec<_> = CONTROLLERS.into_iter().filter_map(parent).collect();
    (parents.first()?.controller == Some("memory")).then_some(parents)
}

fn unified_parent(root: &Path, own: &Path) -> Option<PathBuf> {
    let enable = |folder: &Path| {
        let file = folder.join("cgroup.subtree_control");
        CONTROLLERS.iter().for_each(|controller| _ = fs::write(&file, format!("+{controller}")));
        may_write(folder) && fs::read_to_string(&file).is_ok_and(|enabled| enabled.contains("memory"))
    };
    // This is a slice for root and in a user's session, and the unit itself under `DelegateSubgroup`.
    let outer = if own == root { root } else { own.parent()? };
    if enable(outer) {
        return Some(outer.to_owned());
    }
    // systemd could not restart a service into a group whose children are limited.
    if own.extension().is_some_and(|kind| kind == "service") {
        return None;
    }
    fs::create_dir_all(own.join(DAEMON_GROUP)).ok()?;
    for process in fs::read_to_string(own.join("cgroup.procs")).ok()?.lines() {
        let _ = fs::write(own.join(DAEMON_GROUP).join("cgroup.procs"), process);
    }
    enable(own).then(|| own.to_owned())
}
