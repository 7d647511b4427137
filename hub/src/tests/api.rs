//! What the JSON API answers.

use super::{TestHub, text};
use muster_proto::v1 as proto;
use serde_json::{Value, json};

#[tokio::test]
async fn a_bad_request_is_told_what_is_wrong_with_it_and_never_of_a_flag() {
    let (_hub, _, api) = TestHub::with_admin().await;
    let mut answers = String::new();
    for (call, body) in [
        ("GET /job", ""),
        ("PATCH /jobs", ""),
        ("GET /jobs?states=queued", ""),
        ("GET /jobs?state=done", ""),
        ("GET /jobs?limit=0", ""),
        ("GET /jobs?limit=1&limit=2", ""),
        ("GET /jobs/%ff", ""),
        ("GET /jobs/7f3k/log", ""),
        ("POST /jobs", "{"),
        ("POST /jobs", "[]"),
        ("POST /jobs", "{}"),
        ("POST /jobs", r#"{"comand": "true"}"#),
        ("POST /jobs", r#"{"command": "true", "memory": "much"}"#),
        ("POST /jobs", r#"{"command": "true", "repo": "../app"}"#),
        ("POST /jobs/7f3k/retry", r#"{"queue": "yes"}"#),
        ("POST /tokens", ""),
        ("POST /jobs", r#"{"command": "true"}"#),
        ("POST /jobs", r#"{"command": "true", "fix": 1}"#),
        ("POST /jobs", r#"{"command": "true", "secrets": ["ABSENT"], "queue": true}"#),
        ("POST /jobs", r#"{"command": "true", "dirty": true}"#),
        ("POST /jobs", r#"{"command": "true", "max_cost": 1}"#),
        ("POST /jobs", r#"{"command": "true", "isolation": "host", "allow": ["example.com"]}"#),
        ("POST /jobs", r#"{"command": "true", "publish": "pr"}"#),
        ("POST /jobs", r#"{"agent": "claude", "prompt": "go", "queue": true}"#),
        ("POST /tokens", r#"{"role": "node", "uses": 0}"#),
        ("PUT /secrets/KEY", r#"{"value": "a\nb", "hosts": ["example.com"]}"#),
    ] {
        let (status, answer) = api.call(call, body).await;
        // A flag may stand only in a whole command.
        let prose: String = text(&answer["error"]["message"])
            .split('`')
            .filter(|part| !part.starts_with("muster "))
            .collect();
        assert!(!prose.contains("--"), "{call} {body}: {answer}");
        answers += &format!("{}\n{status} {}\n\n", format!("{call} {body}").trim_end(), answer["error"]);
    }
    insta::assert_snapshot!(answers);
    assert_eq!(api.get("/jobs").await, json!([]));
}

#[tokio::test]
async fn a_job_keeps_its_json() {
    let (_hub, _, api) = TestHub::with_admin().await;
    let file = json!({"command": ["make", "test"], "timeout": "5m", "allow": ["example.com"], "env": {"A": "b"}, "queue": true});
    let job = api.ok("POST /jobs", file).await;
    let varying = ["id", "submitted_at", "spec_sha256"];
    insta::assert_snapshot!(
        varying
            .iter()
            .fold(format!("{job:#}"), |all, field| all.replace(text(&job[field]), &format!("[{field}]")))
    );
}

#[tokio::test]
async fn variants_are_one_request_and_one_group() {
    let (_hub, _, api) = TestHub::with_admin().await;
    let jobs = api.ok("POST /jobs", json!({"command": "true", "variants": 2, "queue": true})).await;
    let [first, second] = &jobs.as_array().unwrap()[..] else { panic!("{jobs}") };
    assert!(first["id"] != second["id"] && first["group"] == second["group"] && first["group"].is_string());
}

#[tokio::test]
async fn a_repeated_request_gets_its_job_and_makes_no_other_once_that_is_removed() {
    let (hub, admin, api) = TestHub::with_admin().await;
    let step = proto::Step { command: vec!["true".to_owned()], ..Default::default() };
    let spec = Some(proto::JobSpec { steps: vec![step], ..Default::default() });
    let request = proto::SubmitRequest { spec, request_key: "once".to_owned(), queue: true };
    let submit = || hub.wired.hub.submitter.submit(&admin, request.clone());
    let id = submit().await.unwrap().id;
    assert_eq!(submit().await.unwrap().id, id);
    api.ok(&format!("POST /jobs/{id}/cancel"), "").await;
    api.ok(&format!("DELETE /jobs/{id}"), "").await;
    let refusal = submit().await.unwrap_err().to_string();
    assert_eq!(refusal, format!("this request made job {id}, which has been removed"));
    assert_eq!(api.get("/jobs").await, json!([]));
}

#[tokio::test]
async fn requests_are_timed_by_route_and_never_by_id() {
    let (_hub, _, api) = TestHub::with_admin().await;
    let id = api.queue_job().await;
    api.get(&format!("/jobs/{id}/why")).await;
    let (_, metrics) = api.fetch("GET", "/metrics", String::new()).await;
    let sample = r#"muster_request_seconds_count{route="/api/v1/jobs/{id}/why",status="2xx"}"#;
    assert!(metrics.contains(sample) && !metrics.contains(&id), "{metrics}");
}

#[tokio::test]
async fn the_manual_has_the_schema_that_the_hub_serves() {
    let (_hub, _, api) = TestHub::with_admin().await;
    let (served, file) =
        (api.get("/job.schema.json").await, concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/job.schema.json"));
    if std::env::var("INSTA_UPDATE").as_deref() == Ok("always") {
        std::fs::write(file, format!("{served:#}\n")).unwrap();
    }
    let kept: Value = std::fs::read_to_string(file).unwrap().parse().unwrap();
    assert!(kept == served, "run this test with INSTA_UPDATE=always");
}
