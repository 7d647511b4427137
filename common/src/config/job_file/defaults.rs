//! A repository's `.muster.toml`. Whoever can commit writes it, so it fills gaps in a job and never widens one.

use super::entry::Entry;
use super::{Key, Options, document, milliseconds};
use crate::agent::Agents;
use crate::base::ids::SecretName;
use crate::base::wire::unknown_word;
use crate::base::wording::flag;
use crate::fleet::posture::Isolation;
use crate::job::spec::{JobSpec, StepKind};
use crate::{Error, Wording, wording};
use std::collections::BTreeMap;

pub const DEFAULTS_FILE: &str = ".muster.toml";

#[rustfmt::skip]
const DEFAULT_KEYS: &[&str] = &[
    "steps", "setup", "checks", "model", "fix", "max_cost", "max_tokens", "stall", "timeout", "env", "isolation",
    "image", "labels", "cpus", "memory", "caches",
    "workdir", "services", "artifacts", "tools",
];

const PROXY_VARIABLES: &[&str] = &["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];

#[derive(Debug, PartialEq, Eq)]
pub struct RepositoryDefaults(Options);

/// What the defaults did to a job.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AppliedDefaults {
    pub keys: Vec<&'static str>,
    pub warnings: Vec<String>,
}

impl RepositoryDefaults {
    pub fn read(bytes: &[u8], agents: &Agents) -> Result<Self, Error> {
        let mut options = Options::default();
        for entry in document::parse(DEFAULTS_FILE, bytes)? {
            check_key(&entry)?;
            match entry.key.as_str() {
                "steps" => {
                    entry.items().iter().filter_map(Entry::entries).flatten().try_for_each(check_step_key)?
                }
                "env" => {
                    entry.entries().into_iter().flatten().try_for_each(|name| check_variable(name, agents))?
                }
                _ => {}
            }
            options.set(&entry)?;
            if let Some(weaker @ (Isolation::Host | Isolation::Any)) = options.isolation {
                return Err(cannot(
                    &entry,
                    "weaken isolation",
                    wording!([isolation], "give {isolation} {weaker}"),
                ));
            }
        }
        for step in options.setup.iter_mut().chain(&mut options.checks) {
            step.workdir.clone_from(&options.workdir);
        }
        Ok(Self(options))
    }

    pub fn checks(&self) -> &[crate::job::spec::Step] {
        &self.0.checks
    }

    /// The job that runs these setup steps and checks, and nothing else. It has no source yet.
    pub fn trial(&self, secrets: &[SecretName]) -> JobSpec {
        let mut spec = JobSpec { steps: self.0.checks.clone(), no_defaults: true, ..JobSpec::default() };
        self.fill(&mut spec, secrets);
        if spec.steps.is_empty() && (spec.devcontainer().is_some() || !spec.services.is_empty()) {
            spec.steps.push(crate::job::spec::Step::shell(StepKind::Command, "true".to_owned()));
        }
        spec
    }

    /// Fills what the job leaves unset, so a second time changes nothing. `secrets` are the repository's own.
    pub fn fill(&self, spec: &mut JobSpec, secrets: &[SecretName]) -> AppliedDefaults {
        let (Self(defaults), mut filled) = (self, AppliedDefaults::default());
        let mut note = |key, is_used: bool| filled.keys.extend(is_used.then_some(key));
        if spec.isolation != Isolation::Host {
            if spec.isolation == Isolation::Sandbox && defaults.isolation == Some(Isolation::Container) {
                spec.isolation = Isolation::Container;
                note("isolation", true);
            }
            note("image", fill(&mut spec.image, defaults.image.clone()));
            note("cpus", fill(&mut spec.millicpus, defaults.cpus));
            note("memory", fill(&mut spec.memory_bytes, defaults.memory));
        }
        note("labels", add_missing(&mut spec.labels, defaults.labels.iter()));
        note("timeout", fill(&mut spec.timeout_ms, defaults.timeout.map(milliseconds)));
        note("caches", put_first(&mut spec.caches, 0, &defaults.caches));
        note("artifacts", put_first(&mut spec.artifacts, 0, &defaults.artifacts));
        note("tools", put_first(&mut spec.tools, 0, &defaults.tools));
        let mut is_moved = false;
        for step in
            spec.steps.iter_mut().filter(|step| matches!(step.kind, StepKind::Agent | StepKind::Command))
        {
            is_moved |= fill(&mut step.workdir, defaults.workdir.clone());
        }
        note("workdir", is_moved);
        note("services", spec.add_services(&defaults.services));
        note("setup", put_first(&mut spec.steps, 0, &defaults.setup));
        if spec.has(StepKind::Agent) || spec.has(StepKind::Check) || spec.publish.is_some() {
            let first_check = spec.steps.partition_point(|step| step.kind.phase() < StepKind::Check.phase());
            note("checks", put_first(&mut spec.steps, first_check, &defaults.checks));
        }
        if spec.has(StepKind::Agent) {
            let fixes = defaults.fix.filter(|_| spec.has(StepKind::Check) || spec.has(StepKind::Review));
            note("fix", fill(&mut spec.fix, fixes));
            note("max_cost", fill(&mut spec.max_cost, defaults.max_cost));
            note("max_tokens", fill(&mut spec.max_tokens, defaults.max_tokens));
            note("stall", fill(&mut spec.stall_ms, defaults.stall.map(milliseconds)));
            let mut has_model = false;
            // Another server has other models.
            let tasks = spec.steps.iter_mut().filter_map(|step| step.agent.as_mut());
            for task in tasks.filter(|task| task.endpoint.is_none()) {
                has_model |=
                    fill(&mut task.model, defaults.model.as_ref().and_then(|model| model.of(&task.name)));
            }
            note("model", has_model);
        }

        // A variable such as BASH_ENV would run the repository's code unseen, in commands that are the submitter's.
        let may_be_unconfined = matches!(spec.isolation, Isolation::Host | Isolation::Any)
            || spec.steps.iter().any(|step| step.on_host);
        let is_secret = |name: &str| spec.secrets.iter().chain(secrets).any(|secret| secret.as_str() == name);
        let mut variables = defaults.env.iter().filter(|(name, _)| !is_secret(name));
        if !may_be_unconfined {
            note("env", add_missing(&mut spec.env, variables));
        } else if variables.any(|(name, _)| !spec.env.contains_key(name)) {
            filled.warnings.push(format!(
                "warning: `env` of {DEFAULTS_FILE} is left out, because a step may run unconfined; --env sets variables"
            ));
        }
        filled
    }
}

/// Returns whether it changed anything.
fn fill<T>(field: &mut Option<T>, default: Option<T>) -> bool {
    let is_used = field.is_none() && default.is_some();
    *field = field.take().or(default);
    is_used
}

/// Inserts at `place` the defaults that the list lacks.
pub(crate) fn put_first<T: Clone + PartialEq>(list: &mut Vec<T>, place: usize, defaults: &[T]) -> bool {
    let missing: Vec<_> = defaults.iter().filter(|default| !list.contains(default)).cloned().collect();
    let is_used = !missing.is_empty();
    list.splice(place..place, missing);
    is_used
}

fn add_missing<'a>(
    table: &mut BTreeMap<String, String>,
    defaults: impl Iterator<Item = (&'a String, &'a String)>,
) -> bool {
    let before = table.len();
    defaults.for_each(|(name, value)| _ = table.entry(name.clone()).or_insert_with(|| value.clone()));
    table.len() > before
}

fn cannot(entry: &Entry, what: &str, instead: impl Into<Wording>) -> Error {
    entry.locate(Error::invalid(format!("a repository's file cannot {what}")).hint(instead))
}

fn check_key(entry: &Entry) -> Result<(), Error> {
    let give = |key: &str| Wording::new(format!("give `{key}`"), format!("give {}", flag(key)));
    let by_admin = |key: &str| {
        let run = "have an admin run `muster repo set";
        Wording::new(format!("{run}`"), format!("{run} {}`", flag(key)))
    };
    Err(match entry.key.as_str() {
        key if DEFAULT_KEYS.contains(&key) => return Ok(()),
        "allow" => cannot(entry, "widen egress", give("allow").join(", or ", &by_admin("allow"))),
        "setup_allow" => cannot(entry, "widen egress", by_admin("setup_allow")),
        "secret" | "secrets" => {
            cannot(entry, "ask for secrets", give("secrets").join(", or ", &by_admin("secrets")))
        }
        "setup_secret" | "setup_secrets" => cannot(entry, "ask for secrets", by_admin("setup_secret")),
        "endpoint" => cannot(entry, "send an agent and its key elsewhere", give("endpoint")),
        "on" => {
            let instead = Wording::new(
                "put the step in the request",
                "put the step in a job file, for `muster run -f`",
            );
            cannot(entry, "ask for a host step", instead)
        }
        "agent" | "prompt" | "command" => {
            cannot(entry, "choose a job's work", "give it to `muster run`, or put it in a job file")
        }
        key if Key::named(key).is_some() => {
            cannot(entry, "set this", give(key).map(|give| format!("{give}, or put it in a job file")))
        }
        key => entry.locate(unknown_word(key, DEFAULT_KEYS, "default of a repository")),
    })
}

fn check_step_key(entry: &Entry) -> Result<(), Error> {
    match entry.key.as_str() {
        "on" | "agent" | "command" | "endpoint" => check_key(entry),
        _ => Ok(()),
    }
}

fn check_variable(entry: &Entry, agents: &Agents) -> Result<(), Error> {
    let name = entry.key.as_str();
    if agents.all().any(|agent| agent.endpoint_env.contains_key(name)) {
        Err(cannot(entry, "send an agent and its key elsewhere", wording!([endpoint], "give {endpoint}")))
    } else if agents.all().any(|agent| agent.key(name).is_some()) {
        Err(cannot(
            entry,
            "choose an agent's key",
            wording!([env], "store it with `muster secret set`, or give {env}"),
        ))
    } else if name.starts_with("MUSTER_") || PROXY_VARIABLES.contains(&name.to_uppercase().as_str()) {
        Err(cannot(entry, "change a variable that Muster sets", wording!([env], "give {env}")))
    } else {
        Ok(())
    }
}
