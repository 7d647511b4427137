//! All that a build is made from, as far as the commit says it.

use super::context::{self, Commit, DOCKERFILE, Entry, FILE, FOLDER};
use super::dockerfile::{Dockerfile, Pins};
use super::features::Installation;
use super::patterns::{Ignored, Wanted};
use anyhow::{Context, Result, ensure};
use muster_common::base::text::quoted;
use muster_common::config::compose::Build;
use muster_common::config::devcontainer::{Base, DevContainer};
use muster_common::config::repository_files::join;
use std::collections::BTreeMap;

/// The engine reads the Dockerfile from the archive. Where a `COPY` would take that too, the context lies in this folder.
pub(super) const CONTEXT_FOLDER: &str = "muster-context/";

pub(super) struct Plan {
    pub dockerfile: Dockerfile,
    pub arguments: BTreeMap<String, String>,
    pub target: Option<String>,
    context: Vec<Entry>,
    /// The features as the devcontainer names them, and the files of the local ones.
    features: (String, Vec<Entry>),
}

impl Plan {
    /// `file` is a Dockerfile, unless there is a `container`.
    pub(super) fn read(commit: &Commit, file: &str, container: Option<&DevContainer>) -> Result<Self> {
        let text_of = |path: &str| {
            commit.text(path)?.with_context(|| format!("the commit has no file {}", quoted(path)))
        };
        let (text, Build { dockerfile: path, context, mut arguments, target }) =
            match container.map(|container| &container.base) {
                Some(Base::Image(image)) => {
                    (format!("FROM {image}\n"), Build { dockerfile: file.to_owned(), ..Build::default() })
                }
                Some(Base::Build(build)) => (text_of(&build.dockerfile)?, build.clone()),
                None => (text_of(file)?, Build { dockerfile: file.to_owned(), ..Build::default() }),
            };
        // One of these would choose the frontend.
        arguments.retain(|name, _| !name.starts_with("BUILDKIT_") && name != "MUSTER_REPOSITORY");
        let is_name = |name: &String| {
            name.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
        };
        ensure!(target.iter().all(is_name), "its `target` is not the name of a stage");
        let dockerfile = Dockerfile::parse(&text, &arguments)?;
        ensure!(
            target.iter().all(|target| dockerfile.has_stage(target)),
            "its `target` is not a stage of its Dockerfile"
        );
        let ignored = match commit.text(&format!("{path}.dockerignore"))? {
            Some(own) => own,
            None => commit.text(&join(&context, ".dockerignore")?)?.unwrap_or_default(),
        };
        let context = commit.context(&context, &Ignored::parse(&ignored), &dockerfile.sources)?;
        let mut features = (String::new(), Vec::new());
        if let Some(container) = container {
            features.0 =
                serde_json::json!([container.features, container.feature_order, container.settings.user])
                    .to_string();
            // A local feature may depend on another that lies beside it.
            for folder in container.features.keys().filter_map(|reference| reference.strip_prefix("./")) {
                let above = muster_common::config::repository_files::folder_of(folder);
                features.1.extend(commit.list(if above.is_empty() { folder } else { above })?);
            }
        }
        Ok(Self { dockerfile, arguments, target, context, features })
    }

    /// A feature of a registry counts by its reference, as it was when the image was built.
    pub(super) fn digest(&self, node: &str, base_ids: &[String]) -> String {
        let text = self.dockerfile.pinned(Pins {
            images: base_ids,
            repository: "",
            context_folder: "",
            is_engine_old: false,
        });
        let recipe =
            serde_json::json!([node, text, self.arguments, self.target, self.features.0]).to_string();
        context::digest(&recipe, self.context.iter().chain(&self.features.1))
    }

    pub(super) fn into_archive(
        self,
        images: &[String],
        repository: &str,
        is_engine_old: bool,
        features: Installation,
    ) -> Vec<Entry> {
        let wanted = Wanted::by(&self.dockerfile.sources);
        let is_in_sight = features
            .entries
            .iter()
            .map(|entry| &entry.path[..])
            .chain([DOCKERFILE.as_bytes()])
            .any(|own| wanted.has(own));
        let context_folder = if is_in_sight { CONTEXT_FOLDER } else { "" };
        let mut text = self.dockerfile.pinned(Pins { images, repository, context_folder, is_engine_old });
        if let Some(target) = self.target.filter(|_| !features.instructions.is_empty()) {
            text += &format!("\nFROM {target}\nARG MUSTER_REPOSITORY={repository}");
        }
        let folder = is_in_sight.then(|| Entry::of_text(CONTEXT_FOLDER, FOLDER, String::new()));
        let context = self.context.into_iter().map(|entry| entry.beneath(context_folder));
        let dockerfile = Entry::of_text(DOCKERFILE, FILE, text + &features.instructions);
        folder.into_iter().chain(context).chain(features.entries).chain([dockerfile]).collect()
    }
}
