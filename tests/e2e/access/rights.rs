//! Whose jobs a person reads and acts on.

use crate::lab::api::Api;
use crate::lab::fetch::Visitor;
use crate::lab::{Kind, Lab, Repo, assert_has, grpc, text};
use serde_json::json;

const ABSENT: &str = "zzzzzzzzzzzz";

#[test]
fn a_stranger_learns_nothing_of_a_job_by_any_command_route_or_call() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.scripted_fleet(kind, "", &["--slots", "2"]);
    let done = repo.ask("scripted", &[], "spend 7; echo confidential | tee new >&2");
    let repository = text(&repo.ended(&done, "succeeded")["repository"]).to_owned();
    let running = repo.detach(&[], "echo confidential; sleep 300");
    hub.await_log(&running, "confidential");
    let stranger = Repo::new(&lab.person(&hub, "stranger", "submitter"), "repo");
    stranger.commit("git commit --amend -qm other; touch other");
    let (api, console) = (Api::of(&stranger, "submitter"), Visitor::by_link(&stranger.ok(&["console"])));
    let tells_nothing = |place: &str, answer: &str| {
        for needle in [&done, &running, &repository, "confidential", "$0.07"] {
            assert!(!answer.contains(needle), "{place} tells of {needle}: {answer}");
        }
    };

    for list in [
        "jobs",
        "events",
        "usage",
        "status",
        "nodes",
        "node show worker",
        "repo list",
        "schedule list",
        "inbox",
        "trigger list",
        "campaign list",
    ] {
        let words: Vec<_> = list.split(' ').collect();
        tells_nothing(list, &(stranger.ok(&words) + &stranger.json(&words).to_string()));
    }
    assert_eq!(api.get("/usage")["rows"], json!([]));
    for path in ["/jobs", "/events", "/containers", "/repositories", "/nodes/worker"] {
        tells_nothing(path, &api.get(path).to_string());
    }
    for path in [
        "/",
        "/overview",
        "/campaigns",
        "/jobs",
        "/jobs?q=echo",
        "/jobs/new",
        "/nodes",
        "/nodes/worker",
        "/repositories",
        "/usage",
    ] {
        tells_nothing(path, &console.get(path).body);
    }

    // Each answer is the one for a job that does not exist.
    let alike = |place: &str, ask: &dyn Fn(&str) -> String| {
        for id in [&done[..], &running, &done[..3]] {
            let absent = &ABSENT[..id.len()];
            assert_eq!(
                ask(id)
                    .replace(&format!("`{id}`"), &format!("`{absent}`"))
                    .replace(&done, ABSENT)
                    .replace(&running, ABSENT),
                ask(absent),
                "{place}"
            );
        }
    };
    for command in [
        "show",
        "logs",
        "diff",
        "pull",
        "why",
        "wait",
        "compare",
        "receipt",
        "retry",
        "cancel",
        "rm",
        "publish",
        "approve",
        "shell",
        "artifacts",
    ] {
        alike(command, &|id| stranger.muster(&[command, id]).exits(125).stderr);
    }
    for command in ["say", "answer"] {
        alike(command, &|id| stranger.muster(&[command, id, "yes"]).exits(125).stderr);
    }
    let document = api.document();
    let routes =
        document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("/jobs/{id}"));
    let routes: Vec<_> = routes
        .flat_map(|(path, item)| {
            item.as_object().unwrap().keys().map(move |method| format!("{} {path}", method.to_uppercase()))
        })
        .collect();
    for route in &routes {
        let body = match route.as_str() {
            "POST /jobs/{id}/egress" => json!({"allow": ["example.com"]}),
            "POST /jobs/{id}/say" | "POST /jobs/{id}/answer" => json!({"text": "yes"}),
            _ => json!({}),
        };
        let asked =
            route.replace("/artifact", "/artifact?path=a").replace("/service-log", "/service-log?name=a");
        alike(route, &|id| api.send(&asked.replace("{id}", id), body.clone()).json(404).to_string());
    }
    let calls: Vec<_> =
        grpc::calls().into_iter().filter(|(_, first)| ["id", "job"].contains(&first.as_str())).collect();
    for (name, _) in &calls {
        alike(name, &|id| {
            let refusal = grpc::block_on(async {
                grpc::call(grpc::channel(&grpc::login(&stranger)), name, id.to_owned()).await
            });
            refusal
                .map_or_else(
                    |status| format!("{} {}", status.code(), status.message()),
                    |()| panic!("{name} is answered"),
                )
                .replace(&format!(" {id}"), &format!(" {}", &ABSENT[..id.len()]))
        });
    }
    assert!(routes.len() > 12 && calls.len() > 15, "{routes:?} {calls:?}");
    for page in
        ["/jobs/{id}", "/jobs/{id}/log", "/jobs/{id}/transcript", "/jobs/{id}/change", "/compare?job={id}"]
    {
        assert_eq!(console.get(&page.replace("{id}", &done)).status, 404, "{page}");
    }

    assert_has(&lab.reader(&hub, "auditor", "viewer").ok(&["diff", &done]), "+confidential");
    assert_eq!(lab.person(&hub, "guest", "viewer").json(&["jobs"]), json!([]));
}

#[test]
fn a_teammate_continues_and_retries_with_their_own_secrets() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.scripted_fleet(kind, "", &[]);
    let dev = lab.teammate(&repo, "dev");
    let first = repo.ask("scripted", &["-e", "MINE=private-word"], "echo \"one $MINE\" | wc -w > words");
    assert_eq!(dev.file(&dev.ended(&first, "succeeded"), "words"), "2");

    let retried = dev.json(&["retry", &first]);
    assert_eq!((&retried["submitter"], dev.file(&retried, "words")), (&json!("dev"), "1".to_owned()));
    assert_eq!(dev.file(&dev.json(&["continue", &first, "cp $talk turns"]), "turns"), "turn\nturn");
    dev.muster(&["rm", &first]).exits(125).says("only they or an admin");

    hub.muster_with_input(&["secret", "set", "KEY"], "an-admins-value").exits(0);
    let with_key = repo.job(&["--secret", "KEY"], "true");
    dev.muster(&["retry", text(&with_key["id"])]).exits(125).says("dev may not use the secret KEY");
}

#[test]
fn a_name_that_is_given_out_again_has_nothing_of_its_last_holder() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &["--allow-host", "trusted"]);
    let dev = lab.teammate(&repo, "dev");
    hub.muster_with_input(&["secret", "set", "KEY", "--user", "dev"], "a-value-for-dev").exits(0);
    dev.job(&[], "true");
    dev.job(&["--no-repo"], "true");
    lab.person(&hub, "trusted", "submitter");
    ["dev", "trusted"].iter().for_each(|name| drop(hub.ok(&["user", "revoke", name])));

    let heir = lab.machine("heir");
    heir.ok(&["login", &hub.token(&["--role", "submitter", "--name", "dev"])]);
    assert_eq!((heir.json(&["jobs"]), heir.json(&["repo", "list"])), (json!([]), json!([])));
    heir.run(&["--no-repo", "--secret", "KEY"], "true").exits(125).says("may not use the secret");
    hub.muster(&["token", "create", "--role", "submitter", "--name", "trusted"])
        .exits(125)
        .says("allow_host");
}

#[test]
fn logging_out_ends_that_login_and_no_other() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (laptop, desk, thief) =
        (lab.person(&hub, "dev", "submitter"), lab.machine("desk"), lab.machine("thief"));
    desk.ok(&["login", &hub.token(&["--role", "submitter", "--name", "dev"])]);
    thief.shell(&format!("cp -r {:?} $MUSTER_HOME", laptop.state));
    laptop.ok(&["logout"]);
    assert!(!laptop.home().login_file().exists());
    thief.muster(&["jobs"]).exits(125).says("revoked");
    desk.ok(&["jobs"]);
}
