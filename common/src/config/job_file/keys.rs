//! The keys at the top of a file, and how each one's value is read.

use super::document::Entry;
use super::specs::MAX_VARIANTS;
use super::{Model, Options, steps};
use crate::agent::Endpoint;
use crate::base::text::quoted;
use crate::base::wire::{self, Invalid, check_word, unknown_word};
use crate::config::settings::values::{self, any_text, switch, whole_number};
use crate::fleet::posture::Isolation;
use crate::job::spec::{JobSpec, MAX_FIXES, MAX_RETRIES, Step, StepKind};
use crate::require;
use std::collections::BTreeMap;
use strum::VariantNames;

#[rustfmt::skip]
pub const KEYS: &[&str] = &[
    "caches",
    "steps", "setup", "checks", "command", "agent", "prompt", "model", "endpoint", "variants", "fix", "max_cost",
    "max_tokens", "stall", "timeout", "retries", "env", "allow", "secrets", "isolation", "image", "node", "labels",
    "cpus", "memory", "priority", "queue", "no_defaults", "repo", "ref", "dirty", "include", "omit", "no_repo", "after",
    "publish", "base", "allow_unpushed",
];

impl Options {
    pub(super) fn set(&mut self, entry: &Entry) -> Result<(), Invalid> {
        match entry.key {
            "steps" => steps::read(entry)?.into_iter().for_each(|step| self.add(step)),
            "setup" | "checks" => {
                let kind = if entry.key == "setup" { StepKind::Setup } else { StepKind::Check };
                for item in entry.items() {
                    self.add(steps::command(kind, &item)?);
                }
            }
            "command" => self.command = steps::command(StepKind::Command, entry)?.command,
            "agent" => self.agent = entry.list(some_text)?,
            "prompt" => self.prompt = Some(entry.one(some_text)?),
            "model" if entry.entries().is_some() => {
                self.model = Some(Model::ByAgent(pairs(entry, values::model)?))
            }
            "model" => self.model = Some(Model::ForAll(entry.one(values::model)?)),
            "endpoint" => self.endpoint = Some(entry.one(endpoint)?),
            "variants" => self.variants = Some(entry.one(|text| whole_number(text, 1..=MAX_VARIANTS))?),
            "fix" => self.fix = Some(entry.one(|text| whole_number(text, 0..=MAX_FIXES))?),
            "max_cost" => self.max_cost = Some(entry.one(values::cost)?),
            "max_tokens" => self.max_tokens = Some(entry.one(values::tokens)?),
            "stall" => self.stall = Some(entry.one(values::duration)?),
            "timeout" => self.timeout = Some(entry.one(values::duration)?),
            "retries" => self.retries = Some(entry.one(|text| whole_number(text, 0..=MAX_RETRIES))?),
            "env" => self.env = pairs(entry, any_text)?,
            "allow" => self.allow = entry.list(str::parse)?,
            "secrets" => self.secrets = entry.list(str::parse)?,
            "caches" => self.caches = entry.list(str::parse)?,
            "isolation" => self.isolation = Some(entry.one(isolation)?),
            "image" => self.image = Some(entry.one(values::job_image)?),
            "node" => self.node = Some(entry.one(str::parse)?),
            "labels" => self.labels = pairs(entry, any_text)?,
            "cpus" => self.cpus = Some(entry.one(values::millicpus)?),
            "memory" => self.memory = Some(entry.one(values::size)?),
            "priority" => self.priority = Some(entry.one(integer)?),
            "queue" => self.queue = entry.one(switch)?,
            "no_defaults" => self.no_defaults = entry.one(switch)?,
            "repo" => self.repo = Some(entry.one(some_text)?),
            "ref" => self.r#ref = Some(entry.one(some_text)?),
            "dirty" => self.dirty = entry.one(switch)?,
            "include" => self.include = entry.list(some_text)?,
            "omit" => self.omit = entry.list(crate::job::spec::omitted_path)?,
            "no_repo" => self.no_repo = entry.one(switch)?,
            "after" => self.after = Some(entry.one(some_text)?),
            "publish" => self.publish = Some(entry.one(|text| wire::word(text, "way to publish"))?),
            "base" => self.base = Some(entry.one(str::parse)?),
            "allow_unpushed" => self.allow_unpushed = entry.one(switch)?,
            "detach" | "raw" | "json" => {
                return Err(entry.mistake(format!("this is not about the job; give --{} instead", entry.key)));
            }
            "on" => return Err(entry.mistake("this is a key of a step; put it under a [[steps]] heading")),
            key => return Err(entry.mistake(unknown_word(key, KEYS, "key of a job"))),
        }
        let in_steps = entry.items().into_iter().filter_map(|step| step.entries()).flatten();
        for names in in_steps
            .filter(|_| entry.key == "steps")
            .chain([entry.clone()])
            .filter(|named| named.key == "agent")
        {
            for name in names.items() {
                // Finding a place reads the file up to it, so this is done for no more names than a job can have.
                if self.agents_at.len() <= MAX_VARIANTS as usize + 64 {
                    self.agents_at.entry(name.one(any_text)?).or_insert_with(|| name.place());
                }
            }
        }
        self.written_at.insert(entry.key.to_owned(), entry.place());
        self.check_bounds().map_err(|fault| entry.mistake(fault))
    }

    fn add(&mut self, step: Step) {
        match step.kind {
            StepKind::Setup => self.setup.push(step),
            StepKind::Agent | StepKind::Command => self.steps.push(step),
            StepKind::Check => self.checks.push(step),
        }
    }

    /// Holds what has been read so far to the bounds of a spec, so that the key that breaks one can be named.
    fn check_bounds(&self) -> Result<(), Invalid> {
        let stand_in = [Step::shell(StepKind::Command, "true".to_owned())];
        let work = if self.steps.is_empty() { &stand_in[..] } else { &self.steps };
        // These may conflict with other keys, which a flag can still mend.
        let unrelated = JobSpec {
            isolation: Isolation::default(),
            fix: None,
            max_cost: None,
            max_tokens: None,
            ..self.spec_with(work.to_vec())
        };
        JobSpec { env: BTreeMap::new(), ..unrelated.clone() }.check()?;
        JobSpec { secrets: Vec::new(), ..unrelated }.check()
    }
}

fn pairs(
    table: &Entry,
    parse: impl Fn(&str) -> Result<String, Invalid>,
) -> Result<BTreeMap<String, String>, Invalid> {
    let name = table.key;
    let entries = table
        .entries()
        .ok_or_else(|| table.mistake(format!(r#"give a table, as in {name} = {{ NAME = "value" }}"#)))?;
    let pair = |entry: Entry| {
        if table.has_heading() && KEYS.contains(&entry.key) {
            return Err(entry.mistake(format!(
                "this is a key of the job; move it above [{name}], or write {name} = {{ ... }} if it belongs there"
            )));
        }
        Ok((entry.key.to_owned(), entry.one(&parse)?))
    };
    entries.into_iter().map(pair).collect()
}

pub(super) fn some_text(text: &str) -> Result<String, Invalid> {
    require!(!text.trim().is_empty(), "the value is empty");
    any_text(text)
}

pub(super) fn endpoint(text: &str) -> Result<String, Invalid> {
    text.parse::<Endpoint>().and_then(|_| any_text(text))
}

fn isolation(text: &str) -> Result<Isolation, Invalid> {
    check_word(text, Isolation::VARIANTS, "isolation").and_then(|()| wire::word(text, "isolation"))
}

fn integer(text: &str) -> Result<i32, Invalid> {
    text.trim().parse().map_err(|_| Invalid(format!("{} is not a whole number", quoted(text))))
}
