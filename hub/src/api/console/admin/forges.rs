//! The forges that the hub publishes to. A token goes in and never comes out.

use crate::api::console::form::Form;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::confirmed;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, badges, card, notice};
use crate::repos::forge::ForgeUrl;
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::job::grant::clean_value;
use muster_common::job::publish::ForgeKind;
use muster_proto::v1::{AddForgeRequest, Forge};
use strum::VariantNames;

pub(in crate::api) async fn list(session: Session) -> Page {
    page(&session, &Form::default(), &[]).await
}

async fn page(session: &Session, form: &Form, warnings: &[String]) -> Page {
    let forges = session.hub.forges.list(session).await?;
    Ok(Frame::new(session, "/forges", "Forges").status(form.status()).around(html! {
        (heading("Forges", "The hub publishes with these tokens, for the repositories that an admin has added.", html! {}))
        div.notices {
            (form.general_problem())
            @for warning in warnings { (notice("warn", Icon::Alert, html! { strong { "The token is stored. " } (view::sentence(warning)) })) }
        }
        div.with-aside {
            section.card {
                @if forges.is_empty() { (view::empty(Icon::Branch, "No forges yet", "A result needs one to become a pull request.", None)) }
                ul.rows { @for forge in &forges { (row(forge)) } }
            }
            aside { (card("Add a forge, or replace its token", adder(form))) }
        }
    }))
}

fn row(forge: &Forge) -> Markup {
    html! {
        li {
            div.what {
                div.named { strong { (view::text(&forge.url)) } (badges::pill("idle", &forge.kind)) }
                div.meta {
                    span { "as " (view::text(&forge.account)) }
                    span { "added by " (forge.added_by) ", " (view::when_ms(Some(forge.added_at))) }
                }
            }
            (confirmed("Remove", "/forges", "Its token is gone for good. Branches and pull requests stay.", &[("do", "remove"), ("url", &forge.url)]))
        }
    }
}

fn adder(form: &Form) -> Markup {
    let scopes = "GitHub's needs the scope `repo`, GitLab's `api`, and Gitea's and Forgejo's `write:repository`, \
        `write:issue` and `read:user`.";
    let hint = if form.problem.is_some() { "Paste it again: no page ever holds a token." } else { scopes };
    html! {
        form.body method="post" action="/forges" {
            (form.field("url", "URL").example("https://git.example.com").line())
            (form.field("kind", "Kind").choice(&Vec::from_iter(ForgeKind::VARIANTS.iter().map(|kind| (kind, kind)))))
            (form.field("token", "Token").hint(hint).secret())
            div.send { button.primary { "Check and store the token" } }
        }
    }
}

/// Returns the forge's warnings.
async fn perform(session: &Session, form: &Form) -> Result<Vec<String>, Problem> {
    if form.raw("do") == "remove" {
        session.hub.forges.remove(session, form.raw("url")).await?;
        return Ok(Vec::new());
    }
    let request = AddForgeRequest {
        url: form.required("url", str::parse::<ForgeUrl>)?.to_string(),
        kind: form.raw("kind").to_owned(),
        token: form.required("token", |token| clean_value("TOKEN", token))?,
        ..Default::default()
    };
    Ok(session.hub.forges.add(session, request).await?.warnings)
}

pub(in crate::api) async fn act(session: Session, form: Form) -> Page {
    match perform(&session, &form).await {
        Ok(warnings) if warnings.is_empty() => Ok(Redirect::to("/forges").into_response()),
        Ok(warnings) => page(&session, &Form::default(), &warnings).await,
        Err(problem) => page(&session, &form.failed(problem), &[]).await,
    }
}
