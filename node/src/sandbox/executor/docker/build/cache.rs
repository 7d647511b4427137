//! The images that this node has built: finding one, and removing the old ones.

use super::super::engine::{Engine, call};
use super::super::{NODE_LABEL, image};
use super::{BUILT_PREFIX, REPOSITORY_LABEL};
use crate::base::folders::{self, Folders};
use anyhow::Result;
use bollard::models::ImageInspect;
use bollard::query_parameters::{ListImagesOptions, RemoveImageOptions};
use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use tokio::sync::Mutex;

/// In an attempt's folder: the name of its image. Between two steps no container holds on to that.
const CLAIM: &str = "image";

pub(super) struct ImageCache {
    node_label: String,
    room: usize,
    last_uses: PathBuf,
    attempts: PathBuf,
    /// Keeps a claim from coming between the decision to remove an image and its removal.
    claiming: Mutex<()>,
}

impl ImageCache {
    pub(super) fn new(folders: &Folders, node_label: String, room: usize) -> Self {
        let (last_uses, attempts) = (folders.images.clone(), folders.attempts.clone());
        Self { node_label, room, last_uses, attempts, claiming: Mutex::default() }
    }

    /// A base image has this name, with a tag of its own, while a build uses it.
    pub(super) fn name_for_bases(&self) -> String {
        format!("{BUILT_PREFIX}base-{}", self.node_label)
    }

    async fn remove_names_of_bases(&self, engine: &Engine) -> Result<()> {
        let name = self.name_for_bases();
        let options = ListImagesOptions {
            filters: Some([("reference".to_owned(), vec![name.clone()])].into()),
            ..Default::default()
        };
        let images = call("list images", engine.docker.list_images(Some(options))).await?.unwrap_or_default();
        for tag in images.iter().flat_map(|image| &image.repo_tags).filter(|tag| tag.starts_with(&name)) {
            // If that was its last name, the engine keeps it for as long as a container needs it.
            let _ = call("remove a name", engine.docker.remove_image(tag, None::<RemoveImageOptions>, None))
                .await;
        }
        Ok(())
    }

    fn last_use(&self, name: &str) -> PathBuf {
        self.last_uses.join(name.rsplit(':').next().unwrap_or(name))
    }

    /// Keeps the image of that name for the attempt, whether it is there already or is yet to be built.
    pub(super) async fn claim(
        &self,
        engine: &Engine,
        name: &str,
        attempt: &Path,
    ) -> Result<Option<ImageInspect>> {
        let _claiming = self.claiming.lock().await;
        fs::write(attempt.join(CLAIM), name)?;
        File::create(self.last_use(name))?.set_modified(SystemTime::now())?;
        image::inspect(engine, name).await
    }

    /// Leaves those that are claimed, and the most recently used. While a build is under way, the names of its bases
    /// must stay, and its image looks like a leftover.
    pub(super) async fn tidy(&self, engine: &Engine, with_leftovers: bool) -> Result<()> {
        let _claiming = self.claiming.lock().await;
        if with_leftovers {
            self.remove_names_of_bases(engine).await?;
        }
        let labels = vec![format!("{NODE_LABEL}={}", self.node_label), REPOSITORY_LABEL.to_owned()];
        let options =
            ListImagesOptions { filters: Some([("label".to_owned(), labels)].into()), ..Default::default() };
        let mut images =
            call("list images", engine.docker.list_images(Some(options))).await?.unwrap_or_default();
        images.sort_by_key(|image| Reverse(image.created));
        let leftovers = (images.iter())
            .filter(|image| with_leftovers && image.repo_tags.iter().all(|name| name == "<none>:<none>"))
            .map(|image| &image.id);
        let mut names: Vec<_> = images
            .iter()
            .flat_map(|image| &image.repo_tags)
            .filter(|name| name.starts_with(BUILT_PREFIX))
            .collect();
        names.sort_by_cached_key(|name| {
            Reverse(self.last_use(name).metadata().and_then(|file| file.modified()).ok())
        });
        let attempts = folders::entries(&self.attempts)?;
        let claimed: Vec<_> =
            attempts.iter().filter_map(|attempt| fs::read_to_string(attempt.join(CLAIM)).ok()).collect();
        let old = names.iter().copied().skip(self.room).filter(|name| !claimed.contains(name));
        for name in old.chain(leftovers.skip(self.room)) {
            let removal = engine.docker.remove_image(name, None::<RemoveImageOptions>, None);
            if let Err(error) = call("remove an old image", removal).await {
                tracing::warn!(image = name, "{error:#}");
            }
        }
        let kept: HashSet<_> =
            names.into_iter().take(self.room).chain(&claimed).map(|name| self.last_use(name)).collect();
        let mut stale = folders::entries(&self.last_uses)?.into_iter().filter(|file| !kept.contains(file));
        Ok(stale.try_for_each(fs::remove_file)?)
    }
}
