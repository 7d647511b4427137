//! When an attempt's trees get their caches, and when they may leave one for other jobs.

use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::base::sandbox_dir::SandboxDir;
use crate::sandbox::executor::ResolvedImage;
use crate::workspace::caches::Caches;
use crate::workspace::caches::{CacheKey, Label, Saved};
use crate::workspace::worktree::Mirrors;
use crate::workspace::worktree::{Warm, Worktree};
use anyhow::Result;
use bytesize::ByteSize;
use jiff::Timestamp;
use muster_common::base::keys::sha256_hex;
use muster_common::describe;
use muster_common::job::log::LogStream;
use muster_common::job::spec::Source;
use muster_common::job::step::{Place, StepKind};
use serde_json::json;

pub(super) struct JobCaches<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub caches: &'a Caches,
    pub mirrors: &'a Mirrors,
}

impl JobCaches<'_> {
    fn cache_key(&self, source: &Source, platform: &ResolvedImage, kinds: &[StepKind]) -> CacheKey {
        let record = &self.folder.record;
        let steps: Vec<_> = record.spec.steps.iter().filter(|step| kinds.contains(&step.kind)).collect();
        let mut kind = json!([
            Place::of(record.posture),
            platform.image_digest,
            record.user,
            record.spec.caches,
            record.spec.env,
            source.omit,
            steps
        ]);
        // What setup made may hold their files, which not everyone on this repository may read.
        if !source.companions.is_empty() {
            kind = json!([
                kind,
                Vec::from_iter(
                    source.companions.iter().map(|companion| (&companion.name, &companion.repository))
                )
            ]);
        }
        if !record.spec.services.is_empty() {
            kind = json!([kind, record.spec.services]);
        }
        CacheKey { repository: source.repository.clone(), kind: sha256_hex(kind.to_string().as_bytes()) }
    }

    /// The same steps do something else on another commit. Somebody else's must be one that this job builds on anyway.
    async fn may_trust(&self, label: &Label, source: &Source) -> Result<bool> {
        if label.submitter.as_ref() == Some(&self.folder.record.submitter) || label.commit == source.commit {
            return Ok(true);
        }
        let (mirror, ours, theirs) =
            (self.mirrors.objects(&source.repository), source.commit.oid(), label.commit.oid());
        crate::base::blocking(move || {
            Ok(muster_common::git::objects::view(&[&mirror])?.graph_descendant_of(ours, theirs) == Ok(true))
        })
        .await
    }

    fn warm(&self, sandbox: &SandboxDir) -> Warm {
        Warm {
            paths: self.folder.record.spec.caches.clone(),
            home: sandbox.posture.is_confined().then(|| sandbox.home().0),
        }
    }

    /// `None` unless the job has caches.
    fn cached_tree(&self, sandbox: &SandboxDir) -> Option<(Worktree, &Source)> {
        let spec = &self.folder.record.spec;
        self.folder.worktree_in(sandbox).zip(spec.source.as_ref()).filter(|_| !spec.caches.is_empty())
    }

    pub(super) async fn restore_caches(&self, sandbox: &SandboxDir, platform: &ResolvedImage) -> Result<()> {
        let Some((tree, source)) = self.cached_tree(sandbox) else { return Ok(()) };
        let keys = [&[StepKind::Setup, StepKind::Check][..], &[StepKind::Setup]]
            .map(|kinds| self.cache_key(source, platform, kinds));
        let mut saved = None;
        for found in keys.iter().filter_map(|key| self.caches.find(key)) {
            if self.may_trust(&found.label, source).await? {
                saved = Some(found);
                break;
            }
        }
        // What other checks made after the same setup is safe only for the person who chose those checks.
        let [_, CacheKey { repository, kind }] = &keys;
        let is_own = |label: &Label| {
            (&label.key.repository, label.setup_kind.as_ref(), label.submitter.as_ref())
                == (repository, Some(kind), Some(&self.folder.record.submitter))
        };
        let saved = saved.or_else(|| self.caches.find_by(is_own));
        self.folder.write_log(LogStream::Progress, "copying the caches");
        let warnings = tree
            .restore(self.warm(sandbox), saved.as_ref().map(|saved| saved.cache_folder.content()))
            .await?;
        self.folder.note(&match saved.as_deref() {
            Some(Saved { label, .. }) => {
                format!("caches: {} from commit {}", ByteSize(label.bytes), label.commit.short())
            }
            None => "caches: none is saved on this node yet".to_owned(),
        });
        warnings.iter().for_each(|warning| self.folder.note(warning));
        Ok(())
    }

    /// Only steps of these kinds may have run in that tree, on the source's base, and all must have succeeded. A
    /// command may be an agent, so it is never among them.
    pub(super) async fn save_caches(&self, sandbox: &SandboxDir, kinds: &[StepKind]) {
        if let Some(Err(error)) = self.control.unless_stopped(self.try_to_save(sandbox, kinds)).await {
            self.folder.note(&format!("warning: the caches are not saved: {why}", why = describe(&error)));
        }
    }

    async fn try_to_save(&self, sandbox: &SandboxDir, kinds: &[StepKind]) -> Result<()> {
        let (record, caches) = (&self.folder.record, self.caches);
        let ran: Vec<_> = record.spec.steps.iter().filter(|step| kinds.contains(&step.kind)).collect();
        let Some((tree, source)) = self.cached_tree(sandbox).filter(|_| !ran.is_empty()) else {
            return Ok(());
        };
        let is_mixed = record.posture.is_confined() && ran.iter().any(|step| step.on_host);
        if source.snapshot.is_some() || is_mixed || !self.folder.sessions.shells()?.is_empty() {
            return Ok(());
        }
        let key = self.cache_key(source, &self.folder.prepared()?.platform, kinds);
        if caches.find(&key).is_some_and(|saved| saved.label.commit == source.commit) {
            return Ok(());
        }
        self.folder.write_log(LogStream::Progress, "saving the caches");
        let seen = self.folder.secrets()?.iter().filter(|secret| secret.hosts.is_empty()).cloned().collect();
        let cache_folder = caches.empty_cache_folder(sandbox.user)?;
        let bytes = tree.save(self.warm(sandbox), cache_folder.content(), caches.most_bytes, seen).await?;
        // One may have opened while the copy was made.
        if !self.folder.sessions.shells()?.is_empty() {
            return Ok(());
        }
        let label = Label {
            key,
            commit: source.commit.clone(),
            setup_kind: Some(
                self.cache_key(source, &self.folder.prepared()?.platform, &[StepKind::Setup]).kind,
            ),
            submitter: Some(record.submitter.clone()),
            bytes,
            saved_at: Timestamp::now(),
        };
        caches.keep(Saved { label, cache_folder }).await?;
        self.folder.note(&format!("caches: saved {}", ByteSize(bytes)));
        Ok(())
    }
}
