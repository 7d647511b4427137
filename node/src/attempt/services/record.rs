//! What is on disk about an attempt's services, and what it says about them.

use crate::attempt::folder::AttemptFolder;
use crate::base::folders;
use crate::base::sandbox_dir::SandboxDir;
use crate::supervisor::Spool;
use anyhow::Result;
use muster_common::base::files::StateFile;
use muster_common::base::ids::SandboxId;
use muster_common::job::artifact::{ArtifactKind, MAX_SERVICE_LOG};
use muster_common::job::log::LogStream;
use muster_common::job::receipt::ServiceRun;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::{Warning, WarningKind};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

const FILE: &str = "group.json";

/// The services of one tree, from one start. This is a stored format: add fields, with defaults.
#[derive(Serialize, Deserialize)]
pub(super) struct GroupRecord {
    pub is_for_checks: bool,
    /// The sandbox that holds their network. Unconfined services have none.
    pub network: Option<SandboxId>,
    /// These two are in the order of the spec's services.
    pub sandboxes: Vec<SandboxId>,
    pub image_digests: Vec<Option<String>>,
    /// Set before they are stopped, so that no ending after it counts as a death.
    pub stopped_at: Option<jiff::Timestamp>,
}

impl StateFile for GroupRecord {
    const FORMAT: u32 = 1;
}

pub(super) struct Group {
    pub record: GroupRecord,
    pub folder: PathBuf,
}

impl Group {
    /// The one that is started before that run.
    pub(super) fn folder_for(attempt: &Path, run: usize) -> PathBuf {
        attempt.join("services").join(format!("{run:05}"))
    }

    /// Oldest first.
    pub(super) fn all_in(attempt: &Path) -> Vec<Self> {
        let mut folders = folders::entries(&attempt.join("services")).unwrap_or_default();
        folders.sort();
        folders
            .into_iter()
            .filter_map(|folder| Some(Self { record: GroupRecord::load(&folder.join(FILE)).ok()??, folder }))
            .collect()
    }

    pub(super) fn save(&self) -> Result<()> {
        self.record.save(&self.folder.join(FILE))
    }

    /// A service's number, or `None` for the sandbox that holds the network.
    pub(super) fn members(&self) -> impl Iterator<Item = (Option<usize>, &SandboxId)> {
        let services = self.record.sandboxes.iter().enumerate().map(|(number, id)| (Some(number), id));
        services.chain(self.record.network.iter().map(|id| (None, id)))
    }

    pub(super) fn spool_folder(&self, member: Option<usize>) -> PathBuf {
        self.folder.join(member.map_or("network".to_owned(), |number| number.to_string()))
    }

    pub(super) fn spool(&self, member: Option<usize>) -> Spool {
        Spool::in_folder(&self.spool_folder(member))
    }

    pub(super) fn sandbox(&self, attempt: &AttemptFolder, id: &SandboxId) -> SandboxDir {
        SandboxDir {
            id: id.clone(),
            ..if self.record.is_for_checks { &attempt.check_sandbox } else { &attempt.sandbox }.clone()
        }
    }

    pub(super) fn output(&self, number: usize, length: usize) -> String {
        self.spool(Some(number)).tail(0, &[LogStream::Stdout, LogStream::Stderr], length).unwrap_or_default()
    }

    /// How the service ended, if it did so by itself, and whether it had been ready.
    pub(super) fn death_of(&self, number: usize) -> Option<(Exit, bool)> {
        let journal = self.spool(Some(number)).journal(0).ok()??;
        let (exit, at) = journal.end?;
        let was_stopped = exit.ending == Ending::Cancelled
            || self.record.stopped_at.is_some_and(|stopped_at| at >= stopped_at);
        (!was_stopped).then_some((exit, journal.was_ready))
    }
}

/// Words that follow the service's name.
pub(super) fn how_it_ended(exit: &Exit) -> &str {
    exit.reason.as_deref().unwrap_or("exited with code 0")
}

/// The spools of all the services of the attempt in that folder, and of their networks.
pub(in crate::attempt) fn spools_in(attempt: &Path) -> Vec<Spool> {
    Group::all_in(attempt)
        .iter()
        .flat_map(|group| group.members().map(|(member, _)| group.spool(member)))
        .collect()
}

impl AttemptFolder {
    fn service_groups(&self) -> Vec<Group> {
        if self.record.spec.services.is_empty() { Vec::new() } else { Group::all_in(&self.path) }
    }

    /// The latest of the job's own tree, and the latest of the checks.
    fn latest_service_groups(&self) -> Vec<Group> {
        let mut groups = self.service_groups();
        let mut latest = |is_for_checks| {
            Some(groups.remove(groups.iter().rposition(|group| group.record.is_for_checks == is_for_checks)?))
        };
        [latest(false), latest(true)].into_iter().flatten().collect()
    }

    /// One for each service that has ended while the job needed it. One that others come `after` may have a task to finish.
    pub(in crate::attempt) fn dead_services(&self) -> Vec<Warning> {
        let (services, mut warnings) = (&self.record.spec.services, Vec::new());
        for group in self.latest_service_groups() {
            for (number, service) in services.iter().enumerate() {
                let is_awaited = services.iter().any(|other| other.after.contains(&service.name));
                let death = group
                    .death_of(number)
                    .filter(|(exit, was_ready)| *was_ready && !(is_awaited && exit.is_success()));
                let whose = if group.record.is_for_checks { "the checks' service" } else { "the service" };
                let message =
                    death.map(|(exit, _)| format!("{whose} {} died: {}", service.name, how_it_ended(&exit)));
                warnings.extend(
                    message.map(|message| Warning::new(WarningKind::ServiceDied, self.masked(&message))),
                );
            }
        }
        warnings
    }

    /// The end of each one's output, with its name.
    pub(in crate::attempt) fn service_logs(&self) -> Vec<(String, ArtifactKind, String)> {
        let mut logs = Vec::new();
        for group in self.latest_service_groups() {
            let kind = if group.record.is_for_checks {
                ArtifactKind::ServiceLogOfChecks
            } else {
                ArtifactKind::ServiceLog
            };
            for (number, service) in self.record.spec.services.iter().enumerate() {
                let mut text = group.output(number, MAX_SERVICE_LOG);
                // Each byte that is not UTF-8 has become three.
                text.drain(..text.ceil_char_boundary(text.len().saturating_sub(MAX_SERVICE_LOG)));
                logs.push((service.name.clone(), kind, text));
            }
        }
        logs
    }

    pub(in crate::attempt) fn service_log_lengths(&self) -> Vec<u64> {
        self.service_groups()
            .iter()
            .flat_map(|group| group.members().map(|(member, _)| group.spool(member).log_length()))
            .collect()
    }

    /// For the receipt.
    pub(in crate::attempt) fn service_runs(&self) -> Vec<ServiceRun> {
        let mut runs = Vec::new();
        for group in self.service_groups() {
            for (service, image_digest) in self.record.spec.services.iter().zip(group.record.image_digests) {
                let run = ServiceRun {
                    name: service.name.clone(),
                    command: service.command.clone(),
                    image: service.image.clone(),
                    image_digest,
                };
                runs.extend((!runs.contains(&run)).then_some(run));
            }
        }
        runs
    }
}
