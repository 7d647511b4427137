//! A node's host beside its sandbox, as `muster doctor` shows them.

use crate::api::console::problem::Page;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::Frame;
use crate::api::console::view::{self, badges, card, notice, rows, sentence, visible};
use maud::html;
use muster_common::job::step::Place;

pub(super) async fn show(session: &Session, name: &str) -> Page {
    let diagnosis = session.hub.nodes.diagnose(session, name).await?;
    let node = session.hub.nodes.get(session, name).await?;
    let (has_sandbox, differences) = (diagnosis.sandbox.is_some(), diagnosis.differences());
    let cell = |value: &Option<String>| html! { td { @if let Some(value) = value { pre { (visible(value)) } } @else { (view::dash()) } } };
    Ok(Frame::new(session, "/nodes", &format!("{name}: host beside sandbox")).around(html! {
        header.heading {
            div {
                p.crumbs { a href="/nodes" { "Nodes" } " / " (rows::node_link(&node.name)) " /" }
                h1 { "Host beside sandbox" }
                p.muted { (sentence(diagnosis.sandbox.as_deref().unwrap_or("It has no sandbox to show."))) }
            }
        }
        div.stack {
            @for problem in &diagnosis.problems { (notice("bad", Icon::Alert, sentence(problem))) }
            @if !differences.is_empty() {
                (card("Differences", html! {
                    ul.rows {
                        @for (step, names) in &differences {
                            li { div.what { @if let Some(names) = view::chips(names) { (names) } p { (sentence(step)) } } }
                        }
                    }
                }))
            }
            section.card.scrolls {
                table.doctor {
                    thead { tr { td {} th { (badges::place(Place::Unconfined)) } @if has_sandbox { th { (badges::node_place(&node)) } } } }
                    @for row in &diagnosis.rows {
                        tr.differs[row.next_step.is_some()] {
                            th scope="row" { (view::text(&row.name)) " " span.faint { (row.topic) } }
                            (cell(&row.host))
                            @if has_sandbox { (cell(&row.sandbox)) }
                        }
                    }
                }
            }
        }
    }))
}
