//! Reads keys into [`Options`]: from a file, from a request, and from flags or the fields of a form.

use super::entry::{Content, Entry};
use super::{KEYS, Key, MAX_VARIANTS, Model, Options, Shape, document};
use crate::agent::Endpoint;
use crate::base::text::quoted;
use crate::base::wire::unknown_word;
use crate::config::settings::values::{self, any_text};
use crate::fleet::posture::Isolation;
use crate::job::spec::{AgentTask, JobSpec, Step, StepKind};
use crate::{Error, Result, Wording, require};
use std::collections::BTreeMap;
use strum::VariantNames;

impl Options {
    /// Reads a job file. Whether its keys fit together shows in [`Self::specs`], once flags have had their say.
    pub fn read(file_name: &str, bytes: &[u8]) -> Result<Self> {
        Self::from_entries(&document::parse(file_name, bytes)?)
    }

    /// Reads a request, which has the keys of a job file.
    pub fn from_json(keys: &serde_json::Map<String, serde_json::Value>) -> Result<Self> {
        Self::from_entries(&Entry::all_in(keys, ""))
    }

    fn from_entries(entries: &[Entry]) -> Result<Self> {
        let mut options = Self::default();
        entries.iter().try_for_each(|entry| options.set(entry))?;
        Ok(options)
    }

    /// Sets a key from what was typed for it. A list or a table has one text for each item.
    pub fn set_typed(&mut self, key: &Key, texts: &[String]) -> Result<()> {
        let entry = |name: &str, text: &str| Entry::of_flag(name, Content::Text(text.to_owned()));
        let pair = |text: &String| values::key_value(text).map(|(name, value)| entry(&name, &value));
        let content = match (key.shape, texts) {
            (_, []) => return Ok(()),
            (Shape::List | Shape::Commands, _) => {
                Content::List(texts.iter().map(|text| entry(key.name, text)).collect())
            }
            (Shape::Table, _) => {
                Content::Table { entries: texts.iter().map(pair).collect::<Result<_>>()?, has_heading: false }
            }
            (_, [.., last]) => Content::Text(last.clone()),
        };
        (key.read)(self, &Entry::of_flag(key.name, content)).map_err(|fault| fault.in_field(key.name))
    }

    pub(super) fn set(&mut self, entry: &Entry) -> Result<()> {
        let key = Key::named(&entry.key).ok_or_else(|| unknown_key(entry))?;
        (key.read)(self, entry)?;
        self.setup.extend(self.steps.extract_if(.., |step| step.kind == StepKind::Setup));
        self.checks.extend(self.steps.extract_if(.., |step| step.kind == StepKind::Check));
        self.note_agents(entry)?;
        self.written_at.insert(entry.key.clone(), entry.place());
        self.check_bounds().map_err(|fault| entry.locate(fault))
    }

    fn note_agents(&mut self, entry: &Entry) -> Result<()> {
        let steps = if entry.key == "steps" { entry.items() } else { &[] };
        let keys = steps.iter().filter_map(Entry::entries).flatten().chain([entry]);
        let names = keys.filter(|key| key.key == "agent").flat_map(Entry::items);
        for name in names.take(MAX_VARIANTS as usize + 64) {
            self.agents_at.entry(name.one(agent)?).or_insert_with(|| name.place());
        }
        Ok(())
    }

    /// Holds what has been read so far to the bounds of a spec, so that the key that breaks one can be named.
    fn check_bounds(&self) -> Result<()> {
        // It is an agent, since keys such as `review` need one, and a later key or a flag may name that.
        let task =
            AgentTask { name: "any".to_owned(), prompt: "any".to_owned(), model: None, endpoint: None };
        let stand_in = [Step::agent(task)];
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

fn unknown_key(entry: &Entry) -> Error {
    match entry.key.as_str() {
        key @ ("detach" | "raw" | "json") => entry.locate(
            Error::invalid("this is not about the job")
                .hint(Wording::new("leave it out", format!("give --{key} instead"))),
        ),
        "on" => entry.mistake("this is a key of a step; put it under a [[steps]] heading"),
        key => entry.locate(unknown_word(
            key,
            &KEYS.iter().map(|key| key.name).collect::<Vec<_>>(),
            "key of a job",
        )),
    }
}

pub(super) fn pairs(
    table: &Entry,
    parse: impl Fn(&str) -> Result<String>,
) -> Result<BTreeMap<String, String>> {
    let name = &table.key;
    let entries = table
        .entries()
        .ok_or_else(|| table.mistake(format!(r#"give a table, as in {name} = {{ NAME = "value" }}"#)))?;
    let pair = |entry: &Entry| {
        if table.has_heading() && Key::named(&entry.key).is_some() {
            return Err(entry.mistake(format!(
                "this is a key of the job; move it above [{name}], or write {name} = {{ ... }} if it belongs there"
            )));
        }
        Ok((entry.key.clone(), entry.one(&parse)?))
    };
    entries.iter().map(pair).collect()
}

pub(super) fn model(entry: &Entry) -> Result<Model> {
    match entry.entries() {
        Some(_) => pairs(entry, values::model).map(Model::ByAgent),
        None => entry.one(values::model).map(Model::ForAll),
    }
}

pub(super) fn some_text(text: &str) -> Result<String> {
    require!(!text.trim().is_empty(), "the value is empty");
    any_text(text)
}

/// No agent's name has a capital.
pub(super) fn agent(text: &str) -> Result<String> {
    some_text(&text.to_ascii_lowercase())
}

pub(super) fn endpoint(text: &str) -> Result<String> {
    text.parse::<Endpoint>().and_then(|_| any_text(text))
}

pub(super) fn isolation(text: &str) -> Result<Isolation> {
    values::word(text, "isolation").map_err(|_| unknown_word(text, Isolation::VARIANTS, "isolation"))
}

pub(super) fn integer(text: &str) -> Result<i32> {
    text.trim().parse().map_err(|_| Error::invalid(format!("{} is not a whole number", quoted(text))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn read(keys: Value) -> Result<Options> {
        Options::from_json(keys.as_object().unwrap())
    }

    #[test]
    fn json_and_flags_ask_for_the_same_job_as_a_file() {
        let file =
            "max_cost = 1.5\nqueue = true\nenv = { A = '1' }\n[[steps]]\nagent = 'codex'\nprompt = 'Go'";
        let expected = Options::read("job.toml", file.as_bytes()).unwrap().specs();
        let keys = json!({
            "max_cost": 1.5, "queue": true, "env": {"A": 1}, "node": null, "steps": [{"agent": "codex", "prompt": "Go"}],
        });
        assert_eq!(read(keys).unwrap().specs(), expected);
        let mut flags = Options::default();
        for (key, text) in [("max_cost", "1.5"), ("env", "A=1"), ("agent", "codex"), ("prompt", "Go")] {
            flags.set_typed(Key::named(key).unwrap(), &[text.to_owned()]).unwrap();
        }
        assert_eq!(flags.specs(), expected);
    }

    #[test]
    fn the_case_of_an_agents_name_or_of_a_known_word_makes_no_difference() {
        let specs = |file: &str| Options::read("job.toml", file.as_bytes()).unwrap().specs().unwrap();
        for file in [
            "agent = 'Claude'\nprompt = 'go'\nreview = 'CODEX'\nmodel = { Codex = 'large' }\npublish = 'PR'",
            "isolation = 'Sandbox'\n[[steps]]\nagent = 'Claude'\nprompt = 'go'\non = 'Host'",
        ] {
            assert_eq!(specs(file), specs(&file.to_lowercase()));
        }
    }

    #[test]
    fn text_stays_one_value_and_a_mistake_names_its_key() {
        let prompt = "a\"\nisolation = 'host'\r\n\\ \u{7f}\u{1b}\u{feff}😀";
        let options = read(json!({"prompt": prompt})).unwrap();
        assert_eq!((options.prompt.as_deref(), options.isolation), (Some(prompt), None));
        for (keys, field) in
            [(json!({"timeout": "soon"}), "timeout"), (json!({"command": ["a", null]}), "command")]
        {
            let fault = read(keys).unwrap_err();
            assert!(
                fault.to_string().starts_with(&format!("{field}: ")) && fault.field() == Some(field),
                "{fault}"
            );
        }
        assert!(read(json!({"timeuot": "1h"})).unwrap_err().to_string().contains("did you mean `timeout`"));
    }
}
