//! The routes for the fleet as a whole: its status, nodes, containers, events and usage.

use super::call::Call;
use super::fields::Nothing;
use super::reply::{self, Reply};
use super::route::{Media, Route};
use jiff::ToSpan;
use muster_common::agent::usage::Dimension;
use muster_common::base::wire;
use muster_common::fleet::role::Role::{Admin, Submitter, Viewer};
use muster_common::json::events::{Event, Topic};
use muster_common::{Result, json, require};
use muster_proto::v1 as proto;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use tokio_stream::StreamExt;

const DEFAULT_EVENTS: usize = 1000;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new(
            "GET /status",
            "get_status",
            Viewer,
            "Show the fleet at a glance",
            async |call: Call, _: Nothing| {
                reply::json(json::Status::of(&crate::api::status(&call.hub, &call.caller).await?))
            },
        ),
        Route::new("GET /nodes", "list_nodes", Viewer, "List the nodes", async |call: Call, _: Nothing| {
            let nodes =
                call.caller.stream(tokio_stream::iter(call.hub.nodes.list(&call.caller).await?).map(Ok))?;
            reply::long_array(nodes.map(|node| Ok(vec![json::Node::of(&node?)]))).await
        }),
        Route::new("GET /nodes/{name}", "get_node", Viewer, "Show a node", show),
        Route::new(
            "GET /nodes/{name}/doctor",
            "diagnose_node",
            Submitter,
            "Compare its host with its sandbox",
            async |call: Call, _: Nothing| {
                reply::json(call.hub.nodes.diagnose(&call.caller, &call.id).await?)
            },
        ),
        Route::new("POST /nodes/{name}/drain", "drain_node", Admin, "Give it no new jobs", drain),
        Route::new(
            "POST /nodes/{name}/resume",
            "resume_node",
            Admin,
            "Give it jobs again",
            async |call: Call, _: Nothing| {
                reply::json(json::Node::of(&call.hub.nodes.resume(&call.caller, &call.id).await?))
            },
        ),
        Route::new(
            "POST /nodes/{name}/revoke",
            "revoke_node",
            Admin,
            "Cut it off for good",
            async |call: Call, _: Nothing| {
                reply::json(json::Node::of(&call.hub.nodes.revoke(&call.caller, &call.id).await?))
            },
        ),
        Route::new(
            "GET /containers",
            "list_containers",
            Viewer,
            "List job containers and workbenches",
            containers,
        ),
        Route::new("GET /events", "list_events", Viewer, "Read events, oldest first", read_events)
            .media(Media::Feed),
        Route::new("GET /usage", "get_usage", Viewer, "Sum tokens and their cost", usage),
    ]
}

async fn show(call: Call, _: Nothing) -> Result<Reply<json::NodeWithContainers>> {
    let node = call.hub.nodes.get(&call.caller, &call.id).await?;
    let containers = call.hub.events.list_containers(&call.caller, Some(node.name.clone())).await?;
    reply::json(json::NodeWithContainers::of(&node, &containers))
}

#[derive(Deserialize, JsonSchema)]
struct Drain {
    /// Have the jobs that can move go on elsewhere
    #[serde(default)]
    r#move: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Drained {
    WithMoves(json::DrainedNode),
    Plain(json::Node),
}

async fn drain(Call { hub, caller, id, .. }: Call, asked: Drain) -> Result<Reply<Drained>> {
    reply::json(match asked.r#move {
        true => Drained::WithMoves(json::DrainedNode::of(&hub.nodes.move_jobs(&caller, &id).await?)),
        false => Drained::Plain(json::Node::of(&hub.nodes.drain(&caller, &id).await?)),
    })
}

#[derive(Deserialize, JsonSchema)]
struct ContainerFilter {
    /// Only this node's
    node: Option<String>,
}

async fn containers(call: Call, filter: ContainerFilter) -> Result<Reply<Vec<json::Container>>> {
    reply::array(&call.hub.events.list_containers(&call.caller, filter.node).await?, json::Container::of)
}

#[derive(Deserialize, JsonSchema)]
struct EventFilter {
    /// The id of the last event that the caller has, or the last `Muster-Cursor` header
    after: Option<u64>,
    /// In place of `after`: start this many events, of any topic, before the present
    last: Option<u64>,
    /// Only these topics
    #[serde(default)]
    topic: Vec<Topic>,
    /// 1000 by default. Not with `follow`
    #[schemars(range(min = 1, max = 10_000))]
    limit: Option<usize>,
    /// Send an event on each line, and wait for more
    #[serde(default)]
    follow: bool,
}

async fn read_events(
    call: Call,
    EventFilter { after, last, topic, limit, follow }: EventFilter,
) -> Result<Reply<Vec<Event>>> {
    require!(!follow || limit.is_none(), [limit, follow], "{limit} does not go with {follow}");
    let request = proto::ReadEventsRequest { after, last, topics: wire::strings(topic), follow };
    let mut pages = call.hub.events.read(&call.caller, request).await?;
    if follow {
        return reply::lines(
            pages.map(|page| Ok(page?.events.iter().map(Event::of).collect())),
            &call.caller,
        );
    }
    let (mut found, mut cursor, limit) = (Vec::<proto::Event>::new(), 0, limit.unwrap_or(DEFAULT_EVENTS));
    while found.len() < limit
        && let Some(page) = pages.next().await.transpose()?
    {
        found.extend(page.events);
        cursor = found.get(limit - 1).map_or(page.cursor, |last| last.id);
    }
    found.truncate(limit);
    let mut reply = reply::array(&found, Event::of)?;
    reply.response.headers_mut().insert("muster-cursor", cursor.into());
    Ok(reply)
}

#[derive(Deserialize, JsonSchema)]
struct UsageFilter {
    /// What gets a row of its own. All but `team` by default
    by: Option<Vec<Dimension>>,
    /// The first day, as YYYY-MM-DD in UTC. 30 days ago by default
    since: Option<String>,
}

async fn usage(call: Call, UsageFilter { by, since }: UsageFilter) -> Result<Reply<json::Usage>> {
    let month_ago = || crate::fleet::day_of(crate::clock::now()).saturating_sub(30.days()).to_string();
    let by = wire::strings(by.unwrap_or(vec![
        Dimension::Day,
        Dimension::Person,
        Dimension::Agent,
        Dimension::Repository,
    ]));
    let request = proto::GetUsageRequest { by, since: Some(since.unwrap_or_else(month_ago)) };
    reply::json(json::Usage::of(&request, &call.hub.jobs.usage(&call.caller, request.clone()).await?))
}
