//! What a devcontainer's image says about itself in its labels, merged with the devcontainer.json.

use crate::sandbox::executor::docker::image;
use crate::sandbox::executor::{ImageBuildRequest, ResolvedImage};
use anyhow::Result;
use bollard::models::ImageInspect;
use muster_common::config::devcontainer::{IMAGE_SETUP, Settings};
use serde_json::Value;

/// It holds what the features that Muster installed say, as the standard label does for those of the base image.
pub(super) const FEATURES_LABEL: &str = "muster.features";

pub(super) fn of_image(image: &ImageInspect) -> Vec<Settings> {
    let labels = image.config.as_ref().and_then(|config| config.labels.as_ref());
    let entries = ["devcontainer.metadata", FEATURES_LABEL]
        .into_iter()
        .filter_map(|label| serde_json::from_str(labels?.get(label)?).ok());
    let entries =
        entries.flat_map(|entries| if let Value::Array(all) = entries { all } else { vec![entries] });
    entries.map(|entry| Settings::of(&entry)).collect()
}

pub(super) fn platform(
    image: ImageInspect,
    own: &Settings,
    recipe: &ImageBuildRequest<'_>,
) -> Result<ResolvedImage> {
    let inherited = of_image(&image);
    let mut platform = image::platform(image)?;
    platform
        .env
        .entry("PATH".to_owned())
        .or_insert_with(|| crate::base::sandbox_dir::STANDARD_PATH.to_owned());
    inherited.iter().chain([own]).try_for_each(|settings| settings.set_variables(&mut platform.env))?;
    let lines = inherited.iter().flat_map(|settings| &settings.lifecycle);
    platform.env.insert(IMAGE_SETUP.to_owned(), lines.map(|line| format!("({line}\n)\n")).collect());
    let ignored =
        std::collections::BTreeSet::from_iter(inherited.into_iter().flat_map(|settings| settings.ignored));
    let of_all = Settings { ignored: ignored.into_iter().collect(), ..Settings::default() };
    of_all
        .what_is_ignored("the devcontainer's image and features")
        .iter()
        .for_each(|line| (recipe.note)(line));
    Ok(platform)
}
