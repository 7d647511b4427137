//! `/metrics`, in Prometheus's text format. No label holds anybody's text, and there are as many series for a
//! thousand nodes as for one.

use super::{call, reply};
use crate::access::Actor;
use crate::api::Hub;
use crate::telemetry;
use axum::extract::State;
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use muster_common::Error;
use muster_common::fleet::node::NodeState;
use muster_common::job::JobState;
use prometheus::core::Collector;
use prometheus::{Counter, Gauge, GaugeVec, Opts, Registry, TextEncoder};
use std::collections::BTreeMap;
use std::sync::Arc;
use strum::VariantNames;

pub(super) async fn serve(State(hub): State<Arc<Hub>>, request: Parts) -> Response {
    let read = async {
        let page = read(&hub, &call::bearer(&hub, &request).await?).await;
        page.map_err(|error| error.downcast().unwrap_or_else(|error| Error::internal(error.to_string())))
    };
    match read.await {
        Ok(page) => {
            ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response()
        }
        Err(refusal) => reply::error(&refusal),
    }
}

/// The gauges are read afresh for each request, since what a caller may count depends on who they are.
async fn read(hub: &Hub, caller: &Actor) -> anyhow::Result<String> {
    let (status, figures) = (hub.nodes.status(caller).await?, hub.nodes.figures(caller).await?);
    let ((spent, budget), failing) =
        (hub.jobs.today(caller).await?, hub.webhooks.count_failing(caller).await?);
    let events = Counter::new("events_total", "The id of the newest event.")?;
    events.inc_by(hub.events.newest().await? as f64);
    let version = BTreeMap::from([(status.version.clone(), 1)]);
    let mut metrics: Vec<Box<dyn Collector>> = vec![
        by_label("build_info", "The hub's version.", "version", &[&status.version], &version)?,
        by_label(
            "jobs",
            "Jobs that the hub has, by state.",
            "state",
            JobState::VARIANTS,
            &status.jobs_by_state,
        )?,
        by_label("nodes", "Enrolled nodes, by state.", "state", NodeState::VARIANTS, &status.nodes_by_state)?,
        gauge("slots", "Slots of the nodes that are ready.", figures.slots as f64)?,
        gauge("slots_used", "Slots that jobs take of the nodes that are ready.", figures.slots_used as f64)?,
        gauge(
            "oldest_queued_job_age_seconds",
            "Since the oldest queued job was submitted.",
            figures.oldest_queued,
        )?,
        gauge("spent_today_dollars", "What agents have cost on this day in UTC.", spent.dollars())?,
        gauge("webhooks_failing", "Webhooks whose latest try has failed.", failing as f64)?,
        gauge(
            "disk_free_bytes",
            "Room on the hub's disk.",
            muster_common::base::disk::free_bytes(&hub.folder) as f64,
        )?,
        Box::new(events),
    ];
    // These count the jobs and requests of every team.
    if !caller.sees_only_their_teams() {
        let (requests, forges) = (telemetry::REQUEST_SECONDS.clone(), telemetry::FORGE_SECONDS.clone());
        let (waited, ran) = (figures.timings.waited, figures.timings.ran);
        metrics.extend([
            Box::new(waited) as Box<dyn Collector>,
            Box::new(ran),
            Box::new(requests),
            Box::new(forges),
        ]);
    }
    if let Some(budget) = budget {
        metrics.push(gauge(
            "daily_budget_dollars",
            "The setting daily_budget, or the budget of the caller's team.",
            budget.dollars(),
        )?);
    }
    let registry = Registry::new_custom(Some("muster".to_owned()), None)?;
    metrics.into_iter().try_for_each(|metric| registry.register(metric))?;
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}

fn gauge(name: &str, help: &str, value: f64) -> prometheus::Result<Box<dyn Collector>> {
    let gauge = Gauge::new(name, help)?;
    gauge.set(value);
    Ok(Box::new(gauge))
}

/// A value that nothing has gets 0, so that an alert on it always has a series.
fn by_label(
    name: &str,
    help: &str,
    label: &str,
    values: &[&str],
    counts: &BTreeMap<String, u64>,
) -> prometheus::Result<Box<dyn Collector>> {
    let gauges = GaugeVec::new(Opts::new(name, help), &[label])?;
    for value in values {
        gauges.with_label_values(&[value]).set(counts.get(*value).copied().unwrap_or(0) as f64);
    }
    Ok(Box::new(gauges))
}
