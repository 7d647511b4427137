//! Keeps an attempt's artifacts and the logs of its services, and gets them to the hub.

use super::collector::CLOCK_TICK;
use super::folder::AttemptFolder;
use crate::base::folders;
use crate::base::hub_client::{HubClient, retry_while_unavailable};
use crate::base::mask::Patterns;
use crate::base::sandbox_dir::SandboxDir;
use crate::workspace::artifacts::{self, Found, Search};
use anyhow::Result;
use muster_common::base::files::{self, StateFile};
use muster_common::base::keys::sha256_hex;
use muster_common::describe;
use muster_common::git::transfer;
use muster_common::job::artifact::{Artifact, ArtifactKind, TestCounts};
use muster_common::job::spec::StepKind;
use muster_common::job::{Warning, WarningKind};
use muster_proto::v1::PutArtifactsRequest;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio_stream::StreamExt;

const INDEX: &str = "artifacts.json";
const PAUSE: Duration = Duration::from_secs(1);
/// A service's log is sent whole each time, so a long one is sent less often.
const BYTES_A_SECOND: u64 = 32 << 10;

/// This is a stored format: add fields, with defaults.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// How many runs have been searched.
    runs: usize,
    /// Each with the round of checks that made it, if one did.
    files: BTreeMap<String, (Artifact, Option<u32>)>,
    /// By run.
    pub tests: BTreeMap<usize, TestCounts>,
    left_out: Option<String>,
}

impl StateFile for Index {
    const FORMAT: u32 = 1;
}

impl Index {
    pub(super) fn warning(&self) -> Option<Warning> {
        self.left_out.as_ref().map(|why| Warning::new(WarningKind::ArtifactLeftOut, why))
    }
}

impl AttemptFolder {
    pub(super) fn artifact_index(&self) -> Index {
        let load = || Index::load(&self.path.join(INDEX)).ok().flatten();
        self.may_have_artifacts().then(load).flatten().unwrap_or_default()
    }

    /// An agent can save one with its tool.
    fn may_have_artifacts(&self) -> bool {
        !self.record.spec.artifacts.is_empty() || self.record.spec.has(StepKind::Agent)
    }

    fn artifact_file(&self, sha256: &str) -> PathBuf {
        self.path.join("artifacts").join(sha256)
    }

    /// After each run, since the next may reset the tree. A file takes the place of an earlier one of its path.
    pub(super) async fn collect_artifacts(&self, run: usize) {
        let mut index = self.artifact_index();
        if !self.may_have_artifacts() || index.runs > run || self.spool.has_started(run + 1) {
            return;
        }
        if let Err(error) = self.add_artifacts(run, &mut index).await {
            index.left_out =
                Some(self.masked(&format!("its artifacts could not be collected: {}", describe(&error))));
        }
        index.runs = run + 1;
        if let Err(error) = index.save(&self.path.join(INDEX)) {
            tracing::warn!("cannot save the list of artifacts: {error:#}");
        }
        let is_used =
            |file: &PathBuf| index.files.values().any(|(artifact, _)| file.ends_with(&artifact.sha256));
        let all = folders::entries(&self.path.join("artifacts")).unwrap_or_default();
        all.into_iter().filter(|file| !is_used(file)).for_each(|file| _ = std::fs::remove_file(file));
    }

    async fn add_artifacts(&self, run: usize, index: &mut Index) -> Result<()> {
        let Some(journal) = self.spool.journal(run)? else { return Ok(()) };
        let (mark, patterns) = (&journal.mark, &self.record.spec.artifacts);
        let (step, round) = (self.step_of(mark), mark.checked_commit.as_ref().map(|_| mark.round));
        // What a setup step leaves is still there after the next step.
        if step.is_some_and(|step| step.kind == StepKind::Setup)
            && journal.end.as_ref().is_some_and(|(exit, _)| exit.is_success())
        {
            return Ok(());
        }
        if step.is_some_and(|step| step.kind == StepKind::Review) {
            return Ok(());
        }
        // An earlier round was about another commit.
        index.files.retain(|_, (_, of_round)| round.is_none() || of_round.is_none() || *of_round == round);
        let workdir = step.and_then(|step| step.workdir.as_ref()).filter(|folder| *folder != ".");
        let in_workdir = workdir
            .into_iter()
            .flat_map(|folder| patterns.iter().map(move |pattern| format!("{folder}/{pattern}")));
        let (tree, place, since) = (self.tree_of(mark), self.place_of(mark), journal.started_at - CLOCK_TICK);
        if !patterns.is_empty() {
            let patterns = patterns.iter().cloned().chain(in_workdir).collect();
            self.search(tree, [&tree.tree(), &tree.tree()], patterns, since, (run, round), index).await?;
        }
        let saved = place.context_folder().0.join(crate::agent::tools::ARTIFACTS);
        if step.is_some_and(|step| step.kind == StepKind::Agent) && saved.symlink_metadata().is_ok() {
            self.search(
                tree,
                [&saved, &place.context_parent()],
                vec!["*".to_owned()],
                since,
                (run, round),
                index,
            )
            .await?;
        }
        Ok(())
    }

    async fn search(
        &self,
        tree: &SandboxDir,
        [top, within]: [&Path; 2],
        patterns: Vec<String>,
        since: jiff::Timestamp,
        (run, round): (usize, Option<u32>),
        index: &mut Index,
    ) -> Result<()> {
        let search = Search {
            patterns,
            since,
            kept: index.files.iter().map(|(path, (artifact, _))| (path.clone(), artifact.size)).collect(),
            masks: Patterns::for_log(self.secrets()?),
        };
        let Found { artifacts, tests, left_out } = artifacts::collect(tree, top, within, search).await?;
        files::create_private_folder(&self.path.join("artifacts"))?;
        for artifact in artifacts {
            let (staged, kept) = (
                artifacts::staging_folder(tree).join(&artifact.sha256),
                self.artifact_file(&artifact.sha256),
            );
            // Two files with the same content were staged as one.
            if staged.exists() {
                std::fs::rename(staged, kept)?;
            }
            index.files.insert(artifact.path.clone(), (artifact, round));
        }
        index.tests.extend(tests.map(|tests| (run, tests)));
        if let Some((count, first)) = left_out {
            let more = if count > 1 { format!(", and so are {} more", count - 1) } else { String::new() };
            index.left_out = Some(format!("an artifact is left out{more}: {first}"));
        }
        Ok(())
    }

    /// Each with its content, if that is not in a file.
    pub(super) fn artifacts(&self) -> Vec<(Artifact, Option<Vec<u8>>)> {
        let log = |(path, kind, text): (String, ArtifactKind, String)| {
            (
                Artifact { path, kind, size: text.len() as u64, sha256: sha256_hex(text.as_bytes()) },
                Some(text.into_bytes()),
            )
        };
        let files = self.artifact_index().files.into_values().map(|(artifact, _)| (artifact, None));
        files.chain(self.service_logs().into_iter().map(log)).collect()
    }
}

pub(super) struct ArtifactSender<'a> {
    pub folder: &'a AttemptFolder,
    pub hub: &'a HubClient,
    /// What the hub is known to have.
    pub sent: parking_lot::Mutex<Option<Vec<Artifact>>>,
}

impl ArtifactSender<'_> {
    fn has_any(&self) -> bool {
        self.folder.may_have_artifacts() || !self.folder.record.spec.services.is_empty()
    }

    /// It may be dropped at any point.
    pub(super) async fn keep_sending(&self) -> Infallible {
        let (mut pause, mut seen) = (PAUSE, None);
        loop {
            if !self.has_any() {
                return std::future::pending().await;
            }
            tokio::time::sleep(pause).await;
            let now = Some((self.folder.artifact_index().runs, self.folder.service_log_lengths()));
            if now != seen && self.send().await.is_ok() {
                let sent = self.sent.lock();
                let logs = sent.iter().flatten().filter(|artifact| artifact.kind != ArtifactKind::File);
                (pause, seen) = (
                    PAUSE + Duration::from_secs(logs.map(|log| log.size).sum::<u64>() / BYTES_A_SECOND),
                    now,
                );
            }
        }
    }

    /// Returns a warning if the hub will not have them, which does not cost the job its result.
    pub(super) async fn send_last(&self) -> Option<Warning> {
        if !self.has_any() {
            return None;
        }
        let send = || async { if self.send().await.is_ok() { Ok(()) } else { self.send().await } };
        let why = describe(&retry_while_unavailable(send).await.err()?);
        Some(Warning::new(
            WarningKind::ArtifactLeftOut,
            format!("its artifacts did not reach the hub: {why}"),
        ))
    }

    async fn send(&self) -> Result<()> {
        let (all, known) = (self.folder.artifacts(), self.sent.lock().take());
        let list: Vec<_> = all.iter().map(|(artifact, _)| artifact.clone()).collect();
        let is_only_possible =
            self.folder.record.spec.artifacts.is_empty() && self.folder.record.spec.services.is_empty();
        if known.as_ref() != Some(&list) && !(is_only_possible && list.is_empty()) {
            let mut digests: BTreeSet<_> =
                known.iter().flatten().map(|artifact| artifact.sha256.clone()).collect();
            let new = all.into_iter().filter(|(artifact, _)| digests.insert(artifact.sha256.clone()));
            let (sent, contents): (Vec<_>, Vec<_>) = new
                .map(|(Artifact { sha256, .. }, bytes)| {
                    (sha256.clone(), bytes.ok_or(self.folder.artifact_file(&sha256)))
                })
                .unzip();
            let (attempt, artifacts) =
                (Some((&self.folder.record.attempt).into()), list.iter().cloned().map(Into::into).collect());
            // The hub checks each one's digest, so a file that cannot be read fails the call.
            let pieces = async_stream::stream! {
                for content in contents {
                    match content {
                        Ok(bytes) => yield bytes,
                        Err(file) => if let Ok(file) = tokio::fs::File::open(file).await {
                            for await piece in transfer::outgoing(file) {
                                yield piece;
                            }
                        },
                    }
                }
            };
            let header =
                tokio_stream::once(PutArtifactsRequest { attempt, artifacts, sent, data: Vec::new() });
            self.hub
                .link()
                .put_artifacts(
                    header.chain(pieces.map(|data| PutArtifactsRequest { data, ..Default::default() })),
                )
                .await?;
        }
        *self.sent.lock() = Some(list);
        Ok(())
    }
}
