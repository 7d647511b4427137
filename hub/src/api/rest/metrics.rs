//! `/metrics`, in Prometheus's text format. No label holds anybody's text, and there are as many series for a
//! thousand nodes as for one.

use super::route::Reply;
use super::{call, reply};
use crate::api::grpc::Services;
use crate::fleet::Histogram;
use axum::extract::State;
use axum::http::{header, request::Parts};
use axum::response::{IntoResponse, Response};
use muster_common::fleet::node::NodeState;
use muster_common::job::JobState;
use muster_proto::v1::{GetStatusRequest, fleet_server::Fleet};
use std::collections::BTreeMap;
use std::fmt::Display;
use strum::VariantNames;

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample is what follows the name, such as its labels, and its value.
    fn family(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, String)>,
    ) {
        self.0 += &format!("# HELP muster_{name} {help}\n# TYPE muster_{name} {kind}\n");
        self.0.extend(samples.into_iter().map(|(rest, value)| format!("muster_{name}{rest} {value}\n")));
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help, [(String::new(), value.to_string())]);
    }

    /// A state that nothing is in gets 0, so that an alert on it always has a series.
    fn by_state(&mut self, name: &str, help: &str, states: &[&str], counts: &BTreeMap<String, u64>) {
        let count =
            |state: &&str| (format!("{{state=\"{state}\"}}"), counts.get(*state).unwrap_or(&0).to_string());
        self.family(name, "gauge", help, states.iter().map(count));
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        let bounds = Histogram::BOUNDS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
        let counts = histogram.at_most.iter().chain([&histogram.count]);
        let buckets = bounds
            .zip(counts)
            .map(|(bound, count)| (format!("_bucket{{le=\"{bound}\"}}"), count.to_string()));
        let totals = [
            ("_sum".to_owned(), histogram.sum.to_string()),
            ("_count".to_owned(), histogram.count.to_string()),
        ];
        self.family(name, "histogram", help, buckets.chain(totals));
    }
}

pub(super) async fn serve(State(hub): State<Services>, request: Parts) -> Response {
    read(hub, request).await.unwrap_or_else(|refusal| reply::error(&refusal))
}

async fn read(hub: Services, request: Parts) -> Reply {
    let visitor = call::bearer(&hub, &request).await?;
    let status = hub.get_status(visitor.request(GetStatusRequest {})).await?.into_inner();
    let figures = hub.fleet.apply(|fleet, now| fleet.figures(now)).await?;
    let (events, webhooks) = (hub.store.newest_event().await?, hub.store.webhooks().await?);

    let mut page = Page::default();
    let version = [(format!("{{version=\"{}\"}}", status.version), "1".to_owned())];
    page.family("build_info", "gauge", "The hub's version.", version);
    page.by_state("jobs", "Jobs that the hub has, by state.", JobState::VARIANTS, &status.jobs_by_state);
    page.by_state("nodes", "Enrolled nodes, by state.", NodeState::VARIANTS, &status.nodes_by_state);
    page.gauge("slots", "Slots of the nodes that are ready.", figures.slots);
    page.gauge("slots_used", "Slots that jobs take of the nodes that are ready.", figures.slots_used);
    page.gauge(
        "oldest_queued_job_age_seconds",
        "Since the oldest queued job was submitted.",
        figures.oldest_queued,
    );
    page.histogram(
        "job_wait_seconds",
        "From a job's submit to its first placement.",
        &figures.timings.waited,
    );
    page.histogram("job_run_seconds", "From the start of a job to its end.", &figures.timings.ran);
    page.gauge(
        "spent_today_dollars",
        "What agents have cost on this day in UTC.",
        hub.spent_today(&hub.person_behind(&visitor).await?).await?.dollars(),
    );
    if let Some(budget) = hub.settings.daily_budget {
        page.gauge("daily_budget_dollars", "The setting daily_budget.", budget.dollars());
    }
    page.family(
        "events_total",
        "counter",
        "The id of the newest event.",
        [(String::new(), events.to_string())],
    );
    let failing = webhooks.iter().filter(|webhook| webhook.progress.last_error.is_some()).count();
    page.gauge("webhooks_failing", "Webhooks whose latest try has failed.", failing);
    page.gauge(
        "disk_free_bytes",
        "Room on the hub's disk.",
        muster_common::base::disk::free_bytes(&hub.folder),
    );
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0).into_response())
}
