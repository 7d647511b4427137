//! What an attempt needs before its first step: the node's standing, the image, the source and the secrets.

use super::run::Attempt;
use crate::sandbox::executor::{ImageBuildRequest, ResolvedImage, SandboxDir};
use crate::workspace::worktree::CheckedOut;
use crate::workspace::worktree::Worktree;
use anyhow::{Context, Result, ensure};
use muster_common::base::backoff::Backoff;
use muster_common::base::ids::CommitId;
use muster_common::base::text::shorten;
use muster_common::base::wire;
use muster_common::client::connect;
use muster_common::fleet::attestation::Evidence;
use muster_common::fleet::posture::Posture;
use muster_common::job::log::LogStream;
use muster_proto::v1::FetchSourceRequest;
use std::collections::BTreeSet;
use std::sync::Arc;

impl Attempt {
    /// This may take long, and may be dropped at any point.
    pub(super) async fn fetch_inputs(&self) -> Result<(Arc<Evidence>, ResolvedImage)> {
        self.note(&self.first_line());
        if let Some(from) = self.record.resumption.as_ref().and_then(|from| from.earlier.last()) {
            let (job, attempt, node) = (&from.job, from.attempt, &from.node);
            self.note(&format!("it goes on from the checkpoint of job {job}, attempt {attempt}, on {node}"));
        }
        self.record.grant.warnings.iter().for_each(|warning| self.note(warning));
        let evidence = self.node.attester.current().await.map_err(anyhow::Error::msg)?;
        self.check_standing(&evidence)?;
        self.create(&self.sandbox)?;
        let progress = |line: &str| self.write_log(LogStream::Progress, line);
        let fetched =
            async { tokio::try_join!(self.fetch_source(), self.fetch_secrets(), self.fetch_conversation()) };
        let platform = match self.record.spec.dockerfile() {
            Some(dockerfile) => {
                fetched.await?;
                self.build_image(dockerfile).await?
            }
            None => {
                let platform = self.executor().prepare(self.record.spec.image.as_deref(), &progress);
                tokio::try_join!(platform, fetched)?.0
            }
        };
        Ok((evidence, platform))
    }

    /// From the source's base, which for a follow-up is the first job's: never from what a job wrote.
    async fn build_image(&self, dockerfile: &str) -> Result<ResolvedImage> {
        ensure!(
            self.node.settings.egress_ceiling.is_none(),
            "this node has an `egress_ceiling`, to which it cannot hold a build; name a ready image, or another node"
        );
        let source = self.record.spec.source.as_ref().zip(self.worktree());
        let (source, worktree) = source.context("the job has no repository to build its image from")?;
        let recipe = ImageBuildRequest {
            repository: &source.repository,
            commit: source.base(),
            dockerfile,
            objects: self.node.mirrors.objects(&source.repository),
            snapshot_pack: source.snapshot.as_ref().map(|_| worktree.snapshot_pack()),
            attempt_folder: &self.folder,
            note: &|line| self.note(line),
            progress: &|line| self.write_log(LogStream::Progress, &self.masked(line)),
        };
        self.executor().build(recipe).await.with_context(|| format!("cannot build ./{dockerfile}"))
    }

    pub(super) fn create(&self, sandbox: &SandboxDir) -> Result<()> {
        if !self.is_spare(sandbox) {
            sandbox.create()?;
        }
        let mut sources = self.record.spec.source.iter();
        sources.try_for_each(|source| sandbox.link_objects(&self.node.mirrors.objects(&source.repository)))
    }

    fn first_line(&self) -> String {
        let record = &self.record;
        let mut rules: Vec<_> =
            record.grant.agents.iter().flat_map(|agent| &agent.rules).chain(&record.grant.rules).collect();
        rules.sort();
        rules.dedup();
        let network = match &rules[..] {
            [] => "with no network".to_owned(),
            rules => format!("with network only to {}", shorten(&wire::strings(rules).join(", "), 200)),
        };
        let network = match &record.grant.setup_rules[..] {
            [] => network,
            rules => {
                format!("{network} (its setup may reach {})", shorten(&wire::strings(rules).join(", "), 200))
            }
        };
        let confinement = match record.posture {
            Posture::LinuxDockerLandlock => {
                let image = record
                    .spec
                    .image
                    .as_ref()
                    .or(self.node.settings.image.as_ref())
                    .map_or("", String::as_str);
                format!("in a Docker container ({image}), confined by Landlock, {network}")
            }
            Posture::LinuxLandlock => {
                format!("in the host sandbox, confined by Landlock and namespaces, {network}")
            }
            Posture::LinuxHost | Posture::MacosHost => {
                "unconfined: no sandbox, with its user's files, logins and network".to_owned()
            }
        };
        let again = if record.attempt.number > 1 {
            format!(" (attempt {})", record.attempt.number)
        } else {
            String::new()
        };
        let has_host_steps =
            record.posture.is_confined() && record.spec.steps.iter().any(|step| step.on_host);
        let exception = if has_host_steps { "; its host steps run unconfined" } else { "" };
        let limits = [
            record.limits.cost.as_ref().map(|(cost, _)| cost.to_string()),
            record.limits.tokens.map(|tokens| format!("{tokens} tokens")),
            record.spec.timeout_ms.map(|timeout| {
                humantime::format_duration(std::time::Duration::from_millis(timeout)).to_string()
            }),
        ];
        let mut limits = limits
            .into_iter()
            .flatten()
            .filter(|_| !record.grant.agents.is_empty())
            .collect::<Vec<_>>()
            .join(" or ");
        if let Some(tokens) =
            record.limits.unpriced_tokens.filter(|tokens| *tokens < u64::MAX && record.limits.cost.is_some())
        {
            limits += &format!(", or {tokens} tokens of a model with no price");
        }
        let limits = if limits.is_empty() { limits } else { format!("; it stops at {limits}") };
        format!(
            "job {}{again} runs on {} {confinement} [{}]{exception}{limits}",
            record.attempt.job, self.node.identity.credentials.name, record.posture
        )
    }

    /// The hub has checked this too, but the node's owner should not have to rely on that.
    fn check_standing(&self, evidence: &Evidence) -> Result<()> {
        let record = &self.record;
        if record.posture.is_confined() {
            ensure!(
                record.posture == evidence.posture,
                "the node no longer has the posture {}",
                record.posture
            );
        }
        if !record.posture.is_confined() || record.spec.steps.iter().any(|step| step.on_host) {
            let is_allowed = evidence.allow_host.allows(&record.submitter, record.submitter_is_admin)
                || muster_common::job::self_check::is_of(&evidence.node, &record.spec);
            ensure!(is_allowed, "the node does not let {} run unconfined", record.submitter);
        }
        Ok(())
    }

    /// As [`Worktree::check_out`], with the Git LFS objects that the node lacks, and a word on whatever is not there.
    pub(super) async fn check_out(
        &self,
        tree: &Worktree,
        from: &Worktree,
        commit: &CommitId,
        spare: Option<CommitId>,
        is_first: bool,
    ) -> Result<CheckedOut> {
        let source = self.record.spec.source.as_ref().context("the job has no repository")?;
        let mut done = tree.check_out(from, commit, spare).await?;
        if !done.lacking_lfs.is_empty() {
            let objects: BTreeSet<_> = done.lacking_lfs.into_iter().map(|(_, object)| object).collect();
            let (node, objects) = (&self.node, Vec::from_iter(objects));
            self.write_log(LogStream::Progress, "fetching Git LFS objects");
            let fetch = || async {
                node.mirrors.fetch_lfs(&node.hub(), &self.record.attempt, &source.repository, &objects).await
            };
            // No step starts in a job that has been told to stop.
            let Some(fetched) = self.unless_stopped(retry_while_unavailable(fetch)).await else {
                return Ok(CheckedOut::default());
            };
            fetched.context("cannot fetch the Git LFS objects")?;
            done = tree.check_out(from, commit, None).await?;
        }
        let files = done.lacking_lfs.drain(..).map(|(path, _)| path).collect();
        for (paths, what) in [
            (
                std::mem::take(&mut done.lacking_submodules),
                "these submodules are empty, because the hub lacks their commits",
            ),
            (files, "these Git LFS files hold only their pointers, because the hub lacks their objects"),
        ] {
            if !paths.is_empty() {
                // The hub has vouched for all that the source needs. A job may have pointed to anything.
                ensure!(commit != source.base(), "{what}: {}", shorten(&paths.join(", "), 500));
                self.note(&format!("warning: {what}: {}", shorten(&paths.join(", "), 500)));
            }
        }
        if is_first && !source.omit.is_empty() {
            let paths = shorten(&source.omit.join(", "), 500);
            self.note(&format!(
                "as --omit asks, submodules are empty and Git LFS files are pointers in: {paths}"
            ));
        }
        Ok(done)
    }

    async fn fetch_source(&self) -> Result<()> {
        let (Some(source), Some(manifest), Some(worktree)) =
            (&self.record.spec.source, &self.record.manifest, self.worktree())
        else {
            return Ok(());
        };
        let (mirrors, attempt) = (&self.node.mirrors, &self.record.attempt);
        let fetch = || async {
            mirrors.update(&self.node.hub(), attempt, &source.repository, &manifest.pack).await?;
            let request = FetchSourceRequest { attempt: Some(attempt.into()), ..Default::default() };
            mirrors
                .fetch_lfs(&self.node.hub(), attempt, &source.repository, source.refs.tags.as_slice())
                .await?;
            if source.snapshot.is_some() {
                let request = FetchSourceRequest { snapshot: true, ..request.clone() };
                mirrors.fetch_private(&self.node.hub(), request, &worktree.snapshot_pack()).await?;
            }
            if self.record.starting_point().is_some() {
                let request = FetchSourceRequest { inherited: true, ..request };
                mirrors.fetch_private(&self.node.hub(), request, &worktree.inherited_pack()).await?;
            }
            Ok(())
        };
        retry_while_unavailable(fetch).await.map_err(|error| error.context("cannot fetch the repository"))
    }
}

/// Tries for as long as the hub is away.
pub(super) async fn retry_while_unavailable<T, F: Future<Output = Result<T>>>(
    fetch: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match fetch().await.map_err(anyhow::Error::downcast::<tonic::Status>) {
            Ok(fetched) => return Ok(fetched),
            Err(Ok(status)) if connect::is_transient(&status) => backoff.pause().await,
            Err(error) => return Err(error.map_or_else(|other| other, |status| connect::explain(&status))),
        }
    }
}
