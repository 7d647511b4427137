//! Builds a repository's Dockerfile with the node's own engine, once for each content.

mod cache;
mod context;
mod dockerfile;
mod output;
mod patterns;

use super::engine::{Engine, root_cause};
use super::{NODE_LABEL, image};
use crate::base::folders::Folders;
use crate::sandbox::executor::{ImageBuildRequest, ResolvedImage};
use anyhow::{Context as _, Result, anyhow, ensure};
use bollard::models::ImageInspect;
use bollard::query_parameters::BuildImageOptions;
use cache::ImageCache;
use context::Context;
use dockerfile::Dockerfile;
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::config::settings::Settings;
use muster_common::job::receipt::ImageBuild;
use output::Output;
use std::path::PathBuf;
use std::time::Duration;
use tokio::sync::RwLock;
use tokio_stream::StreamExt;

/// No registry can have this name, so no pull can put an image in a built one's place.
pub(super) const BUILT_PREFIX: &str = "muster.invalid/";
pub(super) const REPOSITORY_LABEL: &str = "muster.repository";

pub(super) struct Builder {
    node_label: String,
    timeout: Duration,
    scratch: PathBuf,
    cache: ImageCache,
    turns: KeyedLock<String>,
    /// Every build that is under way holds this to read.
    activity: RwLock<()>,
}

impl Builder {
    pub(super) fn new(settings: &Settings, folders: &Folders, node_label: String) -> Self {
        Self {
            cache: ImageCache::new(folders, node_label.clone(), settings.built_images as usize),
            node_label,
            timeout: settings.build_timeout,
            scratch: folders.scratch.clone(),
            turns: KeyedLock::default(),
            activity: RwLock::default(),
        }
    }

    /// Dropping this closes the connection, at which the engine stops the build.
    pub(super) async fn build(
        &self,
        engine: &Engine,
        recipe: &ImageBuildRequest<'_>,
    ) -> Result<ResolvedImage> {
        let mut output = Output::new(recipe);
        let found = tokio::time::timeout(self.timeout, self.find_or_make(engine, recipe, &mut output)).await;
        let limit = humantime::format_duration(self.timeout);
        let found =
            found.unwrap_or_else(|_| Err(anyhow!("it took over {limit}, the node's `build_timeout`")));
        if found.is_err() {
            output.show_end();
        }
        if !matches!(found, Ok((_, false))) {
            let alone = self.activity.try_write();
            if let Err(error) = self.cache.tidy(engine, alone.is_ok()).await {
                tracing::warn!("{error:#}");
            }
        }
        let (dockerfile, commit) = (recipe.dockerfile.to_owned(), recipe.commit.clone());
        let image_build = Some(ImageBuild { dockerfile, commit, confined: false });
        Ok(ResolvedImage { image_build, ..image::platform(found?.0)? })
    }

    /// Also returns whether the image is new.
    async fn find_or_make(
        &self,
        engine: &Engine,
        recipe: &ImageBuildRequest<'_>,
        output: &mut Output<'_>,
    ) -> Result<(ImageInspect, bool)> {
        let (context, dockerfile) = self.read(recipe).await?;
        let labels = [(NODE_LABEL, self.node_label.as_str()), (REPOSITORY_LABEL, recipe.repository.as_str())];
        let digests = base_digests(engine, &dockerfile, recipe).await?;
        let dockerfile =
            dockerfile.pinned(&digests, &labels.map(|(name, value)| format!("{name}={value}")).join(" "));
        let name = format!("{BUILT_PREFIX}{}:{}", recipe.repository, context.digest(&dockerfile));
        let (file, commit, caveat) = (recipe.dockerfile, recipe.commit.short(), ImageBuild::CAVEAT);

        let mut turn = std::pin::pin!(self.turns.lock(&name));
        let _turn = match tokio::time::timeout(image::PROGRESS_INTERVAL, &mut turn).await {
            Ok(turn) => turn,
            Err(_) => {
                (recipe.note)(&format!("waiting for another job's build of ./{file}"));
                turn.await
            }
        };
        if let Some(image) = self.cache.claim(engine, &name, recipe.attempt_folder).await? {
            (recipe.note)(&format!("the image of ./{file} is up to date; it was built {caveat}"));
            return Ok((image, false));
        }
        (recipe.note)(&format!("building ./{file} from commit {commit}, {caveat}"));
        let (lfs_file, context) = crate::base::blocking(move || Ok((context.lfs_file(), context))).await?;
        if let Some(path) = lfs_file {
            (recipe.note)(&format!(
                "warning: the build gets Git LFS files, such as {path}, only as pointers"
            ));
        }
        let _active = self.activity.read().await;
        let options = BuildImageOptions {
            dockerfile: context::DOCKERFILE.to_owned(),
            t: Some(name.clone()),
            // Once more at the end, since the Dockerfile can set them too.
            labels: Some(labels.map(|(name, value)| (name.to_owned(), value.to_owned())).into()),
            rm: true,
            forcerm: true,
            ..Default::default()
        };
        let archive = bollard::body_try_stream(context.stream(dockerfile).map(|piece| piece.map(Into::into)));
        let mut events = std::pin::pin!(engine.docker.build_image(options, None, Some(archive)));
        while let Some(event) = events.next().await {
            output.add(&event.map_err(|error| anyhow!(root_cause(error)))?.stream.unwrap_or_default());
        }
        Ok((
            image::inspect(engine, &name)
                .await?
                .context("the engine stopped before it had made the image")?,
            true,
        ))
    }

    async fn read(&self, recipe: &ImageBuildRequest<'_>) -> Result<(Context, Dockerfile)> {
        let (mirror, pack, path) =
            (recipe.objects.clone(), recipe.snapshot_pack.clone(), recipe.dockerfile.to_owned());
        let (folder, commit) = (tempfile::tempdir_in(&self.scratch)?, recipe.commit.oid());
        crate::base::blocking(move || Context::read(&mirror, pack, folder, commit, &path)).await
    }
}

/// The node pulls these itself, so that a build is given no login.
async fn base_digests(
    engine: &Engine,
    dockerfile: &Dockerfile,
    recipe: &ImageBuildRequest<'_>,
) -> Result<Vec<String>> {
    let mut digests = Vec::new();
    for (_, reference) in &dockerfile.images {
        let base = image::resolve(engine, reference, recipe.progress).await?;
        // They would read files and images that the Dockerfile does not name.
        let triggers = base.config.and_then(|config| config.on_build).unwrap_or_default();
        ensure!(
            triggers.is_empty(),
            "the image {reference} has ONBUILD instructions, which Muster does not support"
        );
        digests.push(base.id.context("Docker gave the image no digest")?);
    }
    Ok(digests)
}
