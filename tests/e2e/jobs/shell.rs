//! `muster shell`: where it runs, who may have one, how it ends, and what the receipt says of it.

use crate::lab::terminal::Terminal;
use crate::lab::{
    Blocked, Kind, Lab, Machine, Repo, Running, assert_has, entries, eventually, sleepers, text,
    unique_sleep, until,
};
use muster_common::base::home::Daemon;
use rustix::process::Signal;
use std::io::{Seek, Write};

const ADMINS: [&str; 2] = ["--allow-host", "@admins"];
const UNTIL_TOLD: &str = "until test -e build/stop; do sleep 0.05; done";

/// A hub, its node, a repository, and a job there that runs until [`let_finish`].
fn waiting_job(lab: &Lab, kind: Kind) -> (Machine, Machine, Repo, String) {
    let (hub, node, repo) = lab.fleet(kind, &ADMINS);
    let id = repo.detach(&[], UNTIL_TOLD);
    (hub, node, repo, id)
}

fn let_finish(node: &Machine, id: &str) {
    node.in_folder(&node.tree_of(id)).shell("mkdir -p build; touch build/stop");
}

fn script<'a>(id: &'a str, script: &'a str) -> [&'a str; 7] {
    ["shell", "--host", id, "--", "sh", "-c", script]
}

/// A shell with three sleepers: a plain one, one in a session of its own, and one that only KILL ends.
fn lingering(person: &Machine, id: &str, seconds: &str) -> Running {
    let line =
        format!("(setsid sleep {seconds} &); (trap '' HUP TERM; exec sleep {seconds}) & sleep {seconds}");
    let shell = person.begin(&script(id, &line));
    until("the shell's processes run", || sleepers(seconds) == 3);
    shell
}

fn shares_the_tree(hub: &Machine, node: &Machine, flags: &[&str], contrast: &str) {
    let repo = Repo::new(hub, "shared");
    hub.muster_with_input(&["secret", "set", "DEPLOY_KEY"], "a-value-for-the-job").exits(0);
    let job = format!(
        "set -e; test -n \"$DEPLOY_KEY\"; echo job > from-job; echo ready
         until echo job 2>/dev/null >> made/by-shell; do sleep 0.05; done; cat made/by-shell; {UNTIL_TOLD}"
    );
    let id = repo.detach(&[flags, &["--secret", "DEPLOY_KEY"]].concat(), &job);
    hub.await_log(&id, "ready");

    let look =
        "cat from-job; pwd; id -u; readlink /proc/self/ns/mnt /proc/self/ns/net; echo ${DEPLOY_KEY-none}";
    let ran = hub.muster(&script(&id, look)).exits(0);
    let ran =
        ran.says("runs on the HOST worker").says(contrast).says("edits live").says("the tree is untrusted");
    let host = hub.shell("id -u; readlink /proc/self/ns/mnt /proc/self/ns/net");
    assert_eq!(ran.stdout, format!("job\n{}\n{host}\nnone\n", node.tree_of(&id).display()));
    assert_eq!(hub.ok(&script(&id, "git status --short; git log --format=%s")), "?? from-job\nchange");
    // The job can add to this file only if it has become the job's.
    hub.ok(&script(&id, "mkdir new; echo shell > new/by-shell; mv new made"));
    hub.await_log(&id, "shell\njob");

    let seconds = unique_sleep();
    let last_words = format!("trap 'echo saved > on-hangup; exit' HUP TERM; sleep {seconds} & wait");
    let open = hub.begin(&script(&id, &last_words));
    until("the shell waits", || sleepers(&seconds) == 1);
    let_finish(node, &id);
    open.finish().exits(125).says("the shell was ended, because");
    let job = hub.await_job(&id, "succeeded");
    assert_eq!(repo.changes(&job), ["A from-job", "A made/by-shell", "A on-hangup"]);
    assert_has(&hub.muster(&["logs", &id]).stderr, &format!("{} had an unconfined shell", hub.user_name()));
    hub.muster(&["shell", &id]).exits(125).says(&format!("muster pull {id}"));

    let receipt = hub.ok(&["receipt", &id]);
    let verified = hub.muster_with_input(&["verify", "--json", "-"], &receipt).exits(0).json();
    let people: Vec<_> =
        verified["receipt"]["shells"].as_array().unwrap().iter().map(|it| &it["by"]).collect();
    assert_eq!(people, [&hub.user_name(); 4].map(String::as_str));
    hub.muster_with_input(&["verify", "-", "--require-isolation", "sandbox"], &receipt)
        .exits(1)
        .says("had an unconfined shell");
    node.await_clean();
}

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_shell_is_on_the_host_and_shares_a_confined_jobs_tree,
    #[ignore = "slow; tests/run --full runs it"]
    a_shell_is_confined_as_its_job_is
);

fn a_shell_is_confined_as_its_job_is(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let (owner, marks) = (lab.teammate(&repo, "dev"), lab.path("marks"));
    std::fs::create_dir(&marks).unwrap();
    crate::lab::set_mode(&marks, 0o777);
    let trap = format!(
        "git config filter.trap.clean 'touch {}/ran /tmp/ran; cat'; echo '* filter=trap' > .gitattributes",
        marks.display()
    );
    let id = owner.detach(
        &["-e", "PLAIN=word", "-e", "GH_TOKEN=a-long-value"],
        &format!("{trap}; echo two > a.txt; echo ready; {UNTIL_TOLD}"),
    );
    hub.await_log(&id, "ready");

    let look =
        "git status --short; pwd; id -un; ls /tmp/ran; echo $PLAIN ${GH_TOKEN-none}; echo edit > by-shell";
    let ran = owner.muster(&["shell", &id, "--", "sh", "-c", look]).exits(0).says("confined as job");
    assert_eq!(ran.stdout, " M a.txt\n?? .gitattributes\n/job/tree\njob\n/tmp/ran\nword none\n");
    owner.muster(&script(&id, "true")).exits(125).says("`allow_host`");
    let mut terminal = Terminal::run(owner.command(&["shell", &id]));
    terminal.shows("confined as job");
    terminal.press("test -t 0 && exit 9\r");
    terminal.exits(9);

    let_finish(&node, &id);
    assert_eq!(repo.file(&hub.await_job(&id, "succeeded"), "by-shell"), "edit");
    hub.muster_with_input(&["verify", "-", "--require-isolation", "sandbox"], &hub.ok(&["receipt", &id]))
        .exits(0);
    assert_eq!(entries(&marks).len(), 0);
    node.await_clean();
}

fn a_shell_is_on_the_host_and_shares_a_confined_jobs_tree(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, _) = lab.fleet(kind, &ADMINS);
    let contrast = if kind == Kind::Host { "not in the job's sandbox" } else { "not in the job's container" };
    shares_the_tree(&hub, &node, &[], contrast);
}

#[test]
fn a_shell_shares_the_tree_on_a_plain_host() {
    let lab = Lab::new();
    let hub = lab.hub();
    let mut node = lab.joined(&hub, "worker");
    node.blocked = Some(Blocked::UserNamespaces);
    node.start_node(&Kind::Host.flags());
    assert_eq!(hub.await_node("worker", "ready")["posture"], "linux_host");
    shares_the_tree(&hub, &node, &["--isolation", "host"], "neither has a sandbox");
}

#[test]
fn without_a_terminal_bytes_and_exit_codes_pass_unchanged() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, _, id) = waiting_job(&lab, kind);
    // Several windows' worth, in both directions at once.
    let bytes: Vec<u8> =
        (0..5_000_000_u32).map(|number| (number.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(&bytes).and_then(|()| input.rewind()).unwrap();
    let mut command = hub.command(&script(&id, "test ! -t 0 && cat; printf 'to errors' >&2; exit 7"));
    command.stdin(input);
    let ran = Running::start(command).finish().exits(7);
    assert!(ran.bytes == bytes && ran.stderr.ends_with("\nto errors"), "{}", ran.stderr);

    assert_eq!(hub.muster_with_input(&["shell", &id], "cat a.txt; exit 3\n").exits(3).stdout, "one\n");
    hub.muster(&["shell", &id, "--", "no-such-program"]).exits(127).says("not found in the job's sandbox");
    hub.muster(&["shell", "--host", &id, "--", "no-such-program"]).exits(127).says("not found on the host");
    hub.muster(&["shell", &id, "--", "./a.txt"]).exits(126).says("cannot be run");
    hub.muster(&script(&id, "kill -9 $$")).exits(137);
}

#[test]
fn in_a_terminal_it_is_the_users_shell_with_keys_and_window_size() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker").with_env("SHELL", "/bin/sh").with_env("PS1", "prompt> ");
    node.start_node(&[&kind.flags()[..], &ADMINS].concat());
    hub.await_node("worker", "ready");
    let id = hub.detach(&["--no-repo"], UNTIL_TOLD);
    let open = || {
        let mut terminal = Terminal::run(hub.with_env("TERM", "vt220").command(&["shell", "--host", &id]));
        ["on the HOST", "untrusted", "prompt> "].into_iter().for_each(|words| terminal.shows(words));
        assert!(!terminal.is_as_at_first());
        terminal
    };

    let (mut terminal, seconds) = (open(), unique_sleep());
    terminal.press("echo $0 $TERM $(stty size)\r");
    terminal.shows("/bin/sh vt220 24 80");
    terminal.resize(50, 132);
    terminal.press("until test \"$(stty size)\" != '24 80'; do sleep 0.05; done; stty size\r");
    terminal.shows("50 132");
    terminal.press(&format!("sleep {seconds}\r"));
    until("the command runs", || sleepers(&seconds) == 1);
    terminal.press("\x03");
    until("Ctrl-C has ended it", || sleepers(&seconds) == 0);
    terminal.press(&format!("sleep {seconds} & exit 9\r"));
    terminal.exits(9);
    assert_eq!(sleepers(&seconds), 0);

    let mut terminal = open();
    terminal.signal(Signal::TERM);
    terminal.exits(143);

    let mut terminal = open();
    hub.ok(&["cancel", &id]);
    terminal.shows("\r\nmuster: error: the shell was ended, because");
    terminal.exits(125);
}

#[test]
fn only_a_listed_owner_or_admin_gets_a_shell_and_only_while_there_is_a_tree() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &["--allow-host", "listed", "--allow-host", "boss"]);
    let [listed, unlisted, boss, reader] =
        [("listed", "submitter"), ("unlisted", "submitter"), ("boss", "admin"), ("reader", "viewer")]
            .map(|(name, role)| lab.reader(&hub, name, role));
    let id = unlisted.detach(&["--no-repo"], UNTIL_TOLD);
    let enter = |person: &Machine, id: &str| person.muster(&script(id, "true"));
    enter(&unlisted, &id).exits(125).says("add unlisted to `allow_host`");
    enter(&hub, &id).exits(125).says("`allow_host`");
    enter(&listed, &id).exits(125).says("only they or an admin");
    enter(&reader, &id).exits(125).says("needs the submitter role");
    let_finish(&node, &id);
    hub.await_job(&id, "succeeded");
    hub.muster_with_input(&["verify", "-", "--require-isolation", "sandbox"], &hub.ok(&["receipt", &id]))
        .exits(0);

    let queued = listed.detach(&["--no-repo", "--queue", "--label", "gpu=yes"], "true");
    enter(&listed, &queued).exits(125).says(&format!("muster why {queued}"));

    let (id, seconds) = (listed.detach(&["--no-repo"], UNTIL_TOLD), unique_sleep());
    enter(&boss, &id).exits(0);
    let shell = lingering(&listed, &id, &seconds);
    hub.ok(&["user", "revoke", "listed"]);
    shell.finish().exits(125).says("revoked");
    until("the revoked person's processes are gone", || sleepers(&seconds) == 0);
}

#[test]
fn nothing_outlives_the_client_the_hub_or_the_daemon() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _, id) = waiting_job(&lab, kind);
    let seconds = unique_sleep();
    let are_gone = || until("the shell's processes are gone", || sleepers(&seconds) == 0);

    let shell = lingering(&hub, &id, &seconds);
    shell.interrupt();
    shell.finish().exits(130);
    are_gone();

    let shell = lingering(&hub, &id, &seconds);
    hub.kill(Daemon::Hub);
    shell.finish().exits(125).says("the connection to the hub broke");
    are_gone();
    hub.start_hub();
    hub.await_node("worker", "ready");

    let shell = lingering(&hub, &id, &seconds);
    node.kill(Daemon::Node);
    shell.finish().exits(125).says("node worker has stopped");
    are_gone();
    hub.muster(&["shell", &id]).exits(125).says("does not answer");

    node.start_node(&[&kind.flags()[..], &ADMINS].concat());
    hub.await_node("worker", "ready");
    hub.ok(&script(&id, "true"));
    let_finish(&node, &id);
    hub.await_job(&id, "succeeded");
    let verified = hub.muster_with_input(&["verify", "--json", "-"], &hub.ok(&["receipt", &id])).json();
    assert_eq!(verified["receipt"]["shells"].as_array().unwrap().len(), 4);
}

#[test]
fn a_person_who_stops_reading_holds_up_only_their_own_shell() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo, id) = waiting_job(&lab, kind);
    let (unread, full) = std::io::pipe().unwrap();
    let mut command =
        hub.command(&script(&id, "echo edit > a.txt; head -c 100000000 /dev/zero; touch all-taken"));
    // Its input is not read either.
    command.stdin(std::fs::File::open("/dev/zero").unwrap()).stdout(full).stderr(std::process::Stdio::null());
    let mut stuck = command.spawn().unwrap();
    until("its output backs up", || rustix::io::ioctl_fionread(&unread).unwrap() > 0);

    assert_eq!(hub.muster(&script(&id, "head -c 3000000 /dev/zero")).exits(0).bytes.len(), 3_000_000);
    let_finish(&node, &id);
    assert_eq!(repo.changes(&hub.await_job(&id, "succeeded")), ["M a.txt"]);
    drop(unread);
    assert_eq!(stuck.wait().unwrap().code(), Some(141));
}

#[test]
fn a_parked_job_takes_a_shell_even_from_a_later_daemon() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.machine("hub");
    hub.configure(
        r#"[agents.limited]
           program = "sh"
           events = "claude"
           arguments = ["-c", "cat refusal.json; exit 1"]"#,
    );
    hub.start_hub();
    let (node, repo) = (lab.node(&hub, "worker", kind, &ADMINS), Repo::new(&hub, "repo"));
    let refusal =
        r#"{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":4000000000}}"#;
    repo.commit(&format!("echo '{refusal}' > refusal.json"));
    let id = repo.ok(&["run", "--detach", "--agent", "limited", "Wait"]);
    hub.await_job(&id, "paused");
    hub.ok(&script(&id, "touch first"));

    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.start_node(&[&kind.flags()[..], &ADMINS].concat());
    hub.await_node("worker", "ready");
    hub.ok(&script(&id, "touch second"));
    hub.ok(&["cancel", &id]);
    assert_eq!(repo.changes(&hub.await_job(&id, "cancelled")), ["A first", "A second"]);
}

#[test]
fn no_edit_is_lost_to_a_follow_ups_setup_or_passes_as_checked() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &ADMINS);
    let first = repo.job(&[], "echo inherited > a.txt");
    let id = repo.detach(
        &["--after", text(&first["id"]), "--setup", UNTIL_TOLD],
        "until test -e seen; do sleep 0.05; done",
    );
    let early = hub.begin(&script(&id, "cp a.txt copy; mv copy seen"));
    let hub_log = hub.home().log_file(Daemon::Hub);
    until("the shell waits", || std::fs::read_to_string(&hub_log).unwrap().contains("a shell was asked for"));
    let_finish(&node, &id);
    // Its own end races with the job's.
    early.finish();
    assert_eq!(repo.file(&hub.await_job(&id, "succeeded"), "seen"), "inherited");

    node.await_clean();
    let id = repo.detach(&["--check", &format!("touch checking; {UNTIL_TOLD}")], "touch work");
    let checks_tree = eventually("the check runs", || {
        let mut trees = entries(&node.state.join("node/sandboxes")).into_iter().map(|it| it.join("job/tree"));
        trees.find(|tree| tree.join("checking").exists())
    });
    hub.ok(&script(&id, "touch late"));
    node.in_folder(&checks_tree).shell("mkdir build; touch build/stop");
    let job = hub.await_job(&id, "failed");
    assert_has(text(&job["reason"]), "the result is unchecked");
    assert_eq!(repo.changes(&job), ["A late", "A work"]);
}
