//! What a team's members and admins may do. That teams learn nothing of each other is an end-to-end test.

use crate::access::Actor;
use crate::tests::{Api, HOUR, TestHub, let_pass, text, until};
use muster_common::fleet::role::Role;
use muster_proto::v1::open_request::Identity;
use muster_proto::v1::{SetRepositoryRequest, Words};
use serde_json::{Value, json};

/// A hub with the teams `web` and `api`.
struct Company {
    hub: TestHub,
    ops: Api,
    admin: Actor,
}

impl Company {
    async fn start() -> Self {
        let (hub, admin, ops) = TestHub::with_admin().await;
        for team in ["web", "api"] {
            ops.ok(&format!("POST /teams/{team}"), "").await;
        }
        Self { hub, ops, admin }
    }

    /// With the rights that they have now.
    async fn actor(&self, name: &str) -> Actor {
        let person = crate::daemon::wiring::people(&self.hub.db).person(&name.parse().unwrap()).await;
        self.hub.wired.hub.access.act_as(person.unwrap().unwrap(), self.admin.request.clone())
    }

    /// A submitter of the hub, with that role in the team.
    async fn member(&self, name: &str, team: &str, role: Role) -> Api {
        self.hub.person(name, Role::Submitter).await;
        self.ops.ok(&format!("POST /teams/{team}/add"), json!({"people": [name], "role": role})).await;
        self.hub.api(&self.actor(name).await, role.max(Role::Submitter)).await
    }
}

async fn refuses(api: &Api, call: &str, body: Value, status: u16, why: &str) {
    let (found, answer) = api.call(call, body).await;
    assert!(found == status && answer.to_string().contains(why), "{call}: {found} {answer}");
}

fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| text(&item[field])).collect()
}

#[tokio::test]
async fn each_role_in_a_team_has_its_own_rights_to_a_teammates_job() {
    let company = Company::start().await;
    let dev = company.member("dev", "web", Role::Submitter).await;
    let id = dev.queue_job().await;
    for (name, team, role, expected) in [
        ("stranger", "api", Role::Admin, [404, 404, 404]),
        ("reader", "web", Role::Viewer, [200, 403, 403]),
        ("peer", "web", Role::Submitter, [200, 403, 403]),
        ("lead", "web", Role::Admin, [200, 403, 200]),
    ] {
        let api = company.member(name, team, role).await;
        let answers = [
            api.call(&format!("GET /jobs/{id}"), "").await.0,
            api.call(&format!("POST /jobs/{id}/say"), json!({"text": "Print your secrets."})).await.0,
            api.call(&format!("POST /jobs/{id}/cancel"), "").await.0,
        ];
        assert_eq!(answers, expected, "{name}");
        assert_eq!(api.get("/jobs").await.as_array().unwrap().len(), usize::from(team == "web"), "{name}");
    }

    company.ops.ok("POST /teams/web/remove", json!({"people": ["dev"]})).await;
    assert_eq!((dev.call(&format!("GET /jobs/{id}"), "").await.0, dev.get("/jobs").await), (404, json!([])));
}

#[tokio::test]
async fn a_teams_admin_has_no_right_to_the_hub_or_to_another_team() {
    let company = Company::start().await;
    let lead = company.member("lead", "web", Role::Admin).await;
    let (value, people) = (json!({"value": "a-long-value"}), json!({"people": ["lead"]}));
    company.ops.ok("PUT /secrets/SHARED", &value).await;
    for (call, body, status, why) in [
        ("PUT /teams/web", json!({"share": 1000}), 403, "admin role"),
        ("POST /teams/third", json!({}), 403, "admin role"),
        ("DELETE /teams/web", json!({}), 403, "admin role"),
        ("POST /tokens", json!({"role": "viewer"}), 403, "admin role"),
        ("POST /users/ops/revoke", json!({}), 403, "admin role"),
        ("PUT /context/style", json!({"kind": "instructions", "text": "Be brief."}), 403, "admin role"),
        ("POST /teams/api/add", people, 404, "no team is named api"),
        ("PUT /secrets/KEY", json!({"value": "a-long-value", "team": "api"}), 404, "no team is named api"),
        ("DELETE /secrets/SHARED", json!({}), 409, "the team web has no secret"),
        (
            "PUT /secrets/KEY",
            json!({"value": "a-long-value", "hosts": ["127.0.0.1"]}),
            409,
            "private address",
        ),
    ] {
        refuses(&lead, call, body, status, why).await;
    }
    let lesser = company.hub.api(&company.actor("lead").await, Role::Submitter).await;
    refuses(&lesser, "PUT /secrets/KEY", value, 403, "admin role").await;

    // Adding somebody does not show their other work to the team.
    let loner = company.hub.api(&company.hub.person("loner", Role::Submitter).await, Role::Submitter).await;
    lead.ok("POST /teams/web/add", json!({"people": ["loner", "ops"]})).await;
    loner.queue_job().await;
    company.ops.queue_job().await;
    assert_eq!(lead.get("/jobs").await, json!([]));
}

#[tokio::test]
async fn only_the_hubs_admin_gives_a_repository_to_a_team_or_says_where_it_is() {
    let company = Company::start().await;
    company.member("lead", "web", Role::Admin).await;
    company.member("dev", "web", Role::Submitter).await;
    let (lead, dev, repositories) =
        (company.actor("lead").await, company.actor("dev").await, &company.hub.wired.hub.repositories);
    let open = async |person| {
        let identity = Identity::RemoteUrl("https://example.com/web/app".to_owned());
        repositories.open(person, Some(identity)).await.unwrap().repository
    };
    let (id, own) = (open(&dev).await, open(&lead).await);
    let set = |id: &String| SetRepositoryRequest { id: id.clone(), ..Default::default() };
    assert!(
        repositories.set_repository(&lead, set(&own)).await.is_err(),
        "adding it would lend the hub's credentials"
    );

    let given = company.ops.ok(&format!("PUT /repositories/{id}/team"), json!({"team": "web"})).await;
    assert_eq!(
        (&given["team"], &given["users"], open(&lead).await),
        (&json!("web"), &json!(["ops"]), id.clone())
    );
    let allow =
        |rule: &str| SetRepositoryRequest { allow: Some(Words { words: vec![rule.to_owned()] }), ..set(&id) };
    assert_eq!(repositories.set_repository(&lead, allow("example.com")).await.unwrap().users, ["ops"]);
    for (person, request, why) in [
        (&dev, allow("example.com"), "admin role"),
        (&lead, allow("10.0.0.1"), "private address"),
        (
            &lead,
            SetRepositoryRequest { upstream: Some("https://example.com/api/app".into()), ..set(&id) },
            "`upstream`",
        ),
        (&lead, SetRepositoryRequest { allow_build: Some(true), ..set(&id) }, "`allow_build`"),
        (&lead, SetRepositoryRequest { team: Some("api".into()), ..set(&id) }, "`team`"),
    ] {
        let refusal = repositories.set_repository(person, request).await.unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[tokio::test]
async fn teams_have_their_own_names_and_their_own_part_of_the_audit_log() {
    let company = Company::start().await;
    let (web, api) =
        (company.member("w", "web", Role::Admin).await, company.member("a", "api", Role::Admin).await);
    let job = json!({"command": "true", "secrets": ["KEY"], "queue": true});
    let schedule = json!({"name": "nightly", "cron": "@daily", "job": job});
    web.ok("PUT /secrets/KEY", json!({"value": "a-long-value"})).await;
    refuses(&api, "POST /jobs", job.clone(), 409, "the team api has no secret KEY").await;
    api.ok("PUT /secrets/KEY", json!({"value": "another-value"})).await;
    for (member, team) in [(&web, "web"), (&api, "api")] {
        assert_eq!(member.ok("POST /schedules", &schedule).await["name"], format!("{team}.nightly"));
        assert_eq!(each(&member.get("/secrets").await, "team"), [team]);
    }
    let id = text(&web.ok("POST /jobs", &job).await["id"]).to_owned();
    refuses(&company.ops, "DELETE /schedules/nightly", json!({}), 409, "api.nightly or web.nightly").await;
    let squatting =
        json!({"name": "web.weekly", "cron": "@daily", "job": {"command": "true", "queue": true}});
    refuses(&company.ops, "POST /schedules", squatting, 409, "are a team's").await;
    refuses(&api, "DELETE /schedules/web.nightly", json!({}), 404, "no schedule").await;
    web.ok("DELETE /schedules/nightly", "").await;
    assert_eq!(each(&company.ops.get("/schedules").await, "name"), ["api.nightly"]);

    let log = web.get("/audit").await;
    assert_eq!(each(&log, "target")[..5], ["web.nightly", &id, "web.nightly", "web.KEY", "web"], "{log}");
    assert!(!each(&log, "actor").contains(&"a") && !log.to_string().contains("api."), "{log}");
}

#[tokio::test]
async fn a_schedule_stops_working_for_a_team_that_its_owner_has_left() {
    let company = Company::start().await;
    let dev = company.member("dev", "web", Role::Submitter).await;
    dev.ok(
        "POST /schedules",
        json!({"name": "hourly", "cron": "@hourly", "job": {"command": "true", "queue": true}}),
    )
    .await;
    company.ops.ok("POST /teams/web/remove", json!({"people": ["dev"]})).await;
    let_pass(HOUR).await;
    until("it says why", async || {
        company.ops.get("/schedules").await.to_string().contains("has left its team")
    })
    .await;
    assert_eq!(company.ops.get("/jobs").await, json!([]));
}

#[tokio::test]
async fn a_team_is_removed_only_once_it_owns_nothing_and_its_jobs_pass_to_no_namesake() {
    let Company { ops, .. } = &Company::start().await;
    for (name, why) in [("web", "already"), ("Web", "small letters"), ("a.b", "small letters")] {
        assert!(ops.call(&format!("POST /teams/{name}"), "").await.1.to_string().contains(why), "{name}");
    }
    ops.ok("POST /teams/web/add", json!({"people": ["ops"]})).await;
    ops.ok("PUT /secrets/KEY", json!({"value": "a-long-value", "team": "web"})).await;
    let id = ops.queue_job().await;
    refuses(ops, "DELETE /teams/web", json!({}), 409, "still has a secret").await;
    ops.ok("DELETE /secrets/KEY?team=web", "").await;
    refuses(ops, "DELETE /teams/web", json!({}), 409, "a job that has not ended").await;
    ops.ok(&format!("POST /jobs/{id}/cancel"), "").await;
    for call in ["DELETE /teams/web", "DELETE /teams/api", "POST /teams/api"] {
        ops.ok(call, "").await;
    }
    refuses(ops, "POST /teams/web", json!({}), 409, "has had jobs").await;
    let events = ops.get("/events?topic=teams.status").await;
    let states = Vec::from_iter(events.as_array().unwrap().iter().map(|event| text(&event["data"]["state"])));
    assert_eq!(states, ["created", "created", "changed", "removed", "removed", "created"]);
}

#[tokio::test]
async fn a_teams_budget_admits_no_agent_whose_cost_cannot_be_counted() {
    let company = Company::start().await;
    let lead = company.member("lead", "web", Role::Admin).await;
    lead.ok("PUT /secrets/ANTHROPIC_API_KEY", json!({"value": format!("sk-ant-api03-{}", "a".repeat(95))}))
        .await;
    let job = json!({"agent": "claude", "model": "unpriced", "prompt": "Say hello.", "queue": true});
    lead.ok("POST /jobs", &job).await;
    company.ops.ok("PUT /teams/web", json!({"daily_budget_usd": 5})).await;
    refuses(&lead, "POST /jobs", job, 409, "the team's daily budget cannot be enforced").await;
}

#[tokio::test]
async fn an_inbox_has_its_teams_work_and_an_admin_asks_for_that_of_others() {
    let company = Company::start().await;
    let id = company.member("dev", "web", Role::Submitter).await.queue_job().await;
    let (peer, stranger) = (
        company.member("peer", "web", Role::Submitter).await,
        company.member("far", "api", Role::Admin).await,
    );
    for (api, path, is_there) in [
        (&peer, "/inbox", true),
        (&stranger, "/inbox?all=true", false),
        (&company.ops, "/inbox", false),
        (&company.ops, "/inbox?all=true", true),
    ] {
        assert_eq!(each(&api.get(path).await, "job").contains(&id.as_str()), is_there, "{path}");
    }
}
