//! The form that describes a job. A few keys have a place of their own, and all others stand under their headings.

use super::{keys, source};
use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::badges;
use crate::api::console::view::icons::Icon;
use maud::{Markup, html};
use muster_common::config::job_file::{KEYS, Key, Options};
use muster_common::config::settings::values;
use muster_common::fleet::posture::Isolation;

const FOR_AGENTS: Option<&str> = Some("Agent");
/// What to run, and where to start. The rest of the form does not show these again.
const PLACED: [&str; 12] = [
    "prompt",
    "agent",
    "model",
    "command",
    "steps",
    "repo",
    "ref",
    "no_repo",
    "after",
    "checks",
    "publish",
    "isolation",
];
const ISOLATIONS: [(Isolation, &str); 4] = [
    (Isolation::Sandbox, "A sandbox"),
    (Isolation::Container, "A container"),
    (Isolation::Host, "The host, unconfined"),
    (Isolation::Any, "The strongest that its node has"),
];

fn kind(form: &Form) -> &str {
    form.text("kind").unwrap_or(if form.has("command") { "command" } else { "agent" })
}

/// A browser also sends the fields that the person's choices have hidden, and those do not count.
pub(super) fn options(form: &Form) -> Result<Options, Problem> {
    let kind = kind(form);
    match kind {
        "command" => form.required("command", values::any_text)?,
        "steps" => form.required("steps", values::any_text)?,
        _ => form.text("agent").ok_or_else(|| Problem::in_field("agent", "tick at least one"))?.to_owned(),
    };
    let counts = |key: &&Key| match key.name {
        "command" | "steps" => kind == key.name,
        "agent" | "prompt" => kind == "agent",
        "after" => form.raw("source") == "after",
        "repo" | "ref" | "no_repo" => false,
        _ => key.heading != FOR_AGENTS || kind != "command",
    };
    keys::read(form, KEYS.iter().filter(counts))
}

pub(in crate::api) async fn fields(session: &Session, form: &Form, verb: &str) -> Result<Markup, Problem> {
    let (mut sources, chosen) = (source::choices(session).await?, form.raw("source"));
    // A newer job may have taken its place, and the browser would then pick another repository.
    if !chosen.is_empty() && sources.iter().all(|(value, _)| value != chosen) {
        sources.insert(0, (chosen.to_owned(), "The one that you chose".to_owned()));
    }
    let nodes = session.hub.nodes.list(session).await?;
    let mut agents: Vec<_> = session.hub.settings.agents.all().map(|agent| agent.name.as_str()).collect();
    // The first is ticked, so it is one that a node has.
    agents.sort_by_cached_key(|agent| !nodes.iter().any(|node| node.agents.iter().any(|name| name == agent)));
    Ok(layout(form, &sources, &agents, verb))
}

fn layout(form: &Form, sources: &[(String, String)], agents: &[&str], verb: &str) -> Markup {
    let declared = |name: &str| html! { @if let Some(key) = Key::named(name) { (keys::field(form, key)) } };
    let kinds = [
        ("agent", Icon::Spark, "An agent"),
        ("command", Icon::Terminal, "A command"),
        ("steps", Icon::List, "Steps"),
    ];
    html! {
        section.card.body.work {
            div.segments role="radiogroup" aria-label="What to run" {
                @for (value, icon, label) in kinds {
                    label { input type="radio" name="kind" value=(value) checked[kind(form) == value]; (icon) (label) }
                }
            }
            div data-for="agent" {
                (form.field("prompt", "Prompt").example("Fix the flaky retry test").lines(5))
                (form.field("agent", "Agent").hint("Each one that is ticked gets a job.").several(agents, agents.first().copied()))
            }
            div data-for="command" { (form.field("command", "Command").example("cargo test").hint("It is run by `sh -c`.").lines(3)) }
            div data-for="steps" { (declared("steps")) }
            div.for-agents { (declared("model")) }
        }
        section.card.body.source {
            (form.field("source", "Start from").choice(sources))
            div.pair {
                div data-for="other" { (form.field("url", "Repository's URL").example("https://git.example.com/team/app").line()) }
                div data-for="remote" { (form.field("ref", "Branch, tag or commit").example("its default branch").line()) }
            }
            div data-for="after" { (declared("after")) }
            (declared("checks"))
            div.pair {
                (declared("publish"))
                (form.field("isolation", "Runs in").choice(&ISOLATIONS.map(|(isolation, label)| (isolation.to_string(), label))))
            }
        }
        @for group in KEYS.chunk_by(|one, other| one.heading == other.heading) { (further(form, group)) }
        div.send {
            button.primary { (verb) }
            @for (isolation, _) in ISOLATIONS { span data-isolation=(isolation) { (badges::asked(isolation)) } }
        }
    }
}

fn further(form: &Form, group: &[Key]) -> Markup {
    let keys: Vec<_> = group.iter().filter(|key| !PLACED.contains(&key.name)).collect();
    let at_fault = form.problem.as_ref().and_then(|problem| problem.field.as_deref());
    html! {
        details.card.further.for-agents[group[0].heading == FOR_AGENTS]
            open[keys.iter().any(|key| form.has(key.name) || at_fault == Some(key.name))] {
            summary { (group[0].heading.unwrap_or("Job")) " " span.faint { (Vec::from_iter(keys.iter().map(|key| key.name)).join(", ")) } }
            div.body { div.pair { @for key in keys { (keys::field(form, key)) } } }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_has_one_field_and_the_form_starts_with_an_agent() {
        let page = layout(&Form::default(), &[], &["claude"], "Run").0;
        for key in KEYS {
            // The choice of a source stands for two keys.
            let name = if ["repo", "no_repo"].contains(&key.name) { "source" } else { key.name };
            let fields = page.matches(&format!(" name=\"{name}\"")).count();
            assert!(fields == 1 || page.contains(&format!("muster run --{name}<")), "{name} has {fields}");
        }
        assert!(page.contains("value=\"agent\" checked") && page.contains("value=\"claude\" checked"));
    }

    #[test]
    fn a_form_asks_for_the_same_jobs_as_a_file() {
        let steps = "[[steps]]\nagent = 'codex'\nprompt = 'Go'\n[[steps]]\ncheck = 'a'\n";
        let services = "[services.db]\ncommand = 'db'\n";
        let hidden = [("prompt", "Go"), ("agent", "codex"), ("max_cost", "2"), ("after", "abc")];
        for (fields, file) in [
            (
                vec![("agent", "claude"), ("model", "codex=x\nclaude=y"), ("env", "A=1\n\nB=2 3"), ("no_defaults", "on")],
                "agent = ['claude', 'codex']\nprompt = 'Go'\nmodel = { codex = 'x', claude = 'y' }\nmax_cost = 2\n\
                 env = { A = '1', B = '2 3' }\nno_defaults = true"
                    .to_owned(),
            ),
            (vec![("kind", "command"), ("command", "a\nb"), ("steps", "?")], "command = \"a\\nb\"".to_owned()),
            (
                vec![("kind", "steps"), ("steps", steps), ("services", services), ("checks", "b")],
                format!("max_cost = 2\n{steps}[[steps]]\ncheck = 'b'\n{services}"),
            ),
        ] {
            let specs = |options: Options| {
                assert_eq!(options.after, None);
                Vec::from_iter(options.specs().unwrap().into_iter().map(|mut spec| (spec.group.take().is_some(), spec)))
            };
            let typed = options(&Form::of(fields.into_iter().chain(hidden))).unwrap();
            assert_eq!(specs(typed), specs(Options::read("job.toml", file.as_bytes()).unwrap()));
        }
    }

    #[test]
    fn a_mistake_is_shown_at_its_field() {
        for (name, text, why) in [
            ("services", "isolation = 'host'", "has a field of its own"),
            ("services", "[services.db]\nimag = 'x'", "services:2"),
            ("model", "codex=x\ny", "KEY=VALUE"),
            ("stall", "soon", "not a duration"),
        ] {
            let problem = options(&Form::of([("agent", "codex"), (name, text)])).unwrap_err();
            assert!(problem.field.as_deref() == Some(name) && problem.message.contains(why), "{problem:?}");
        }
    }
}
