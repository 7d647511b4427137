//! What a release stored still opens, and what it spoke is still spoken.
//!
//! `tests/fixtures/NAME` holds a fleet's state and the protocol, as that release left them. A kept fixture is never
//! changed. `KEEP_FIXTURE=NAME tests/run keep_a_fixture` makes one from the present code.

use crate::lab::{self, Kind, Lab, Machine, Repo, assert_has, components, text};
use muster_common::base::home::Daemon;
use prost::Message;
use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorSet};
use serde_json::Value;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const SECRET: &str = "a-value-for-a-fixture";

fn kept() -> Vec<PathBuf> {
    let kept = lab::entries(FIXTURES.as_ref());
    assert!(!kept.is_empty(), "there is no fixture");
    kept
}

/// A line for each thing that a client or a node can depend on.
fn protocol() -> BTreeSet<String> {
    fn add_enums(lines: &mut BTreeSet<String>, scope: &str, enums: &[EnumDescriptorProto]) {
        for (name, value) in enums.iter().flat_map(|kind| kind.value.iter().map(|value| (kind.name(), value)))
        {
            lines.insert(format!("{scope}.{name}.{} = {}", value.name(), value.number()));
        }
    }
    fn add_messages(lines: &mut BTreeSet<String>, scope: &str, messages: &[DescriptorProto]) {
        for message in messages {
            let scope = format!("{scope}.{}", message.name());
            for field in &message.field {
                let choice = field.oneof_index.map_or("", |index| message.oneof_decl[index as usize].name());
                let (label, kind) = (field.label(), field.r#type());
                let line = format!(
                    "{scope}.{} = {} {label:?} {kind:?}{} {choice}",
                    field.name(),
                    field.number(),
                    field.type_name()
                );
                lines.insert(line.trim_end().to_owned());
            }
            add_enums(lines, &scope, &message.enum_type);
            add_messages(lines, &scope, &message.nested_type);
        }
    }
    let mut lines = BTreeSet::new();
    for file in FileDescriptorSet::decode(muster_proto::DESCRIPTORS).unwrap().file {
        add_enums(&mut lines, file.package(), &file.enum_type);
        add_messages(&mut lines, file.package(), &file.message_type);
        for (service, call) in
            file.service.iter().flat_map(|service| service.method.iter().map(|call| (service.name(), call)))
        {
            let [sends, answers] = [call.client_streaming(), call.server_streaming()]
                .map(|streams| if streams { "stream " } else { "" });
            lines.insert(format!(
                "{}.{service}/{}({sends}{}) {answers}{}",
                file.package(),
                call.name(),
                call.input_type(),
                call.output_type()
            ));
        }
    }
    lines
}

#[test]
fn the_protocol_keeps_all_that_it_had() {
    let now = protocol();
    for fixture in kept() {
        let then = fs::read_to_string(fixture.join("protocol.txt")).unwrap();
        let broken: Vec<_> = then.lines().filter(|line| !now.contains(*line)).collect();
        assert!(
            then.lines().count() > 100 && broken.is_empty(),
            "changed or gone since {fixture:?}: {broken:#?}"
        );
    }
}

/// Whether `now` has all that `then` has.
fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| includes(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

/// Whatever in these files names the old place or port must name the new.
fn relocate(folder: &Path, old: &str, new: &str) {
    let is_movable =
        |file: &PathBuf| file.ends_with("alternates") || file.extension().is_some_and(|end| end == "json");
    for file in lab::files_containing(folder, old.as_bytes()).into_iter().filter(is_movable) {
        fs::write(&file, fs::read_to_string(&file).unwrap().replace(old, new)).unwrap();
    }
}

fn address(hub: &Machine) -> String {
    muster_hub::Listening::of(&hub.home()).unwrap().bound.to_string()
}

#[test]
fn what_a_release_stored_opens_whole() {
    // The trees in it belong to the user that a root node gives its jobs.
    let (kind, ()) = (need!(Kind::host()), need!(components::root()));
    for fixture in kept() {
        let lab = Lab::new();
        let [hub, node, dev] = ["hub", "worker", "dev"].map(|name| lab.machine(name));
        let root = lab.path("");
        hub.shell(&format!("tar -C {root:?} --numeric-owner -xpf {:?}", fixture.join("state.tar.gz")));
        let noted = |name: &str| fs::read_to_string(lab.path(name)).unwrap();
        relocate(&root, &noted("place"), root.to_str().unwrap());
        // A fixture grows old, and retention would free it.
        hub.configure(&format!(
            "keep_logs = '3650days'\nkeep_results = '3650days'\n{}",
            noted("hub/state/muster.toml")
        ));
        node.configure("keep_unused = '3650days'");
        let old_address = address(&hub);
        relocate(&hub.state, &old_address, "127.0.0.1:0");
        hub.start_hub();
        [&node, &dev].iter().for_each(|machine| relocate(&machine.state, &old_address, &address(&hub)));

        let then: Value = serde_json::from_str(&noted("job.json")).unwrap();
        let (id, now) = (text(&then["id"]), dev.json(&["show", text(&then["id"])]));
        assert!(includes(&now, &then), "now: {now:#}\nthen: {then:#}");
        assert_eq!(dev.ok(&["logs", "--raw", id]), noted("log"));
        let console = crate::lab::fetch::Visitor::by_link(&dev.ok(&["console"]));
        let found = console.get(&format!("/jobs?q=scripted&by={}", text(&then["submitter"]))).body;
        assert!(found.contains(&format!("job-{id}")), "{found}");
        assert_eq!(dev.ok(&["receipt", id]), noted("receipt.json"));
        dev.ok(&["verify", lab.path("receipt.json").to_str().unwrap()]);
        assert_has(&hub.ok(&["usage", "--since", "2026-01-01"]), "$0.07");

        node.start_node(&kind.flags());
        let repo = Repo::made_by(&hub, "repo", "true");
        assert_eq!(repo.file(&now, "note"), "first");
        assert_eq!(repo.file(&repo.ended(&noted("undelivered"), "succeeded"), "note"), "late");
        assert_eq!(repo.file(&repo.ended(&noted("queued"), "succeeded"), "note"), "waited");
        let follow_up =
            repo.muster(&["continue", id, "cat $talk note >&2; echo $KEPT $ON_NODE | rev >&2"]).exits(0);
        let backwards: String = SECRET.chars().rev().collect();
        follow_up.says("turn\nturn\nfirst\n").says(&format!("{backwards} {backwards}"));
        assert_eq!(lab::entries(&node.state.join("node/kept")), [""; 0].map(PathBuf::from));
    }
}

#[test]
fn keep_a_fixture() {
    let (kind, (), lab) = (need!(Kind::host()), need!(components::root()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--slots", "1"]);
    lab.person(&hub, "dev", "viewer");
    hub.muster_with_input(&["secret", "set", "KEPT"], SECRET).exits(0);
    node.muster_with_input(&["secret", "set", "ON_NODE", "--on-node", "--user", &hub.user_name()], SECRET)
        .exits(0);
    let flags = ["--secret", "KEPT", "--secret", "ON_NODE", "--check", "test -e note", "--cache", "build"];
    let setup = ["--setup", "mkdir -p build; echo warm > build/file"];
    let id = repo.ask(
        "scripted",
        &[&flags[..], &setup].concat(),
        "spend 7; seq 20000 >&2; seq 3; echo first > note",
    );
    let job = repo.ended(&id, "succeeded");

    let undelivered =
        repo.detach(&[], "echo ready; until [ -e /tmp/go ]; do sleep 0.05; done; echo late > note");
    let queued = repo.detach(&[], "echo waited > note");
    repo.await_log(&undelivered, "ready");
    for (name, content) in [
        ("job.json", job.to_string()),
        ("log", repo.ok(&["logs", "--raw", &id])),
        ("receipt.json", repo.ok(&["receipt", &id])),
        ("undelivered", undelivered.clone()),
        ("queued", queued),
        ("place", lab.path("").display().to_string()),
    ] {
        fs::write(lab.path(name), content).unwrap();
    }
    node.kill(Daemon::Node);
    fs::write(node.tree_of(&undelivered).join("../../tmp/go"), "").unwrap();
    let journal = node.state.join(format!("node/attempts/{undelivered}-1/journal-0"));
    lab::until("the job has ended", || fs::read_to_string(&journal).unwrap().contains("ended"));
    hub.kill(Daemon::Hub);

    let fixture =
        std::env::var("KEEP_FIXTURE").map_or(lab.path("fixture"), |name| Path::new(FIXTURES).join(name));
    // A sandbox's `ca.pem` is a copy of this machine's own root certificates.
    let left_out = ["runtimes/*", "*.log", "*.sample", "hub/cache", "trust/ca.pem", "./fixture"]
        .map(|pattern| format!("--exclude={pattern}"))
        .join(" ");
    hub.shell(&format!("mkdir -p {fixture:?}; set -f; tar -C {:?} --numeric-owner {left_out} -czf {fixture:?}/state.tar.gz .", lab.path("")));
    fs::write(
        fixture.join("protocol.txt"),
        protocol().into_iter().map(|line| line + "\n").collect::<String>(),
    )
    .unwrap();
    assert!(fixture.join("state.tar.gz").metadata().unwrap().len() < 500_000, "it is too large to keep");
}

/// `tests/released` builds the program.
#[test]
#[ignore = "slow; tests/run --full runs it"]
fn jobs_that_run_during_an_upgrade_from_the_release_deliver_and_can_be_cancelled() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let released = PathBuf::from(need!(components::output_of(
        "bash",
        &[&format!("{}/tests/released", lab::release::PROJECT)]
    )));
    let (hub, node) = (lab.machine("hub"), lab.machine("worker"));
    let (old_hub, old_node) = (hub.with_binary(&released), node.with_binary(&released));
    let flags = [&kind.flags()[..], &["--slots", "3"]].concat();
    old_hub.start_hub();
    old_node.ok(&["node", "join", &old_hub.token(&["--role", "node"]), "--name", "worker"]);
    old_node.start_node(&flags);
    old_hub.await_node("worker", "ready");
    let old_repo = Repo::new(&old_hub, "repo");
    let early = Vec::from_iter((0..20).map(|number| {
        old_repo.commit(&format!("echo {number} > number"));
        old_repo.job(&[], "cp number copy")
    }));
    let script = "echo kept > note; echo ready; until [ -e go ]; do sleep 0.05; done";
    let [delivered, cancelled] = [(); 2].map(|()| old_repo.detach(&["--check", "test -e note"], script));
    [&delivered, &cancelled].iter().for_each(|id| old_hub.await_log(id, "ready"));

    hub.kill(Daemon::Hub);
    hub.start_hub();
    hub.await_node("worker", "ready");
    let repo = Repo::made_by(&hub, "repo", "true");
    let on_the_old_node = repo.job(&[], "touch new");
    let verify = |id: &str| repo.muster_with_input(&["verify", "-"], &repo.ok(&["receipt", id])).exits(0);
    verify(text(&on_the_old_node["id"]));
    repo.muster(&["shell", &delivered, "--", "true"]).exits(125).says("too old to confine a shell");
    hub.muster_with_input(&["secret", "set", "ANTHROPIC_API_KEY"], SECRET).exits(0);
    let with_a_key = repo.detach(&["--queue", "--secret", "ANTHROPIC_API_KEY"], "true");
    assert_has(&repo.ok(&["why", &with_a_key]), "too old to keep an agent's key");

    node.kill(Daemon::Node);
    node.start_node(&flags);
    repo.ended(&with_a_key, "succeeded");
    assert_eq!(repo.json(&["cancel", &cancelled])["state"], "cancelled");
    node.let_go(&delivered);
    assert_eq!(repo.file(&repo.ended(&delivered, "succeeded"), "note"), "kept");
    verify(&delivered);
    node.await_clean();

    // The release's packs are merged, and a node that has only the merged ones lacks nothing.
    let packs = || lab::files_under(&hub.state.join("hub/blobs/packs")).len();
    hub.ok(&["gc"]);
    let results = early.len() + 4;
    assert!(packs() <= 12 + results, "{}", packs());
    lab.node(&hub, "new", kind, &[]);
    for (number, job) in early.iter().enumerate() {
        let look =
            repo.run(&["--node", "new", "--after", text(&job["id"])], "git fsck --no-dangling >&2; cat copy");
        assert_eq!(
            (look.exits(0).stdout, repo.file(job, "copy")),
            (format!("{number}\n"), number.to_string())
        );
    }
}
