//! The routes for the fleet as a whole: its status, nodes, containers, events and usage.

use super::call::Call;
use super::kind::{COUNT, Field, Kind::*, optional};
use super::route::Answer::{Feed, Json};
use super::route::{Reply, Route};
use super::{reply, shapes};
use axum::http::Method;
use jiff::{Timestamp, ToSpan};
use muster_common::agent::usage::Dimension;
use muster_common::base::wire;
use muster_common::fleet::role::Role::{Admin, Submitter, Viewer};
use muster_common::json::{self, events};
use muster_proto::v1 as proto;
use muster_proto::v1::{events_server::Events, fleet_server::Fleet, jobs_server::Jobs};
use serde_json::json;
use strum::VariantNames;
use tokio_stream::StreamExt;

const DEFAULT_EVENTS: usize = 1000;

const DRAIN: &[Field] = &[optional("move", Flag, "Have the jobs that can move go on elsewhere")];
const CONTAINERS: &[Field] = &[optional("node", Text, "Only this node's")];
const EVENTS: &[Field] = &[
    optional(
        "after",
        COUNT,
        "The id of the last event that the caller has, or the last `Muster-Cursor` header",
    ),
    optional("last", COUNT, "In place of `after`: start this many events, of any topic, before the present"),
    optional("topic", List(&shapes::TOPIC), "Only these topics"),
    optional("limit", Within(1, 10_000), "1000 by default. Not with `follow`"),
    optional("follow", Flag, "Send an event on each line, and wait for more"),
];
const USAGE: &[Field] = &[
    optional("by", List(&Word(Dimension::VARIANTS)), "What gets a row of its own. All four by default"),
    optional("since", Text, "The first day, as YYYY-MM-DD in UTC. 30 days ago by default"),
];

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    let (get, post, node) = (|path| (Method::GET, path), |path| (Method::POST, path), Json(shapes::NODE));
    vec![
        Route::new(get("/status"), "get_status", Viewer, "Show the fleet at a glance", Json(shapes::STATUS), status),
        Route::new(get("/nodes"), "list_nodes", Viewer, "List the nodes", Json(List(&shapes::NODE)), list),
        Route::new(get("/nodes/{name}"), "get_node", Viewer, "Show a node", Json(shapes::NODE_WITH_CONTAINERS), show),
        Route::new(get("/nodes/{name}/doctor"), "diagnose_node", Submitter, "Compare its host with its sandbox",
            Json(Table(&Any)), diagnose),
        Route::new(post("/nodes/{name}/drain"), "drain_node", Admin, "Give it no new jobs",
            Json(shapes::DRAINED_NODE), drain).body(DRAIN),
        Route::new(post("/nodes/{name}/resume"), "resume_node", Admin, "Give it jobs again", node, resume),
        Route::new(post("/nodes/{name}/revoke"), "revoke_node", Admin, "Cut it off for good", node, revoke),
        Route::new(get("/containers"), "list_containers", Viewer, "List job containers and workbenches",
            Json(List(&shapes::CONTAINER)), containers).query(CONTAINERS),
        Route::new(get("/events"), "list_events", Viewer, "Read events, oldest first", Feed(shapes::EVENT), read_events)
            .query(EVENTS),
        Route::new(get("/usage"), "get_usage", Viewer, "Sum tokens and their cost", Json(shapes::USAGE), usage)
            .query(USAGE),
    ]
}

async fn status(call: Call) -> Reply {
    let status = call.hub.get_status(call.request(proto::GetStatusRequest {})).await?.into_inner();
    reply::json(json!({
        "hub": {"advertised": status.addresses, "version": status.version},
        "user": {"name": status.caller_name, "role": status.caller_role},
        "nodes": status.nodes_by_state,
        "version_drift": status.version_drift,
        "jobs": status.jobs_by_state,
    }))
}

async fn list(call: Call) -> Reply {
    let nodes = call.hub.list_nodes(call.request(proto::ListNodesRequest {})).await?.into_inner();
    reply::long_array(nodes.map(|node| Ok(vec![json::node(&node?)]))).await
}

async fn show(call: Call) -> Reply {
    let node = call.hub.get_node(call.node()).await?.into_inner();
    let request = proto::ListContainersRequest { node: Some(node.name.clone()) };
    let listed = call.hub.list_containers(call.request(request)).await?;
    reply::json(json::node_with_containers(&node, &listed.get_ref().containers))
}

async fn diagnose(call: Call) -> Reply {
    Ok(reply::json_text(call.hub.diagnose(call.node()).await?.into_inner().json))
}

async fn drain(call: Call) -> Reply {
    reply::json(match call.flag("move") {
        true => json::moves(call.hub.move_jobs(call.node()).await?.get_ref()),
        false => json::node(call.hub.drain_node(call.node()).await?.get_ref()),
    })
}

async fn resume(call: Call) -> Reply {
    reply::json(json::node(call.hub.resume_node(call.node()).await?.get_ref()))
}

async fn revoke(call: Call) -> Reply {
    reply::json(json::node(call.hub.revoke_node(call.node()).await?.get_ref()))
}

async fn containers(call: Call) -> Reply {
    let request = proto::ListContainersRequest { node: call.optional("node") };
    reply::array(
        &call.hub.list_containers(call.request(request)).await?.get_ref().containers,
        events::container_json,
    )
}

async fn read_events(call: Call) -> Reply {
    let (follow, limit) = (call.flag("follow"), call.number("limit"));
    muster_common::require!(!follow || limit.is_none(), "`limit` does not go with `follow`");
    let (after, last, topics) =
        (call.number("after"), call.number("last"), call.list("topic").unwrap_or_default());
    let request = proto::ReadEventsRequest { after, last, topics, follow };
    let mut pages = call.hub.read(call.request(request)).await?.into_inner();
    if follow {
        let batches = pages.map(|page| Ok(page?.events.iter().map(events::to_json).collect()));
        return reply::lines(batches, call.visitor.expires());
    }
    let (mut found, mut cursor, limit) = (Vec::<proto::Event>::new(), 0, limit.unwrap_or(DEFAULT_EVENTS));
    while found.len() < limit
        && let Some(page) = pages.next().await.transpose()?
    {
        found.extend(page.events);
        cursor = found.get(limit - 1).map_or(page.cursor, |last| last.id);
    }
    found.truncate(limit);
    let mut response = reply::array(&found, events::to_json)?;
    response.headers_mut().insert("muster-cursor", cursor.into());
    Ok(response)
}

async fn usage(call: Call) -> Reply {
    let by = call.list("by").unwrap_or_else(|| wire::strings(Dimension::VARIANTS));
    let month_ago = || crate::fleet::day_of(Timestamp::now()).saturating_sub(30.days()).to_string();
    let request =
        proto::GetUsageRequest { by, since: Some(call.optional("since").unwrap_or_else(month_ago)) };
    reply::json(json::usage(&request, call.hub.get_usage(call.request(request.clone())).await?.get_ref()))
}
