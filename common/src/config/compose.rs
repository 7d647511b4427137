//! The parts of a Compose file that describe a job's services. No variable of the reader's own goes into them.

use super::repository_files::{Files, folder_of, join};
use crate::base::text::{one_line, quoted, shorten};
use crate::job::service::Service;
use crate::{Error, Result, require};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

/// In the order in which Compose looks for them.
pub const FILE_NAMES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];

/// What the texts of one file may add up to, with their variables filled in.
const MAX_FILLED: usize = 1 << 20;

/// These would give a container more than a job may have.
#[rustfmt::skip]
const WIDENING: [&str; 12] = [
    "privileged", "cap_add", "devices", "security_opt", "pid", "ipc", "userns_mode", "extra_hosts", "secrets", "configs",
    "volumes_from", "sysctls",
];

/// How to tell that a well-known image is ready, by the last part of its name. A first start has a phase without TCP.
const READINESS: [(&[&str], &str); 4] = [
    (&["postgres", "postgis", "pgvector", "timescaledb"], "pg_isready -h 127.0.0.1"),
    (&["mysql"], "mysqladmin ping -h 127.0.0.1"),
    (&["mariadb"], "mariadb-admin ping -h 127.0.0.1 || mysqladmin ping -h 127.0.0.1"),
    (&["redis"], "redis-cli ping"),
];

/// A Dockerfile, and how to build it. Paths are from the top of the repository.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Build {
    pub dockerfile: String,
    pub context: String,
    pub arguments: BTreeMap<String, String>,
    pub target: Option<String>,
}

#[derive(Debug, Default)]
pub struct ComposeService {
    pub service: Service,
    pub build: Option<Build>,
    /// Whether it starts only with a profile.
    pub is_optional: bool,
    /// Each is a clause about something of it that a job does not get.
    pub ignored: Vec<String>,
}

/// Later files add to earlier ones.
pub fn read(files: &Files, paths: &[String]) -> Result<Vec<ComposeService>> {
    let folder = folder_of(paths.first().map_or("", String::as_str));
    let variables = variables_in(&files.text(&join(folder, ".env")?)?.unwrap_or_default());
    let mut merged = Map::new();
    for path in paths {
        let not_yaml = |error: &dyn std::fmt::Display| {
            Error::invalid(format!(
                "{path} is not a Compose file ({})",
                one_line(&shorten(&error.to_string(), 200))
            ))
        };
        let mut yaml: serde_norway::Value =
            serde_norway::from_str(&files.required(path)?).map_err(|error| not_yaml(&error))?;
        yaml.apply_merge().map_err(|error| not_yaml(&error))?;
        let mut document = serde_json::to_value(yaml).map_err(|error| not_yaml(&error))?;
        fill_in_all(&mut document, &variables, &mut MAX_FILLED.clone()).map_err(|fault| fault.about(path))?;
        require!(
            document.get("include").is_none(),
            "{path} has `include`, which Muster does not read; list those files beside it"
        );
        for (name, keys) in
            document["services"].as_object().ok_or_else(|| not_yaml(&"it has no `services`"))?
        {
            let service = merged.entry(name).or_insert(Map::new().into());
            for (key, value) in keys.as_object().into_iter().flatten() {
                service[key] = match key.as_str() {
                    "environment" => serde_json::json!(BTreeMap::from_iter(
                        pairs(&service[key]).into_iter().chain(pairs(value))
                    )),
                    _ => value.clone(),
                };
            }
        }
    }
    let one = |(name, keys): (&String, &Value)| {
        service(files, folder, name, keys)
            .map_err(|fault| fault.about(format!("the Compose service {}", quoted(name))))
    };
    merged.iter().map(one).collect()
}

/// The services that a job can run beside it, and a clause for each thing that it does not get.
pub fn runnable(all: Vec<ComposeService>) -> (Vec<Service>, Vec<String>) {
    let (mut services, mut notes) = (Vec::new(), Vec::new());
    for ComposeService { service, build, is_optional, ignored } in all {
        let name = one_line(&service.name);
        match service.image {
            _ if is_optional => notes.push(format!("the service {name}, which has a profile")),
            Some(_) if build.is_none() => {
                notes.extend(ignored);
                services.push(service);
            }
            _ => notes.push(format!(
                "the service {name}, which is built from the repository; run it with a `command`"
            )),
        }
    }
    let names: Vec<_> = services.iter().map(|service| service.name.clone()).collect();
    services.iter_mut().for_each(|service| service.after.retain(|name| names.contains(name)));
    (services, notes)
}

fn service(files: &Files, folder: &str, name: &str, keys: &Value) -> Result<ComposeService> {
    require!(
        keys.get("extends").is_none(),
        "it has `extends`, which Muster does not read; write its keys out"
    );
    let mut env = BTreeMap::new();
    let mut ignored = Vec::new();
    let of = format!("of the service {}", one_line(name));
    for file in items(&keys["env_file"]).filter_map(|file| text(file).or_else(|| text(&file["path"]))) {
        match files.text(&join(folder, &file)?)? {
            Some(lines) => env.extend(variables_in(&lines)),
            None => ignored.push(format!("the `env_file` {} {of}, which is not committed", quoted(&file))),
        }
    }
    env.extend(pairs(&keys["environment"]));
    ignored.extend(
        WIDENING.into_iter().filter(|key| keys.get(key).is_some()).map(|key| format!("`{key}` {of}")),
    );
    ignored.extend((keys["network_mode"] == "host").then(|| format!("`network_mode` {of}")));
    for volume in
        items(&keys["volumes"]).filter_map(|volume| text(volume).or_else(|| text(&volume["source"])))
    {
        ignored.extend(
            (volume.starts_with(['.', '~']) || volume.starts_with('/') && volume.contains(':'))
                .then(|| format!("the volume {} {of}", quoted(&volume))),
        );
    }
    for mapping in items(&keys["ports"]).filter_map(text) {
        if let [inner, outer, ..] =
            mapping.split('/').next().unwrap_or_default().rsplit(':').collect::<Vec<_>>()[..]
            && inner != outer
        {
            ignored.push(format!(
                "the port {} {of}, which a job reaches at {}",
                one_line(outer),
                one_line(inner)
            ));
        }
    }
    let image = text(&keys["image"]);
    let ready = match &keys["healthcheck"]["test"] {
        Value::String(line) => shell(line),
        Value::Array(words) => health_command(words.iter().filter_map(text).collect()),
        _ => image.as_deref().and_then(usual_readiness).map(shell).unwrap_or_default(),
    };
    let after = match &keys["depends_on"] {
        Value::Object(names) => names.keys().cloned().collect(),
        names => items(names).filter_map(text).collect(),
    };
    let build = match &keys["build"] {
        Value::Null => None,
        build => {
            let context = join(folder, &text(build).or_else(|| text(&build["context"])).unwrap_or_default())?;
            let dockerfile = join(&context, &text(&build["dockerfile"]).unwrap_or("Dockerfile".to_owned()))?;
            Some(Build {
                dockerfile,
                context,
                arguments: pairs(&build["args"]),
                target: text(&build["target"]),
            })
        }
    };
    let (command, entrypoint) = (words(&keys["command"])?, words(&keys["entrypoint"])?);
    let service = Service {
        name: name.to_owned(),
        image,
        command,
        entrypoint,
        env,
        ready,
        after,
        ..Service::default()
    };
    Ok(ComposeService { service, build, is_optional: items(&keys["profiles"]).next().is_some(), ignored })
}

fn shell(line: &str) -> Vec<String> {
    ["sh", "-c", line].map(str::to_owned).into()
}

/// The command in a health check as Docker writes it. It is empty if there is none.
pub fn health_command(words: Vec<String>) -> Vec<String> {
    match words.split_first().map(|(kind, rest)| (kind.as_str(), rest)) {
        Some(("CMD", command)) => command.to_vec(),
        Some(("CMD-SHELL", line)) => shell(&line.join(" ")),
        _ => Vec::new(),
    }
}

fn usual_readiness(image: &str) -> Option<&'static str> {
    let name = image.rsplit('/').next()?.split([':', '@']).next()?;
    READINESS.into_iter().find(|(names, _)| names.contains(&name)).map(|(_, line)| line)
}

pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Anything but a list is a list of one.
pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter(|item| !item.is_null())
}

/// A table, or a list of `NAME=VALUE`. A name alone would take the reader's own value, and is left out.
pub(super) fn pairs(value: &Value) -> BTreeMap<String, String> {
    match value {
        Value::Object(table) => {
            table.iter().filter_map(|(name, value)| Some((name.clone(), text(value)?))).collect()
        }
        list => items(list)
            .filter_map(|item| item.as_str()?.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
    }
}

/// Compose splits a line into words, and uses no shell.
fn words(value: &Value) -> Result<Vec<String>> {
    match value {
        Value::String(line) => {
            shlex::split(line).ok_or_else(|| Error::invalid(format!("{} has an open quote", quoted(line))))
        }
        list => Ok(items(list).filter_map(text).collect()),
    }
}

/// The lines of a `.env` file.
fn variables_in(lines: &str) -> BTreeMap<String, String> {
    let pair = |line: &str| {
        let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
        let value = value.trim();
        let in_quotes = |quote| Some(value.strip_prefix(quote)?.split_once(quote)?.0);
        let value = in_quotes('"')
            .or(in_quotes('\''))
            .unwrap_or_else(|| value.split(" #").next().unwrap_or(value).trim());
        Some((name.trim().to_owned(), value.to_owned()))
    };
    lines.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(pair).collect()
}

fn fill_in_all(value: &mut Value, variables: &BTreeMap<String, String>, room: &mut usize) -> Result<()> {
    match value {
        Value::String(text) => {
            *text = fill_in(text, variables);
            *room = room
                .checked_sub(text.len())
                .ok_or_else(|| Error::invalid("with its variables it is larger than 1 MiB"))?;
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill_in_all(item, variables, room)),
        Value::Object(table) => table.values_mut().try_for_each(|item| fill_in_all(item, variables, room)),
        _ => Ok(()),
    }
}

/// Fills in `$NAME`, `${NAME}` and `${NAME:-DEFAULT}`. `$$` is a dollar sign.
fn fill_in(mut text: &str, variables: &BTreeMap<String, String>) -> String {
    let is_past_name = |character: char| !character.is_ascii_alphanumeric() && character != '_';
    let mut filled = String::new();
    while let Some((before, rest)) = text.split_once('$').filter(|_| filled.len() <= MAX_FILLED) {
        filled += before;
        let braced = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let variable;
        (variable, text) =
            braced.unwrap_or_else(|| rest.split_at(rest.find(is_past_name).unwrap_or(rest.len())));
        let (name, rule) = variable.split_at(variable.find(is_past_name).unwrap_or(variable.len()));
        if name.is_empty() {
            (filled, text) = (filled + "$", rest.strip_prefix('$').unwrap_or(rest));
            continue;
        }
        let value = variables.get(name).filter(|value| !value.is_empty() || !rule.starts_with(':'));
        filled +=
            value.map(String::as_str).or(rule.trim_start_matches(':').strip_prefix('-')).unwrap_or_default();
    }
    filled + text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_are_read_as_compose_reads_them_and_the_rest_is_named() {
        let yaml = "\u{feff}x-common: &common\r\n  environment: [A=1, HOME]\r\nservices:\n  app: {build: .}\n  debug: {image: d, profiles: [x]}\n  \
            db:\n    <<: *common\n    image: postgres:${PG:-16}\n    ports: ['5433:5432']\n    privileged: true\n    volumes: ['data:/d', './init:/i']\n  \
            queue:\n    image: q\n    command: serve --name '$NAME $$x'\n    depends_on: {db: {}, app: {}}\n    healthcheck: {test: [CMD, up]}";
        let files = Files::of(&[
            ("a.yaml", yaml),
            ("b.yaml", "services: {db: {environment: {B: 2}}}"),
            (".env", "NAME=\"n\" # c"),
        ]);
        let (services, notes) = runnable(read(&files, &["a.yaml".into(), "b.yaml".into()]).unwrap());
        let [db, queue] = &services[..] else { panic!("{services:?}") };
        assert_eq!((db.image.as_deref(), &*db.ready[2]), (Some("postgres:16"), "pg_isready -h 127.0.0.1"));
        assert_eq!(db.env, [("A".into(), "1".into()), ("B".into(), "2".into())].into());
        assert_eq!(
            [queue.command.join("|"), queue.after.join("|"), queue.ready.join("|")],
            ["serve|--name|n $x", "db", "up"]
        );
        let notes = notes.join("\n");
        for named in ["service app", "service debug", "`privileged`", "./init", "5433"] {
            assert!(notes.contains(named), "{named} is not in {notes}");
        }
    }
}
