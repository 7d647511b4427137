//! Host groups, the ceiling, secrets and repositories' defaults, as admins and submitters meet them.

use crate::lab::{Kind, Lab, Machine, Repo, assert_has, files_containing, text, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};

const VALUE: &str = "s3cr3t-Value-0123456789";

/// Submits a job that waits, since the hub has no node, and returns its rules.
#[track_caller]
fn rules(person: &Machine, flags: &[&str]) -> String {
    let id = person.detach(&[&["--queue"], flags].concat(), "true");
    let listed = person.ok(&["egress", "list", &id]);
    listed.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn refused(person: &Machine, flags: &[&str], why: &str) {
    person.run(&[&["--no-repo", "--queue", "--detach"], flags].concat(), "true").exits(125).says(why);
}

#[track_caller]
fn set_secret(machine: &Machine, arguments: &[&str], value: &str) -> String {
    machine.muster_with_input(&[&["secret", "set"], arguments].concat(), value).exits(0).stderr
}

/// A script that succeeds only if the variable holds the value, and that does not hold the value itself.
fn holds(variable: &str, value: &str) -> String {
    let digest = muster_common::base::keys::sha256_hex(value.as_bytes());
    format!("printf %s \"${variable}\" | sha256sum | grep -q {digest}")
}

#[test]
fn a_malformed_rule_is_bad_usage_and_is_named() {
    let lab = Lab::new();
    let machine = lab.machine("user");
    for rule in ["https://example.com", "example.com:0", "FETCH example.com", "a*.example.com", "10.0.0.0/8"]
    {
        for command in [
            &["run", "--no-repo", "--allow", rule, "--", "true"][..],
            &["egress", "allow", "7f3k", rule],
            &["policy", "group", "web", rule],
            &["policy", "ceiling", rule],
            &["repo", "set", "--setup-allow", rule],
            &["secret", "set", "KEY", "--host", rule],
        ] {
            machine.muster(command).exits(2).says(&format!("the rule `{rule}` is malformed"));
        }
    }
    machine.muster(&["policy", "group", "web", "GET", "example.com"]).exits(2).says("quote the two");
    machine
        .run(&["--isolation", "host", "--allow", "example.com"], "true")
        .exits(2)
        .says("could not be enforced");
    assert_eq!(machine.home().running(Daemon::Hub), None);
}

#[test]
fn a_job_picks_within_the_ceiling_and_from_the_groups() {
    let lab = Lab::new();
    let hub = lab.hub();
    let dev = lab.person(&hub, "dev", "submitter");
    let allow = |rule| rules(&dev, &["--no-repo", "--allow", rule]);
    assert_eq!(dev.json(&["policy", "show"]), json!({"ceiling": null, "groups": {}}));
    assert_eq!(allow("other.example.org:80"), "rules other.example.org:80");
    refused(&dev, &["--allow", "127.0.0.1:8080"], "names a private address");
    refused(&dev, &["--allow", "@web"], "no host group @web");
    dev.muster(&["policy", "group", "web", "example.com"]).exits(125).says("needs the admin role");

    hub.ok(&["policy", "group", "web", "GET docs.example.org/a/*", "127.0.0.1:8080"]);
    assert_eq!(allow("@web"), "rules GET docs.example.org/a/*, 127.0.0.1:8080");
    hub.muster(&["policy", "ceiling", "@none"]).exits(125).says("no host group @none");
    assert_eq!(
        hub.json(&["policy", "ceiling", "@web", "*.example.com"]),
        json!({"ceiling": ["@web", "*.example.com"], "groups": {"web": ["GET docs.example.org/a/*", "127.0.0.1:8080"]}})
    );
    for within in ["api.example.com", "GET docs.example.org/a/b", "127.0.0.1:8080"] {
        assert_eq!(allow(within), format!("rules {within}"));
    }
    for outside in ["example.com", "api.example.com:80", "docs.example.org", "POST docs.example.org/a/b", "*"]
    {
        [&dev, &hub].iter().for_each(|person| refused(person, &["--allow", outside], "outside the ceiling"));
    }

    let id = dev.detach(&["--no-repo", "--queue"], "true");
    dev.muster(&["egress", "allow", &id, "example.org"]).exits(125).says("outside the ceiling");
    let other = lab.reader(&hub, "other", "submitter");
    other.muster(&["egress", "allow", &id, "api.example.com"]).exits(125).says("only they or an admin");
    assert_has(&dev.ok(&["egress", "allow", &id, "api.example.com"]), "when the job starts");
    assert_has(&dev.ok(&["egress", "list", &id]), "api.example.com");
    assert_eq!(dev.json(&["egress", "list", &id]), json!([]));
    dev.ok(&["cancel", &id]);
    dev.muster(&["egress", "allow", &id, "www.example.com"]).exits(125).says("has ended");

    assert_eq!(hub.json(&["policy", "group", "web", "--remove"])["groups"], json!({}));
    refused(&dev, &["--allow", "127.0.0.1:8080"], "outside the ceiling");
    assert_eq!(hub.json(&["policy", "ceiling", "--nothing"])["ceiling"], json!([]));
    refused(&dev, &["--allow", "api.example.com"], "outside the ceiling");
    assert_eq!(hub.json(&["policy", "ceiling", "--remove"])["ceiling"], Value::Null);
    assert_eq!(allow("example.org"), "rules example.org");
}

#[test]
fn a_repository_gives_its_defaults_to_its_users_jobs() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (ours, dev) = (Repo::new(&hub, "repo"), lab.person(&hub, "dev", "submitter"));
    let theirs = Repo::made_by(&dev, "repo", &format!("git clone -q {} repo", ours.folder.display()));
    let added = ours.json(&["repo", "add"]);
    let id = text(&added["id"]);
    assert_eq!((&added["added"], dev.json(&["repo", "list"])), (&json!(true), json!([])));
    ours.ok(&["repo", "set", "--allow", "api.example.com", "--setup-allow", "packages.example.com"]);
    assert_eq!(rules(&theirs, &[]), "rules none");
    theirs.muster(&["repo", "set", "--allow", "example.org"]).exits(125).says("needs the admin role");

    let set = hub.json(&["repo", "set", &id[..8], "--user", "dev"]);
    assert_eq!(
        (&set["allow"], &set["setup_allow"]),
        (&json!(["api.example.com"]), &json!(["packages.example.com"]))
    );
    assert_eq!(rules(&theirs, &[]), "rules api.example.com");
    assert_eq!(
        rules(&theirs, &["--setup", "true"]),
        "rules api.example.com setup rules packages.example.com"
    );
    hub.ok(&["repo", "set", "repo", "--allow", "www.example.com", "--clear", "setup-allow"]);
    assert_eq!(rules(&theirs, &["--setup", "true"]), "rules www.example.com");
    hub.ok(&["policy", "ceiling", "api.example.com"]);
    assert_eq!(rules(&theirs, &[]), "rules none");
    ours.muster(&["repo", "set", "--allow", "example.org"]).exits(125).says("outside the ceiling");
    ours.muster(&["repo", "set"]).exits(2).says("nothing to set");
    ours.muster(&["repo", "set", "--user", "dev", "--clear", "user"]).exits(2).says("leave one out");
    hub.muster(&["repo", "set", "zzzzzzzzzzzzz", "--user", "dev"]).exits(125).says("no repository's id");

    let remote = hub.json(&["repo", "add", "https://bot:hunter2hunter2@example.com/team/app.git"]);
    assert_eq!(remote["origin"], "url:example.com/team/app");
    assert_eq!(hub.json(&["repo", "set", "git@example.com:team/app", "--secret", "KEY"])["id"], remote["id"]);
    assert_eq!(files_containing(&hub.state, b"hunter2hunter2").len(), 0);
}

#[test]
fn setup_steps_run_first_and_the_command_is_what_is_listed() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    set_secret(&hub, &["REGISTRY"], VALUE);
    repo.ok(&["repo", "set", "--setup-secret", "REGISTRY"]);
    let first = format!("{} && echo one > order", holds("REGISTRY", VALUE));
    let flags = ["--setup", &first, "--setup", "echo two >> order", "--allow", "example.com"];
    let job = repo.job(&flags, "echo x$REGISTRY >> order");
    assert_eq!(repo.file(&job, "order"), "one\ntwo\nx");
    let (listed, shown) = (hub.ok(&["jobs"]), hub.ok(&["show", text(&job["id"])]));
    assert!(listed.contains("echo x") && !listed.contains("printf"), "{listed}");
    let field = |name| shown.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(field("command").contains("echo x") && !field("command").contains("echo two"), "{shown}");
    assert_has(field("allow"), "example.com");
    assert_eq!(repo.run(&["--setup", "exit 7"], "echo ran").exits(7).stdout, "");
}

#[test]
fn a_secret_is_for_those_whom_an_admin_names_and_is_never_read_back() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, worker, _) = lab.fleet(kind, &[]);
    let (named, other) = (lab.person(&hub, "named", "submitter"), lab.person(&hub, "other", "submitter"));
    named.muster_with_input(&["secret", "set", "KEY"], VALUE).exits(125).says("needs the admin role");
    refused(&named, &["--secret", "KEY"], "there is no secret KEY");
    assert_eq!(set_secret(&hub, &["KEY", "--user", "named"], &format!("\u{feff}{VALUE}\r\n")), "");
    hub.muster_with_input(&["secret", "set", "KEY", "--user", "other"], "").exits(2).says("left as it was");

    let flags = ["--no-repo", "--secret", "KEY"];
    let job = named.job(&flags, &format!("{}; echo \"is $KEY\"", holds("KEY", VALUE)));
    hub.job(&flags, &holds("KEY", VALUE));
    refused(&other, &["--secret", "KEY"], "muster secret set KEY --user named --user other");
    let id = text(&job["id"]);
    assert_has(&hub.ok(&["show", id]), "KEY");
    for command in [&["secret", "list"][..], &["show", id], &["logs", id], &["receipt", id]] {
        for shown in [hub.ok(command), hub.ok(&[&["--json"], command].concat())] {
            assert!(!shown.is_empty() && !shown.contains(VALUE), "{shown}");
        }
    }
    worker.await_clean();
    for machine in [&hub, &worker] {
        assert_eq!(files_containing(&machine.state, VALUE.as_bytes()), [""; 0].map(std::path::PathBuf::from));
    }

    // Only one line break goes.
    assert_has(
        &set_secret(&hub, &["KEY", "--raw"], "another value\n\n"),
        "keeps the users that it had (named)",
    );
    named.job(&flags, &holds("KEY", "another value\n"));
    set_secret(&hub, &["KEY", "--user", "other"], VALUE);
    named.muster(&["retry", id]).exits(125).says("named may not use the secret KEY");
    hub.ok(&["secret", "rm", "KEY"]);
    refused(&other, &["--secret", "KEY"], "there is no secret KEY");
    hub.muster(&["secret", "rm", "KEY"]).exits(125).says("no secret KEY");
}

#[test]
fn a_new_value_stays_bound_to_its_hosts_and_a_bad_one_is_refused() {
    let lab = Lab::new();
    let hub = lab.hub();
    assert_has(&set_secret(&hub, &["KEY", "--host", "api.example.com"], "short"), "fewer than 8 characters");
    assert_has(&set_secret(&hub, &["KEY"], VALUE), "keeps the hosts that it had (api.example.com)");
    assert_eq!(hub.json(&["secret", "list"])[0]["hosts"], json!(["api.example.com"]));
    assert_eq!(rules(&hub, &["--no-repo", "--secret", "KEY"]), "rules api.example.com");
    refused(&hub, &["--secret", "KEY", "--isolation", "host"], "bound to a host");
    for (value, why) in [("two\nlines of it", "must be one line"), ("a NUL \0 in it", "NUL byte")] {
        hub.muster_with_input(&["secret", "set", "KEY"], value).exits(2).says(why);
    }
    let set = format!("{} secret set OTHER 2>&1 || echo $?", env!("CARGO_BIN_EXE_muster"));
    for (input, why) in [("yes", "at most 64 KiB\n2"), ("printf 'not text \\377'", "with base64 for one\n2")]
    {
        assert_has(&hub.shell(&format!("{input} | {set}")), why);
    }
    hub.muster(&["secret", "set", "2FA"]).exits(2).says("do not start with a digit");
    hub.muster(&["secret", "set", "KEY", "--host", "*"]).exits(2).says("not a host for a secret");
}

#[test]
fn a_terminal_does_not_show_the_value_that_is_typed() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, ..) = lab.fleet(kind, &[]);
    let (mut ours, mut theirs, none) = (0, 0, std::ptr::null_mut::<u8>());
    // SAFETY: the first two pointers are to live integers, and the others may be null.
    assert_eq!(unsafe { libc::openpty(&mut ours, &mut theirs, none.cast(), none.cast(), none.cast()) }, 0);
    // SAFETY: both were just opened, and nothing else owns them.
    let [ours, theirs] = [ours, theirs].map(|number| unsafe { OwnedFd::from_raw_fd(number) });
    let (mut terminal, mut command) = (std::fs::File::from(ours), hub.command(&["secret", "set", "KEY"]));
    command
        .stdin(theirs.try_clone().unwrap())
        .stdout(theirs.try_clone().unwrap())
        .stderr(theirs.try_clone().unwrap());
    let mut child = command.spawn().unwrap();
    rustix::io::ioctl_fionbio(&terminal, true).unwrap();
    let mut screen = Vec::new();
    for (awaited, typed) in [("Value of KEY: ", format!("{VALUE}\n")), ("stored KEY", String::new())] {
        until(awaited, || {
            let _ = terminal.read_to_end(&mut screen);
            String::from_utf8_lossy(&screen).contains(awaited)
        });
        terminal.write_all(typed.as_bytes()).unwrap();
    }
    assert!(child.wait().unwrap().success());
    assert!(!String::from_utf8_lossy(&screen).contains(VALUE));
    assert!(
        rustix::termios::tcgetattr(&theirs).unwrap().local_modes.contains(rustix::termios::LocalModes::ECHO)
    );
    hub.job(&["--no-repo", "--secret", "KEY"], &holds("KEY", VALUE));
}

#[test]
fn a_node_on_which_a_stranger_may_run_unconfined_gets_no_secret() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    let (dev, _) = (lab.person(&hub, "dev", "submitter"), lab.person(&hub, "guest", "submitter"));
    let shared = lab.node(&hub, "shared", kind, &["--allow-host", "guest"]);
    set_secret(&hub, &["KEY", "--user", "dev"], VALUE);
    let flags = ["--no-repo", "--secret", "KEY"];
    dev.run(&flags, "true").exits(125).says("lets guest run unconfined");
    let waiting = dev.detach(&[&flags[..], &["--queue"]].concat(), &holds("KEY", VALUE));
    dev.job(&["--no-repo"], "true");
    lab.node(&hub, "strict", kind, &[]);
    assert_eq!(dev.await_job(&waiting, "succeeded")["node"], "strict");

    // What was granted at submit is checked again when the node asks for the value.
    set_secret(&hub, &["KEY", "--user", "dev", "--user", "guest"], VALUE);
    let flags = [&flags[..], &["--node", "shared"]].concat();
    dev.job(&flags, &holds("KEY", VALUE));
    hub.ok(&["node", "drain", "shared"]);
    let late = dev.detach(&[&flags[..], &["--queue"]].concat(), "echo ran");
    set_secret(&hub, &["KEY", "--user", "dev"], VALUE);
    hub.ok(&["node", "resume", "shared"]);
    dev.muster(&["wait", &late]).exits(125).says("is not for guest");
    assert_eq!(dev.muster(&["logs", &late]).stdout, "");
    shared.await_clean();
}

#[test]
fn a_secret_on_a_node_stays_there_and_draws_its_owners_jobs() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, ..) = lab.fleet(kind, &[]);
    let (dev, keeper) = (lab.person(&hub, "dev", "submitter"), lab.node(&hub, "keeper", kind, &[]));
    dev.muster(&["secret", "set", "KEY", "--on-node"]).exits(125).says("holds no node");
    keeper.muster(&["secret", "set", "KEY", "--on-node"]).exits(2).says("name one with --user");
    assert_eq!(set_secret(&keeper, &["KEY", "--on-node", "--user", "dev"], VALUE), "");
    keeper.muster(&["secret", "set", "KEY", "--on-node", "--user", "dev"]).exits(2).says("left as it was");
    assert_eq!(
        hub.json(&["secret", "list"]),
        json!([{"name": "KEY", "node": "keeper", "users": ["dev"], "hosts": [], "team": null, "updated_at": null}])
    );
    let flags = ["--no-repo", "--secret", "KEY"];
    assert_eq!(dev.job(&flags, &holds("KEY", VALUE))["node"], "keeper");
    dev.run(&[&flags[..], &["--node", "worker"]].concat(), "true")
        .exits(125)
        .says("does not keep the secret KEY");
    refused(&hub, &["--secret", "KEY"], "there is no secret KEY");
    for machine in [&hub, &keeper] {
        assert_eq!(files_containing(&machine.state, VALUE.as_bytes()).len(), 0);
    }

    keeper.ok(&["login", &hub.token(&["--role", "submitter", "--name", "local"])]);
    keeper.muster(&["secret", "rm", "KEY", "--on-node"]).exits(125).says("add --user dev");
    keeper.ok(&["secret", "rm", "KEY", "--on-node", "--user", "dev"]);
    assert_eq!(hub.json(&["secret", "list"]), json!([]));
    hub.kill(Daemon::Hub);
    assert_has(&set_secret(&keeper, &["LATER", "--on-node"], VALUE), "when the node next connects");
    hub.start_hub();
    until("the hub has learnt the name", || hub.json(&["secret", "list"])[0]["users"] == json!(["local"]));
}
