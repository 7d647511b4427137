//! Fetches the submodules and Git LFS objects of a source that came from a URL. Whoever wrote the commit chose the
//! submodules' URLs.

use super::clone::{Login, ScratchClone};
use super::lfs_client::MAX_BATCH;
use super::missing::Missing;
use super::remote::Fetch;
use super::{Repositories, blocking};
use anyhow::{Context, Result, anyhow, ensure};
use muster_common::base::ids::CommitId;
use muster_common::base::text::{quoted, shorten};
use muster_common::fleet::role::Role;
use muster_common::git::contents::Contents;
use muster_common::git::lfs::Pointer;
use muster_common::git::url;
use muster_common::{Error, Wording, describe};
use std::fs::File;

impl Repositories {
    pub(super) async fn fetch_parts(&self, source: &Fetch<'_>, commit: &CommitId) -> Result<(), Error> {
        loop {
            let all_missing = self.find_missing(source.id, commit, None, source.omit).await?;
            if all_missing.is_empty() {
                return Ok(());
            }
            for missing in &all_missing {
                self.fetch_part(source, missing).await.map_err(|error| match error.downcast::<Error>() {
                    Ok(error) => error,
                    Err(error) => {
                        let (cause, (kind, _)) = (shorten(&describe(&error), 1500), missing.first());
                        let step =
                            |key| format!("Run the job from a clone, or leave the {kind} out with {key}.");
                        Error::refused(format!("the hub cannot fetch {cause}"))
                            .hint_below(Wording::new(step("`omit`"), step("--omit PATH")))
                    }
                })?;
            }
        }
    }

    async fn fetch_part(&self, source: &Fetch<'_>, missing: &Missing) -> Result<()> {
        let submodule = match missing.urls.is_empty() {
            true => None,
            false => Some(
                (self.fetch_submodule(source, missing).await)
                    .with_context(|| format!("the submodule {}", quoted(&missing.path.to_string_lossy())))?,
            ),
        };
        let clone = submodule.as_ref().unwrap_or(&source.clone);
        if missing.lfs_objects.is_empty() {
            return Ok(self.import(source.id, &clone.git, &missing.commit).await?);
        }
        self.fetch_lfs(source, clone, missing).await
    }

    /// Returns a clone that has the pinned commit.
    async fn fetch_submodule(&self, source: &Fetch<'_>, missing: &Missing) -> Result<ScratchClone<'static>> {
        let url = missing.urls.iter().try_fold(source.clone.url.clone(), |outer, declared| {
            let declared = declared.as_deref().context(".gitmodules gives no URL for it")?;
            url::of_submodule(&outer, declared).context("its relative URL leads to no repository")
        })?;
        // The URL is the repository's, so a bad one is not a mistake in the request.
        let canonical = url::check_fetchable(&url).map_err(|fault| anyhow!("{fault}"))?;
        let is_trusted = self.is_open_to_all(source, &canonical).await?;
        let mut clone = self
            .scratch_clone(source.id, &url, if is_trusted { Login::Own } else { Login::Anonymous })
            .await?;
        let fetched = async {
            // Whoever wrote the commit chose this address, even if an admin runs the job.
            source.http.named.resolve(&super::addresses::parse(&url)?).await?;
            clone.connect(&source.http).await?;
            clone.fetch(missing.commit.as_str()).await
        };
        let fetched = fetched.await.map_err(|error| {
            let hint = "\nThe hub uses its own credentials for a submodule only where an admin has given it all the \
                        users of the repository, with `muster repo set`.";
            anyhow!("{canonical}: {}{}", shorten(&describe(&error), 900), if is_trusted { "" } else { hint })
        })?;
        ensure!(fetched == missing.commit, "{} is not a commit", missing.commit);
        Ok(clone)
    }

    /// Whether the hub would lend its credentials for that remote to everybody who will be able to read what it fetches.
    async fn is_open_to_all(&self, source: &Fetch<'_>, canonical: &str) -> Result<bool, Error> {
        let (users, team) =
            self.repository(source.id).await?.map(|row| (row.users, row.team)).unwrap_or_default();
        if let Some(team) = &team
            && !self.team_has_origin(team, &format!("url:{canonical}")).await?
        {
            return Ok(false);
        }
        for name in users.iter().chain([&source.caller.name]) {
            let is_admin = self.people.person(name).await?.is_some_and(|person| person.role == Role::Admin)
                && (*name != source.caller.name || source.caller.is_admin());
            let was_added = match self.find_repository(&format!("url:{canonical}"), name).await? {
                Some(id) => self.repository(&id).await?.is_some_and(|row| row.defaults.is_some()),
                None => false,
            };
            if !is_admin && !was_added {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn fetch_lfs(&self, source: &Fetch<'_>, clone: &ScratchClone<'_>, missing: &Missing) -> Result<()> {
        let (known, commit) = (self.private_objects(source.id, &[]).await?, missing.commit.oid());
        let files = blocking(move || Ok(Contents::of(&known.open()?, commit)?.lfs_files)).await?;
        let names: std::collections::HashMap<_, _> = missing.lfs_objects.iter().cloned().collect();
        let mut pointers: Vec<_> = files
            .into_iter()
            .map(|(_, pointer)| pointer)
            .filter(|pointer| names.contains_key(&pointer.object))
            .collect();
        pointers.sort_by(|one, other| one.object.cmp(&other.object));
        pointers.dedup_by(|one, other| one.object == other.object);
        let total = pointers.iter().fold(0, |total: u64, pointer| total.saturating_add(pointer.size));
        ensure!(
            total <= self.settings.max_repository_size,
            "its Git LFS objects, which exceed the hub's `max_repository_size`"
        );
        ensure!(!pointers.is_empty(), "its Git LFS objects, whose pointers cannot be read");
        for batch in pointers.chunks(MAX_BATCH) {
            let which = |pointer: &Pointer| {
                format!("the Git LFS file {}", quoted(&names[&pointer.object].to_string_lossy()))
            };
            let links =
                source.http.batch(clone, "download", batch).await.with_context(|| which(&batch[0]))?;
            for pointer in batch {
                let download = async {
                    let link = links
                        .get(&pointer.object)
                        .and_then(|links| links.get("download"))
                        .context("its server does not have it")?;
                    let file = source.http.download(link, pointer.size, &self.blobs.incoming()).await?;
                    let (found, file) =
                        blocking(move || Ok((Pointer::copying(File::open(&file)?, std::io::sink())?, file)))
                            .await?;
                    ensure!(found.object == pointer.object, "its server sent something else");
                    Ok(file)
                };
                self.add_lfs(source.id, &pointer.object, download.await.with_context(|| which(pointer))?)
                    .await?;
            }
        }
        Ok(())
    }
}
