//! Signing in through a real Gitea, and what ends that.

use super::company::Company;
use crate::fakes::forge::{is, response};
use crate::lab::fetch::fetch;
use crate::lab::gitea::{self, Gitea};
use crate::lab::{Kind, Lab, Machine, assert_has, files_containing, text, until};
use serde_json::{Value, json};

fn user(hub: &Machine, name: &str) -> Value {
    let users = hub.json(&["user", "list"]);
    users.as_array().unwrap().iter().find(|user| user["name"] == name).cloned().unwrap_or_default()
}

fn status_with(company: &Company, token: &str) -> u16 {
    let bearer = format!("Bearer {token}");
    fetch("GET", &format!("{}/api/v1/jobs", company.site), &[("Authorization", &bearer)], "").unwrap().status
}

#[test]
fn a_stranger_gets_nothing_and_leaving_the_company_ends_everything() {
    let (kind, program, lab) = (need!(Kind::host()), need!(gitea::program()), Lab::new());
    let company = Company::start(&lab, kind, Gitea::start(&lab, &program), "oidc_renew_every = '500ms'");
    let (hub, gitea) = (&company.ops.hub, &company.gitea);
    assert_has(
        &fetch("GET", &format!("{}/jobs", company.site), &[], "").unwrap().body,
        "/oidc/start?page=%2Fjobs",
    );
    let stranger = company.try_to_sign_in("bot");
    assert_eq!((stranger.status, stranger.header("set-cookie"), user(hub, "bot")), (403, "", Value::Null));

    // A name that the hub knows passes to an account only once an admin says so.
    lab.person(hub, "reader", "viewer");
    assert_has(&company.try_to_sign_in("reader").body, "muster user allow reader");
    hub.ok(&["user", "allow", "reader"]);
    company.sign_in("reader");
    assert_eq!(
        (&user(hub, "reader")["teams"], &user(hub, "reader")["role"]),
        (&json!(["shop"]), &json!("submitter"))
    );
    hub.ok(&["user", "revoke", "reader"]);
    assert_has(&company.try_to_sign_in("reader").body, "reader was revoked");

    let (browser, writer) = company.person(&lab, "writer");
    let token = writer.ok(&["api-token", "create", "ci", "--role", "viewer"]);
    let add = ["schedule", "add", "often", "--cron", "* * * * * *", "--time-zone", "UTC", "-f", "-"];
    writer.muster_with_input(&add, "command = 'true'\nno_repo = true").exits(0);
    hub.muster(&["team", "remove", "web", "writer"]).exits(125).says("by the provider's groups");
    let before = user(hub, "writer")["lapses_at"].clone();
    company.restart();
    until("it is renewed", || text(&user(hub, "writer")["lapses_at"]) > text(&before));
    assert_eq!((browser.get("/jobs").status, status_with(&company, &token)), (200, 200));
    assert_eq!(
        files_containing(&hub.state.join("hub"), b"eyJhbGci").len(),
        0,
        "a refresh token is stored as it is"
    );

    let following = writer.begin(&["events", "--follow"]);
    following.await_output("web");
    gitea.call("owner", "DELETE /orgs/web/members/writer", Value::Null);
    assert_eq!(following.finish().code, 125);
    assert_eq!((browser.get("/jobs").status, status_with(&company, &token)), (401, 401));
    writer.muster(&["jobs"]).exits(125).says("muster login URL");
    let schedule = || hub.json(&["schedule", "list"])[0].clone();
    until("the schedule has stopped", || schedule()["last_error"].to_string().contains("has lapsed"));
    assert_eq!(
        (&user(hub, "writer")["state"], &user(hub, "writer")["teams"]),
        (&json!("lapsed"), &json!([]))
    );
    assert_eq!(hub.json(&["audit", "--action", "user.lapse"])[0]["detail"], "why=no_group");

    gitea.call("owner", &company.hiring, Value::Null);
    company.sign_in("writer");
    until("the schedule runs again", || schedule()["last_error"].is_null());
    assert_eq!((browser.get("/jobs").status, status_with(&company, &token)), (401, 200));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_forged_answer_signs_nobody_in_and_an_outage_ends_nothing_for_good() {
    let (kind, program, lab) = (need!(Kind::host()), need!(gitea::program()), Lab::new());
    let settings = "oidc_renew_every = '500ms'\noidc_lifetime = '5s'";
    let company = Company::start(&lab, kind, Gitea::start(&lab, &program), settings);
    let (hub, front, exchange) = (&company.ops.hub, &company.gitea.front, "POST /access_token");
    let come_back = |link: &str, cookie: &str| fetch("GET", link, &[("Cookie", cookie)], "").unwrap();
    let ((link, cookie), (_, others)) = (company.visit_provider("writer"), company.visit_provider("owner"));
    for wrong in ["", &others] {
        assert_has(&come_back(&link, wrong).body, "began in another browser");
    }
    front.interfere(move |request, gitea| {
        is(request, exchange).then(|| {
            let mut answer = String::from_utf8(gitea(request)).unwrap();
            let start = answer.find("\"id_token\":\"").unwrap();
            let signature = start + answer[start..].match_indices('.').nth(1).unwrap().0 + 1;
            answer.replace_range(signature..signature + 8, "AAAAAAAA");
            answer.into_bytes()
        })
    });
    assert_has(&come_back(&link, &cookie).body, "ignature");
    front.leave_alone();
    assert_eq!((come_back(&link, &cookie).header("set-cookie"), user(hub, "writer")), ("", Value::Null));

    let (browser, writer) = company.person(&lab, "writer");
    assert_has(&company.answer_code(&lab.machine("other"), &browser, "refuse"), "was turned down");
    front.answer(exchange, response(503, &[], &json!({"error": "invalid_grant"})));
    until("the sign-in has run out", || writer.muster(&["jobs"]).stderr.contains("has lapsed"));
    front.leave_alone();
    until("it is back", || writer.muster(&["jobs"]).code == 0);

    hub.ok(&["team", "set", "web", "--clear", "submitter-group", "--viewer-group", "web"]);
    until("the role follows the groups", || user(hub, "writer")["role"] == "viewer");
    company.sign_in("owner");
    let page = b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 7\r\nConnection: close\r\n\r\nBlocked";
    front.answer("GET /userinfo", page.to_vec());
    until("both have lapsed", || {
        hub.json(&["audit", "--action", "user.lapse"]).as_array().unwrap().len() == 2
    });
    front.leave_alone();
    let writer = lab.machine("again");
    assert_has(&company.answer_code(&writer, &company.sign_in("writer"), "confirm"), "(viewer)");
    front.answer(exchange, response(400, &[], &json!({"error": "invalid_grant"})));
    until("the login has ended", || writer.muster(&["jobs"]).stderr.contains("has been revoked"));
}
