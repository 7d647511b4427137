//! GitHub and GitLab, as stand-ins: their forms of a review, paging, rate limits and errors.

use crate::fakes::forge::{Team, is, prompt_of, publication, response};
use crate::fakes::stand_ins::{FINE_TOKEN, Flavour, Pull, StandIn, State, TOKEN, WEAK_TOKEN};
use crate::fakes::web::Server;
use crate::lab::api::Api;
use crate::lab::{Kind, Lab, assert_has, files_containing, text};
use serde_json::{Value, json};

pub(crate) fn team(lab: &Lab, kind: Kind, flavour: Flavour) -> (StandIn, Team) {
    let forge = StandIn::start(lab, flavour);
    let team = Team::new(lab, kind, &forge.front, flavour.projects()[0], &format!("owner:{TOKEN}"));
    team.add_forge(&forge.front, flavour.name(), TOKEN).exits(0);
    team.repo.ok(&["repo", "add"]);
    (forge, team)
}

/// All that the agent is to get says `heed`, and the rest `skip`.
fn review_on_github(state: &mut State) {
    let comment = |kind, login, state, body| json!({"state": state, "body": body, "author": {"__typename": kind, "login": login}});
    let by = |login, body| comment("User", login, "SUBMITTED", body);
    let thread = |is_resolved, comments: &[Value]| json!({"id": "PRRT_1", "isResolved": is_resolved, "path": "a.txt", "line": null, "originalLine": 1, "comments": {"nodes": comments}});
    state.threads = vec![
        thread(true, &[by("writer", "skip resolved")]),
        thread(
            false,
            &[
                comment("User", "writer", "PENDING", "skip draft"),
                comment("Bot", "writer", "SUBMITTED", "skip app"),
            ],
        ),
        thread(
            false,
            &[
                by("reader", "skip reader"),
                by("writer", "heed thread"),
                json!({"state": "SUBMITTED", "body": "skip ghost", "author": null}),
            ],
        ),
    ];
    let remark = |id, login, state: Option<&str>, body| json!({"id": id, "user": {"login": login}, "state": state, "body": body});
    state.reviews = vec![
        remark(1, "writer", Some("DISMISSED"), "skip dismissed"),
        remark(2, "writer", Some("APPROVED"), ""),
        remark(3, "writer", Some("CHANGES_REQUESTED"), "heed review"),
    ];
    state.comments = vec![
        remark(1, "stranger", None, "skip"),
        remark(2, "app[bot]", None, "skip"),
        remark(3, "writer", None, "heed comment"),
    ];
    let status =
        |state, context| json!({"state": state, "context": context, "description": null, "target_url": null});
    state.statuses =
        vec![status("success", "skip good"), status("pending", "skip slow"), status("error", "heed status")];
    let run = |conclusion: Option<&str>, name| json!({"id": 1, "name": name, "conclusion": conclusion, "output": {"title": "2 errors", "summary": null}});
    state.check_runs = vec![
        run(None, "skip running"),
        run(Some("neutral"), "skip neutral"),
        run(Some("failure"), "heed run"),
    ];
}

fn review_on_gitlab(state: &mut State) {
    let note = |id, user, body, resolved: Option<bool>| {
        json!({
            "id": id, "body": body, "author": {"id": user, "username": format!("user{user}")}, "created_at": "2030-01-01T00:00:00.000Z", "system": id == 1,
            "internal": id == 2, "resolvable": resolved.is_some(), "resolved": resolved,
            "position": resolved.map(|_| json!({"new_path": "a.txt", "new_line": null, "old_line": 1})),
        })
    };
    state.threads = [
        vec![note(1, 30, "skip system", None)],
        vec![note(2, 30, "skip internal", None)],
        vec![note(3, 30, "skip resolved", Some(true))],
        vec![note(4, 20, "skip reporter", Some(false)), note(5, 30, "heed thread", Some(false))],
        vec![note(6, 99, "skip stranger", None)],
        vec![note(7, 30, "heed comment", None)],
    ]
    .map(|notes| json!({"id": "a1", "notes": notes}))
    .into();
    let status = |status, allow_failure, name| json!({"id": 1, "name": name, "status": status, "allow_failure": allow_failure});
    state.old_statuses = vec![status("failed", false, "skip earlier pipeline")];
    state.statuses = vec![
        status("success", false, "skip good"),
        status("failed", true, "skip allowed"),
        status("failed", false, "heed status"),
    ];
}

fn a_review_goes_round(kind: Kind, flavour: Flavour, token: &str, review: fn(&mut State), heeded: usize) {
    let lab = Lab::new();
    let (forge, team) = team(&lab, kind, flavour);
    team.add_forge(&forge.front, flavour.name(), token).exits(0);
    team.repo.muster(&["repo", "set", "--fork", "bot/other"]).exits(125).says("has no repository bot/other");
    team.repo.ok(&["repo", "set", "--fork", "bot/app"]);
    let first = team.propose(&[], "Write two\necho two > a.txt");
    let (url, branch) = (&publication(&first, "published")["url"], text(&first["branch"]));
    assert_eq!((forge.tip(1, branch), json!(forge.tip(2, branch))), (None, first["result_commit"].clone()));

    review(&mut forge.state());
    let second = team.go_on(&first, &["--from-pr", "echo three > a.txt"]);
    let prompt = prompt_of(&second);
    assert!(prompt.matches("heed").count() == heeded && !prompt.contains("skip"), "{prompt}");
    assert_has(prompt, "On a.txt, line 1:");
    assert_eq!(&publication(&second, "published")["url"], url);
    assert_eq!(json!(forge.tip(2, branch)), second["result_commit"]);
    let pulls = forge.state().pulls.clone();
    let [pull] = &pulls[..] else { panic!("{} pull requests", pulls.len()) };
    assert_eq!((pull.source, pull.target.as_str(), pull.title.as_str()), (2, "trunk", "Write two"));
    assert_has(&pull.description, text(&second["id"]));

    forge.state().pulls[0].is_merged = true;
    team.repo.muster(&["continue", text(&second["id"]), "--from-pr"]).exits(125).says("is merged");
    assert_has(text(&publication(&team.go_on(&second, &["touch late"]), "failed")["reason"]), "is merged");
    assert_eq!(json!(forge.tip(2, branch)), second["result_commit"]);
}

#[test]
fn a_review_goes_round_on_github() {
    a_review_goes_round(need!(Kind::host()), Flavour::Github, TOKEN, review_on_github, 5);
}

#[test]
fn a_review_goes_round_on_github_with_a_token_that_may_ask_less() {
    a_review_goes_round(need!(Kind::host()), Flavour::Github, FINE_TOKEN, review_on_github, 5);
}

#[test]
fn a_review_goes_round_on_gitlab() {
    a_review_goes_round(need!(Kind::host()), Flavour::Gitlab, TOKEN, review_on_gitlab, 3);
}

fn limits_and_errors_keep_the_result(
    kind: Kind,
    flavour: Flavour,
    opening: &'static str,
    limited: fn(i64) -> Vec<u8>,
) {
    let lab = Lab::new();
    let (forge, team) = team(&lab, kind, flavour);
    let (front, repo) = (&forge.front, &team.repo);

    front.answer_once(opening, limited(1));
    publication(&team.propose(&[], "touch waited"), "published");
    // GitLab also turns down the first try for each branch.
    let extra = usize::from(flavour == Flavour::Gitlab);
    assert_eq!(front.count(opening), 2 + extra);

    front.answer_once(opening, limited(1800));
    let job = team.propose(&[], "touch later");
    let (id, waiting) = (text(&job["id"]), publication(&job, "retrying"));
    let until: jiff::Timestamp = text(&waiting["retry_at"]).parse().unwrap();
    assert!(until.duration_since(jiff::Timestamp::now()).as_secs() > 1500, "{waiting}");
    let requests = front.server.requests().len();
    repo.muster(&["publish", id]).exits(125).says("rate limit").says("keeps trying");
    assert_eq!(front.server.requests().len(), requests);

    // A new token has limits of its own.
    team.add_forge(front, flavour.name(), TOKEN).exits(0);
    forge.state().is_token_revoked = true;
    repo.muster(&["publish", id]).exits(125).says("has expired or was revoked").says("try again");
    forge.state().is_token_revoked = false;
    front.answer(opening, response(403, &[], &json!({"message": format!("{TOKEN} may \u{1b}[2J not")})));
    repo.muster(&["publish", id]).exits(125).says("with 403: [token] may \\u{1b}[2J not");

    // The forge makes it, and its answer is lost. Those of the same name from elsewhere are not the hub's.
    let (branch, opened) = (text(&job["branch"]).to_owned(), front.count(opening));
    front.interfere(move |request, forge| {
        is(request, opening)
            .then(|| (0..=extra).for_each(|_| drop(forge(request))))
            .map(|()| response(502, &[], &Value::Null))
    });
    let foreign = Pull { project: 1, source: 3, branch, target: "trunk".to_owned(), ..Pull::default() };
    forge.state().pulls.splice(0..0, [foreign.clone(), foreign.clone()]);
    repo.muster(&["publish", id]);
    let done = repo.json(&["wait", id]);
    assert!(text(&publication(&done, "published")["url"]).ends_with("/4"), "{done}");
    assert_eq!((front.count(opening), forge.state().pulls.len()), (opened + 1, 4));
    assert_eq!(files_containing(&team.hub.state, TOKEN.as_bytes()), [] as [std::path::PathBuf; 0]);
    assert!(front.server.requests().iter().all(|request| !request.target.contains(TOKEN)));
}

fn in_seconds(seconds: i64) -> i64 {
    jiff::Timestamp::now().as_second() + seconds
}

#[test]
fn limits_and_errors_keep_the_result_on_github() {
    limits_and_errors_keep_the_result(need!(Kind::host()), Flavour::Github, "POST /pulls", |seconds| {
        let reset = format!("x-ratelimit-reset: {}", in_seconds(seconds));
        response(403, &["x-ratelimit-remaining: 0", &reset], &json!({"message": "API rate limit exceeded"}))
    });
}

#[test]
fn limits_and_errors_keep_the_result_on_gitlab() {
    limits_and_errors_keep_the_result(
        need!(Kind::host()),
        Flavour::Gitlab,
        "POST /merge_requests",
        |seconds| {
            response(
                429,
                &[&format!("Retry-After: {seconds}"), &format!("RateLimit-Reset: {}", in_seconds(seconds))],
                &Value::Null,
            )
        },
    );
}

#[test]
fn a_token_that_cannot_publish_is_found_out_before_a_job_runs() {
    let lab = Lab::new();
    let (github, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let gitlab = StandIn::start(&lab, Flavour::Gitlab);
    team.add_forge(&gitlab.front, "gitlab", TOKEN).exits(125).says("extra_ca");
    assert_eq!(gitlab.front.server.requests().len(), 0);
    team.add_forge(&github.front, "gitlab", TOKEN).exits(125).says("404");
    github.front.answer_once("GET /self", response(200, &[], &json!({"scopes": ["read_api"]})));
    team.add_forge(&github.front, "gitlab", TOKEN).exits(125).says("lacks the scope `api`");
    github.front.answer_once("GET /user", response(200, &["X-OAuth-Scopes: gist"], &json!({"login": "bot"})));
    team.add_forge(&github.front, "github", TOKEN).exits(125).says("lacks the scope `repo`");
    github.front.answer_once("GET /user", response(200, &[], &json!("a".repeat(17 << 20))));
    team.add_forge(&github.front, "github", TOKEN).exits(125).says("exceeds 16 MiB");
    team.add_forge(&github.front, "github", "").exits(2).says("standard input");
    assert_eq!(team.hub.json(&["forge", "list"])[0]["kind"], "github");

    team.add_forge(&github.front, "github", WEAK_TOKEN).exits(0).says("fine-grained");
    team.repo.run(&["--publish", "pr"], "true").exits(125).says("bot may not push to team/app");
    assert_eq!(team.hub.json(&["jobs"]), json!([]));
}

#[test]
fn the_token_follows_no_redirect() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let elsewhere = Server::plain("127.0.0.2", Some(&forge.front.tls));
    let location =
        format!("Location: https://{}/team/app.git/info/refs?service=git-upload-pack", elsewhere.host);
    for like in ["GET /repos/team/app", "GET /info/refs"] {
        forge.front.answer(like, response(301, &[&location], &Value::Null));
        team.repo.run(&["--publish", "pr"], "true").exits(125).says("301");
    }
    assert_eq!(elsewhere.requests().len(), 0);
}

#[test]
fn an_error_within_a_graphql_answer_is_not_taken_for_an_empty_review() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let job = team.propose(&[], "touch new");
    for (kind, said) in [("FORBIDDEN", "does not give the pull request: no"), ("RATE_LIMIT", "rate limit")] {
        let body = json!({"data": null, "errors": [{"type": kind, "message": "no"}]});
        forge.front.answer("POST /graphql", response(200, &[], &body));
        team.repo.muster(&["continue", text(&job["id"]), "--from-pr"]).exits(125).says(said);
    }
}

#[test]
fn an_outage_in_a_push_is_tried_again_and_an_invalid_field_is_named() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let packet = |line: String| format!("{:04x}{line}", line.len() + 4);
    let is_first = std::sync::atomic::AtomicBool::new(true);
    forge.front.interfere(move |request, _| {
        (is(request, "POST /git-receive-pack") && is_first.swap(false, std::sync::atomic::Ordering::SeqCst))
            .then(|| {
                let body = String::from_utf8_lossy(&request.body);
                let branch = body.split([' ', '\0']).find(|word| word.starts_with("refs/")).unwrap();
                let report = packet("unpack ok\n".to_owned())
                    + &packet(format!("ng {branch} Internal Server Error\n"))
                    + "0000";
                let mut bytes = Vec::new();
                let kind = "Content-Type: application/x-git-receive-pack-result";
                crate::fakes::http::respond(
                    &mut bytes,
                    "200 OK",
                    &[kind],
                    (packet(format!("\u{1}{report}")) + "0000").as_bytes(),
                );
                bytes
            })
    });
    let id = text(&team.propose(&[], "touch new")["id"]).to_owned();
    publication(&team.repo.json(&["wait", &id]), "published");
    assert_eq!(forge.front.count("POST /git-receive-pack"), 3);

    let invalid = json!({"message": "Validation Failed", "errors": [{"field": "base", "code": "invalid"}]});
    forge.front.answer("POST /pulls", response(422, &[], &invalid));
    assert_has(text(&publication(&team.propose(&[], "touch new"), "failed")["reason"]), "base: invalid");
}

#[test]
fn the_token_reaches_no_lfs_storage_and_that_is_no_unnamed_private_address() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Gitlab);
    let storage = Server::start("127.0.0.2", Some(&forge.front.tls), |_, out| {
        crate::fakes::http::respond(out, "200 OK", &[], b"large\n")
    });
    let oid = muster_common::base::keys::sha256_hex(b"large\n");
    team.push_to("trunk", &format!(
        "echo '*.bin filter=lfs -text' > .gitattributes; printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:{oid}\\nsize 6\\n' > one.bin"
    ));
    let download = json!({"href": format!("https://{}/object", storage.host), "header": {"Authorization": "Signed link"}});
    forge.front.answer(
        "POST /objects/batch",
        response(200, &[], &json!({"objects": [{"oid": oid, "size": 6, "actions": {"download": download}}]})),
    );

    let run = || team.repo.run(&["--publish", "branch"], "cat one.bin");
    run().exits(125).says("is a private address");
    assert_eq!(storage.requests().len(), 0);
    team.hub.ok(&["policy", "group", "storage", &storage.host]);
    assert_eq!(run().exits(0).stdout, "large\n");
    let sent = storage.requests().remove(0).headers.into_iter().filter(|(name, _)| name == "authorization");
    assert_eq!(sent.map(|(_, value)| value).collect::<Vec<_>>(), ["Signed link"]);
}

#[test]
fn a_repository_id_stands_for_its_target_and_a_repeat_needs_no_forge() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let api = Api::of(&team.hub, "admin");
    let file = json!({"repo": api.get("/repositories")[0]["id"], "command": "true", "publish": "pr"});
    let submit = || {
        api.call("POST /jobs", &["--data-raw", &file.to_string(), "-H", "Idempotency-Key: once"]).json(200)
    };
    let first = submit();
    forge.front.interfere(|_, _| Some(response(503, &[], &Value::Null)));
    assert_eq!(submit()["id"], first["id"]);
    forge.front.leave_alone();

    let job = json!({"repo": file["repo"], "command": "true"});
    api.send("POST /schedules", json!({"name": "often", "cron": "* * * * * *", "job": job})).json(200);
    let newer = team.push_to("trunk", "touch newer");
    crate::lab::until("it runs on the newer commit", || api.get("/jobs?limit=1")[0]["base_commit"] == newer);
}

#[test]
fn a_passing_fault_costs_a_schedule_that_publishes_no_run() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let add = ["schedule", "add", "often", "--cron", "*/5 * * * * *", "--time-zone", "UTC", "-f", "-"];
    team.repo.muster_with_input(&add, "command = 'true'\npublish = 'pr'").exits(0);
    forge.front.answer("GET /info/refs", response(503, &[], &Value::Null));
    crate::lab::until("the run is tried again", || {
        team.hub.ok(&["--json", "schedule", "list"]).contains("the hub keeps trying")
    });
    forge.front.leave_alone();
    crate::lab::until("it has run", || team.hub.json(&["schedule", "list"])[0]["last_error"].is_null());
}
