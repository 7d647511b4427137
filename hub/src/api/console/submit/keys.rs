//! A field for any key of a job, made from the key's declaration, and how that field is read.

use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::view::sentence;
use maud::{Markup, html};
use muster_common::Error;
use muster_common::config::job_file::{Key, Options, Shape};
use muster_common::config::settings::values;
use serde_json::{Map, Value};

/// The hub cannot see the files that these name.
const NEED_A_CHECKOUT: [&str; 3] = ["attach", "dirty", "include"];

fn label(key: &Key) -> String {
    let words = key.name.replace('_', " ").replace("cpus", "CPUs");
    words[..1].to_uppercase() + &words[1..]
}

fn hint(key: &Key) -> String {
    let about = match key.name {
        // These declarations are true only of the command line.
        "env" => "Set a variable in the job".to_owned(),
        "model" => "The agent's own, unless one is named".to_owned(),
        "publish" => {
            "Push the result to the repository's forge, and with `pr` open a pull request".to_owned()
        }
        _ => key.about(),
    };
    about
        + match key.shape {
            Shape::List | Shape::Table | Shape::Commands => ". One a line",
            Shape::OneOrTable => ". Or AGENT=NAME, one a line",
            Shape::Steps | Shape::Services => ". In TOML, as in a job file",
            _ => "",
        }
}

/// The words of a value's name such as `branch|pr`.
fn choices(key: &Key) -> Option<Vec<(&str, &str)>> {
    let words = key.value_name.filter(|name| name.contains('|') && !name.contains(char::is_uppercase))?;
    Some([("", "no")].into_iter().chain(words.split('|').map(|word| (word, word))).collect())
}

pub(super) fn field(form: &Form, key: &Key) -> Markup {
    let (label, hint) = (label(key), hint(key));
    let field = form.field(key.name, &label).hint(&hint).example(key.value_name.unwrap_or_default());
    html! {
        div data-key=(key.name) {
            @match (key.shape, choices(key)) {
                _ if NEED_A_CHECKOUT.contains(&key.name) => div.field.faint {
                    strong { (label) } p.hint { (sentence(&format!("This needs your own files: use `muster run --{}`", key.name))) }
                },
                (Shape::Switch, _) => (form.field(key.name, &format!("{label}: {hint}")).switch()),
                (Shape::One, Some(choices)) => (field.choice(&choices)),
                (Shape::One, None) => (field.line()),
                (Shape::Steps, _) => (field.example("[[steps]]\nagent = \"claude\"\nprompt = \"Plan it\"\n\n[[steps]]\ncommand = \"make\"").lines(8)),
                (Shape::Services, _) => (field.example("[services.db]\nimage = \"postgres:17\"").lines(3)),
                _ => (field.lines(1)),
            }
        }
    }
}

/// A key whose value is a document of its own. `None` for any other.
fn document(form: &Form, key: &Key) -> Result<Option<Options>, Error> {
    let text = form.raw(key.name);
    let options = match key.shape {
        Shape::Steps | Shape::Services => Options::read(key.name, text.as_bytes())?,
        Shape::OneOrTable if text.contains('=') => {
            let pairs = text.lines().map(str::trim).filter(|line| !line.is_empty()).map(values::key_value);
            let table: Value = pairs.collect::<Result<_, _>>()?;
            Options::from_json(&Map::from_iter([(key.name.to_owned(), table)]))?
        }
        _ => return Ok(None),
    };
    match options.written_at.keys().find(|other| *other != key.name) {
        Some(other) => Err(Error::invalid(format!("`{other}` has a field of its own")).hint("move it there")),
        None => Ok(Some(options)),
    }
}

/// Each field is named as its key, and is read as that key's flag is.
pub(super) fn read<'k>(form: &Form, keys: impl Iterator<Item = &'k Key>) -> Result<Options, Problem> {
    let (mut options, mut plain) = (Options::default(), Vec::new());
    for key in keys.filter(|key| form.has(key.name)) {
        match document(form, key).map_err(|why| Problem::in_field(key.name, why))? {
            Some(read) => options = read.over(options),
            None => plain.push(key),
        }
    }
    // These come last, so that checks add to those among the steps.
    for key in plain {
        let texts: Vec<_> = match key.shape {
            Shape::Switch => vec![true.to_string()],
            Shape::List | Shape::Table | Shape::Commands => {
                let lines = form.all(key.name).flat_map(str::lines).map(str::trim);
                lines.filter(|line| !line.is_empty()).map(str::to_owned).collect()
            }
            _ => form.owned(key.name).into_iter().collect(),
        };
        options.set_typed(key, &texts).map_err(|why| Problem::in_field(key.name, why))?;
    }
    Ok(options)
}
