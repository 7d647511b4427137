//! Schedules and webhooks, over hours that take no time.

use super::{Api, HOUR, TestHub, let_pass, text, until};
use crate::access::Actor;
use crate::api::http::{Origin, serve_connection};
use axum::http::StatusCode;
use muster_proto::v1::{AddWebhookRequest, WebhookRequest};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;

/// Its first firing is about half an hour away.
async fn add_hourly(api: &Api, job: Value) {
    let minute = (crate::clock::now().as_second() / 60 + 30) % 60;
    api.ok("POST /schedules", json!({"name": "hourly", "cron": format!("{minute} * * * *"), "job": job}))
        .await;
}

async fn schedule(api: &Api) -> Value {
    api.get("/schedules").await[0].take()
}

#[tokio::test]
async fn a_firing_is_skipped_until_every_job_of_the_last_one_has_ended() {
    let (_hub, _, api) = TestHub::with_admin().await;
    add_hourly(&api, json!({"command": "true", "queue": true, "variants": 2})).await;
    let_pass(HOUR).await;
    until("it has run", async || schedule(&api).await["last_jobs"] != json!([])).await;
    let first = schedule(&api).await["last_jobs"].take();

    api.ok(&format!("POST /jobs/{}/cancel", text(&first[0])), "").await;
    let_pass(HOUR * 5).await;
    until("five firings have come to one, which is skipped", async || schedule(&api).await["skipped"] == 1)
        .await;
    let waiting = schedule(&api).await;
    assert!(waiting["last_jobs"] == first && waiting["last_skipped"].is_string());
    assert_eq!(api.get("/jobs").await.as_array().unwrap().len(), 2);

    api.ok(&format!("POST /jobs/{}/cancel", text(&first[1])), "").await;
    let_pass(HOUR).await;
    until("it runs again", async || schedule(&api).await["last_jobs"] != first).await;
    let second = schedule(&api).await["last_jobs"].take();
    let group = async |id: &Value| api.get(&format!("/jobs/{}", text(id))).await["group"].take();
    assert!(
        group(&second[0]).await == group(&second[1]).await
            && group(&second[0]).await != group(&first[0]).await
    );
}

#[tokio::test]
async fn a_schedules_jobs_are_audited_in_its_owners_name() {
    let (_hub, _, api) = TestHub::with_admin().await;
    add_hourly(&api, json!({"command": "true", "queue": true})).await;
    let_pass(HOUR).await;
    let entry = async || api.get("/audit?action=job.submit&outcome=ok").await[0].clone();
    until("it has fired", async || !entry().await.is_null()).await;
    let entry = entry().await;
    assert_eq!(
        [&entry["through"], &entry["detail"], &entry["actor"]],
        ["schedule", "schedule=hourly", "ops"]
    );
    assert_eq!(api.get("/jobs").await[0]["id"], entry["target"]);
}

/// A server on loopback, which remembers each body.
#[derive(Clone, Default)]
struct Receiver {
    status: Arc<Mutex<StatusCode>>,
    bodies: Arc<Mutex<Vec<Value>>>,
}

impl Receiver {
    async fn add(hub: &TestHub, admin: &Actor, name: &str, format: &str, states: &[&str]) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (receiver, url) = (Self::default(), format!("http://{}/", listener.local_addr().unwrap()));
        let Self { status, bodies } = receiver.clone();
        let router = axum::Router::new().fallback(async move |body: String| {
            bodies.lock().push(body.parse().unwrap());
            *status.lock()
        });
        tokio::spawn(async move {
            while let Ok((stream, from)) = listener.accept().await {
                let (router, origin) = (router.clone(), Origin { address: from.ip(), reached: None });
                tokio::spawn(serve_connection(router, stream, origin));
            }
        });
        let states = muster_common::base::wire::strings(states);
        let request = AddWebhookRequest {
            name: name.into(),
            url,
            format: format.into(),
            states,
            topics: Vec::new(),
            team: None,
        };
        hub.wired.hub.webhooks.add(admin, request).await.unwrap();
        receiver
    }

    fn count(&self) -> usize {
        self.bodies.lock().len()
    }
}

async fn cancel_a_job(api: &Api) -> String {
    let id = api.queue_job().await;
    api.ok(&format!("POST /jobs/{id}/cancel"), "").await;
    id
}

#[tokio::test]
async fn slack_gets_only_the_chosen_states_and_a_refused_message_delays_no_other() {
    let (hub, admin, api) = TestHub::with_admin().await;
    let chat = Receiver::add(&hub, &admin, "chat", "slack", &["cancelled"]).await;
    *chat.status.lock() = StatusCode::BAD_REQUEST;
    cancel_a_job(&api).await;
    until("the message is dropped", async || api.get("/webhooks").await[0]["dropped"] == 1).await;
    *chat.status.lock() = StatusCode::OK;
    let id = cancel_a_job(&api).await;
    until("the next has come", async || chat.count() == 2).await;
    let message = chat.bodies.lock()[1].clone();
    assert!(text(&message["text"]).contains(&format!("job {id} of ops was cancelled")), "{message}");
    assert_eq!(message["blocks"][0]["text"]["type"], "plain_text");

    hub.wired.hub.webhooks.remove(&admin, WebhookRequest { name: "chat".into() }).await.unwrap();
    let all = Receiver::add(&hub, &admin, "all", "json", &[]).await;
    cancel_a_job(&api).await;
    until("the other has both events", async || all.count() == 2).await;
    assert_eq!(chat.count(), 2);
}

#[tokio::test]
async fn a_failing_receiver_is_tried_every_ten_minutes_and_loses_nothing() {
    let (hub, admin, api) = TestHub::with_admin().await;
    let receiver = Receiver::add(&hub, &admin, "ci", "json", &[]).await;
    *receiver.status.lock() = StatusCode::SERVICE_UNAVAILABLE;
    let id = api.queue_job().await;
    let pause_left = async || {
        let at = api.get("/webhooks").await[0]["retry_at"]
            .as_str()
            .map(|at| at.parse::<jiff::Timestamp>().unwrap());
        at.map_or(0, |at| crate::clock::now().duration_until(at).as_millis().max(0) as u64)
    };
    for tries in 1..13 {
        until("it has failed again", async || receiver.count() >= tries && pause_left().await > 0).await;
        let_pass(std::time::Duration::from_millis(pause_left().await)).await;
    }
    until("it pauses", async || pause_left().await > 0).await;
    assert!((500_000..=600_000).contains(&pause_left().await));
    *receiver.status.lock() = StatusCode::OK;
    let_pass(HOUR).await;
    until("it is delivered", async || api.get("/webhooks").await[0]["delivered"] == 1).await;
    assert!(receiver.bodies.lock().iter().all(|event| event["data"]["id"] == id.as_str()));
}
