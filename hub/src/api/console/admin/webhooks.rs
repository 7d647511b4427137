//! Webhooks: where events are sent, and how that goes.

use crate::access::{Action, Resource};
use crate::api::console::form::Form;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::{confirmed, hidden};
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, badges, card, chips, notice, number};
use maud::{Markup, html};
use muster_common::base::ids::Name;
use muster_common::base::text::shorten;
use muster_common::config::settings::values;
use muster_common::json::events::{Topic, WebhookFormat};
use muster_proto::v1::{AddWebhookRequest, Digest, Webhook, WebhookRequest};
use strum::VariantNames;

pub(in crate::api) async fn list(session: Session) -> Page {
    page(&session, &Form::default(), None).await
}

/// `done` says what has just been done.
async fn page(session: &Session, form: &Form, done: Option<Markup>) -> Page {
    let webhooks = session.hub.webhooks.list(session).await?;
    Ok(Frame::new(session, "/webhooks", "Webhooks").status(form.status()).around(html! {
        (heading("Webhooks", "The hub sends its events to these.", html! {}))
        div.notices { (form.general_problem()) @if let Some(done) = done { (notice("good", Icon::Check, done)) } }
        div.with-aside {
            section.card {
                @if webhooks.is_empty() { (view::empty(Icon::Send, "No webhooks yet", "One can tell a chat or a program when a job ends.", None)) }
                ul.rows.webhooks { @for webhook in &webhooks { (row(webhook)) } }
            }
            aside { (card("Add a webhook", adder(session, form))) }
        }
    }))
}

fn row(webhook: &Webhook) -> Markup {
    html! {
        li {
            div.what {
                div.named {
                    strong { (webhook.name) } (badges::pill("idle", &webhook.format))
                    @if webhook.last_error.is_some() { (badges::pill("bad", "failing")) }
                }
                div.meta {
                    span { (view::text(&webhook.origin)) }
                    span { (number(webhook.delivered)) " delivered" @if webhook.dropped > 0 { ", " (number(webhook.dropped)) " dropped" } }
                    @if let Some(digest) = &webhook.digest { span { "digest at " (view::code(&digest.cron)) " " (view::text(&digest.time_zone)) } }
                    @if webhook.retry_at.is_some() { span { "next try " (view::when_ms(webhook.retry_at)) } }
                    (chips(webhook.topics.iter().chain(&webhook.states)).unwrap_or_else(|| html! { span { "every event" } }))
                }
                @if let Some(error) = &webhook.last_error { p.fault { (view::sentence(&shorten(error, 600))) } }
            }
            form method="post" action="/webhooks" { (hidden("do", "test")) (hidden("webhook", &webhook.name)) button.small { "Test" } }
            (confirmed("Remove", "/webhooks", "It gets no more events.", &[("do", "remove"), ("webhook", &webhook.name)]))
        }
    }
}

fn adder(session: &Session, form: &Form) -> Markup {
    html! {
        form.body method="post" action="/webhooks" {
            (form.field("name", "Name").example("team-chat").line())
            (form.field("url", "URL").example("https://hooks.example.com/…").hint("Only its host is shown again.").line())
            (form.field("format", "Format").choice(&Vec::from_iter(WebhookFormat::VARIANTS.iter().map(|format| (format, format)))))
            (form.field("topics", "Topics").hint("None means all.").several(Topic::VARIANTS, None))
            (form.field("states", "States").example("failed, timed_out")
                .hint("None means all. With no topic either, `slack` gets what needs a person, and jobs that end.").line())
            (form.field("digest", "Digest").example("0 8 * * MON-FRI").hint("For `slack`: one message at these times, as in cron.").line())
            (form.field("time_zone", "Its time zone").example("UTC").line())
            @if session.may(Action::AddWebhook, Resource::Hub) { (form.field("personal", "Only for my own jobs").switch()) }
            @else { p.hint { "It gets the events of your own jobs, triggers and campaigns." } }
            div.send { button.primary { "Add the webhook" } }
        }
    }
}

/// Returns what was done.
async fn perform(session: &Session, form: &Form) -> Result<Markup, Problem> {
    let (webhooks, named) = (&session.hub.webhooks, WebhookRequest { name: form.raw("webhook").to_owned() });
    Ok(match form.raw("do") {
        "remove" => html! { (webhooks.remove(session, named).await?.name) " is removed." },
        "test" => html! { (webhooks.test(session, named).await?.name) " has taken a test message." },
        _ => {
            let request = AddWebhookRequest {
                name: form.required("name", str::parse::<Name>)?.into(),
                url: form.required("url", values::any_text)?,
                format: form.raw("format").to_owned(),
                topics: form.all("topics").map(str::to_owned).collect(),
                states: form.words("states")?,
                personal: form.has("personal") || !session.may(Action::AddWebhook, Resource::Hub),
                digest: form.owned("digest").map(|cron| Digest {
                    cron,
                    time_zone: form.owned("time_zone").unwrap_or("UTC".to_owned()),
                }),
                team: None,
            };
            let secret = webhooks.add(session, request).await?.secret;
            html! { strong { "The webhook is added. " } "This key checks its signatures, and is not shown again: " code #secret { (secret) } }
        }
    })
}

pub(in crate::api) async fn act(session: Session, form: Form) -> Page {
    match perform(&session, &form).await {
        Ok(done) => page(&session, &Form::default(), Some(done)).await,
        Err(problem) => page(&session, &form.failed(problem), None).await,
    }
}
