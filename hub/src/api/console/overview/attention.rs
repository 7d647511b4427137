//! What needs a person: quarantined nodes, denied hosts, held and unreviewed results, failed jobs.

use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, rows};
use crate::api::console::{job, jobs};
use crate::fleet::JobRecord;
use crate::fleet::rows::summaries::Ended;
use jiff::{SignedDuration, Timestamp};
use maud::{Markup, html};
use muster_common::base::text::shorten;
use muster_common::job::{Job, summary};
use muster_proto::v1::Node;

const SHOWN: usize = 4;
/// A count stops here.
const COUNTED: usize = 20;
/// Of the jobs that have been denied something, which may have been allowed since.
const MAX_LOOKED_AT: usize = 200;
const FAILURES_MATTER_FOR: SignedDuration = SignedDuration::from_hours(24);
const RESULTS_MATTER_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);

struct Group {
    id: &'static str,
    title: &'static str,
    look: (&'static str, Icon),
    all: String,
    items: Vec<Markup>,
}

pub(super) struct Attention(Vec<Group>);

fn item(link: &str, title: Markup, detail: Markup, end: Markup) -> Markup {
    html! { li { div.what { a.title href=(link) data-row { (title) } div.meta { (detail) } } (end) } }
}

fn job_item(job: &Job, tab: &str, detail: Markup) -> Markup {
    let title = html! { span.mono[!rows::has_agent(job)] { (rows::title(job)) } };
    let detail = html! { (view::repository::labels(job)) (badges::job_place(job)) (detail) };
    item(
        &format!("{}{tab}", rows::address(job)),
        title,
        detail,
        view::when(job.finished_at.unwrap_or(job.submitted_at)),
    )
}

fn remark(text: &str) -> Markup {
    html! { span.remark { (view::sentence(&shorten(text.lines().next().unwrap_or_default(), 160))) } }
}

async fn denied(session: &Session) -> Result<Vec<Markup>, Problem> {
    let mut items = Vec::new();
    for JobRecord { job, .. } in session.jobs()?.jobs_with_denials(MAX_LOOKED_AT).await? {
        if items.len() > COUNTED {
            break;
        }
        let Ok(egress) = session.hub.jobs.egress(session, job.id.as_str()).await else {
            continue;
        };
        if let [first, others @ ..] = &job::open_denials(&egress)[..] {
            let more = html! { @if !others.is_empty() { " and " (others.len()) " more" } };
            items.push(job_item(
                &job,
                "/network",
                html! { span.remark { (view::code(&first.target)) (more) } },
            ));
        }
    }
    Ok(items)
}

fn quarantined(nodes: &[Node]) -> Vec<Markup> {
    let quarantined = nodes.iter().filter(|node| node.state == "quarantined").take(COUNTED + 1).map(|node| {
        item(
            &format!("/nodes/{}", node.name),
            html! { (node.name) },
            remark(node.reason()),
            view::when_ms(node.attested_at),
        )
    });
    quarantined.collect()
}

pub(super) async fn section(session: &Session, nodes: &[Node], now: Timestamp) -> Result<Attention, Problem> {
    let store = &session.jobs()?;
    let awaiting_approval = store.jobs_awaiting_approval(COUNTED + 1).await?;
    let failed = store.jobs_ended_since(Ended::Badly, now - FAILURES_MATTER_FOR, COUNTED + 1).await?;
    let mut results =
        store.jobs_ended_since(Ended::Unreviewed, now - RESULTS_MATTER_FOR, COUNTED + 1).await?;
    results.retain(|result| {
        awaiting_approval.iter().all(|awaiting_approval| awaiting_approval.job.id != result.job.id)
    });
    let denied = denied(session).await?;

    let items = |records: &[JobRecord], tab: &str, detail: &dyn Fn(&Job) -> Option<String>| -> Vec<_> {
        let item =
            |JobRecord { job, .. }: &JobRecord| job_item(job, tab, remark(&detail(job).unwrap_or_default()));
        records.iter().map(item).collect()
    };
    let group = |id, title, look, all: &str, items| Group { id, title, look, all: all.to_owned(), items };
    let why_failed = |job: &Job| rows::reason(job).or(job.exit_code.map(|code| format!("exit {code}")));
    let how_it_fared = |job: &Job| {
        let parts = [
            summary::checks(job).map(|checks| format!("checks: {checks}")),
            job.cost.and(summary::cost(job)),
        ];
        Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" · "))
    };
    let groups = [
        group(
            "quarantined",
            "Quarantined nodes",
            ("bad", Icon::Node),
            "/nodes?q=quarantined",
            quarantined(nodes),
        ),
        group("denied", "Denied hosts", ("warn", Icon::Globe), "/jobs?state=running,paused", denied),
        group(
            "held",
            "Waiting for approval",
            ("warn", Icon::Branch),
            "/jobs?review=held",
            items(&awaiting_approval, "/changes", &|job| job.publication.as_ref()?.holds.first().cloned()),
        ),
        group(
            "failed",
            "Failed in the last day",
            ("bad", Icon::Cross),
            &format!("/jobs?state={}", jobs::FAILED),
            items(&failed, "", &why_failed),
        ),
        group(
            "results",
            "Results to review",
            ("info", Icon::Branch),
            "/jobs?review=1",
            items(&results, "/changes", &how_it_fared),
        ),
    ];
    Ok(Attention(groups.into_iter().filter(|group| !group.items.is_empty()).collect()))
}

impl Attention {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn render(&self) -> Markup {
        if self.is_empty() {
            let calm = html! { strong { "Nothing needs your attention. " } "No node is quarantined, and no job has failed lately or waits for you." };
            return view::notice("good", Icon::Check, calm);
        }
        html! {
            div.attention {
                @for Group { id, title, look: (tone, icon), all, items } in &self.0 {
                    section.card id=(id) {
                        header {
                            h2 {
                                span class={ "mark " (tone) } { (icon) } (title)
                                span.tally { (items.len().min(COUNTED)) @if items.len() > COUNTED { "+" } }
                            }
                            @if items.len() > SHOWN { a href=(all) { "See all" } }
                        }
                        ul.rows { @for item in items.iter().take(SHOWN) { (item) } }
                    }
                }
            }
        }
    }
}
