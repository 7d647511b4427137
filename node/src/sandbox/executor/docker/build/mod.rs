//! Builds a repository's Dockerfile or devcontainer with the node's own engine, once for each content.

mod cache;
mod context;
mod dockerfile;
mod features;
mod metadata;
mod output;
mod patterns;
mod plan;
mod registry;

use super::engine::{Engine, call, root_cause};
use super::{NODE_LABEL, image};
use crate::base::folders::Folders;
use crate::sandbox::executor::{ImageBuildRequest, ResolvedImage};
use anyhow::{Context as _, Result, anyhow, ensure};
use bollard::models::ImageInspect;
use bollard::query_parameters::{BuildImageOptions, BuilderVersion, TagImageOptions};
use cache::ImageCache;
use context::{Commit, Content};
use muster_common::base::ids::random_id;
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::config::devcontainer::{Base, DevContainer};
use muster_common::config::repository_files::Files;
use muster_common::config::settings::Settings;
use muster_common::job::receipt::ImageBuild;
use output::Output;
use plan::Plan;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::RwLock;
use tokio_stream::StreamExt;

/// No registry can have this name, so no pull can put an image in a built one's place.
pub(super) const BUILT_PREFIX: &str = "muster.invalid/";
pub(super) const REPOSITORY_LABEL: &str = "muster.repository";
/// The API version of Docker Engine 23.
const FIRST_WITH_NEWER_FRONTEND: usize = 42;

pub(super) struct Builder {
    node_label: String,
    timeout: Duration,
    scratch: PathBuf,
    extra_ca: Vec<PathBuf>,
    cache: ImageCache,
    turns: KeyedLock<String>,
    /// Every build that is under way holds this to read.
    activity: RwLock<()>,
}

pub(super) async fn remove_images(engine: &Engine, folders: &Folders, node_label: String) -> Result<()> {
    ImageCache::new(folders, node_label, 0).tidy(engine, true).await
}

impl Builder {
    pub(super) fn new(settings: &Settings, folders: &Folders, node_label: String) -> Self {
        Self {
            cache: ImageCache::new(folders, node_label.clone(), settings.built_images as usize),
            node_label,
            timeout: settings.build_timeout,
            scratch: folders.scratch.clone(),
            extra_ca: settings.extra_ca.clone(),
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
        let (mirror, pack, omit) =
            (recipe.objects.clone(), recipe.snapshot_pack.clone(), recipe.omit.to_vec());
        let (folder, id) = (tempfile::tempdir_in(&self.scratch)?, recipe.commit.oid());
        let commit =
            Arc::new(crate::base::blocking(move || Commit::open(&mirror, pack, folder, id, omit)).await?);
        let mut container = None;
        if muster_common::job::spec::is_devcontainer(recipe.file) {
            let fetch = |path: String| {
                std::future::ready(
                    commit.file(&path).map_err(|error| muster_common::Error::invalid(error.to_string())),
                )
            };
            container =
                Some(Arc::new(Files::read(fetch, |files| DevContainer::read(files, recipe.file)).await?));
        }
        if let Some(ready @ DevContainer { base: Base::Image(name), .. }) =
            container.as_deref().filter(|container| !container.needs_build())
        {
            return metadata::platform(
                image::resolve(engine, name, recipe.progress).await?,
                &ready.settings,
                recipe,
            );
        }
        ensure!(
            recipe.may_build,
            "this node has an `egress_ceiling`, to which it cannot hold a build; name a ready image, or another node"
        );

        let mut output = Output::new(recipe);
        let found = tokio::time::timeout(
            self.timeout,
            self.find_or_make(engine, recipe, commit, container.clone(), &mut output),
        )
        .await;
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
        let platform = match container {
            Some(container) => metadata::platform(found?.0, &container.settings, recipe)?,
            None => image::platform(found?.0)?,
        };
        let (dockerfile, commit) = (recipe.file.to_owned(), recipe.commit.clone());
        Ok(ResolvedImage {
            image_build: Some(ImageBuild { dockerfile, commit, confined: false }),
            ..platform
        })
    }

    /// Also returns whether the image is new.
    async fn find_or_make(
        &self,
        engine: &Engine,
        recipe: &ImageBuildRequest<'_>,
        commit: Arc<Commit>,
        container: Option<Arc<DevContainer>>,
        output: &mut Output<'_, '_>,
    ) -> Result<(ImageInspect, bool)> {
        let (file, reader, described) = (recipe.file.to_owned(), commit.clone(), container.clone());
        let plan = crate::base::blocking(move || Plan::read(&reader, &file, described.as_deref())).await?;
        let bases = base_images(engine, &plan, recipe).await?;
        let ids = bases
            .iter()
            .map(|base| base.id.clone().context("Docker gave the image no digest"))
            .collect::<Result<Vec<_>>>()?;
        let name = format!("{BUILT_PREFIX}{}:{}", recipe.repository, plan.digest(&self.node_label, &ids));

        let (file, caveat) = (recipe.file, ImageBuild::CAVEAT);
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
        (recipe.note)(&format!("building ./{file} from commit {}, {caveat}", recipe.commit.short()));
        let mut installation = features::Installation::default();
        if let Some(container) = container {
            let of_base =
                bases.iter().flat_map(metadata::of_image).filter_map(|settings| settings.user).next_back();
            let user = container.settings.user.clone().or(of_base).unwrap_or("root".to_owned());
            installation = features::installation(
                features::resolve(&commit, file, &container, &self.extra_ca).await?,
                &user,
            )?;
        }

        let _active = self.activity.read().await;
        // BuildKit takes no image by its id, so each gets a name that nothing else can move.
        let (base_name, mut tags) = (self.cache.name_for_bases(), Vec::new());
        for (id, (_, written)) in ids.iter().zip(&plan.dockerfile.images) {
            let (tag, repo) = (random_id(), Some(base_name.clone()));
            tags.push(format!("{base_name}:{tag}"));
            output.rewritten.push((format!("{base_name}:{tag}"), written.clone()));
            call(
                "name the base image",
                engine.docker.tag_image(id, Some(TagImageOptions { repo, tag: Some(tag) })),
            )
            .await?;
        }
        output.rewritten.extend([
            (format!("{}./", plan::CONTEXT_FOLDER), String::new()),
            (format!("{}-", recipe.repository), String::new()),
        ]);
        let labels = [
            (NODE_LABEL, self.node_label.clone()),
            (REPOSITORY_LABEL, recipe.repository.to_string()),
            (metadata::FEATURES_LABEL, serde_json::to_string(&installation.metadata)?),
        ];
        let options = BuildImageOptions {
            dockerfile: context::DOCKERFILE.to_owned(),
            t: Some(name.clone()),
            labels: Some(labels.map(|(name, value)| (name.to_owned(), value)).into()),
            buildargs: Some(plan.arguments.clone().into_iter().collect()),
            target: plan.target.clone().filter(|_| installation.instructions.is_empty()).unwrap_or_default(),
            version: BuilderVersion::BuilderBuildKit,
            session: Some(random_id()),
            ..Default::default()
        };
        let is_engine_old = engine.docker.client_version().minor_version < FIRST_WITH_NEWER_FRONTEND;
        let entries = plan.into_archive(&tags, recipe.repository.as_str(), is_engine_old, installation);
        let objects = entries.iter().filter_map(|entry| {
            if let Content::Lfs(object) = &entry.content { Some(object.clone()) } else { None }
        });
        (recipe.fetch_lfs)(objects.collect()).await.context("cannot fetch the Git LFS objects")?;
        let archive = bollard::body_try_stream(
            commit.stream(entries, recipe.lfs_objects.clone()).map(|piece| piece.map(Into::into)),
        );
        let mut events = std::pin::pin!(engine.docker.build_image(options, None, Some(archive)));
        while let Some(event) = events.next().await {
            output.add(event.map_err(|error| anyhow!(root_cause(error)))?);
        }
        Ok((
            image::inspect(engine, &name)
                .await?
                .context("the engine stopped before it had made the image")?,
            true,
        ))
    }
}

/// The node pulls these itself, so that a build is given no login.
async fn base_images(
    engine: &Engine,
    plan: &Plan,
    recipe: &ImageBuildRequest<'_>,
) -> Result<Vec<ImageInspect>> {
    let mut bases = Vec::new();
    for (_, reference) in &plan.dockerfile.images {
        let base = image::resolve(engine, reference, recipe.progress).await?;
        // They would read files and images that the Dockerfile does not name.
        let triggers = base.config.as_ref().and_then(|config| config.on_build.as_ref());
        ensure!(
            triggers.is_none_or(Vec::is_empty),
            "the image {reference} has ONBUILD instructions, which Muster does not support"
        );
        bases.push(base);
    }
    Ok(bases)
}
