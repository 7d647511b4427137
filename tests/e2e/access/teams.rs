//! Two teams on one hub, each of which tries every call, route and page on the other.

use super::company::{Company, post};
use crate::fakes::web::Server;
use crate::lab::fetch::{Visitor, fetch};
use crate::lab::gitea::{self, Gitea};
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, grpc, text, until};
use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use serde_json::{Value, json};
use std::cell::RefCell;

/// One team as its admin has it, with one of everything.
struct Side {
    team: &'static str,
    browser: Visitor,
    repo: Repo,
    token: String,
    receiver: Server,
    /// Each id or name that a request can give, beside one like it that nothing has.
    things: Vec<(String, String)>,
    /// What else the other team must never be shown.
    words: Vec<String>,
    /// What the other team has learnt of this one, so that one run shows every leak.
    leaks: RefCell<Vec<String>>,
}

impl Side {
    fn new(lab: &Lab, company: &Company, team: &'static str, admin: &str, cents: u32) -> Self {
        let (hub, (browser, machine)) = (&company.ops.hub, company.person(lab, admin));
        let (receiver, mark) = (Server::plain("127.0.0.1", None), format!("{team}-confidential"));
        hub.ok(&["webhook", "add", team, &format!("http://{}/", receiver.host), "--team", team]);
        hub.ok(&["team", "set", team, "--daily-budget", &format!("9{cents}")]);
        let (node, secret) = (format!("{team}-machine"), format!("{team}_only").to_uppercase());
        lab.machine(&node).ok(&[
            "node",
            "join",
            &hub.token(&["--role", "node", "--team", team]),
            "--name",
            &node,
        ]);

        let repo = Repo::made_by(&machine, "repo", "git init -q -b trunk repo");
        let origin = format!("{}/{mark}/app.git", company.gitea.front.url);
        repo.commit(&format!("git remote add origin {origin}; echo {mark} > a.txt"));
        let repository = text(&hub.json(&["repo", "set", &origin, "--team", team])["id"]).to_owned();
        repo.muster_with_input(&["secret", "set", &secret], &format!("the value of {team}")).exits(0);
        repo.ok(&["repo", "set", "--secret", &secret]);
        repo.muster_with_input(&["context", "instructions", &mark, "-", "--repo", "."], &mark).exits(0);
        let script = format!(
            "spend {cents}; test \"${secret}\" = \"the value\"' of {team}' && echo {mark} | tee new >&2"
        );
        let done = repo.ask("scripted", &[], &script);
        assert_eq!(repo.ended(&done, "succeeded")["team"], team);
        let waiting =
            repo.detach(&["--no-repo", "--queue", "--label", &format!("{mark}=1")], &format!("echo {mark}"));
        let add = ["schedule", "add", "yearly", "--cron", "@yearly", "--time-zone", "UTC", "-f", "-"];
        repo.muster_with_input(&add, "command = 'true'\nno_repo = true").exits(0);

        let mut things =
            Vec::from([done, waiting, repository].map(|id| (id.clone(), format!("{}zzzzzzzzzzz", &id[..1]))));
        things.extend(
            [node, format!("{team}.yearly"), team.to_owned(), secret.clone()]
                .map(|name| (name.clone(), name.to_lowercase().replace(team, "nobody"))),
        );
        let words = vec![
            mark,
            secret,
            format!("$0.{cents}"),
            format!("$9{cents}"),
            format!(":\"{admin}\""),
            format!(">{admin}<"),
        ];
        let token = repo.ok(&["api-token", "create", "test", "--role", "admin"]);
        Self { team, browser, repo, token, receiver, things, words, leaks: RefCell::default() }
    }

    /// Its status and its body.
    fn ask_api(&self, method: &str, path: &str, body: &Value) -> String {
        let (url, bearer) = (format!("{}{path}", self.browser.site), format!("Bearer {}", self.token));
        let answer = fetch(method, &url, &[("Authorization", &bearer)], &body.to_string()).unwrap();
        format!("{} {}", answer.status, answer.body)
    }

    fn marks(&self) -> impl Iterator<Item = &String> {
        // The team's name alone is too short to look for.
        self.things.iter().map(|(thing, _)| thing).filter(|thing| *thing != self.team).chain(&self.words)
    }

    fn is_not_in(&self, place: &str, answer: &str) {
        for mark in self.marks() {
            if let Some((before, _)) = answer.split_once(mark) {
                let context =
                    String::from_iter(before.chars().skip(before.chars().count().saturating_sub(200)));
                self.leaks.borrow_mut().push(format!("{place} tells of {mark}, after: {context}"));
            }
        }
    }

    /// Asking for each of this team's things must get the answer for something that does not exist.
    fn seems_absent(&self, place: &str, ask: impl Fn(&str) -> String) {
        for (thing, absent) in &self.things {
            let (answer, expected) = (ask(thing), ask(absent));
            if answer.replace(thing, absent) != expected.replace(thing, absent) {
                self.leaks
                    .borrow_mut()
                    .push(format!("{place} answers for {thing}: {answer}, and for {absent}: {expected}"));
            }
            self.is_not_in(place, &answer.replace(thing, ""));
        }
    }
}

/// Any message, as its bytes.
#[derive(Debug, Default)]
struct Raw(Vec<u8>);

impl prost::Message for Raw {
    fn merge(&mut self, mut bytes: impl Buf) -> Result<(), prost::DecodeError> {
        self.0.put(bytes.copy_to_bytes(bytes.remaining()));
        Ok(())
    }

    fn merge_field(
        &mut self,
        _: u32,
        _: WireType,
        _: &mut impl Buf,
        _: DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        unreachable!("`merge` takes all")
    }

    fn encode_raw(&self, _: &mut impl BufMut) {}

    fn encoded_len(&self) -> usize {
        0
    }

    fn clear(&mut self) {}
}

/// All that a call with that first field answers.
async fn whole_answer(
    channel: tonic::transport::Channel,
    name: &str,
    first: &str,
) -> Result<String, tonic::Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let (path, codec) =
        (format!("/muster.v1.{name}").parse().unwrap(), tonic_prost::ProstCodec::<String, Raw>::default());
    let mut messages =
        client.server_streaming(tonic::Request::new(first.to_owned()), path, codec).await?.into_inner();
    let mut all = String::new();
    while let Some(Raw(bytes)) = messages.message().await? {
        all += &String::from_utf8_lossy(&bytes);
    }
    Ok(all)
}

/// With `about`, each of these asks for every thing of that team. Without, it makes the requests that name nothing,
/// and returns all their answers.
fn try_every_call(asker: &Side, about: Option<&Side>) -> String {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let channel = runtime.block_on(async { grpc::channel(&grpc::login(&asker.repo)) });
    let ask = |name: &str, first: &str| {
        let answer = runtime.block_on(whole_answer(channel.clone(), name, first));
        answer.unwrap_or_else(|status| format!("{} {}", status.code(), status.message()))
    };
    let (mut seen, mut named) = (String::new(), 0);
    // The first would end the login, and the second carries the pages, which are tried below.
    for (name, first) in
        grpc::calls().iter().filter(|(name, _)| !["Access/LogOut", "Console/Tunnel"].contains(&name.as_str()))
    {
        if about.is_none() {
            seen += &ask(name, "");
        }
        // That call makes the caller's own secret of whatever name.
        if ["id", "job", "name", "node", "team", "repository"].contains(&first.as_str())
            && name != "Policy/SetSecret"
        {
            about.inspect(|other| other.seems_absent(name, |thing| ask(name, thing)));
            named += 1;
        }
    }
    assert!(named > 40, "{named}");
    seen
}

fn try_every_route(asker: &Side, about: Option<&Side>) -> String {
    let document = asker.ask_api("GET", "/api/v1/openapi.json", &json!({}));
    let document: Value = document.strip_prefix("200 ").unwrap().parse().unwrap();
    let (mut seen, mut named) = (asker.ask_api("GET", "/metrics", &json!({})), 0);
    assert!(
        seen.contains("muster_jobs{state=\"queued\"} 1\n") && !seen.contains("job_wait_seconds"),
        "{seen}"
    );
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let (body, query) = match text(&operation["operationId"]) {
                "add_members" | "remove_members" => (json!({"people": ["writer"]}), ""),
                "allow_egress" => (json!({"allow": ["example.com"]}), ""),
                "get_usage" => (json!({}), "?by=team&by=person&by=repository"),
                _ if path.ends_with("/say") || path.ends_with("/answer") => (json!({"text": "yes"}), ""),
                _ if path.ends_with("/artifact") => (json!({}), "?path=a"),
                _ if path.ends_with("/service-log") => (json!({}), "?name=a"),
                _ => (json!({}), ""),
            };
            let ask = |thing: &str| {
                let path = path.replace("{id}", thing).replace("{name}", thing);
                asker.ask_api(&method.to_uppercase(), &format!("/api/v1{path}{query}"), &body)
            };
            if path.contains('{') {
                about.inspect(|other| other.seems_absent(&format!("{method} {path}"), ask));
                named += 1;
            } else if about.is_none() {
                seen += &ask("");
            }
        }
    }

    assert!(named > 40, "{named}");
    seen
}

fn try_every_page(asker: &Side, about: Option<&Side>) -> String {
    let routes = include_str!("../../../hub/src/api/console/mod.rs").split(".route(").skip(1);
    let mut paths = Vec::from_iter(routes.map(|route| route.split('"').nth(1).unwrap().to_owned()));
    // The first never ends, and the others tell of no job.
    paths.retain(|path| {
        !["/live", "/sign-out", "/sign-in/{secret}", "/assets/{name}"].contains(&path.as_str())
    });
    paths.extend(
        ["log", "transcript", "changes", "network", "receipt", "cancel", "retry"]
            .map(|tab| format!("/jobs/{{id}}/{tab}")),
    );
    paths.extend(["drain", "revoke", "doctor"].map(|action| format!("/nodes/{{name}}/{action}")));
    paths.extend(["/live?job={id}", "/compare?job={id}"].map(str::to_owned));
    let mut seen = String::new();
    for path in &paths {
        let other = match (about, path.contains('{')) {
            (Some(other), true) => other,
            (None, false) => {
                seen += &asker.browser.get(path).body;
                continue;
            }
            _ => continue,
        };
        let filled =
            |thing: &str| path.replace("{id}", thing).replace("{name}", thing).replace(['{', '}'], "");
        let main = |page: &str| {
            page.split("<main")
                .nth(1)
                .and_then(|main| main.split("</main>").next())
                .unwrap_or_default()
                .to_owned()
        };
        let shown = |answer: crate::lab::fetch::Answer| {
            format!(
                "{} {}",
                answer.status,
                if answer.status == 200 { String::new() } else { main(&answer.body) }
            )
        };
        other.seems_absent(path, |thing| shown(asker.browser.get(&filled(thing))));
        other.seems_absent(path, |thing| shown(post(&asker.browser, &filled(thing), "do=remove")));
    }
    for path in ["/nodes/worker", "/jobs?node=worker", "/jobs?q=echo", "/audit?action=job"] {
        seen += &asker.browser.get(path).body;
    }

    assert!(paths.len() > 30, "{paths:?}");
    seen
}

type Tries = fn(&Side, Option<&Side>) -> String;
const WAYS_IN: [(&str, Tries); 3] =
    [("gRPC", try_every_call), ("the JSON API", try_every_route), ("the console", try_every_page)];

fn state_of(hub: &Machine) -> Vec<Value> {
    ["team", "schedule", "trigger", "repo", "secret"].map(|noun| hub.json(&[noun, "list"])).into()
}

#[test]
fn two_teams_sign_in_and_neither_sees_the_other() {
    let (kind, program, lab) = (need!(Kind::host()), need!(gitea::program()), Lab::new());
    let company = Company::start(&lab, kind, Gitea::start(&lab, &program), "");
    let hub = &company.ops.hub;
    let (mut web, shop) =
        (Side::new(&lab, &company, "web", "owner", 17), Side::new(&lab, &company, "shop", "reader", 23));

    let (app, file) = (format!("{}/owner/app", company.gitea.front.url), "command = 'true'");
    company.ops.repo.ok(&["repo", "set", "--team", "web"]);
    web.repo
        .muster_with_input(
            &["trigger", "add", "asked", "--on", "mention", "--file", "-", "--repo", &app],
            file,
        )
        .exits(0);
    web.repo.muster_with_input(&["campaign", "start", "bump", "--file", "-", "--repo", &app], file).exits(0);
    until("the campaign is done", || web.repo.json(&["campaign", "show", "bump"])["state"] == "done");
    web.things.extend(["web.asked", "web.bump"].map(|name| (name.to_owned(), name.replace("web", "nobody"))));
    web.words.push("owner/app".to_owned());
    shop.repo.muster(&["run", "--repo", &app, "--", "true"]).exits(125).says("cannot fetch");
    // The try has left them a repository of their own, with nothing in it.
    shop.repo.ok(&["repo", "rm", &app]);

    // A team's admin must not get a secret of the hub out of a job that an admin of the hub runs.
    hub.muster_with_input(&["secret", "set", "HUB_KEY"], "the value of the hub").exits(0);
    web.repo.ok(&["repo", "set", &app, "--secret", "HUB_KEY"]);
    company.ops.repo.run(&[], "test -z \"$HUB_KEY\"").exits(0).says("the team web has no secret HUB_KEY");

    company.restart();
    let before = state_of(hub);
    for (asker, other) in [(&web, &shop), (&shop, &web)] {
        // Each way in does show a team its own, so finding nothing of the other means something.
        for (way, try_all) in WAYS_IN {
            let seen = try_all(asker, None);
            other.is_not_in(way, &seen);
            for own in asker.things[..5].iter().map(|(thing, _)| thing).chain(&asker.words[..2]) {
                assert!(seen.contains(own), "{way} does not show {} its own {own}", asker.team);
            }
        }
        let (waiting, node) = (&asker.things[1].0, &other.things[3].0);
        other.is_not_in("why", &asker.repo.ok(&["why", waiting]));
        asker.repo.run(&["--no-repo", "--node", node], "true").exits(125).says("no node is named");
        asker.repo.run(&["--secret", &other.words[1]], "true").exits(125).says("has no secret");

        let heard = || {
            String::from_iter(
                asker.receiver.requests().iter().map(|request| String::from_utf8_lossy(&request.body)),
            )
        };
        until("its webhook has heard of its last job", || heard().contains(waiting));
        other.is_not_in("a webhook", &heard());
    }
    // These come last, since a team's audit log repeats what it has asked for.
    for (asker, other) in [(&web, &shop), (&shop, &web)] {
        WAYS_IN.iter().for_each(|(_, try_all)| drop(try_all(asker, Some(other))));
        assert_eq!(other.leaks.take(), [""; 0]);
        let audit = other.repo.json(&["audit", "--actor", &asker.repo.user_name()]);
        assert_eq!(audit, json!([]), "the tries of one team stand in the other's audit log");
    }
    assert_eq!(state_of(hub), before);
    hub.muster(&["team", "rm", "shop"]).exits(125).says("still has a repository");

    let rows = hub.json(&["usage", "--by", "team"])["rows"].clone();
    assert_eq!(
        [0, 1].map(|row| json!([rows[row]["team"], rows[row]["cost_usd"]])),
        [json!(["shop", 0.23]), json!(["web", 0.17])]
    );
    let console = Visitor::by_link(&hub.ok(&["console"]));
    assert_has(&console.get("/usage").body, "By team");
    assert_has(&console.get("/people").body, "web:owners");
}
