//! The fields that describe a job, and how they are read.

use super::source;
use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::badges;
use crate::api::console::view::icons::Icon;
use maud::{Markup, html};
use muster_common::config::job_file::{Key, Options, Shape};
use muster_common::config::settings::values;
use muster_common::fleet::posture::Isolation;

const FOR_AGENTS: [&str; 6] = ["agent", "prompt", "model", "variants", "max_cost", "fix"];

const ISOLATIONS: [(Isolation, &str); 4] = [
    (Isolation::Sandbox, "A sandbox"),
    (Isolation::Container, "A container"),
    (Isolation::Host, "The host, unconfined"),
    (Isolation::Any, "The strongest that its node has"),
];
const FURTHER: [&str; 14] = [
    "allow",
    "secrets",
    "env",
    "node",
    "labels",
    "image",
    "timeout",
    "retries",
    "cpus",
    "memory",
    "priority",
    "publish",
    "queue",
    "no_defaults",
];

/// Each field is named as its key, and is read as that key's flag is.
pub(super) fn options(form: &Form) -> Result<Options, Problem> {
    let (work, needed): (&[_], &[_]) = match form.raw("kind") {
        "agent" => (&FOR_AGENTS, &["agent", "prompt"]),
        _ => (&["command"], &["command"]),
    };
    needed.iter().try_for_each(|name| form.required(name, values::any_text).map(drop))?;
    let mut options = Options::default();
    for key in [work, &["checks", "isolation"], &FURTHER].concat().into_iter().filter_map(Key::named) {
        let texts = match key.shape {
            _ if key.name == "secrets" => form.words(key.name)?,
            Shape::Switch => form.text(key.name).iter().map(|_| true.to_string()).collect(),
            Shape::List | Shape::Table | Shape::Commands => form.lines(key.name, values::any_text)?,
            _ => form.owned(key.name).into_iter().collect(),
        };
        options.set_typed(key, &texts).map_err(|why| Problem::in_field(key.name, why))?;
    }
    Ok(options)
}

pub(in crate::api) async fn fields(session: &Session, form: &Form, verb: &str) -> Result<Markup, Problem> {
    let (mut sources, chosen) = (source::choices(session).await?, form.raw("source"));
    // A newer job may have taken its place, and the browser would then pick another repository.
    if !chosen.is_empty() && sources.iter().all(|(value, _)| value != chosen) {
        sources.insert(0, (chosen.to_owned(), "The one that you chose".to_owned()));
    }
    let agents: Vec<_> = session.hub.settings.agents.all().map(|agent| (&agent.name, &agent.name)).collect();
    let is_agent = form.raw("kind") == "agent";
    let at_fault = form.problem.as_ref().and_then(|problem| problem.field.as_deref());
    let has_further = FURTHER.iter().any(|name| form.has(name) || at_fault == Some(*name));
    Ok(html! {
        section.card.body.work {
            div.segments role="radiogroup" aria-label="What to run" {
                label { input type="radio" name="kind" value="command" checked[!is_agent]; (Icon::Terminal) "A command" }
                label { input type="radio" name="kind" value="agent" checked[is_agent]; (Icon::Spark) "An agent" }
            }
            div data-for="command" { (form.field("command", "Command").example("cargo test").hint("It is run by `sh -c`.").lines(3)) }
            div data-for="agent" {
                (form.field("prompt", "Prompt").example("Fix the flaky retry test").lines(5))
                div.trio {
                    (form.field("agent", "Agent").choice(&agents))
                    (form.field("model", "Model").example("its default").line())
                    (form.field("variants", "Variants").example("1").line())
                    (form.field("max_cost", "Cost limit, in dollars").example("none").line())
                    (form.field("fix", "Fixes after a failed check").example("0").line())
                }
            }
        }
        section.card.body.source {
            (form.field("source", "Start from").choice(&sources))
            div.pair {
                div data-for="other" { (form.field("url", "Repository's URL").example("https://git.example.com/team/app").line()) }
                div data-for="remote" { (form.field("ref", "Branch, tag or commit").example("its default branch").line()) }
            }
            (form.field("checks", "Checks").example("cargo test").hint("One command a line. They judge the result, in a tree of their own.").lines(1))
            (form.field("isolation", "Runs in").choice(&ISOLATIONS.map(|(isolation, label)| (isolation.to_string(), label))))
        }
        details.card.further open[has_further] { summary { "Network, secrets, placement and limits" } div.body { (further(form)) } }
        div.send {
            button.primary { (verb) }
            @for (isolation, _) in ISOLATIONS { span data-isolation=(isolation) { (badges::asked(isolation)) } }
        }
    })
}

fn further(form: &Form) -> Markup {
    html! {
        div.pair {
            (form.field("allow", "Hosts to allow").example("api.example.com").hint("One rule a line.").lines(2))
            (form.field("env", "Variables").example("KEY=VALUE").hint("One a line.").lines(2))
            (form.field("secrets", "Secrets").example("API_KEY").line())
            (form.field("publish", "Publish").choice(&[("", "Not by itself"), ("pr", "As a pull request"), ("branch", "As a branch")]))
        }
        div.trio {
            (form.field("node", "Node").example("any").line())
            (form.field("labels", "Node's labels").example("KEY=VALUE").lines(1))
            (form.field("image", "Image").example("the node's").line())
            (form.field("timeout", "Timeout").example("as in 2h").line())
            (form.field("cpus", "CPUs").example("as in 2").line())
            (form.field("memory", "Memory").example("as in 4GiB").line())
            (form.field("retries", "Retries").example("0").line())
            (form.field("priority", "Priority").example("0").line())
        }
        (form.field("queue", "Wait even if no enrolled node could take it (--queue)").switch())
        (form.field("no_defaults", "Leave out the repository's .muster.toml (--no-defaults)").switch())
    }
}
