//! Finds an image, and pulls it if the engine lacks it.

use super::build::{BUILT_PREFIX, REPOSITORY_LABEL};
use super::engine::{DEADLINE, Engine, call, root_cause};
use super::login::Login;
use crate::sandbox::executor::{Progress, ResolvedImage, ServiceImage};
use anyhow::{Context, Result, anyhow, ensure};
use bollard::models::ImageInspect;
use bollard::query_parameters::CreateImageOptions;
use bytesize::ByteSize;
use muster_common::config::compose;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tokio_stream::StreamExt;

pub(super) const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

/// Never an image that was built from a repository: that holds its files, and is found only by its Dockerfile.
pub(super) async fn resolve(
    engine: &Engine,
    reference: &str,
    progress: Progress<'_>,
) -> Result<ImageInspect> {
    let refusal =
        || format!("the image {reference} was built from a repository; name its Dockerfile instead");
    ensure!(!reference.starts_with(BUILT_PREFIX), refusal());
    let image = match inspect(engine, reference).await? {
        Some(image) => image,
        None => {
            let login = Login::for_image(reference).await;
            pull(engine, reference, &login, progress).await.map_err(|cause| {
                let (advice, cause) = (login.advice(&cause), login.masked(&cause));
                anyhow!(
                    "the image {reference} is not on this node, and pulling it failed ({cause}); {advice}"
                )
            })?;
            let pulled = inspect(engine, reference).await?;
            pulled.with_context(|| format!("the image {reference} is missing even after a pull"))?
        }
    };
    let labels = image.config.as_ref().and_then(|config| config.labels.as_ref());
    ensure!(!labels.is_some_and(|labels| labels.contains_key(REPOSITORY_LABEL)), refusal());
    Ok(image)
}

pub(super) async fn inspect(engine: &Engine, reference: &str) -> Result<Option<ImageInspect>> {
    call("look at the image", engine.docker.inspect_image(reference)).await
}

pub(super) fn platform(image: ImageInspect) -> Result<ResolvedImage> {
    let variables = image.config.and_then(|config| config.env).unwrap_or_default();
    let env = variables.iter().filter_map(|variable| variable.split_once('='));
    Ok(ResolvedImage {
        image_digest: Some(image.id.context("Docker gave the image no digest")?),
        image_build: None,
        env: env.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
    })
}

pub(super) fn for_service(image: ImageInspect) -> Result<ServiceImage> {
    let config = image.config.clone().unwrap_or_default();
    let ports = config.exposed_ports.unwrap_or_default();
    Ok(ServiceImage {
        platform: platform(image)?,
        user: config.user.unwrap_or_default(),
        working_folder: config.working_dir.filter(|folder| !folder.is_empty()).unwrap_or("/".to_owned()),
        entrypoint: config.entrypoint.unwrap_or_default(),
        command: config.cmd.unwrap_or_default(),
        health_check: compose::health_command(
            config.healthcheck.and_then(|check| check.test).unwrap_or_default(),
        ),
        tcp_ports: ports.iter().filter_map(|port| Some(port.strip_suffix("/tcp")?.to_owned())).collect(),
    })
}

async fn pull(engine: &Engine, reference: &str, login: &Login, progress: Progress<'_>) -> Result<(), String> {
    let options = CreateImageOptions { from_image: Some(with_tag(reference)), ..Default::default() };
    let mut events = std::pin::pin!(engine.docker.create_image(Some(options), None, login.credentials()));
    let mut layers = HashMap::new();
    let mut last_shown: Option<Instant> = None;
    progress(&format!("pulling {reference}"));
    while let Some(event) = tokio::time::timeout(DEADLINE, events.next()).await.map_err(|_| "it stalled")? {
        let event = event.map_err(root_cause)?;
        if let (Some(layer), Some(detail), Some("Downloading")) =
            (event.id, event.progress_detail, event.status.as_deref())
        {
            layers
                .insert(layer, [detail.current, detail.total].map(|bytes| bytes.unwrap_or(0).unsigned_abs()));
            if last_shown.is_none_or(|shown| shown.elapsed() >= PROGRESS_INTERVAL) {
                last_shown = Some(Instant::now());
                let [done, total] =
                    [0, 1].map(|part| ByteSize(layers.values().map(|layer| layer[part]).sum()));
                progress(&format!("pulling {reference}: {done} of {total}"));
            }
        }
    }
    Ok(())
}

/// Without a tag, the engine pulls every tag that there is.
fn with_tag(reference: &str) -> String {
    let has_tag = reference.rsplit('/').next().is_some_and(|name| name.contains(':'));
    if has_tag { reference.to_owned() } else { format!("{reference}:latest") }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_registry_port_is_not_taken_for_a_tag() {
        assert_eq!(super::with_tag("example.com:5000/tools"), "example.com:5000/tools:latest");
        assert_eq!(super::with_tag("tools:2"), "tools:2");
        assert_eq!(super::with_tag("tools@sha256:00"), "tools@sha256:00");
    }
}
