//! An attempt's folder on disk. All that has happened is there, so a later daemon reads the same.

use super::Handles;
use super::record::{PREPARED, Prepared};
use crate::NodeSecrets;
use crate::attempt::Record;
use crate::attempt::digest::Digests;
use crate::attempt::record::Park;
use crate::base::folders;
use crate::base::folders::Folders;
use crate::base::sandbox_dir::SandboxDir;
use crate::network::ProxyStateFiles;
use crate::sandbox::executor::ResolvedImage;
use crate::sandbox::helper_job::SiblingSandbox;
use crate::sandbox::spares::Kind;
use crate::shell::ShellSessions;
use crate::supervisor::{RunPosition, Spool, Start};
use crate::workspace::worktree::{Mirrors, Origin, Worktree};
use anyhow::{Context, Result};
use muster_common::base::files::{self, StateFile};
use muster_common::base::ids::Name;
use muster_common::describe;
use muster_common::job::grant::Secret;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Progress;
use muster_common::job::step::Step;
use muster_common::network::{Destination, Host, Verdict};
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use tokio::sync::{Notify, OnceCell};

pub(super) struct AttemptFolder {
    pub record: Record,
    pub path: PathBuf,
    pub sandbox: SandboxDir,
    pub check_sandbox: SandboxDir,
    /// What its sandboxes are like.
    pub kind: Kind,
    pub sessions: Arc<ShellSessions>,
    pub spool: Spool,
    pub state_files: ProxyStateFiles,
    pub secrets: OnceLock<Vec<Secret>>,
    pub log_has_grown: Notify,
    /// The runs that nothing can change any more.
    pub finished_runs: Mutex<Progress>,
    pub digests: Digests,
    pub node_name: Name,
    pub node_secrets: Arc<NodeSecrets>,
    folders: Folders,
    mirrors: Arc<Mirrors>,
    record_is_synced: OnceCell<Result<(), String>>,
}

impl AttemptFolder {
    pub(super) fn new(node: &Handles, record: Record) -> Self {
        let path = node.folders.attempts.join(record.attempt.to_string());
        let sandbox_dir = |id| SandboxDir::at(&node.folders, id, record.posture, record.user);
        let sandbox = sandbox_dir(record.sandbox.clone());
        Self {
            sessions: node.shell_registry.add(&record.attempt, &record.submitter, &path, &sandbox),
            sandbox,
            check_sandbox: sandbox_dir(record.check_sandbox.clone()),
            kind: record.sandbox_kind(&node.settings),
            spool: Spool::in_folder(&path),
            state_files: ProxyStateFiles::in_folder(&path),
            record,
            path,
            secrets: OnceLock::new(),
            log_has_grown: Notify::new(),
            finished_runs: Mutex::default(),
            digests: Digests::default(),
            node_name: node.node_name.clone(),
            node_secrets: node.secrets.clone(),
            folders: node.folders.clone(),
            mirrors: node.mirrors.clone(),
            record_is_synced: OnceCell::new(),
        }
    }

    pub(super) fn save(&self) -> Result<()> {
        files::create_private_folder(&self.path)?;
        self.record
            .sealed(&self.node_secrets.key)?
            .save_unsynced(&self.path.join(crate::base::folders::RECORD))
    }

    /// Returns once the record would outlast a power cut. Preparing the job need not wait for that.
    pub(super) async fn is_on_record(&self) -> Result<()> {
        let sync = || async {
            let paths = [
                self.path.join(crate::base::folders::RECORD),
                self.path.clone(),
                self.folders.attempts.clone(),
            ];
            folders::sync_together(paths).await.map_err(|error| describe(&error))
        };
        self.record_is_synced.get_or_init(sync).await.clone().map_err(anyhow::Error::msg)
    }

    pub(super) fn worktree(&self) -> Option<Worktree> {
        self.worktree_in(&self.sandbox)
    }

    pub(super) fn worktree_in(&self, sandbox: &SandboxDir) -> Option<Worktree> {
        let Record { attempt, spec, manifest, inherited, branch_of, .. } = &self.record;
        let (source, manifest) = spec.source.as_ref().zip(manifest.as_ref())?;
        let (inherited, checkpoint) = (inherited.as_ref(), self.record.resumed_commit());
        let origin = Origin { job: &attempt.job, branch_of, source, manifest, inherited, checkpoint };
        Some(Worktree::new(origin, sandbox, &self.mirrors))
    }

    /// The trees of the other repositories that the job reads, beside that one.
    pub(super) fn companions_in(&self, sandbox: &SandboxDir) -> Vec<Worktree> {
        let manifests = &self.record.grant.companions;
        self.worktree_in(sandbox).map(|tree| tree.companions(manifests, &self.mirrors)).unwrap_or_default()
    }

    /// As the job sees them.
    fn companion_paths(&self, sandbox: &SandboxDir) -> Vec<PathBuf> {
        let companions = self.record.spec.source.iter().flat_map(|source| &source.companions);
        companions.map(|companion| sandbox.view().job.join(&companion.name)).collect()
    }

    pub(super) fn show_companions(&self, sandbox: &SandboxDir, start: &mut Start) {
        start.policy.iter_mut().for_each(|policy| policy.read.extend(self.companion_paths(sandbox)));
    }

    /// The hosts that the attempt has reached so far.
    pub(super) fn reached(&self) -> Result<Vec<Destination>> {
        let allowed =
            self.state_files.contacts()?.into_iter().filter(|contact| contact.verdict == Verdict::Allowed);
        Ok(allowed
            .filter_map(|contact| Some(Destination { host: Host::parse(&contact.host)?, port: contact.port }))
            .collect())
    }

    pub(super) fn note(&self, line: &str) {
        self.write_log(LogStream::Note, &self.masked(line));
    }

    pub(super) fn write_log(&self, stream: LogStream, line: &str) {
        if let Err(error) = self.spool.write(stream, line) {
            tracing::warn!("cannot add to the log: {error:#}");
        }
        self.log_has_grown.notify_one();
    }

    pub(super) fn kept_folder(&self) -> PathBuf {
        self.folders.kept.join(self.record.attempt.to_string())
    }

    pub(super) fn where_kept(&self) -> String {
        format!("its files are kept on {} in {}", self.node_name, self.kept_folder().join("tree").display())
    }

    pub(super) fn step_of(&self, mark: &RunPosition) -> Option<&Step> {
        self.record.spec.steps.get(mark.step)
    }

    pub(super) fn tree_of(&self, mark: &RunPosition) -> &SandboxDir {
        if mark.checked_commit.is_some() { &self.check_sandbox } else { &self.sandbox }
    }

    /// That tree, as this run meets it.
    pub(super) fn place_of(&self, mark: &RunPosition) -> SandboxDir {
        let tree = self.tree_of(mark);
        if self.step_of(mark).is_some_and(|step| step.on_host) { tree.unconfined() } else { tree.clone() }
    }

    pub(super) fn latest_mark(&self) -> Option<(usize, RunPosition)> {
        let run = self.spool.started_runs().checked_sub(1)?;
        Some((run, self.spool.journal(run).ok()??.mark))
    }

    pub(super) fn prepared(&self) -> Result<Prepared> {
        Prepared::load(&self.path.join(PREPARED))?.context("the record of the job's start is gone")
    }

    pub(super) fn latest_park(&self) -> Option<Park> {
        Park::load(&self.path.join("park.json")).ok()?
    }

    /// How to start a sandbox beside the job's, for a shell or for the job's git.
    pub(super) fn sibling(&self, of: &SandboxDir, platform: &ResolvedImage) -> SiblingSandbox {
        let Kind { limits, repository, .. } = self.kind.clone();
        let mut platform = platform.clone();
        platform.env.insert("MUSTER_JOB_ID".to_owned(), self.record.attempt.job.to_string());
        let objects = repository.map(|repository| self.mirrors.objects(&repository));
        SiblingSandbox {
            of: of.clone(),
            platform,
            limits,
            objects,
            env: self.record.spec.env.clone(),
            companions: self.companion_paths(of),
            network: None,
        }
    }

    /// A filter may need a secret that the job has in the clear.
    pub(super) fn for_job_git(
        &self,
        sandbox: &SandboxDir,
        platform: &ResolvedImage,
    ) -> Result<SiblingSandbox> {
        let mut sibling = self.sibling(sandbox, platform);
        let granted =
            self.record.grant.secrets.iter().filter(|granted| {
                !granted.setup_only && !granted.agent_only && granted.maker_hosts.is_empty()
            });
        let names: Vec<_> = granted.map(|granted| &granted.name).collect();
        let plain =
            self.secrets()?.iter().filter(|secret| secret.hosts.is_empty() && names.contains(&&secret.name));
        sibling.env.extend(plain.map(|secret| (secret.name.to_string(), secret.value.clone())));
        Ok(sibling)
    }
}
