//! The ways to name a job, and the usual slips.

use crate::lab::{Kind, Lab, Repo, assert_has, text};
use muster_common::base::home::Daemon;

#[test]
fn last_is_the_callers_newest_job_here_and_a_short_id_only_reads() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (repo, other) = (Repo::new(&hub, "repo"), Repo::new(&hub, "other"));
    other.shell("git remote add origin git@example.com:team/other.git");
    other.muster(&["cancel", "last"]).exits(125).says("in this repository, and you have none");
    assert_eq!(hub.json(&["repo", "list"]), serde_json::json!([]));

    let mine = repo.detach(&["--queue"], "true");
    let shown = |place: &crate::lab::Machine, name: &str| text(&place.json(&["show", name])["id"]).to_owned();
    assert_eq!(shown(&repo, &mine[..1]), mine);
    for command in
        [&["cancel"][..], &["rm"], &["retry"], &["pull"], &["run", "--agent=claude", "Go on", "--after"]]
    {
        repo.muster(&[command, &[&mine[..2]]].concat()).exits(2).says("too short to act on");
    }
    let teammate = lab.teammate(&repo, "mate");
    let (theirs, elsewhere) = (teammate.detach(&["--queue"], "true"), other.detach(&["--queue"], "true"));
    for name in ["last", "LAST", &mine.to_uppercase(), &format!("muster/{mine}")] {
        assert_eq!(shown(&repo, name), mine);
    }
    assert_eq!(
        [&*teammate, &other, &hub].map(|place| shown(place, "last")),
        [&*theirs, &elsewhere, &elsewhere]
    );
    let url = "https://Example.com/Team/muster/pull/7";
    repo.muster(&["show", url]).exits(125).says("no job has published to a pull request at that URL");

    repo.muster(&["answer", "last", "yes"]).exits(125).says("has no agent").says("muster logs");
    assert!(!repo.muster(&["cancel", "last"]).exits(0).says(&mine).stderr.contains("already"));
    repo.muster(&["cancel", "last"]).exits(0).says("had already ended").says("was cancelled");
}

#[test]
fn a_slip_gets_its_next_step_and_starts_no_hub() {
    let lab = Lab::new();
    let repo = Repo::new(&lab.machine("laptop"), "repo");
    for (line, step) in [
        ("run ls -la", "muster run -- ls -la"),
        ("run make -f a.txt", "muster run -- make -f a.txt"),
        ("run -- job.toml", "muster run --file job.toml"),
        ("run job.toml", "muster run --file job.toml"),
        ("run --agent claude a.txt", "muster run --agent claude - < a.txt"),
        ("run --agent claude --file a.txt", "--agent NAME - < a.txt"),
        ("continue last task.md", "muster continue ID - < task.md"),
        ("say last task.md", "muster say ID - < task.md"),
        ("secret set KEY hush", "muster secret set KEY < FILE"),
    ] {
        let ran = repo.muster(&Vec::from_iter(line.split(' '))).exits(2).says(step);
        assert!(!ran.stderr.contains("hush"));
    }
    assert!(!repo.state.exists());
}

#[test]
fn run_pull_and_why_say_what_is_in_the_way_and_what_comes_next() {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(need!(Kind::host()), &[]);
    repo.commit("git branch muster; echo \"checks = 'false'\" > muster.toml");
    repo.run(&[], "echo new > new").exits(0).says("rename it to .muster.toml");
    repo.muster(&["pull", "last"]).exits(125).says("git branch -m muster NAME");
    repo.shell("git branch -m muster mine");
    let pulled = repo.muster(&["pull", "last"]).exits(0);
    let merge = pulled.stderr.lines().find_map(|line| line.trim().strip_prefix("take it:")).unwrap();
    assert_eq!(repo.shell(&format!("{merge} >&2; cat new")), "new");
    repo.muster(&["pull", pulled.stdout.trim()]).exits(0).says("already");

    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    assert_has(
        &repo.ok(&["why", &repo.detach(&[], "true")]),
        "the only node that suits it, worker, is offline",
    );
}
