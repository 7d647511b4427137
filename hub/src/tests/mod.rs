//! Tests that cross capabilities. Most use a whole hub in the test's process, whose clock they move on.

mod access;
mod api;
mod automation;
mod inbox;
mod storage;

use crate::access::authority::Authority;
use crate::access::people::Principal;
use crate::access::{Actor, RequestInfo};
use crate::api::http::{Origin, Site};
use crate::daemon::wiring::{self, Parts, Wired};
use crate::storage::blobs::Blobs;
use crate::storage::master_key::MasterKey;
use crate::storage::{Db, Storage};
use axum::body::Body;
use muster_common::config::settings::Settings;
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use muster_proto::v1::CreateApiTokenRequest;
use serde_json::{Value, json};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;
use tower::ServiceExt;

const HOUR: Duration = Duration::from_secs(3600);

struct TestHub {
    wired: Wired,
    db: Db,
    _folder: tempfile::TempDir,
}

impl TestHub {
    async fn start() -> Self {
        let (folder, settings) = (tempfile::tempdir().unwrap(), Settings::default());
        let db = Db::open(&folder.path().join("hub.db")).await.unwrap();
        let master_key = MasterKey::of(&settings, &folder.path().join("master.key")).unwrap();
        let (authority, master_key) = Authority::open(&db, &master_key, &settings).await.unwrap();
        let parts = Parts {
            storage: Storage::new(db.clone(), Blobs::open(&folder.path().join("blobs"), None).unwrap()),
            settings: Arc::new(settings),
            authority: Arc::new(authority),
            master_key: Arc::new(master_key),
            advertised: vec!["127.0.0.1:1".to_owned()],
            console: Site {
                requested: String::new(),
                bound: (Ipv4Addr::LOCALHOST, 1).into(),
                url: "http://127.0.0.1:1".to_owned(),
            },
            folder: folder.path().to_owned(),
        };
        Self { wired: wiring::wire(parts).await.unwrap(), db, _folder: folder }
    }

    async fn person(&self, name: &str, role: Role) -> Actor {
        let name = name.parse().unwrap();
        wiring::people(&self.db).enrol(None, &name, role, name.as_str(), crate::clock::now()).await.unwrap();
        self.wired.hub.access.act_as(Principal::new(name, role), RequestInfo::internal(Via::Grpc))
    }

    /// Its token lasts a day.
    async fn api(&self, owner: &Actor, role: Role) -> Api {
        let request =
            CreateApiTokenRequest { name: "test".to_owned(), role: role.to_string(), ttl_ms: 24 * 3_600_000 };
        let token = self.wired.hub.access.create_api_token(owner, request).await.unwrap().text;
        Api { router: crate::api::router(self.wired.hub.clone()), token }
    }

    /// A hub, its admin `ops`, and a token of theirs.
    async fn with_admin() -> (Self, Actor, Api) {
        let hub = Self::start().await;
        let admin = hub.person("ops", Role::Admin).await;
        let api = hub.api(&admin, Role::Admin).await;
        (hub, admin, api)
    }
}

#[derive(Clone)]
struct Api {
    router: axum::Router,
    token: String,
}

impl Api {
    async fn fetch(&self, method: &str, path: &str, body: String) -> (u16, String) {
        let mut request = axum::http::Request::builder().method(method).uri(path).header("host", "localhost");
        if !self.token.is_empty() {
            request = request.header("authorization", format!("Bearer {}", self.token));
        }
        let request = request.extension(Origin { address: Ipv4Addr::LOCALHOST.into(), reached: None });
        let response = self.router.clone().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
        let (status, body) = (
            response.status().as_u16(),
            axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap(),
        );
        (status, String::from_utf8(body.into()).unwrap())
    }

    /// `call` is a method and a path, as in `GET /jobs`.
    async fn call(&self, call: &str, body: impl ToString) -> (u16, Value) {
        let (method, path) = call.split_once(' ').unwrap();
        let (status, body) = self.fetch(method, &format!("/api/v1{path}"), body.to_string()).await;
        (status, body.parse().unwrap_or(Value::String(body)))
    }

    async fn ok(&self, call: &str, body: impl ToString) -> Value {
        let (status, answer) = self.call(call, body).await;
        assert_eq!(status, 200, "{call}: {answer}");
        answer
    }

    async fn get(&self, path: &str) -> Value {
        self.ok(&format!("GET {path}"), "").await
    }

    /// Returns the id of a job that waits for a node.
    async fn queue_job(&self) -> String {
        text(&self.ok("POST /jobs", json!({"command": "true", "queue": true})).await["id"]).to_owned()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The clock runs between such steps. Were it left paused, Tokio would take a wait for the database's thread for
/// idleness, and jump to the next timeout.
async fn let_pass(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

async fn until(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let began = std::time::Instant::now();
    while !is_so().await {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
