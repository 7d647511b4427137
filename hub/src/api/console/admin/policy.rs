//! What jobs may ask to reach: the ceiling and the host groups.

use crate::api::console::form::Form;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::{confirmed, hidden};
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, card, chips};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::network::{Rule, Selector};
use muster_proto::v1::Words;

const LIMITS: [(&str, &str); 3] =
    [("rules", "Only what these rules cover"), ("nothing", "Nothing at all"), ("none", "Any public host")];

/// A query with `edit` puts that group in the form.
pub(in crate::api) async fn show(session: Session, typed: Form) -> Page {
    let (policy, is_admin) = (session.hub.policy.get(&session).await?, session.is(Role::Admin));
    let rules = policy.ceiling.as_ref().map(|ceiling| &ceiling.words);
    let limit = rules.map_or("none", |rules| if rules.is_empty() { "nothing" } else { "rules" });
    let ceiling = Form::of([
        ("limit", limit.to_owned()),
        ("ceiling", rules.map(|rules| rules.join("\n")).unwrap_or_default()),
    ]);
    let edited = policy.groups.iter().find(|(name, _)| *name == typed.raw("edit"));
    let group = Form::of(
        edited
            .into_iter()
            .flat_map(|(name, rules)| [("name", name.clone()), ("rules", rules.words.join("\n"))]),
    );
    let refused =
        |action: &str| Some(&typed).filter(|typed| typed.problem.is_some() && typed.raw("do") == action);
    Ok(Frame::new(&session, "/policy", "Policy").status(typed.status()).around(html! {
        (heading("Policy", "What jobs may ask to reach. A change holds for the jobs that are submitted after it.", html! {}))
        div.notices { (typed.general_problem()) }
        div.with-aside[is_admin] {
            div.stack {
                (card("Ceiling", html! {
                    p.body #ceiling {
                        @match rules.map(chips) {
                            None => "There is none: a job may ask for any public host.",
                            Some(None) => "No confined job may reach anything.",
                            Some(Some(rules)) => span { "A job may ask for what these cover: " (rules) },
                        }
                    }
                    @if is_admin { (ceiling_setter(refused("ceiling").unwrap_or(&ceiling))) }
                }))
                (card("Host groups", html! {
                    @if policy.groups.is_empty() { (view::empty(Icon::Globe, "No groups yet", "`@NAME` stands for a group's rules.", None)) }
                    ul.rows #groups { @for (name, rules) in &policy.groups { (group_row(name, rules, is_admin)) } }
                }))
            }
            @if is_admin { aside #group { (card("Set a group", group_setter(refused("group").unwrap_or(&group)))) } }
        }
    }))
}

fn group_row(name: &str, rules: &Words, is_admin: bool) -> Markup {
    html! {
        li {
            div.what { strong { "@" (name) } @if let Some(rules) = chips(&rules.words) { (rules) } }
            @if is_admin {
                a.button.small href={ "/policy?edit=" (name) "#group" } { "Edit" }
                (confirmed("Remove", "/policy", "A job that names it is refused from now on.", &[("do", "remove"), ("name", name)]))
            }
        }
    }
}

fn ceiling_setter(form: &Form) -> Markup {
    html! {
        form.body.ceiling method="post" action="/policy" {
            (hidden("do", "ceiling"))
            (form.field("limit", "A job may ask for").choice(&LIMITS))
            div data-for="rules" { (form.field("ceiling", "Rules and groups").example("*.example.com").hint("One a line.").lines(3)) }
            div.send { button.primary { "Set the ceiling" } }
        }
    }
}

fn group_setter(form: &Form) -> Markup {
    html! {
        form.body method="post" action="/policy" {
            (hidden("do", "group"))
            (form.field("name", "Name").example("packages").line())
            (form.field("rules", "Rules").example("registry.example.com").hint("One a line. They replace the group's rules.").lines(4))
            div.send { button.primary { "Set the group" } }
        }
    }
}

async fn perform(session: &Session, form: &Form) -> Result<(), Problem> {
    let policy = &session.hub.policy;
    // An empty list removes a group or shuts every job in, and nobody should do that by mistake.
    let some = |field: &'static str, words: Vec<String>| match words.is_empty() {
        true => Err(Problem::in_field(field, "give at least one rule")),
        false => Ok(words),
    };
    match (form.raw("do"), form.raw("limit")) {
        ("ceiling", "none") => policy.set_ceiling(session, None).await?,
        ("ceiling", "nothing") => policy.set_ceiling(session, Some(Words::default())).await?,
        ("ceiling", _) => {
            let words = some("ceiling", wire::strings(form.lines("ceiling", str::parse::<Selector>)?))?;
            policy.set_ceiling(session, Some(Words { words })).await?
        }
        ("remove", _) => policy.set_group(session, form.raw("name"), &[]).await?,
        _ => {
            let name = form.required("name", |name| name.trim_start_matches('@').parse::<Name>())?;
            let rules = some("rules", wire::strings(form.lines("rules", str::parse::<Rule>)?))?;
            policy.set_group(session, name.as_str(), &rules).await?
        }
    };
    Ok(())
}

pub(in crate::api) async fn act(session: Session, form: Form) -> Page {
    match perform(&session, &form).await {
        Ok(()) => Ok(Redirect::to("/policy").into_response()),
        Err(problem) if !session.is(Role::Admin) => Err(problem),
        Err(problem) => show(session, form.failed(problem)).await,
    }
}
