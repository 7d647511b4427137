//! A repository's `devcontainer.json`. Whoever can commit writes it, so nothing in it widens a job.

use super::compose::{self, Build, items, pairs, text};
use super::job_file::{AppliedDefaults, put_first};
use super::repository_files::{Files, folder_of, join};
use crate::base::text::{one_line, shorten};
use crate::job::service::Service;
use crate::job::spec::{self, JobSpec, Step, StepKind};
use crate::{Error, Result, require};
use serde_json::Value;
use std::collections::BTreeMap;

/// Where a job in a container has its tree.
const TREE: &str = "/job/tree";
/// The node sets it to the lifecycle commands of the image and of its features, which only the node can know.
pub const IMAGE_SETUP: &str = "MUSTER_IMAGE_SETUP";
const LIFECYCLE: [&str; 4] =
    ["onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand"];
const WIDENING: [&str; 7] =
    ["initializeCommand", "mounts", "workspaceMount", "runArgs", "privileged", "capAdd", "securityOpt"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Base {
    Image(String),
    Build(Build),
}

/// What a devcontainer.json, a feature and an entry of an image's `devcontainer.metadata` can each say.
#[derive(Debug, Default)]
pub struct Settings {
    /// In the order in which they are set. A value may still hold `${containerEnv:NAME}`.
    pub env: Vec<(String, String)>,
    /// Lines for `sh -c`.
    pub lifecycle: Vec<String>,
    /// Each is a clause about something that a job does not get.
    pub ignored: Vec<String>,
    /// The user whom a feature installs for.
    pub user: Option<String>,
}

#[derive(Debug)]
pub struct DevContainer {
    pub base: Base,
    /// Each one's options, by its reference. That of a local one is `./` and its path from the top of the repository.
    pub features: BTreeMap<String, Value>,
    pub feature_order: Vec<String>,
    pub services: Vec<Service>,
    pub settings: Settings,
}

/// JSON with comments.
pub fn parse(name: &str, text: &str) -> Result<Value> {
    let fault =
        |why: &str| Error::invalid(format!("{name} is not a JSON object ({})", one_line(&shorten(why, 200))));
    // The parser recurses, and no real file has this many.
    require!(text.matches(['[', '{']).count() <= 1000, "{name} has more than 1000 brackets");
    let value = jsonc_parser::parse_to_serde_value(text, &Default::default())
        .map_err(|error| fault(&error.to_string()))?;
    value.filter(Value::is_object).ok_or_else(|| fault("it does not start with `{`"))
}

impl DevContainer {
    pub fn read(files: &Files, path: &str) -> Result<Self> {
        let keys = parse(path, &files.required(path)?)?;
        Self::of(files, folder_of(path), &keys).map_err(|fault| fault.about(path))
    }

    fn of(files: &Files, folder: &str, keys: &Value) -> Result<Self> {
        let (mut settings, mut services) = (Settings::of(keys), Vec::new());
        let build = &keys["build"];
        let base = if let Some(dockerfile) = text(&build["dockerfile"]).or_else(|| text(&keys["dockerFile"]))
        {
            let context = text(&build["context"]).or_else(|| text(&keys["context"])).unwrap_or_default();
            settings.ignored.extend(build.get("options").map(|_| "`build.options`".to_owned()));
            let arguments = pairs(&build["args"])
                .into_iter()
                .map(|(name, value)| (name, fill_in(&value, keys)))
                .collect();
            let (dockerfile, context) = (join(folder, &dockerfile)?, join(folder, &context)?);
            Base::Build(Build { dockerfile, context, arguments, target: text(&build["target"]) })
        } else if let Some(image) = text(&keys["image"]) {
            Base::Image(fill_in(&image, keys))
        } else {
            let paths = items(&keys["dockerComposeFile"]).filter_map(text).map(|file| join(folder, &file));
            let paths = paths.collect::<Result<Vec<_>>>()?;
            require!(!paths.is_empty(), "it needs an `image`, a `build.dockerfile` or a `dockerComposeFile`");
            let mut all = compose::read(files, &paths)?;
            let own = all.iter().position(|one| keys["service"] == *one.service.name);
            let own =
                all.remove(own.ok_or_else(|| Error::invalid("its `service` is not in its Compose files"))?);
            if let Some(listed) = keys["runServices"].as_array() {
                let mut wanted: Vec<_> = listed.iter().filter_map(text).chain(own.service.after).collect();
                for _ in 0..all.len().min(crate::job::service::MAX_SERVICES) {
                    let needed = all
                        .iter()
                        .filter(|one| wanted.contains(&one.service.name))
                        .flat_map(|one| one.service.after.clone());
                    wanted.extend(Vec::from_iter(needed.filter(|name| !wanted.contains(name))));
                }
                all.retain(|one| wanted.contains(&one.service.name));
                all.iter_mut().for_each(|one| one.is_optional = false);
            }
            let notes;
            (services, notes) = compose::runnable(all);
            // The volume that holds the workspace is the job's tree.
            settings.ignored.extend(
                own.ignored.into_iter().filter(|note| !note.starts_with("the volume `..")).chain(notes),
            );
            settings.env.splice(..0, own.service.env);
            let image = own.service.image.map(Base::Image);
            own.build
                .map(Base::Build)
                .or(image)
                .ok_or_else(|| Error::invalid("its `service` has no `image` and no `build`"))?
        };
        if let Base::Image(image) = &base {
            spec::check_image(image)?;
        }
        let reference = |id: &str| match id.starts_with('.') {
            true => join(folder, id).map(|path| format!("./{path}")),
            false => Ok(id.to_owned()),
        };
        let listed =
            keys["features"].as_object().into_iter().flatten().filter(|(_, options)| **options != false);
        let features =
            listed.map(|(id, options)| Ok((reference(id)?, options.clone()))).collect::<Result<_>>()?;
        let feature_order =
            items(&keys["overrideFeatureInstallOrder"]).filter_map(text).map(|id| reference(&id));
        Ok(Self { base, features, feature_order: feature_order.collect::<Result<_>>()?, services, settings })
    }

    /// Whether using it runs commands of the repository's choice as root, outside a job's confinement.
    pub fn needs_build(&self) -> bool {
        !self.features.is_empty() || matches!(self.base, Base::Build(_))
    }

    /// Gives the job its services and its setup. A second time changes nothing.
    pub fn fill(&self, path: &str, spec: &mut JobSpec, applied: &mut AppliedDefaults) {
        let lines = [format!("eval \"${IMAGE_SETUP}\"")].into_iter().chain(self.settings.lifecycle.clone());
        put_first(&mut spec.steps, 0, &Vec::from_iter(lines.map(|line| Step::shell(StepKind::Setup, line))));
        spec.add_services(&self.services);
        applied.warnings.extend(self.settings.what_is_ignored(path));
    }
}

impl Settings {
    pub fn of(keys: &Value) -> Self {
        let variables = ["containerEnv", "remoteEnv"].into_iter().flat_map(|key| pairs(&keys[key]));
        let is_set = |key: &&str| {
            ![&Value::Null, &Value::Bool(false), &Value::Array(Vec::new())].contains(&&keys[key])
        };
        let mut ignored: Vec<_> = WIDENING.into_iter().filter(is_set).map(|key| format!("`{key}`")).collect();
        let used = ["containerEnv", "remoteEnv"].iter().chain(&LIFECYCLE).map(|key| keys[key].to_string());
        ignored.extend(
            String::from_iter(used)
                .contains("${localEnv:")
                .then(|| "the values of `${localEnv:…}`".to_owned()),
        );
        Self {
            env: variables.map(|(name, value)| (name, fill_in(&value, keys))).collect(),
            lifecycle: LIFECYCLE.into_iter().filter_map(|key| line(&keys[key], keys)).collect(),
            ignored,
            user: text(&keys["remoteUser"]).or_else(|| text(&keys["containerUser"])),
        }
    }

    /// A line for the job's log.
    pub fn what_is_ignored(&self, source: &str) -> Option<String> {
        let listed = shorten(&self.ignored.join("; "), 1500);
        (!listed.is_empty()).then(|| format!("a job does not get these of {}: {listed}", one_line(source)))
    }

    /// Adds its variables to those of an image.
    pub fn set_variables(&self, env: &mut BTreeMap<String, String>) -> Result<()> {
        let mut size = 0;
        for (name, value) in &self.env {
            let value = replace_variables(value, |variable| {
                let (name, default) = with_default(variable.strip_prefix("containerEnv:")?);
                Some(env.get(name).map_or(default, String::as_str).to_owned())
            });
            size += value.len();
            require!(
                size <= super::repository_files::MAX_FILE,
                "the variables of the devcontainer are larger than 256 KiB"
            );
            env.insert(name.clone(), value);
        }
        Ok(())
    }
}

/// A string is for a shell, a list is a program with its arguments, and the parts of an object run side by side.
fn line(command: &Value, keys: &Value) -> Option<String> {
    match command {
        Value::String(line) => Some(fill_in(line, keys)).filter(|line| !line.trim().is_empty()),
        Value::Array(words) if !words.is_empty() => {
            let words: Vec<_> = words.iter().filter_map(text).map(|word| fill_in(&word, keys)).collect();
            shlex::try_join(words.iter().map(String::as_str)).ok()
        }
        Value::Object(parts) => {
            let lines = parts.values().filter(|part| !part.is_object()).filter_map(|part| line(part, keys));
            let started: String = lines.map(|line| format!("({line}\n) & parts=\"$parts $!\"\n")).collect();
            (!started.is_empty())
                .then(|| format!("parts=\n{started}for part in $parts; do wait $part || exit; done"))
        }
        _ => None,
    }
}

fn with_default(variable: &str) -> (&str, &str) {
    variable.split_once(':').unwrap_or((variable, ""))
}

/// Fills in what is known without the image. The submitter's own variables are never among that.
fn fill_in(text: &str, keys: &Value) -> String {
    let workspace = keys["workspaceFolder"].as_str().filter(|folder| folder.starts_with("/workspace"));
    let text = workspace.map_or(text.to_owned(), |folder| text.replace(folder, TREE));
    replace_variables(&text, |variable| match variable {
        "containerWorkspaceFolder" | "localWorkspaceFolder" => Some(TREE.to_owned()),
        "containerWorkspaceFolderBasename" | "localWorkspaceFolderBasename" => Some("tree".to_owned()),
        "devcontainerId" => Some("muster".to_owned()),
        _ => variable.strip_prefix("localEnv:").map(|variable| with_default(variable).1.to_owned()),
    })
}

/// A `${…}` that has no value stays, for a shell.
fn replace_variables(mut text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    let mut filled = String::new();
    while let Some((before, rest)) = text.split_once("${")
        && let Some((variable, rest)) = rest.split_once('}')
        && filled.len() <= super::repository_files::MAX_FILE
    {
        filled = filled + before + &value_of(variable).unwrap_or_else(|| format!("${{{variable}}}"));
        text = rest;
    }
    filled + text
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATH: &str = ".devcontainer/devcontainer.json";

    #[test]
    fn a_file_with_comments_gives_its_build_variables_and_commands() {
        let json = "\u{feff}// A comment.\r\n{\"build\": {\"dockerfile\": \"Dockerfile\", \"context\": \"..\", \"args\": {\"V\": 3}}, \
            \"features\": {\"./own\": {}, \"example.com/f:1\": false}, \"privileged\": true, \"runArgs\": [], \
            \"remoteEnv\": {\"PATH\": \"${containerEnv:PATH}:${containerWorkspaceFolder}/bin\", \"T\": \"${localEnv:TOKEN:none}\"}, \
            \"postCreateCommand\": [\"echo\", \"a b\"], \"onCreateCommand\": \"echo ${HOME}\",}";
        let read = DevContainer::read(&Files::of(&[(PATH, json)]), PATH).unwrap();
        let Base::Build(build) = &read.base else { panic!("{read:?}") };
        assert_eq!(
            [&*build.dockerfile, &build.context, &build.arguments["V"]],
            [".devcontainer/Dockerfile", "", "3"]
        );
        assert_eq!(Vec::from_iter(read.features.keys()), ["./.devcontainer/own"]);
        assert_eq!(read.settings.lifecycle, ["echo ${HOME}", "echo 'a b'"]);
        assert_eq!(read.settings.ignored, ["`privileged`", "the values of `${localEnv:…}`"]);
        let mut env = BTreeMap::from([("PATH".to_owned(), "/bin".to_owned())]);
        read.settings.set_variables(&mut env).unwrap();
        assert_eq!([&env["PATH"], &env["T"]], ["/bin:/job/tree/bin", "none"]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (json, expected) in [
            ("{", "is not a JSON object"),
            ("{}", "it needs an `image`"),
            (r#"{"build": {"dockerfile": "../../Dockerfile"}}"#, "outside the repository"),
            (r#"{"dockerComposeFile": "gone.yaml", "service": "app"}"#, "has no file"),
            (r#"{"dockerComposeFile": "c.yaml", "service": "other"}"#, "is not in its Compose files"),
            (&"[".repeat(100_000), "more than 1000 brackets"),
        ] {
            let files = Files::of(&[(PATH, json), (".devcontainer/c.yaml", "services: {app: {image: a}}")]);
            let fault = DevContainer::read(&files, PATH).unwrap_err().to_string();
            assert!(fault.contains(expected), "{fault}");
        }
    }
}
