//! "Add a node": makes a token, and gives the command to paste.

use crate::api::console::form::Form;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, card, notice, sentence};
use maud::{Markup, html};
use muster_common::base::ids::Name;
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_common::fleet::token::Token;
use muster_proto::v1::{CreateTokenRequest, CreateTokenResponse};

const POSTURES: [(&str, &str); 5] = [
    ("", "Whatever it can show"),
    ("linux_docker_landlock", "Containers (linux_docker_landlock)"),
    ("linux_landlock", "The host sandbox (linux_landlock)"),
    ("linux_host", "Linux with no sandbox (linux_host)"),
    ("macos_host", "macOS, with no sandbox (macos_host)"),
];

fn page(session: &Session, form: &Form, content: Markup) -> Page {
    Ok(Frame::new(session, "/nodes", "Add a node").status(form.status()).around(html! {
        (heading("Add a node", "The machine dials the hub, so it needs no open port.", html! {}))
        div.stack.narrow { (form.general_problem()) (content) }
    }))
}

pub(in crate::api) async fn show(session: Session, form: Form) -> Page {
    session.require(Role::Admin)?;
    page(
        &session,
        &form,
        html! {
            form.card.body method="post" action="/add-node" {
                div.pair {
                    (form.field("name", "Name").example("its host name").line())
                    (form.field("posture", "It must have").hint("With any other it is quarantined.").choice(&POSTURES))
                    (form.field("uses", "Machines").example("1").line())
                    (form.field("ttl", "The token lasts").example("1h").line())
                }
                div.send { button.primary { "Make the command" } }
            }
        },
    )
}

async fn create(session: &Session, form: &Form) -> Result<CreateTokenResponse, Problem> {
    let request = CreateTokenRequest {
        role: Role::Node.to_string(),
        name: form.optional("name", str::parse::<Name>)?.map(String::from),
        ttl_ms: form.optional("ttl", values::duration)?.map_or(3_600_000, |ttl| ttl.as_millis() as u64),
        uses: form.optional("uses", |text| values::whole_number(text, 1..=1_000_000))?.unwrap_or(1),
        posture: form.owned("posture"),
        all_repositories: false,
        team: None,
    };
    Ok(session.hub.membership.create_token(session, request).await?)
}

pub(in crate::api) async fn invite(session: Session, form: Form) -> Page {
    match create(&session, &form).await {
        Ok(created) => page(
            &session,
            &form,
            html! { (token_commands(&created)) p { a href="/nodes" { "Watch it arrive →" } } },
        ),
        Err(problem) => show(session, form.failed(problem)).await,
    }
}

/// The only time that a token is shown.
pub(in crate::api) fn token_commands(CreateTokenResponse { token, text }: &CreateTokenResponse) -> Markup {
    let (title, line) = match token.as_ref().is_some_and(|token| token.role == "node") {
        true => ("Paste this on the new machine", format!("muster node join {text} && muster node serve")),
        false => ("Send them this command", format!("muster login {text}")),
    };
    html! {
        @if text.parse::<Token>().is_ok_and(|token| token.is_only_local()) {
            (notice("warn", Icon::Alert, sentence(
                "Only its own machine can reach this hub. For others, run `muster up --listen 0.0.0.0:7411` there, and make a new token."
            )))
        }
        (card(title, html! {
            div.body #token {
                (view::command(&line))
                p.hint { "It is shown only now, and expires " (view::when_ms(token.as_ref().map(|token| token.expires_at))) "." }
            }
        }))
    }
}
