//! The flags that say what to run. They are made from the keys of a job file, and are read as those are.

use clap::{Arg, ArgAction, ArgMatches, Command};
use muster_common::Error;
use muster_common::base::text::quoted;
use muster_common::base::wording::flag;
use muster_common::config::job_file::{Changes, KEYS, Key, Options, Shape};
use serde_json::{Map, Value};

pub(crate) struct Flags(pub Options);

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let about = "The program and its arguments. No shell is involved unless you name one";
        let program =
            Arg::new("command").last(true).value_name("COMMAND").action(ArgAction::Append).num_args(1..);
        command.arg(program.help(about)).args(KEYS.iter().filter(|key| key.has_flag()).map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let texts =
            |name| matches.get_many::<String>(name).into_iter().flatten().cloned().collect::<Vec<_>>();
        let mut options = Options { command: texts("command"), ..Options::default() };
        for key in KEYS.iter().filter(|key| key.has_flag()) {
            let texts = if key.shape == Shape::Switch {
                vec![matches.get_flag(key.name).to_string()]
            } else {
                texts(key.name)
            };
            options
                .set_typed(key, &texts)
                .map_err(|fault| clap::Error::raw(clap::error::ErrorKind::ValueValidation, fault))?;
        }
        Ok(Self(options))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// Those of the flags that `continue` and `retry` take.
pub(crate) struct ChangeFlags(pub Changes);

fn changeable() -> impl Iterator<Item = &'static Key> {
    KEYS.iter().filter(|key| key.has_flag() && key.can_change())
}

impl clap::Args for ChangeFlags {
    fn augment_args(command: Command) -> Command {
        // What is not given stays as it was, so the defaults of a new job do not apply.
        let without_default = |key: &'static Key| {
            let about = key.about();
            let help = Some(about.split("[default:").next().unwrap_or_default().trim())
                .filter(|help| !help.is_empty());
            argument(key).help(help.unwrap_or("Use this model").to_owned())
        };
        command.args(changeable().map(without_default))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for ChangeFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |key: &Key| {
            let mut texts = (key.shape != Shape::Switch)
                .then(|| matches.get_many::<String>(key.name))
                .flatten()
                .into_iter()
                .flatten();
            Some(match key.shape {
                Shape::Switch => matches.get_flag(key.name).then_some(Value::Bool(true))?,
                _ if !matches.contains_id(key.name) => return None,
                Shape::Table => Map::from_iter(
                    texts
                        .filter_map(|text| text.split_once('='))
                        .map(|(name, value)| (name.to_owned(), value.into())),
                )
                .into(),
                Shape::List | Shape::Commands => texts.cloned().collect(),
                _ => texts.next_back()?.as_str().into(),
            })
        };
        Ok(Self(Changes(changeable().filter_map(|key| Some((key.name.to_owned(), given(key)?))).collect())))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

fn argument(key: &'static Key) -> Arg {
    // clap keeps a name for as long as the program runs.
    let long: &'static str = &flag(key.name).leak()[2..];
    let argument = Arg::new(key.name).long(long).help(key.about()).help_heading(key.heading);
    let Some(value_name) = key.value_name else { return argument.action(ArgAction::SetTrue) };
    // Each value is read once by itself, so that clap can say which flag is at fault.
    let checked = move |text: &str| {
        let text = if key.name == "env" { variable(text)? } else { text.to_owned() };
        Options::default().set_typed(key, std::slice::from_ref(&text)).map(|()| text)
    };
    let is_repeated = matches!(key.shape, Shape::List | Shape::Table | Shape::Commands);
    argument
        .short((key.name == "env").then_some('e'))
        .value_name(value_name)
        .value_parser(checked)
        .allow_negative_numbers(key.name == "priority")
        .action(if is_repeated { ArgAction::Append } else { ArgAction::Set })
}

/// A name alone passes this shell's value on.
fn variable(text: &str) -> Result<String, Error> {
    if text.contains('=') {
        return Ok(text.to_owned());
    }
    let unset = || Error::invalid(format!("{} is not set here; write NAME=VALUE", quoted(text)));
    Ok(format!("{text}={}", std::env::var(text).map_err(|_| unset())?))
}
