//! The fields that describe a job, and how they are read.

use super::source;
use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::badges;
use crate::api::console::view::icons::Icon;
use maud::{Markup, html};
use muster_common::base::wire::{self, Invalid};
use muster_common::config::job_file::{MAX_VARIANTS, Model, Options};
use muster_common::config::settings::values;
use muster_common::fleet::posture::Isolation;
use muster_common::job::spec::{MAX_FIXES, MAX_RETRIES};
use muster_common::job::spec::{Step, StepKind};

/// Words in the hub's refusals, and the field that each is about.
pub(in crate::api) const CLUES: &[(&str, &str)] = &[
    ("--isolation", "isolation"),
    ("--timeout", "timeout"),
    ("--memory", "memory"),
    ("--fix", "fix"),
    ("--no-repo", "source"),
    ("no node is named", "node"),
    ("is no label", "labels"),
    ("environment variable", "env"),
    ("ceiling", "allow"),
    ("host group", "allow"),
    ("the rule `", "allow"),
    ("no secret", "secrets"),
    ("the hub publishes only", "publish"),
];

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

pub(in crate::api) fn options(form: &Form) -> Result<Options, Problem> {
    let shell = |kind| move |line: &str| Ok::<_, Invalid>(Step::shell(kind, line.to_owned()));
    let whole = |name, range: std::ops::RangeInclusive<u32>| {
        form.optional(name, |text| values::whole_number(text, range.clone()))
    };
    let work = match form.raw("kind") {
        "agent" => Options {
            agent: vec![form.required("agent", values::any_text)?],
            prompt: Some(form.required("prompt", values::any_text)?),
            model: form.optional("model", values::model)?.map(Model::ForAll),
            variants: whole("variants", 1..=MAX_VARIANTS)?,
            max_cost: form.optional("max_cost", values::cost)?,
            fix: whole("fix", 0..=MAX_FIXES)?,
            ..Options::default()
        },
        _ => Options {
            command: form.required("command", shell(StepKind::Command))?.command,
            ..Options::default()
        },
    };
    Ok(Options {
        checks: form.lines("checks", shell(StepKind::Check))?,
        isolation: form.optional("isolation", |text| wire::word(text, "isolation"))?,
        allow: form.lines("allow", str::parse)?,
        secrets: form.words("secrets")?,
        env: form.lines("env", values::key_value)?.into_iter().collect(),
        node: form.optional("node", str::parse)?,
        labels: form.lines("labels", values::key_value)?.into_iter().collect(),
        image: form.optional("image", values::job_image)?,
        timeout: form.optional("timeout", values::duration)?,
        retries: whole("retries", 0..=MAX_RETRIES)?,
        cpus: form.optional("cpus", values::millicpus)?,
        memory: form.optional("memory", values::size)?,
        priority: form
            .optional("priority", |text| text.parse().map_err(|_| "give a whole number, as in 10 or -5"))?,
        publish: form.optional("publish", |text| wire::word(text, "way to publish"))?,
        queue: form.has("queue"),
        no_defaults: form.has("no_defaults"),
        ..work
    })
}

pub(in crate::api) async fn fields(session: &Session, form: &Form, verb: &str) -> Result<Markup, Problem> {
    let (mut sources, chosen) = (source::choices(session).await?, form.raw("source"));
    // A newer job may have taken its place, and the browser would then pick another repository.
    if !chosen.is_empty() && sources.iter().all(|(value, _)| value != chosen) {
        sources.insert(0, (chosen.to_owned(), "The one that you chose".to_owned()));
    }
    let agents: Vec<_> = session.hub.settings.agents.all().map(|agent| (&agent.name, &agent.name)).collect();
    let is_agent = form.raw("kind") == "agent";
    let at_fault = form.problem.as_ref().and_then(|problem| problem.field);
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
