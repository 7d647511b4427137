//! Who may call what, and for how long.

mod teams;

use super::{Api, HOUR, TestHub, let_pass, text};
use muster_common::fleet::role::Role;
use serde_json::json;

#[tokio::test]
async fn every_route_needs_a_token_with_the_role_that_the_document_names() {
    let (hub, admin, api) = TestHub::with_admin().await;
    let stranger = Api { token: String::new(), ..api.clone() };
    let callers = [
        ("viewer", hub.api(&admin, Role::Viewer).await),
        ("submitter", hub.api(&admin, Role::Submitter).await),
        ("admin", api),
    ];
    let (document, job, mut routes) = (stranger.get("/openapi.json").await, json!({"command": "true"}), 0);
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let call = format!(
                "{} {}",
                method.to_uppercase(),
                path.replace("{id}", "zzzzzzzzzzzz").replace("{name}", "nobody")
            );
            let body = match text(&operation["operationId"]) {
                "submit_job" => job.clone(),
                "add_schedule" => json!({"name": "a", "cron": "@daily", "job": job}),
                "add_trigger" => {
                    json!({"name": "a", "on": "mention", "job": {"command": "true", "repo": "https://example.com/a/b"}})
                }
                "start_campaign" => {
                    json!({"name": "a", "repositories": ["https://example.com/a/b"], "job": job})
                }
                "allow_egress" => json!({"allow": []}),
                "add_members" | "remove_members" => json!({"people": ["nobody"]}),
                "create_token" => json!({"role": "viewer"}),
                "set_secret" => json!({"value": "a-value"}),
                "set_context" => json!({"kind": "instructions", "text": "Be brief."}),
                _ if path.ends_with("/say") || path.ends_with("/answer") => json!({"text": "yes"}),
                _ => json!({}),
            };
            let call =
                call.replace("/artifact", "/artifact?path=a").replace("/service-log", "/service-log?name=a");
            let call = call.replace("DELETE /context/nobody", "DELETE /context/nobody?kind=skill");
            let (status, refusal) = stranger.call(&call, &body).await;
            assert!(
                status == 401 && text(&refusal["error"]["message"]).contains("Authorization: Bearer"),
                "{call}"
            );
            let needed = callers.iter().position(|(role, _)| operation["x-role"] == *role).unwrap();
            for (rank, (role, api)) in callers.iter().enumerate() {
                let (status, answer) = api.call(&call, &body).await;
                let expected: &[u16] = if rank < needed { &[403] } else { &[200, 404, 409] };
                assert!(
                    expected.contains(&status) && !answer.to_string().contains("no such route"),
                    "{call} as {role}: {answer}"
                );
            }
            routes += 1;
        }
    }
    assert!(routes > 35, "{routes}");
}

#[tokio::test]
async fn an_admins_lesser_token_gets_only_the_secrets_that_name_its_owner() {
    let (hub, admin, api) = TestHub::with_admin().await;
    let lesser = hub.api(&admin, Role::Submitter).await;
    let job = json!({"command": "true", "secrets": ["KEY"], "queue": true});
    api.ok("PUT /secrets/KEY", json!({"value": "a-long-value"})).await;
    api.ok("POST /jobs", &job).await;
    assert!(lesser.call("POST /jobs", &job).await.1.to_string().contains("may not use the secret KEY"));
    api.ok("PUT /secrets/KEY", json!({"value": "a-long-value", "users": ["ops"]})).await;
    lesser.ok("POST /jobs", &job).await;
}

#[tokio::test]
async fn a_token_works_until_its_time_is_over() {
    let (_hub, _, api) = TestHub::with_admin().await;
    let_pass(HOUR * 23).await;
    api.get("/jobs").await;
    let_pass(HOUR * 2).await;
    assert_eq!(api.call("GET /jobs", "").await.0, 401);
}

#[tokio::test]
async fn a_rule_must_lie_within_the_ceiling() {
    let (hub, admin, _) = TestHub::with_admin().await;
    let dev = hub.api(&hub.person("dev", Role::Submitter).await, Role::Submitter).await;
    let ceiling = muster_proto::v1::Words { words: vec!["GET *.example.com".to_owned()] };
    hub.wired.hub.policy.set_ceiling(&admin, Some(ceiling)).await.unwrap();
    for (rule, is_allowed) in [
        ("GET a.example.com", true),
        ("GET *.a.example.com/packages/*", true),
        ("a.example.com", false),
        ("POST a.example.com", false),
        ("GET a.example.com:80", false),
        ("GET example.com", false),
        ("GET *", false),
        ("GET 127.0.0.1", false),
    ] {
        let (status, answer) =
            dev.call("POST /jobs", json!({"command": "true", "allow": [rule], "queue": true})).await;
        assert_eq!(status == 200, is_allowed, "{rule}: {answer}");
    }
}
