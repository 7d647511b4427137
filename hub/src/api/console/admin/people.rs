//! People, their teams, and the tokens that invite them and nodes or let programs in.

use crate::api::console::form::Form;
use crate::api::console::nodes::token_commands;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::{confirmed, hidden};
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, badges, card};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::agent::usage::Money;
use muster_common::base::ids::Name;
use muster_common::base::text::count;
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_proto::v1::{self as proto, CreateTokenResponse, Token, User};

const ROLES: [(&str, &str); 3] = [
    ("viewer", "Viewer: reads"),
    ("submitter", "Submitter: runs jobs too"),
    ("admin", "Admin: does everything"),
];

pub(in crate::api) async fn list(session: Session) -> Page {
    page(&session, &Form::default(), None).await
}

async fn page(session: &Session, form: &Form, created: Option<CreateTokenResponse>) -> Page {
    let people = session.hub.membership.list_users(session).await?;
    let teams = session.hub.teams.list(session).await?;
    let named = teams.iter().map(|team| (team.name.as_str(), team.name.as_str()));
    let choices = Vec::from_iter([("", "None")].into_iter().chain(named));
    let tokens = session.hub.membership.list_tokens(session).await?;
    let api_tokens = session.hub.access.list_api_tokens(session).await?;
    Ok(Frame::new(session, "/people", "People").status(form.status()).around(html! {
        (heading("People", "The console has the same roles as the command line.", html! {}))
        div.notices { (form.general_problem()) @if let Some(created) = &created { (token_commands(created)) } }
        div.with-aside {
            div.stack {
                section.card { ul.rows #people { @for person in &people { (person_row(session, person)) } } }
                @if !teams.is_empty() { (card("Teams", html! { ul.rows #teams { @for team in &teams { (team_row(team)) } } })) }
                (card("Tokens that can still be used", html! {
                    @if tokens.is_empty() { p.body.muted { "There are none." } }
                    ul.rows #tokens { @for token in &tokens { (token_row(token)) } }
                }))
                (card("API tokens", html! {
                    @if api_tokens.is_empty() { (view::empty(Icon::Key, "There are none", "A program needs one for the JSON API.", Some("muster api-token create NAME"))) }
                    ul.rows #api-tokens { @for token in &api_tokens { (api_token_row(token)) } }
                }))
            }
            aside {
                (card("Invite somebody", html! {
                    form.body method="post" action="/people" {
                        (hidden("do", "invite"))
                        (form.field("name", "Name").example("their user name").line())
                        (form.field("role", "Role").choice(&ROLES))
                        @if !teams.is_empty() { (form.field("team", "Team").choice(&choices)) }
                        (form.field("ttl", "The token lasts").example("1h").line())
                        (form.field("all_repositories", "They read the jobs of every repository").switch())
                        div.send { button.primary { "Make a token" } }
                    }
                }))
            }
        }
    }))
}

fn person_row(session: &Session, person: &User) -> Markup {
    let is_self = person.name == session.name.as_str();
    let consequence = format!(
        "{} Their sessions, tokens and schedules end, and their jobs are cancelled.",
        if is_self { "This is you.".to_owned() } else { format!("This cuts {} off at once.", person.name) }
    );
    html! {
        li {
            div.what {
                div.named {
                    strong { (person.name) }
                    @if person.revoked { (badges::pill("bad", "revoked")) } @else { (badges::pill("idle", &person.role)) }
                    @if person.has_lapsed { (badges::pill("warn", "sign-in lapsed")) }
                    @if is_self { span.muted { "you" } }
                }
                div.meta {
                    span { "joined " (view::when_ms(Some(person.created_at))) }
                    @if person.lapses_at.is_some() { span { "signs in through the provider" } }
                    @if let Some(teams) = view::chips(&person.teams) { span { (Icon::People) (teams) } }
                }
            }
            @if !person.revoked { (confirmed("Revoke", "/people", &consequence, &[("do", "revoke-person"), ("who", &person.name)])) }
        }
    }
}

fn team_row(team: &proto::Team) -> Markup {
    let roles = [
        ("admin", &team.admin_groups),
        ("submitter", &team.submitter_groups),
        ("viewer", &team.viewer_groups),
    ];
    let with_role = |role: &str| {
        Vec::from_iter(
            team.members.iter().filter(|member| member.role == role).map(|member| member.name.as_str()),
        )
    };
    html! {
        li {
            div.what {
                div.named { strong { (team.name) } (badges::pill("idle", &format!("share {}", team.share))) }
                div.meta {
                    span { (Money(team.spent_today)) @if let Some(budget) = team.daily_budget { " of " (Money(budget)) } " today" }
                    @if let Some(nodes) = view::chips(&team.nodes) { span { (Icon::Node) (nodes) } }
                }
                @for (role, groups) in roles {
                    @let people = with_role(role);
                    @if !people.is_empty() || !groups.is_empty() {
                        div.meta {
                            span.remark { (role) "s: " @if people.is_empty() { "none yet" } (people.join(", ")) }
                            @if let Some(groups) = view::chips(groups) { span { "by group " (groups) } }
                        }
                    }
                }
            }
        }
    }
}

fn token_row(token: &Token) -> Markup {
    html! {
        li {
            div.what {
                div.named { code { (token.id) } (badges::pill("idle", &token.role)) }
                div.meta {
                    @if let Some(name) = &token.name { span { "for " (name) } }
                    @if let Some(team) = &token.team { span { "joins " (team) } }
                    @if let Some(posture) = &token.posture { span { "demands " (posture) } }
                    span { (count(token.uses_left as usize, "use")) " left" }
                    span { "expires " (view::when_ms(Some(token.expires_at))) }
                    span { "made by " (token.created_by) }
                }
            }
            (confirmed("Revoke", "/people", "Whoever has used it stays enrolled.", &[("do", "revoke-token"), ("id", &token.id)]))
        }
    }
}

fn api_token_row(token: &proto::ApiToken) -> Markup {
    let fields = [("do", "revoke-api-token"), ("id", token.id.as_str())];
    html! {
        li {
            div.what {
                div.named { strong { (view::text(&token.name)) } (badges::pill("idle", &token.role)) }
                div.meta {
                    span.id { (token.id) }
                    span { "acts as " (token.owner) }
                    span { "expires " (view::when_ms(Some(token.expires_at))) }
                }
            }
            (confirmed("Revoke", "/people", "Whatever uses it is refused from now on.", &fields))
        }
    }
}

async fn perform(session: &Session, form: &Form) -> Result<Option<CreateTokenResponse>, Problem> {
    let (hub, given) = (&session.hub, |name| form.raw(name).to_owned());
    match form.raw("do") {
        "revoke-person" => hub.membership.revoke_user(session, form.raw("who")).await?,
        "revoke-token" => hub.membership.revoke_token(session, form.raw("id")).await?,
        "revoke-api-token" => drop(hub.access.revoke_api_token(session, form.raw("id")).await?),
        _ => {
            let request = proto::CreateTokenRequest {
                role: given("role"),
                name: form.optional("name", str::parse::<Name>)?.map(String::from),
                ttl_ms: form
                    .optional("ttl", values::duration)?
                    .map_or(3_600_000, |ttl| ttl.as_millis() as u64),
                uses: 1,
                posture: None,
                team: form.owned("team"),
                all_repositories: form.has("all_repositories"),
            };
            return Ok(Some(hub.membership.create_token(session, request).await?));
        }
    }
    Ok(None)
}

pub(in crate::api) async fn act(session: Session, form: Form) -> Page {
    match perform(&session, &form).await {
        Ok(None) => Ok(Redirect::to("/people").into_response()),
        Ok(created) => page(&session, &Form::default(), created).await,
        Err(problem) if !session.is(Role::Admin) => Err(problem),
        Err(problem) => page(&session, &form.failed(problem), None).await,
    }
}
