//! What an attempt needs before its first step: the node's attestation, the image, the source and the secrets.

use crate::attempt::folder::AttemptFolder;
use crate::attempt::launcher::Launcher;
use crate::base::folders::Folders;
use crate::base::hub_client::{HubClient, retry_while_unavailable};
use crate::machine::attestation::Attester;
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::{ImageBuildRequest, ResolvedImage};
use crate::workspace::worktree::Mirrors;
use anyhow::{Context, Result, ensure};
use muster_common::base::text::shorten;
use muster_common::base::{files, wire};
use muster_common::config::settings::Settings;
use muster_common::fleet::attestation::Evidence;
use muster_common::fleet::posture::Posture;
use muster_common::git::transfer::Incoming;
use muster_common::job::grant::{NodeSecret, Secret};
use muster_common::job::log::LogStream;
use muster_common::job::spec::StepKind;
use muster_proto::v1 as proto;
use muster_proto::v1::FetchSourceRequest;
use std::sync::Arc;

pub(super) struct Inputs<'a> {
    pub folder: &'a AttemptFolder,
    pub launcher: &'a Launcher<'a>,
    pub hub: &'a HubClient,
    pub attester: &'a Attester,
    pub sandboxes: &'a Sandboxes,
    pub mirrors: &'a Mirrors,
    pub settings: &'a Settings,
    pub folders: &'a Folders,
}

impl Inputs<'_> {
    /// This may take long, and may be dropped at any point.
    pub(super) async fn fetch_inputs(&self) -> Result<(Arc<Evidence>, ResolvedImage)> {
        self.folder.note(&self.first_line());
        if let Some(from) = self.folder.record.resumption.as_ref().and_then(|from| from.earlier.last()) {
            let (job, attempt, node) = (&from.job, from.attempt, &from.node);
            self.folder
                .note(&format!("it goes on from the checkpoint of job {job}, attempt {attempt}, on {node}"));
        }
        self.folder.record.grant.warnings.iter().for_each(|warning| self.folder.note(warning));
        for item in
            self.folder.record.grant.context.iter().filter(|_| !self.folder.record.posture.is_confined())
        {
            if let Some((_, Some(secret))) = item.remote() {
                self.folder.note(&format!("warning: the MCP server {} is left out, since only a sandbox can bind {secret} to its host", item.name));
            }
        }
        let evidence = self.attester.current().await.map_err(anyhow::Error::msg)?;
        self.check_attestation(&evidence)?;
        self.launcher.create(&self.folder.sandbox)?;
        if self.folder.record.posture.is_confined() && !self.folder.record.grant.agents.is_empty() {
            // An agent may have been upgraded since the node attested.
            self.sandboxes
                .agents
                .refresh(
                    self.folder
                        .record
                        .grant
                        .agents
                        .iter()
                        .map(|agent| agent.definition.program.clone())
                        .collect(),
                )
                .await;
        }
        let progress = |line: &str| self.folder.write_log(LogStream::Progress, line);
        let fetched = async {
            tokio::try_join!(
                self.fetch_source(),
                self.fetch_secrets(),
                self.fetch_conversation(),
                self.fetch_files_for_agents()
            )
        };
        let platform = match self.folder.record.spec.dockerfile() {
            Some(dockerfile) => {
                fetched.await?;
                self.build_image(dockerfile).await?
            }
            None => {
                let platform = self
                    .sandboxes
                    .executors
                    .of(self.folder.record.posture)
                    .prepare(self.folder.record.spec.image.as_deref(), &progress);
                tokio::try_join!(platform, fetched)?.0
            }
        };
        Ok((evidence, platform))
    }

    /// From the source's base, which for a follow-up is the first job's: never from what a job wrote.
    async fn build_image(&self, dockerfile: &str) -> Result<ResolvedImage> {
        let source = self.folder.record.spec.source.as_ref().zip(self.folder.worktree());
        let (source, worktree) = source.context("the job has no repository to build its image from")?;
        let fetch_lfs = |objects: Vec<_>| {
            Box::pin(async move {
                let fetch = || async {
                    self.mirrors
                        .fetch_lfs(
                            &self.hub.link(),
                            &self.folder.record.attempt,
                            &source.repository,
                            &objects,
                        )
                        .await
                };
                retry_while_unavailable(fetch).await
            }) as _
        };
        let request = ImageBuildRequest {
            may_build: self.settings.egress_ceiling.is_none(),
            omit: &source.omit,
            fetch_lfs: &fetch_lfs,
            lfs_objects: self.mirrors.lfs_objects(&source.repository),
            repository: &source.repository,
            commit: source.base(),
            file: dockerfile,
            objects: self.mirrors.objects(&source.repository),
            snapshot_pack: source.snapshot.as_ref().map(|_| worktree.snapshot_pack()),
            attempt_folder: &self.folder.path,
            note: &|line| self.folder.note(line),
            progress: &|line| self.folder.write_log(LogStream::Progress, &self.folder.masked(line)),
        };
        self.sandboxes
            .executors
            .of(self.folder.record.posture)
            .build(request)
            .await
            .with_context(|| format!("cannot build ./{dockerfile}"))
    }

    fn first_line(&self) -> String {
        let record = &self.folder.record;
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
                let others = [StepKind::Agent, StepKind::Check].into_iter().any(|kind| record.spec.has(kind));
                let downloads = if others { ", from which its agents and checks may download" } else { "" };
                format!(
                    "{network} (its setup may reach {}{downloads})",
                    shorten(&wire::strings(rules).join(", "), 200)
                )
            }
        };
        let confinement = match record.posture {
            Posture::LinuxDockerLandlock => {
                let image =
                    record.spec.image.as_ref().or(self.settings.image.as_ref()).map_or("", String::as_str);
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
            record.attempt.job, self.folder.node_name, record.posture
        )
    }

    /// The hub has checked this too, but the node's owner should not have to rely on that.
    fn check_attestation(&self, evidence: &Evidence) -> Result<()> {
        let record = &self.folder.record;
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

    async fn fetch_source(&self) -> Result<()> {
        let (Some(source), Some(manifest), Some(worktree)) =
            (&self.folder.record.spec.source, &self.folder.record.manifest, self.folder.worktree())
        else {
            return Ok(());
        };
        let (mirrors, attempt) = (self.mirrors, &self.folder.record.attempt);
        let fetch = || async {
            mirrors.update(&self.hub.link(), attempt, &source.repository, &manifest.pack).await?;
            let request = FetchSourceRequest { attempt: Some(attempt.into()), ..Default::default() };
            mirrors
                .fetch_lfs(&self.hub.link(), attempt, &source.repository, source.refs.tags.as_slice())
                .await?;
            for (companion, manifest) in source.companions.iter().zip(&self.folder.record.grant.companions) {
                mirrors.update(&self.hub.link(), attempt, &companion.repository, &manifest.pack).await?;
            }
            if source.snapshot.is_some() {
                let request = FetchSourceRequest { snapshot: true, ..request.clone() };
                mirrors.fetch_private(&self.hub.link(), request, &worktree.snapshot_pack()).await?;
            }
            if self.folder.record.starting_point().is_some() {
                let request = FetchSourceRequest { inherited: true, ..request };
                mirrors.fetch_private(&self.hub.link(), request, &worktree.inherited_pack()).await?;
            }
            Ok(())
        };
        retry_while_unavailable(fetch).await.map_err(|error| error.context("cannot fetch the repository"))
    }

    pub(super) async fn fetch_secrets(&self) -> Result<()> {
        let (record, granted) = (&self.folder.record, &self.folder.record.grant.secrets);
        if granted.is_empty() {
            return Ok(());
        }
        // An unconfined agent has its user's own login.
        let granted: Vec<_> =
            granted.iter().filter(|secret| record.posture.is_confined() || !secret.agent_only).collect();
        let mut secrets = Vec::new();
        if granted.iter().any(|secret| !secret.on_node) {
            let fetch = || async {
                Ok(self.hub.link().fetch_secrets(muster_proto::v1::Attempt::from(&record.attempt)).await?)
            };
            for sent in retry_while_unavailable(fetch).await?.into_inner().secrets {
                secrets.push(Secret::new(sent.name.try_into()?, sent.value, &sent.hosts)?);
            }
        }
        for name in granted.iter().filter(|secret| secret.on_node).map(|secret| &secret.name) {
            let kept = self
                .folder
                .node_secrets
                .get(&NodeSecret { owner: record.submitter.clone(), name: name.clone() })?;
            secrets.push(kept.with_context(|| format!("the node no longer keeps the secret {name}"))?);
        }
        for Secret { name, hosts, .. } in &secrets {
            ensure!(
                hosts.is_empty() || record.posture.is_confined(),
                "the secret {name} is bound to a host, so an unconfined job cannot have it"
            );
        }
        let (file, sealed) = (
            self.folder.secrets_file(),
            self.folder.node_secrets.key.seal(&self.folder.purpose(), &serde_json::to_vec(&secrets)?)?,
        );
        crate::base::blocking(move || files::write_durably(&file, &sealed)).await
    }

    async fn fetch_files_for_agents(&self) -> Result<()> {
        let folder = self.folder.sandbox.fetched_files();
        for file in self.folder.record.files_for_agents() {
            let fetch = || async {
                let request = proto::FetchAttachmentRequest {
                    attempt: Some((&self.folder.record.attempt).into()),
                    blob: file.blob.clone(),
                };
                let (mut chunks, mut bytes) =
                    (self.hub.link().fetch_attachment(request).await?.into_inner(), Vec::new());
                while let Some(chunk) = chunks.message().await? {
                    bytes.extend(chunk.data);
                }
                Ok(bytes)
            };
            let bytes = retry_while_unavailable(fetch)
                .await
                .with_context(|| format!("cannot fetch {}", file.name))?;
            ensure!(
                muster_common::base::keys::sha256_hex(&bytes) == file.sha256,
                "{} has come damaged",
                file.name
            );
            crate::base::folders::create_open(&folder)?;
            let place = folder.join(&file.sha256);
            crate::base::blocking(move || {
                files::write_durably(&place, &bytes)
                    .and_then(|()| crate::base::folders::set_mode(&place, 0o644))
            })
            .await?;
        }
        Ok(())
    }

    pub(super) async fn fetch_conversation(&self) -> Result<()> {
        if !self.folder.record.spec.continues
            && self.folder.record.resumption.as_ref().is_none_or(|from| from.conversation_of.is_none())
        {
            return Ok(());
        }
        let fetch = || async {
            let attempt = proto::Attempt::from(&self.folder.record.attempt);
            let mut chunks = self.hub.link().fetch_conversation(attempt).await?.into_inner();
            let mut incoming = Incoming::new(&self.folders.scratch)?;
            while let Some(chunk) = chunks.message().await? {
                incoming.append(&chunk.data).await?;
            }
            Ok(incoming.finish().await?)
        };
        let file = self.folder.sandbox.inherited_conversation();
        retry_while_unavailable(fetch).await.context("cannot fetch the conversation")?.persist(&file)?;
        crate::base::folders::set_mode(&file, 0o644)
    }
}
