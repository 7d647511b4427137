//! When an attempt's trees get their caches, and when they may leave one for other jobs.

use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::base::folders::Trashed;
use crate::base::overlay;
use crate::base::sandbox_dir::SandboxDir;
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::ResolvedImage;
use crate::workspace::caches::{CacheKey, Caches, Label, Recording, Saved};
use crate::workspace::worktree::{Mirrors, Restoring, SaveOutcome, Saving, Warm, Way, Worktree};
use anyhow::Result;
use bytesize::ByteSize;
use jiff::{SignedDuration, Timestamp};
use muster_common::base::keys::sha256_hex;
use muster_common::describe;
use muster_common::job::log::LogStream;
use muster_common::job::spec::Source;
use muster_common::job::step::{Place, StepKind};
use parking_lot::Mutex;
use serde_json::json;
use std::sync::Arc;
use std::time::Duration;

/// A setup may fetch the latest version of something, so it is not skipped for ever.
const MAX_AGE_TO_SKIP: SignedDuration = SignedDuration::from_hours(24);
/// About what it takes to link one file of an earlier cache into the next.
const TIME_TO_LINK: Duration = Duration::from_micros(20);

pub(super) struct JobCaches<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub caches: &'a Arc<Caches>,
    pub mirrors: &'a Mirrors,
    pub sandboxes: &'a Sandboxes,
    /// The cache that takes the place of setup in the next new tree.
    pub in_place_of_setup: Mutex<Option<Arc<Saved>>>,
    /// The latest answer of [`Self::may_mount`].
    pub is_before_launch: std::sync::atomic::AtomicBool,
}

impl AttemptFolder {
    /// It is there if setup is skipped in the tree whose first run that is.
    pub(super) fn setup_skipped_mark(&self, run: usize) -> std::path::PathBuf {
        self.path.join(format!("setup-skipped-{run}"))
    }
}

impl JobCaches<'_> {
    fn cache_key(&self, source: &Source, platform: &ResolvedImage, kinds: &[StepKind]) -> CacheKey {
        let record = &self.folder.record;
        let steps: Vec<_> = record.spec.steps.iter().filter(|step| kinds.contains(&step.kind)).collect();
        // What setup made may hold the files of companions, which not everyone on this repository may read.
        let companions = Vec::from_iter(
            source.companions.iter().map(|companion| (&companion.name, &companion.repository)),
        );
        let spec = &record.spec;
        let kind = json!([
            Place::of(record.posture),
            platform.image_digest,
            record.user,
            spec.caches,
            spec.env,
            source.omit,
            steps,
            companions,
            spec.services
        ]);
        CacheKey { repository: source.repository.clone(), kind: sha256_hex(kind.to_string().as_bytes()) }
    }

    /// The same steps do something else on another commit. Somebody else's must be one that this job builds on anyway.
    async fn may_trust(&self, label: &Label, source: &Source) -> Result<bool> {
        if label.submitter == self.folder.record.submitter || label.commit == source.commit {
            return Ok(true);
        }
        let (mirror, ours, theirs) =
            (self.mirrors.objects(&source.repository), source.commit.oid(), label.commit.oid());
        crate::base::blocking(move || {
            Ok(muster_common::git::objects::view(&[&mirror])?.graph_descendant_of(ours, theirs) == Ok(true))
        })
        .await
    }

    /// The newest that the job may have.
    async fn find(&self, source: &Source, platform: &ResolvedImage) -> Result<Option<Arc<Saved>>> {
        let keys = [&[StepKind::Setup][..], &[StepKind::Setup, StepKind::Check]]
            .map(|kinds| self.cache_key(source, platform, kinds));
        // What other checks made after the same setup is safe only for the person who chose those checks.
        let is_own =
            |label: &Label| label.setup() == keys[0] && label.submitter == self.folder.record.submitter;
        for found in self.caches.find(|label| keys.contains(&label.key) || is_own(label)) {
            if self.may_trust(&found.label, source).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn warm(&self, sandbox: &SandboxDir) -> Warm {
        let (paths, has_home) = (self.folder.record.spec.caches.clone(), sandbox.posture.is_confined());
        Warm { paths, has_home, sandbox: sandbox.folder.clone(), copy: sandbox.cache_copy() }
    }

    /// `None` unless the job has caches.
    fn cached_tree(&self, sandbox: &SandboxDir) -> Option<(Worktree, &Source)> {
        let spec = &self.folder.record.spec;
        self.folder.worktree_in(sandbox).zip(spec.source.as_ref()).filter(|_| !spec.caches.is_empty())
    }

    /// For the next new tree, which must then be arranged before its sandbox starts.
    pub(super) async fn may_mount(&self) -> bool {
        let spec = &self.folder.record.spec;
        let has_large = |source: &Source| {
            !self
                .caches
                .find(|label| label.key.repository == source.repository && label.is_large())
                .is_empty()
        };
        let is_wanted = !spec.caches.is_empty() && spec.source.iter().any(has_large);
        let may = is_wanted && self.sandboxes.can_mount(self.folder.record.posture).await;
        self.is_before_launch.store(may, std::sync::atomic::Ordering::Relaxed);
        may
    }

    /// Looks for a cache that has all that the job's setup would leave, and holds on to it for the next new tree.
    pub(super) fn can_skip_setup(&self, platform: &ResolvedImage) -> bool {
        let found = self.folder.record.spec.source.as_ref().and_then(|source| {
            let (key, oldest) =
                (self.cache_key(source, platform, &[StepKind::Setup]), Timestamp::now() - MAX_AGE_TO_SKIP);
            self.caches
                .find(|label| {
                    label.key == key
                        && label.commit == source.commit
                        && label.has_all_of_setup
                        && label.saved_at > oldest
                })
                .pop()
        });
        let mut held = self.in_place_of_setup.lock();
        *held = found;
        held.is_some()
    }

    pub(super) async fn restore_caches(&self, sandbox: &SandboxDir, platform: &ResolvedImage) -> Result<()> {
        let Some((tree, source)) = self.cached_tree(sandbox) else { return Ok(()) };
        let held = self.in_place_of_setup.lock().take();
        let replaces_setup = held.is_some();
        let saved = if replaces_setup { held } else { self.find(source, platform).await? };
        let warnings = match &saved {
            Some(saved) => {
                self.folder.write_log(LogStream::Progress, "copying the caches");
                let warnings = self
                    .give(&tree, sandbox, saved, replaces_setup)
                    .await
                    .inspect_err(|_| self.caches.remove(saved))?;
                let (size, commit) = (ByteSize(saved.label.bytes), saved.label.commit.short());
                let skipped =
                    if replaces_setup { "; setup is skipped, since they hold all that it left" } else { "" };
                self.folder.note(&format!("caches: {size} from commit {commit}{skipped}"));
                warnings
            }
            None => {
                self.folder.note("caches: none is saved on this node yet");
                tree.restore(self.warm(sandbox), None).await?.unwrap_or_default()
            }
        };
        warnings.iter().for_each(|warning| self.folder.note(warning));
        Ok(())
    }

    /// Returns warnings.
    async fn give(
        &self,
        tree: &Worktree,
        sandbox: &SandboxDir,
        saved: &Arc<Saved>,
        replaces_setup: bool,
    ) -> Result<Vec<String>> {
        let (files, setup) = (saved.files.content(), saved.label.setup());
        let restore = |way| {
            tree.restore(
                self.warm(sandbox),
                Some(Restoring {
                    of_commit: saved.of_commit.content(),
                    files: files.clone(),
                    way,
                    replaces_setup,
                }),
            )
        };
        self.caches.lend(saved, sandbox)?;
        if saved.label.is_large()
            && self.is_before_launch.load(std::sync::atomic::Ordering::Relaxed)
            && saved.files.mount(&sandbox.folder).is_ok()
        {
            match restore(Way::Mounted).await? {
                Some(warnings) => return Ok(warnings),
                None => overlay::unmount(&sandbox.folder),
            }
        }
        let spare = self.caches.spares.take(&setup).await;
        let way = match &spare {
            Some(spare) if spare.of == files => Way::Spare(spare.place.cache_copy()),
            outdated => Way::Copy(outdated.as_ref().map(|spare| spare.place.cache_copy())),
        };
        let warnings = restore(way).await?.unwrap_or_default();
        if sandbox.id == self.folder.sandbox.id
            && self.folder.record.spec.has(StepKind::Check)
            && self.is_copied_ahead(saved).await
        {
            self.caches.spares.copy_ahead(&setup, &saved.files, sandbox, 1);
        }
        Ok(warnings)
    }

    async fn is_copied_ahead(&self, saved: &Saved) -> bool {
        saved.label.is_large() && !self.sandboxes.can_mount(self.folder.record.posture).await
    }

    /// Makes a spare copy of the job's caches for each of its used trees, out of that tree as far as it goes.
    pub(super) async fn recycle(&self, used: &SandboxDir, trashed: Arc<Trashed>) {
        let source =
            self.folder.record.spec.source.as_ref().filter(|_| !self.folder.record.spec.caches.is_empty());
        if let Some((source, prepared)) =
            source.and_then(|source| Some((source, self.folder.prepared().ok()?)))
            && let Ok(Some(saved)) = self.find(source, &prepared.platform).await
            && self.is_copied_ahead(&saved).await
        {
            self.caches.spares.recycle(&saved.label.setup(), &saved.files, used, trashed);
        }
    }

    /// Only steps of these kinds may have run in that tree, on the source's base, and all must have succeeded. A
    /// command may be an agent, so it is never among them.
    pub(super) async fn save_caches(&self, sandbox: &SandboxDir, kinds: &[StepKind], time_spent: Duration) {
        if let Some(Err(error)) =
            self.control.unless_stopped(self.try_to_save(sandbox, kinds, time_spent)).await
        {
            self.folder.note(&format!("warning: the caches are not saved: {}", describe(&error)));
        }
    }

    async fn try_to_save(
        &self,
        sandbox: &SandboxDir,
        kinds: &[StepKind],
        time_spent: Duration,
    ) -> Result<()> {
        let (record, caches) = (&self.folder.record, self.caches);
        let ran: Vec<_> = record.spec.steps.iter().filter(|step| kinds.contains(&step.kind)).collect();
        let Some((tree, source)) = self.cached_tree(sandbox).filter(|_| !ran.is_empty()) else {
            return Ok(());
        };
        let is_mixed = record.posture.is_confined() && ran.iter().any(|step| step.on_host);
        if source.snapshot.is_some() || is_mixed || !self.folder.sessions.shells()?.is_empty() {
            return Ok(());
        }
        let (platform, now) = (self.folder.prepared()?.platform, Timestamp::now());
        let key = self.cache_key(source, &platform, kinds);
        let is_current = |label: &Label| {
            label.key == key && label.commit == source.commit && label.saved_at > now - MAX_AGE_TO_SKIP
        };
        if !caches.find(is_current).is_empty() {
            return Ok(());
        }
        self.folder.write_log(LogStream::Progress, "saving the caches");
        let secrets =
            self.folder.secrets()?.iter().filter(|secret| secret.hosts.is_empty()).cloned().collect();
        let (of_commit, files, earlier) = (
            caches.empty_cache_folder(sandbox.user)?,
            caches.empty_cache_folder(sandbox.user)?,
            caches.lent_to(sandbox),
        );
        let recording = Recording {
            earlier: earlier.as_ref().map(|earlier| earlier.content()),
            marks: (!overlay::is_in_use(&sandbox.folder)).then(|| sandbox.cache_copy().marks),
            to: files.content(),
            most_bytes: caches.most_bytes,
        };
        // Nobody has named those other files as a cache, so they must have had no secret to hold in any form.
        let has_seen_secrets = self
            .folder
            .secrets()?
            .iter()
            .any(|secret| secret.hosts.is_empty() && record.is_for_setup(&secret.name));
        let wants_all_of_setup = kinds == [StepKind::Setup] && record.may_skip_setup() && !has_seen_secrets;
        let saving = Saving { of_commit: of_commit.content(), files: recording, secrets, wants_all_of_setup };
        let SaveOutcome { files: recorded, rest_of_setup } = tree.save(self.warm(sandbox), saving).await?;
        // One may have opened while the copy was made.
        if !self.folder.sessions.shells()?.is_empty() {
            return Ok(());
        }
        let files = earlier.clone().filter(|_| recorded.is_same).unwrap_or_else(|| Arc::new(files));
        let label = Label {
            key,
            commit: source.commit.clone(),
            setup_kind: self.cache_key(source, &platform, &[StepKind::Setup]).kind,
            submitter: record.submitter.clone(),
            bytes: recorded.bytes,
            saved_at: now,
            files: files.name(),
            has_all_of_setup: rest_of_setup.is_some(),
        };
        // Until it is whole, the checks and other jobs start from the earlier one and do this setup's work again.
        let is_worth_waiting_for = earlier.is_none()
            || recorded.is_same
            || !label.is_large()
            || time_spent > TIME_TO_LINK * recorded.entries;
        let (caches, sandbox, is_on_disk) =
            (caches.clone(), sandbox.clone(), recorded.is_same && rest_of_setup.unwrap_or(0) == 0);
        let keep = async move {
            caches.keep(Saved { label, of_commit, files }, earlier, &sandbox, is_on_disk).await
        };
        if is_worth_waiting_for {
            keep.await?;
        } else {
            tokio::spawn(async {
                keep.await.unwrap_or_else(|error| tracing::warn!("cannot keep a cache: {error:#}"))
            });
        }
        self.folder.note(&format!("caches: saved {}", ByteSize(recorded.bytes)));
        Ok(())
    }
}
