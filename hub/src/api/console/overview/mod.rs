//! How the fleet has been used.

mod charts;
mod timeline;

pub(super) use charts::Chart;

use super::form::Form;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, number};
use super::{jobs, live, nodes};

use jiff::SignedDuration;
use maud::html;
use muster_common::base::text::count;

const PERIODS: [(&str, SignedDuration); 3] = [
    ("1h", SignedDuration::from_hours(1)),
    ("24h", SignedDuration::from_hours(24)),
    ("7d", SignedDuration::from_hours(7 * 24)),
];

pub(super) async fn show(session: Session, query: Form) -> Page {
    let (store, now) = (&session.jobs()?, crate::clock::now());
    let (nodes, first) = (nodes::all(&session).await?, store.first_submission().await?);
    let is_new = first.is_none_or(|first| now - PERIODS[0].1 < first);
    let asked = PERIODS.into_iter().find(|(name, _)| *name == query.raw("period"));
    let (period, length) = asked.unwrap_or(PERIODS[usize::from(!is_new)]);
    let (queued, under_way) = store.unfinished_counts().await?;

    let lately = async {
        let mut jobs = store.jobs_under_way(timeline::MAX_JOBS).await?;
        jobs.extend(store.jobs_ended_since(now - length, timeline::MAX_JOBS).await?);
        Ok::<_, Problem>(jobs)
    };
    let (charts, lately) =
        tokio::try_join!(charts::all(&session, &nodes, (queued, under_way), (period, length), now), lately,)?;
    let enrolled = nodes.iter().filter(|node| node.state != "revoked").count();
    let ready = nodes.iter().filter(|node| node.state == "ready").count();
    let glance = format!(
        "{} of {} ready. {} running, {} queued.",
        number(ready),
        count(enrolled, "node"),
        number(under_way),
        number(queued)
    );

    Ok(Frame::new(&session, "/overview", "Overview").live(live::of_fleet()).around(html! {
        (heading("Overview", &glance, jobs::new_job_button(&session)))
        div.stack {
            @if enrolled == 0 { section.card { (nodes::none_yet(&session)) } }

            @if first.is_some() {
                div.split.section-heading {
                    h2 { "Activity" }
                    nav.segments aria-label="Period" {
                        @for (name, _) in PERIODS {
                            a href={ "/overview?period=" (name) } aria-current=[(name == period).then_some("page")] { (name) }
                        }
                    }
                }
                (charts)
                (timeline::card(&lately, now - length, now))
            } @else if enrolled > 0 {
                section.card {
                    (view::empty(Icon::Spark, "Ready for its first job", "Run one from any git checkout, and watch it here.",
                        Some("muster run -- sh -c 'echo hello > NOTE.md'")))
                }
            }
        }
    }))
}
