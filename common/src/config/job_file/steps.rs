//! A file's `[[steps]]`.

use super::Key;
use super::entry::Entry;
use super::read::{self, endpoint, some_text};
use crate::Error;
use crate::base::wire::{check_word, unknown_word};
use crate::config::settings::values::{any_text, model};
use crate::job::spec::{AgentTask, Step, StepKind};

const STEP_KEYS: &[&str] = &["setup", "agent", "command", "check", "prompt", "model", "endpoint", "on"];

pub(super) fn read(list: &Entry) -> Result<Vec<Step>, Error> {
    if !list.is_list() {
        return Err(list.mistake("give a list: start each step with [[steps]], in double brackets"));
    }
    let mut steps: Vec<Step> = Vec::new();
    for table in list.items() {
        let (step, named_by) = read_one(table)?;
        match steps.last().map(|last| last.kind) {
            Some(last) if step.kind == StepKind::Setup && last != StepKind::Setup => {
                return Err(named_by.mistake("setup steps come first; move it up, or make it a `command`"));
            }
            Some(StepKind::Check) if step.kind != StepKind::Check => {
                return Err(named_by.mistake("checks come last; move this step above them"));
            }
            _ => steps.push(step),
        }
    }
    Ok(steps)
}

pub(super) fn setup(list: &Entry) -> Result<Vec<Step>, Error> {
    list.items().iter().map(|item| command(StepKind::Setup, item)).collect()
}

pub(super) fn checks(list: &Entry) -> Result<Vec<Step>, Error> {
    list.items().iter().map(|item| command(StepKind::Check, item)).collect()
}

pub(super) fn work(entry: &Entry) -> Result<Vec<String>, Error> {
    Ok(command(StepKind::Command, entry)?.command)
}

/// A line for `sh -c`, or a list of a program and its arguments.
fn command(kind: StepKind, entry: &Entry) -> Result<Step, Error> {
    let step = match entry.is_list() {
        true => Step::command(kind, entry.list(any_text)?),
        false => Step::shell(kind, entry.one(some_text)?),
    };
    step.check().map_err(|fault| entry.locate(fault))?;
    Ok(step)
}

/// With the key that says which kind of step it is.
fn read_one(table: &Entry) -> Result<(Step, &Entry), Error> {
    let needs_kind =
        || table.mistake("a step is a table with one of `setup`, `agent`, `command` and `check`");
    let entries = table.entries().ok_or_else(needs_kind)?;
    if let Some(stray) = entries.iter().find(|entry| !STEP_KEYS.contains(&entry.key.as_str())) {
        return Err(match stray.key.as_str() {
            key if Key::named(key).is_some() && key != "checks" => {
                stray.mistake("this is a key of the whole job; move it above the first [[steps]]")
            }
            key => stray.locate(unknown_word(key, STEP_KEYS, "key of a step")),
        });
    }
    let mut kinds = entries.iter().filter_map(|entry| Some((entry.key.parse::<StepKind>().ok()?, entry)));
    let (kind, named_by) = kinds.next().ok_or_else(needs_kind)?;
    if let Some((_, second)) = kinds.next() {
        return Err(second.mistake(format!("this step already has `{kind}`; start another with [[steps]]")));
    }
    let find = |key: &str| entries.iter().find(|entry| entry.key == key);
    let step = if kind == StepKind::Agent {
        let prompt = find("prompt").ok_or_else(|| named_by.mistake("an agent step needs a `prompt`"))?;
        Step::agent(AgentTask {
            name: named_by.one(read::agent)?,
            prompt: prompt.one(some_text)?,
            model: find("model").map(|entry| entry.one(model)).transpose()?,
            endpoint: find("endpoint").map(|entry| entry.one(endpoint)).transpose()?,
        })
    } else if let Some(stray) = ["prompt", "model", "endpoint"].into_iter().find_map(find) {
        return Err(stray.mistake(format!("this is for an agent step, and it stands in a {kind} step")));
    } else {
        command(kind, named_by)?
    };
    let on_host = find("on").map(|entry| entry.one(is_host)).transpose()?.unwrap_or(false);
    Ok((Step { on_host, ..step }, named_by))
}

fn is_host(place: &str) -> Result<bool, Error> {
    check_word(&place.to_ascii_lowercase(), &["host"], "place for a step")
        .map_err(|fault| Error::invalid(format!("{fault} (without `on`, a step runs where its job does)")))?;
    Ok(true)
}
