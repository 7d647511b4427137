//! Finds what a repository says about the place that it runs in: a devcontainer, or the services of a Compose file.

use super::tree::Tree;
use muster_common::config::compose;
use muster_common::config::devcontainer::{Base, DevContainer};
use muster_common::config::repository_files::Files;
use muster_common::job::service::Service;

#[derive(Default)]
pub(super) struct Environment {
    /// Its path, as `image` names it.
    pub devcontainer: Option<String>,
    /// An image that the devcontainer starts from, which a node that is yet to be started can have as its own.
    pub base_image: Option<String>,
    /// Those of a Compose file. A devcontainer's are read with it, for each job.
    pub services: Vec<Service>,
    pub notes: Vec<String>,
}

pub(super) async fn read_devcontainer(tree: &Tree<'_>, path: &str) -> muster_common::Result<DevContainer> {
    Files::read(|file| tree.file(file), |files| DevContainer::read(files, path)).await
}

pub(super) async fn base_image(tree: &Tree<'_>, container: &DevContainer) -> Option<String> {
    let dockerfile = match &container.base {
        Base::Image(image) => return Some(image.clone()),
        Base::Build(build) => String::from_utf8(tree.file(build.dockerfile.clone()).await.ok()??).ok()?,
    };
    let line = dockerfile.lines().map(str::trim).find(|line| line.to_uppercase().starts_with("FROM "))?;
    let image = line.split_whitespace().skip(1).find(|word| !word.starts_with("--"))?;
    muster_common::job::spec::check_image(image).ok().map(|()| image.to_owned())
}

pub(super) async fn find(tree: &Tree<'_>, may_use_devcontainer: bool) -> Environment {
    let mut found = Environment::default();
    let is_one_of_several = |file: &&str| {
        matches!(file.split('/').collect::<Vec<_>>()[..], [".devcontainer", _, "devcontainer.json"])
    };
    let usual = [".devcontainer/devcontainer.json", ".devcontainer.json"]
        .into_iter()
        .filter(|file| tree.files.contains(*file));
    let all: Vec<_> = usual.chain(tree.files.iter().map(String::as_str).filter(is_one_of_several)).collect();
    if let [path, others @ ..] = &all[..]
        && may_use_devcontainer
    {
        found.notes.extend(
            (!others.is_empty())
                .then(|| format!("{path} is a guess; `image` can name {} instead", others.join(" or "))),
        );
        match read_devcontainer(tree, path).await {
            Ok(container) => {
                found.notes.extend(container.settings.what_is_ignored(path));
                (found.devcontainer, found.base_image) =
                    (Some(format!("./{path}")), base_image(tree, &container).await);
                if !container.services.is_empty() {
                    return found;
                }
            }
            Err(why) => found.notes.push(format!("the devcontainer is left out: {why}")),
        }
    }
    let Some(file) = compose::FILE_NAMES.into_iter().find(|file| tree.files.contains(*file)) else {
        return found;
    };
    let overrides = [file.replace(".y", ".override.y")].into_iter().filter(|file| tree.files.contains(file));
    let paths: Vec<_> = [file.to_owned()].into_iter().chain(overrides).collect();
    match Files::read(|file| tree.file(file), |files| compose::read(files, &paths))
        .await
        .map(compose::runnable)
    {
        Ok((mut services, ignored)) => {
            found.notes.extend(
                (!ignored.is_empty())
                    .then(|| format!("a job does not get these of {file}: {}", ignored.join("; "))),
            );
            for service in services.split_off(services.len().min(muster_common::job::service::MAX_SERVICES)) {
                found.notes.push(format!(
                    "the service {} is left out, to keep within a job's number of services",
                    service.name
                ));
            }
            let names: Vec<_> = services.iter().map(|service| service.name.as_str()).collect();
            found.notes.extend(
                (!names.is_empty())
                    .then(|| format!("that the tests need {} of {file} is a guess", names.join(" and "))),
            );
            found.services = services;
        }
        Err(why) => found.notes.push(format!("the services of {file} are left out: {why}")),
    }
    found
}
