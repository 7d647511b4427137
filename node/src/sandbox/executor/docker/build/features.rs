//! A devcontainer's features: what they are made of, their order, and the instructions that install them.

use super::context::{Commit, Content, Entry, FILE, FOLDER};
use super::registry;
use anyhow::{Context, Result, bail, ensure};
use muster_common::base::text::quoted;
use muster_common::base::user_text;
use muster_common::config::devcontainer::{self, DevContainer};
use muster_common::config::repository_files::{folder_of, join};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::PathBuf;

const MANIFEST: &str = "devcontainer-feature.json";
const MAX_FEATURES: usize = 64;
/// Where a feature's files are while it installs itself.
const PLACE: &str = "/muster-feature";

pub(super) struct Feature {
    reference: String,
    options: Value,
    manifest: Value,
    files: Vec<Entry>,
}

/// What tells one feature from another, whatever its version.
fn identity(reference: &str) -> String {
    let name = reference.split('@').next().unwrap_or(reference);
    name.rsplit_once(':')
        .filter(|(_, version)| !version.contains('/'))
        .map_or(name, |(name, _)| name)
        .to_lowercase()
}

/// The features of the devcontainer at `path` and those that they depend on, in the order in which to install them.
pub(super) async fn resolve(
    commit: &Commit,
    path: &str,
    container: &DevContainer,
    extra_ca: &[PathBuf],
) -> Result<Vec<Feature>> {
    let (mut pending, mut found) =
        (Vec::from_iter(container.features.clone().into_iter().rev()), Vec::<Feature>::new());
    // A local feature names another as the devcontainer.json would.
    let whole = |id: &str| {
        if id.starts_with('.') {
            join(folder_of(path), id).map_or(id.to_owned(), |path| format!("./{path}"))
        } else {
            id.to_owned()
        }
    };
    while let Some((reference, options)) = pending.pop() {
        if found.iter().any(|known| identity(&known.reference) == identity(&reference)) {
            continue;
        }
        ensure!(found.len() < MAX_FEATURES, "it has more than {MAX_FEATURES} features");
        let feature = Feature::read(commit, &reference, options, extra_ca).await;
        let feature = feature.with_context(|| format!("cannot get the feature {}", quoted(&reference)))?;
        let needed = feature.manifest["dependsOn"].as_object().into_iter().flatten();
        // These come after those that the file names, whose options count.
        pending.splice(..0, needed.map(|(id, options)| (whole(id), options.clone())));
        found.push(feature);
    }
    let place = |feature: &Feature| {
        container.feature_order.iter().position(|id| identity(id) == identity(&feature.reference))
    };
    found.sort_by_cached_key(|feature| (place(feature).unwrap_or(usize::MAX), feature.reference.clone()));
    let mut ordered = Vec::new();
    while !found.is_empty() {
        let is_waiting = |feature: &Feature| {
            let needed =
                feature.manifest["dependsOn"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
            let after =
                feature.manifest["installsAfter"].as_array().into_iter().flatten().filter_map(Value::as_str);
            needed
                .chain(after)
                .any(|id| found.iter().any(|other| identity(&other.reference) == identity(&whole(id))))
        };
        let Some(next) = found.iter().position(|feature| !is_waiting(feature)) else {
            bail!("its features wait for each other in a circle")
        };
        ordered.push(found.remove(next));
    }
    Ok(ordered)
}

impl Feature {
    async fn read(commit: &Commit, reference: &str, options: Value, extra_ca: &[PathBuf]) -> Result<Self> {
        let (files, manifest) = match reference.strip_prefix("./") {
            Some(folder) => (commit.list(folder)?, commit.file(&format!("{folder}/{MANIFEST}"))?),
            None => {
                let files = registry::download(reference, extra_ca).await?;
                let manifest = files.iter().find_map(|file| match &file.content {
                    Content::Bytes(bytes) if file.path == MANIFEST.as_bytes() => Some(bytes.clone()),
                    _ => None,
                });
                (files, manifest)
            }
        };
        ensure!(files.iter().any(|file| file.path == b"install.sh"), "it has no install.sh");
        let manifest =
            user_text::plain(MANIFEST, &manifest.with_context(|| format!("it has no {MANIFEST}"))?)?;
        Ok(Self {
            reference: reference.to_owned(),
            options,
            manifest: devcontainer::parse(MANIFEST, &manifest)?,
            files,
        })
    }

    /// Its options as variables, for a shell to read. A text alone stands for the option `version`.
    fn variables(&self, user: &str) -> Result<String> {
        let defaults = self.manifest["options"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, option)| (&**name, &option["default"]));
        let given = self.options.as_object().into_iter().flatten().map(|(name, value)| (&**name, value));
        let options: BTreeMap<_, _> = defaults
            .chain(given)
            .chain(self.options.is_string().then_some(("version", &self.options)))
            .collect();
        let mut lines = format!("_REMOTE_USER={0} _CONTAINER_USER={0}\n", shlex::try_quote(user)?);
        lines += "_REMOTE_USER_HOME=/root\n[ -r /etc/passwd ] && while IFS=: read -r name _ _ _ _ home _; do\n  \
            if [ \"$name\" = \"$_REMOTE_USER\" ]; then _REMOTE_USER_HOME=$home; fi\ndone </etc/passwd\n_CONTAINER_USER_HOME=$_REMOTE_USER_HOME\n";
        for (name, value) in options.into_iter().filter(|(_, value)| !value.is_null()) {
            let name = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_").to_uppercase();
            let rest =
                name.trim_start_matches(|character: char| character.is_ascii_digit() || character == '_');
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            lines += &format!(
                "{}{rest}={}\n",
                if rest.len() < name.len() || rest.is_empty() { "_" } else { "" },
                shlex::try_quote(&value)?
            );
        }
        Ok(lines)
    }
}

/// What goes into the archive and at the end of the Dockerfile, and what the image must remember of its features.
#[derive(Default)]
pub(super) struct Installation {
    pub entries: Vec<Entry>,
    pub instructions: String,
    pub metadata: Vec<Value>,
}

pub(super) fn installation(features: Vec<Feature>, user: &str) -> Result<Installation> {
    let mut all = Installation::default();
    for (number, mut feature) in features.into_iter().enumerate() {
        let folder = format!(".muster-feature-{number}");
        all.instructions += "\nUSER 0:0\n";
        for (name, value) in feature.manifest["containerEnv"].as_object().into_iter().flatten() {
            let is_plain =
                name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
            ensure!(
                is_plain && value.is_string(),
                "the feature {} sets the variable {}",
                quoted(&feature.reference),
                quoted(name)
            );
            all.instructions += &format!("ENV {name}={value}\n");
        }
        // A job runs as a user of its own, who must be able to see what was installed in that one's home.
        let script = format!(
            "cd {PLACE} && chmod +x install.sh && set -a && . ./.muster-env && ./install.sh && {{ chmod a+rx \"$_REMOTE_USER_HOME\" 2>/dev/null || true; }}"
        );
        let name = identity(&feature.reference);
        // The name is there for whoever reads the log.
        let command = serde_json::json!(["/bin/sh", format!("{PLACE}/.install"), name]);
        feature.files.push(Entry::of_text(".install", FILE, script));
        all.instructions += &format!("RUN --mount=type=bind,source={folder},target={PLACE},rw {command}\n");
        feature.files.push(Entry::of_text(".muster-env", FILE, feature.variables(user)?));
        all.entries.push(Entry::of_text(&folder, FOLDER, String::new()));
        all.entries.extend(feature.files.into_iter().map(|file| file.beneath(&format!("{folder}/"))));
        let is_kept = |key: &str| {
            key.ends_with("Command")
                || ["privileged", "capAdd", "securityOpt", "mounts", "entrypoint"].contains(&key)
        };
        all.metadata.push(
            Map::from_iter(
                feature
                    .manifest
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter(|(key, _)| is_kept(key))
                    .map(|(key, value)| (key.clone(), value.clone())),
            )
            .into(),
        );
    }
    Ok(all)
}
