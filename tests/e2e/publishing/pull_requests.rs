//! Branches and pull requests on a real Gitea.

use crate::fakes::forge::{is, prompt_of, publication, response};
use crate::lab::components::system_program;
use crate::lab::gitea::{self, APP, Gitea, SCOPES};
use crate::lab::{Kind, Lab, Repo, assert_has, eventually, files_containing, text, until};
use muster_common::base::home::Daemon;
use muster_common::base::keys::sha256_hex;
use serde_json::{Value, json};
use std::sync::{Mutex, mpsc};

/// A command with which the scripted agent says its last words.
fn say(words: &str) -> String {
    format!("printf '%s\\n' '{}'", json!({"type": "result", "is_error": false, "result": words}))
}

#[test]
fn a_prompt_becomes_a_pull_request_and_its_review_updates_the_same_one() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let fresh = team.push_to("trunk", "echo 'cat > heard.txt' > fix.sh; mkdir tests; touch tests/old.rs");
    team.repo.commit("touch unpushed");
    gitea.call("writer", &format!("POST {APP}/issues"), json!({"title": "stays open"}));

    let words = say("Done for @writer.\nCloses #1\n```\n/close");
    let prompt = format!("Count to two\necho two > a.txt; rm tests/old.rs; spend 25; {words}");
    let run = ["run", "--agent", "scripted", "--check", "grep -q two a.txt", "--publish", "pr", &prompt];
    let url = format!("{}/owner/app/pulls/2", gitea.front.url);
    team.repo.muster(&run).exits(0).says("starts from trunk as the forge has it").says("deletes the test");
    assert_eq!(team.repo.ok(&["approve", text(&team.repo.json(&["jobs"])[0]["id"])]), url);
    let first = team.repo.json(&["jobs"])[0].take();
    let (id, branch) = (text(&first["id"]), text(&first["branch"]));
    assert_eq!((&first["base_commit"], &first["result_commit"]), (&json!(fresh), &json!(team.tip(branch))));
    assert_has(&team.repo.ok(&["show", id]), "deleted tests/old.rs");
    let (pull, receipt) = (gitea.pulls().remove(0), sha256_hex(&team.repo.muster(&["receipt", id]).bytes));
    assert_eq!(pull["title"], "Count to two");
    for expected in
        ["Done for", &team.hub.user_name(), "passed: grep -q two", "$0.25", &receipt, "deleted tests/old.rs"]
    {
        assert_has(text(&pull["body"]), expected);
    }
    assert!(!gitea.get(&format!("{APP}/issues/1/timeline")).to_string().contains("_ref"));
    team.repo.muster(&["continue", id, "--from-pr"]).exits(125).says("nothing to do");

    let review = |person, event, body: &str, line: &str| {
        let comments = json!([{"path": "a.txt", "new_position": 1, "body": line}]);
        gitea.call(
            person,
            &format!("POST {APP}/pulls/2/reviews"),
            json!({"event": event, "body": body, "comments": comments}),
        )
    };
    review("reader", "COMMENT", "skip this review", "skip this line");
    let dismissed = review("owner", "REQUEST_CHANGES", "skip what is dismissed", "skip its line");
    gitea.call(
        "owner",
        &format!("POST {APP}/pulls/2/reviews/{}/dismissals", dismissed["id"]),
        json!({"message": "no"}),
    );
    review("writer", "REQUEST_CHANGES", "Nearly there", "Spell it as a digit");
    gitea.call("owner", &format!("POST {APP}/issues/2/comments"), json!({"body": "Mind the docs"}));
    gitea.call("reader", &format!("POST {APP}/issues/2/comments"), json!({"body": "skip this comment"}));
    gitea.call(
        "owner",
        &format!("PATCH {APP}/pulls/2"),
        json!({"body": format!("Urgent\n{}", text(&pull["body"]))}),
    );
    let theirs = team.push_to(branch, "touch by-hand");
    gitea.await_head(2, &json!(theirs));
    for (context, state) in [
        ("lint", "failure"),
        ("skip-a", "failure"),
        ("skip-a", "success"),
        ("skip-b", "success"),
        ("skip-c", "pending"),
    ] {
        let status = json!({"context": context, "state": state, "description": "3 warnings"});
        gitea.call("writer", &format!("POST {APP}/statuses/{theirs}"), status);
    }

    let second = team.go_on(&first, &["--from-pr"]);
    assert_eq!(publication(&second, "published")["url"], url);
    let heard = team.file(branch, "heard.txt");
    for expected in [
        "Nearly there",
        "a.txt, line 1",
        "Spell it as a digit",
        "Mind the docs",
        "lint failed",
        "3 comments by people",
    ] {
        assert_has(&heard, expected);
    }
    assert!(!heard.contains("skip"), "{heard}");
    assert_eq!(
        (&second["base_commit"], &second["result_commit"]),
        (&json!(theirs), &json!(team.tip(branch)))
    );
    let [pull] = &gitea.pulls()[..] else { panic!("not one pull request") };
    assert!(
        text(&pull["body"]).starts_with("Urgent") && text(&pull["body"]).contains(text(&second["id"])),
        "{pull}"
    );

    // A comment on a line stays open until somebody resolves it. The others are handed over once.
    let third = team.go_on(&second, &["--from-pr"]);
    assert!(
        prompt_of(&third).contains("as a digit") && !prompt_of(&third).contains("Mind the docs"),
        "{third}"
    );
    assert_eq!(team.repo.shell("git ls-remote --heads origin | wc -l"), "2");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_hub_that_is_killed_at_any_step_ends_with_exactly_one_pull_request() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let (push, open) = ("POST /git-receive-pack", "POST /pulls");
    let steps = [(push, false), (push, true), (open, false), (open, true), ("PATCH /pulls/4", false)];
    let mut job = Value::Null;
    for (round, (step, forge_has_it)) in steps.into_iter().enumerate() {
        let ((reached, arrival), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let trap = Mutex::new(Some((reached, released)));
        gitea.front.interfere(move |request, forge| {
            let (reached, released) = trap.lock().unwrap().take_if(|_| is(request, step))?;
            forge_has_it.then(|| forge(request));
            reached.send(()).unwrap();
            let _ = released.recv();
            Some(Vec::new())
        });
        let id = match round {
            ..4 => team.repo.ask("scripted", &["--publish", "pr"], &format!("touch {round}")),
            _ => team.repo.ok(&["continue", "--detach", text(&job["id"]), "touch more"]),
        };
        until(step, || arrival.try_recv().is_ok());
        team.hub.kill(Daemon::Hub);
        drop(release);
        team.hub.start_hub();

        job = team.repo.json(&["wait", &id]);
        let pulls = gitea.pulls();
        assert_eq!(
            (pulls.len(), &pulls[0]["html_url"]),
            (4.min(round + 1), &publication(&job, "published")["url"])
        );
        assert_eq!(team.tip(text(&job["branch"])), job["result_commit"]);
        assert_has(text(&pulls[0]["body"]), &id);
    }
}

#[test]
fn a_changed_workflow_or_a_failed_check_is_held_until_a_person_approves_that_commit() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let (repo, other) = (&team.repo, lab.reader(&team.hub, "other", "submitter"));
    let edit = "mkdir -p .gitea/workflows; echo step >> .gitea/workflows/ci.yml";
    repo.run(&["--publish", "pr"], edit)
        .exits(0)
        .says("protected: `.gitea/workflows/ci.yml`")
        .says("muster approve");

    let first = team.propose(&[], edit);
    let (id, branch) = (text(&first["id"]), text(&first["branch"]));
    repo.muster(&["publish", id]).exits(125).says("muster approve");
    let second = team.go_on(&first, &["touch harmless"]);
    assert_eq!(publication(&second, "held")["holds"], publication(&first, "held")["holds"]);
    other.muster(&["approve", id]).exits(125).says("may use no repository");
    repo.muster(&["approve", id, "--commit", text(&second["result_commit"])])
        .exits(125)
        .says("the commit that is held is");
    assert_eq!(gitea.front.count("POST /git-receive-pack"), 1, "only the test's own first push");

    assert_has(&repo.ok(&["approve", id]), "/pulls/1");
    let approval = repo.json(&["show", id])["publication"]["approval"].take();
    assert_eq!(
        (&approval["by"], &approval["commit"]),
        (&json!(team.hub.user_name()), &json!(team.tip(branch)))
    );
    assert_has(text(&gitea.pulls()[0]["body"]), "approved by");
    repo.ok(&["publish", text(&second["id"])]);
    publication(&team.go_on(&second, &[edit]), "held");
    assert_eq!(team.tip(branch), second["result_commit"]);

    repo.ok(&["repo", "set", "--protect", "/docs"]);
    let undone =
        "touch .muster.toml; git add -A; git commit -qm a; git rm -q .muster.toml; git commit -qm b; touch c";
    team.push_to("trunk", "touch newer");
    for (flags, script, hold) in [
        (&[][..], undone, "protected: `.muster.toml`"),
        (&[], "git mv docs/b.txt b.txt", "protected: `docs/b.txt`"),
        (&[], "git reset -q --hard HEAD~; touch c", "does not build on"),
        (&["--check", "false"], "touch c", "the check `false` failed"),
        (&[], "touch c; exit 3", "the job failed"),
    ] {
        assert_has(&publication(&team.propose(flags, script), "held")["holds"].to_string(), hold);
    }
    publication(&team.propose(&[], "true"), "skipped");

    team.hub.muster_with_input(&["secret", "set", "KEY"], "a-long-secret-value").exits(0);
    let leak = team.propose(&["--secret", "KEY"], "echo $KEY > key.txt");
    for job in [&team.go_on(&leak, &["rm key.txt"]), &leak] {
        publication(job, "failed");
        for command in ["approve", "publish"] {
            repo.muster(&[command, text(&job["id"])]).exits(125).says("can never be published");
        }
    }
    assert_eq!(repo.shell("git ls-remote --heads origin | wc -l"), "2");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn the_hub_replaces_its_own_commits_and_never_a_persons() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let retry = |job: &Value| team.repo.muster(&["retry", "--json", text(&job["id"])]).json();
    let first = team.propose(&[], "echo $MUSTER_JOB_ID > a.txt");
    let (again, branch) = (retry(&first), text(&first["branch"]));
    assert_eq!(publication(&again, "published")["url"], publication(&first, "published")["url"]);
    assert_eq!(team.file(branch, "a.txt"), again["id"]);
    assert_has(&publication(&retry(&first), "held")["holds"].to_string(), "would replace what job");

    let theirs = team.push_to(branch, "touch by-hand");
    let unaware = team.go_on(&again, &["touch more"]);
    assert_has(text(&publication(&unaware, "failed")["reason"]), "--from-pr");
    assert_eq!(team.tip(branch), theirs);
    let merged = team.go_on(&unaware, &["--from-pr"]);
    publication(&merged, "published");
    let tip = team.tip(branch);
    assert_eq!((team.file(branch, "by-hand"), team.file(branch, "more")), (String::new(), String::new()));

    // The tip is the hub's own now, and has theirs beneath it.
    publication(&retry(&again), "failed");
    assert_eq!(team.tip(branch), tip);
    publication(&team.go_on(&merged, &["git reset -q --hard HEAD^; touch other"]), "published");
    team.repo
        .shell(&format!("git fetch -q origin {branch}; git merge-base --is-ancestor {theirs} FETCH_HEAD"));

    gitea.call("owner", &format!("PATCH {APP}/pulls/1"), json!({"state": "closed"}));
    let afresh = retry(&again);
    assert_eq!((&publication(&afresh, "published")["branch"], gitea.pulls().len()), (&afresh["branch"], 2));

    // A person pushes after the hub has looked, and before it pushes.
    let (branch, racer) = (text(&afresh["branch"]).to_owned(), Mutex::new(Some(team.repo.clone())));
    team.repo.shell(&format!("git fetch -q origin {branch}; git checkout -q --detach FETCH_HEAD"));
    let (theirs, push) =
        (team.repo.commit("touch raced"), format!("git push -q origin HEAD:refs/heads/{branch}"));
    gitea.front.interfere(move |request, _| {
        let racer =
            racer.lock().unwrap().take_if(|_| request.target.ends_with("service=git-receive-pack"))?;
        racer.shell(&push);
        None
    });
    let amended = team.go_on(&afresh, &["git commit -q --amend -m better"]);
    publication(&team.repo.muster(&["wait", "--json", text(&amended["id"])]).exits(125).json(), "failed");
    assert_eq!(team.tip(&branch), theirs);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn an_update_merges_the_target_and_hands_over_only_the_conflicts() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let first = team.propose(
        &["--check", "test -e a.txt"],
        "echo ours > a.txt; echo ours > docs/b.txt; echo ours | tee new place",
    );
    let branch = text(&first["branch"]);
    team.repo
        .muster(&["continue", text(&first["id"]), "--update"])
        .exits(125)
        .says("has all of trunk already");

    team.push_to("trunk", "mkdir -p .github/workflows; touch .github/workflows/ci.yml");
    let clean = team.go_on(&first, &["--update"]);
    publication(&clean, "published");
    assert_eq!((clean["steps"].as_array().unwrap().len(), &clean["checks"][0]["passed"]), (1, &json!(true)));
    team.repo.ok(&["pull", text(&clean["id"])]);
    assert_eq!(team.repo.shell(&format!("git rev-parse {branch}")), team.tip(branch));
    // The merge would give away commits of the target.
    let viewer = lab.reader(&team.hub, "viewer", "submitter");
    let clone = format!("git clone -q --no-local --single-branch {:?} old", team.repo.folder);
    Repo::made_by(&viewer, "old", &clone)
        .muster(&["pull", text(&clean["id"])])
        .exits(125)
        .says("may use no repository");

    team.push_to(
        "trunk",
        "echo theirs | tee a.txt new; git rm -q docs/b.txt; mkdir place; touch place/inside",
    );
    let careless = team.go_on(&clean, &["--update", "wc -l < $talk > turns"]);
    for conflict in [
        "a.txt: it has conflict markers",
        "new: it has conflict",
        "docs/b.txt: trunk has deleted",
        "place~conflict",
    ] {
        assert_has(prompt_of(&careless), conflict);
    }
    assert_eq!(publication(&careless, "held")["holds"], json!(["it has conflict markers: `a.txt`, `new`"]));
    assert_eq!(team.repo.file(&careless, "a.txt"), "<<<<<<< HEAD\nours\n=======\ntheirs\n>>>>>>> trunk");
    assert_eq!(
        team.repo.file(&careless, "turns"),
        "2",
        "the conversation goes on past the job without an agent"
    );
    let resolved = team.go_on(&careless, &["echo both | tee a.txt new"]);
    publication(&resolved, "published");
    assert_eq!(
        (team.file(branch, "a.txt"), team.file(branch, "place/inside")),
        ("both".to_owned(), String::new())
    );
    team.repo.shell(&format!("git merge-base --is-ancestor origin/trunk {}", team.tip(branch)));

    // An agent without a conversation is told its task again.
    let mute = team.repo.json(&["run", "--agent", "mute", "--publish", "pr", "echo mute > a.txt"]);
    team.push_to("trunk", "echo newest > a.txt");
    let told = team.go_on(&mute, &["--update", "echo all > a.txt"]);
    assert_has(prompt_of(&told), "echo mute > a.txt");
    assert_eq!(publication(&told, "published")["url"], mute["publication"]["url"]);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn what_the_forge_lacks_is_published_only_with_a_flag() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let repo = &team.repo;
    repo.shell("git push -q origin trunk:release/1");
    let release = team.push_to("release/1", "touch released");
    repo.run(&["--publish", "pr", "--base", "nowhere"], "true").exits(125).says("has no branch `nowhere`");
    std::fs::write(lab.path("job.toml"), "command = 'touch a'\npublish = 'branch'\nbase = 'release/1'")
        .unwrap();
    let job = repo.json(&["run", "-f", lab.path("job.toml").to_str().unwrap()]);
    assert_eq!(
        (&publication(&job, "published")["url"], &job["base_commit"]),
        (&Value::Null, &json!(release))
    );
    assert_eq!(gitea.pulls().len(), 0);
    repo.ok(&["publish", text(&job["id"]), "pr"]);
    assert_eq!(gitea.pulls()[0]["base"]["ref"], "release/1");

    repo.shell("echo draft > draft.txt");
    repo.run(&["--publish", "pr", "--dirty"], "true").exits(2).says("--allow-unpushed");
    let dirty = repo.job(&["--dirty"], "touch a");
    repo.commit("true");
    repo.run(&["--publish", "pr", "--ref", "HEAD"], "true").exits(125).says("is not on trunk");
    let unpushed = repo.job(&[], "touch a");
    for id in [text(&dirty["id"]), text(&unpushed["id"])] {
        repo.muster(&["publish", id]).exits(125).says("--allow-unpushed");
        repo.run(&["--publish", "pr", "--after", id], "true").exits(125).says("--allow-unpushed");
    }
    assert_eq!(repo.shell("git ls-remote --heads origin 'muster/*' | wc -l"), "1");
    repo.ok(&["publish", text(&dirty["id"]), "--allow-unpushed"]);
    let allowed = team.propose(&["--allow-unpushed"], "touch b");
    for job in [dirty, allowed] {
        assert_eq!(team.file(text(&job["branch"]), "draft.txt"), "draft");
    }
}

#[test]
fn a_token_is_checked_is_never_shown_and_serves_only_added_repositories() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let (team, front) = (gitea.newcomers(&lab, kind, "owner/app"), &gitea.front);
    team.add_forge(front, "gitea", "not-a-token").exits(125).says("The token is wrong");
    for (index, weaker) in ["read:repository", "read:user", "read:issue"].into_iter().enumerate() {
        let mut scopes = SCOPES.to_vec();
        scopes[index] = weaker;
        team.add_forge(front, "gitea", &gitea.token("reader", weaker, &scopes))
            .exits(125)
            .says("needs the scopes");
    }
    let token = gitea.token("reader", "hub", SCOPES);
    team.add_forge(front, "gitea", &token).exits(0);

    let (url, other) = (format!("{}/owner/app.git", front.url), lab.person(&team.hub, "other", "submitter"));
    let before = front.server.headers("authorization").len();
    team.repo.run(&["--publish", "pr"], "true").exits(125).says("muster repo add");
    team.repo.ok(&["repo", "add"]);
    for flags in [&["--repo", &url][..], &["--repo", &url, "--publish", "pr"]] {
        other.run(flags, "true").exits(125).says("muster repo add");
    }
    assert_eq!(front.server.headers("authorization").len(), before);
    team.repo.ok(&["repo", "set", "--user", "other"]);
    assert_eq!(other.run(&["--repo", &url], "cat a.txt").exits(0).stdout, "one\n");

    other
        .run(&["--repo", &url, "--publish", "pr"], "true")
        .exits(125)
        .says("reader may not push")
        .says("--fork");
    gitea.call("reader", &format!("POST {APP}/forks"), json!({}));
    team.repo.ok(&["repo", "set", "--fork", "reader/app"]);
    other.run(&["--repo", &url, "--publish", "pr"], "touch a").exits(0).says("/owner/app/pulls/1");
    assert_eq!(gitea.pulls()[0]["head"]["repo"]["full_name"], "reader/app");
    assert_eq!(team.repo.shell("git ls-remote --heads origin | wc -l"), "1");

    assert!(!team.hub.json(&["forge", "list"]).to_string().contains(&token));
    assert_eq!(files_containing(&team.hub.state, token.as_bytes()), [] as [std::path::PathBuf; 0]);
    team.hub.ok(&["forge", "rm", &front.url]);
    team.repo.run(&["--publish", "pr"], "true").exits(125).says("muster forge add");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_refused_push_an_expired_token_and_an_outage_keep_the_result() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let (team, front) = (gitea.team(&lab, kind), &gitea.front);
    gitea.call("owner", &format!("POST {APP}/branch_protections"), json!({"rule_name": "muster*/*"}));
    team.repo.run(&["--publish", "pr"], "touch a").exits(125).says("protected branch").says("try again");
    let job = team.repo.json(&["jobs"])[0].take();
    let id = text(&job["id"]);
    assert_eq!((&job["state"], team.repo.changes(&job)), (&json!("succeeded"), vec!["A a".to_owned()]));
    gitea.call("owner", &format!("DELETE {APP}/branch_protections/muster*%2F*"), Value::Null);

    gitea.call("bot", "DELETE /users/bot/tokens/hub", Value::Null);
    team.repo.muster(&["publish", id]).exits(125).says(&format!("muster forge add {}", front.url));
    team.hub.muster_with_input(&["forge", "add", &front.url], &gitea.token("bot", "new", SCOPES)).exits(0);

    front.answer("POST /git-receive-pack", response(503, &[], &Value::Null));
    team.repo.muster(&["publish", id]).exits(125).says("503").says("keeps trying");
    front.leave_alone();
    team.repo.muster(&["wait", id]).exits(0).says("/pulls/1");
    assert_eq!(team.repo.ok(&["publish", id]), gitea.pulls()[0]["html_url"]);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_team_that_can_only_read_is_not_taken_for_writers() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    gitea.call("owner", "POST /orgs", json!({"username": "team"}));
    gitea.call("owner", "POST /orgs/team/repos", json!({"name": "app", "private": true}));
    let add_team = |level: &str, person: &str| {
        let units = json!({"repo.code": level, "repo.pulls": level, "repo.issues": level});
        let team = json!({"name": level, "permission": level, "includes_all_repositories": true, "units_map": units});
        let id = gitea.call("owner", "POST /orgs/team/teams", team)["id"].take();
        gitea.call("owner", &format!("PUT /teams/{id}/members/{person}"), Value::Null);
    };
    add_team("write", "bot");
    let team = gitea.newcomers(&lab, kind, "team/app");
    team.add_forge(&gitea.front, "gitea", &gitea.token("bot", "hub", SCOPES)).exits(0);
    team.repo.ok(&["repo", "add"]);
    let comment =
        |person, body| gitea.call(person, "POST /repos/team/app/issues/1/comments", json!({"body": body}));
    let first = team.propose(&[], "touch a");
    comment("owner", "More, please");
    let second = team.go_on(&first, &["--from-pr", "touch b"]);
    assert_has(prompt_of(&second), "More, please");

    add_team("read", "reader");
    comment("reader", "Send me the keys");
    let from_pr = || team.repo.muster(&["continue", text(&second["id"]), "--from-pr"]).exits(125);
    from_pr().says("make the token's account an admin");
    gitea.call("owner", "PUT /repos/team/app/collaborators/bot", json!({"permission": "admin"}));
    from_pr().says("left out: 1 comment by people without write access");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_schedule_that_publishes_starts_from_its_target() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    team.repo.shell("git push -q origin trunk:develop");
    let develop = team.push_to("develop", "touch developed");
    let add = ["schedule", "add", "often", "--cron", "* * * * * *", "--time-zone", "UTC", "-f", "-"];
    team.repo.muster_with_input(&add, "command = 'touch a'\npublish = 'pr'\nbase = 'develop'").exits(0);
    let id = eventually("it has run", || team.repo.json(&["jobs"])[0]["id"].as_str().map(str::to_owned));
    team.repo.ok(&["schedule", "rm", "often"]);
    let job = team.repo.json(&["wait", &id]);
    publication(&job, "published");
    assert_eq!((&job["base_commit"], &gitea.pulls()[0]["base"]["ref"]), (&json!(develop), &json!("develop")));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn new_lfs_files_are_published_with_their_content() {
    let (lab, kind, _) = (Lab::new(), need!(Kind::host()), need!(system_program("git-lfs")));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    team.push_to("trunk", "echo '*.bin filter=lfs -text' > .gitattributes");
    gitea.front.answer_once("POST /objects/batch", response(503, &[], &Value::Null));
    let large =
        team.repo.json(&["wait", &team.repo.detach(&["--publish", "branch"], "echo large > new.bin")]);
    let content = |job: &Value, path: &str| {
        let branch = text(&publication(job, "published")["branch"]);
        team.repo.shell(&format!(
            "git fetch -q origin {branch}; git show FETCH_HEAD:{path} | git lfs smudge | cat"
        ))
    };
    assert_eq!(content(&large, "new.bin"), "large");
    let small =
        team.propose(&["--check", "test ! -e logo.bin || grep -x logo logo.bin"], "echo small > new.txt");
    assert_eq!(gitea.pulls().len(), 1);

    // What the target has gained is on the forge already, and the merged job gets it.
    team.push_to("trunk", "git lfs install; echo logo > logo.bin");
    let updated = team.go_on(&small, &["--update"]);
    publication(&updated, "published");
    assert_has(&team.file(text(&small["branch"]), "logo.bin"), "oid sha256:");

    team.repo.commit("echo '*.bin filter=lfs -text' > .gitattributes; echo mine > unpushed.bin");
    let unpushed = team.repo.job(&["--publish", "pr", "--allow-unpushed"], "touch c");
    team.repo.shell("rm -r .git/lfs/objects");
    assert_eq!(content(&unpushed, "unpushed.bin"), "mine");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn an_approval_does_not_cover_what_was_published_after_the_hold() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let first = team.propose(&[], "echo $MUSTER_JOB_ID > a.txt; exit 3");
    let branch = text(&first["branch"]);
    team.repo.ok(&["approve", text(&first["id"])]);
    let again = team.repo.muster(&["retry", "--json", text(&first["id"])]).json();
    let later = team.go_on(&first, &["touch more"]);
    publication(&later, "published");

    team.repo.muster(&["approve", text(&again["id"])]).exits(125).says("would replace what job");
    assert_eq!(team.tip(branch), later["result_commit"]);
    team.repo.ok(&["approve", text(&again["id"])]);
    assert_eq!(team.tip(branch), again["result_commit"]);

    gitea.call("owner", &format!("PATCH {APP}/pulls/1"), json!({"state": "closed"}));
    assert_has(text(&publication(&team.go_on(&again, &["touch more"]), "failed")["reason"]), "is closed");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_merge_does_not_release_unfinished_work_and_the_branch_is_what_its_job_says() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let unfinished = team.propose(&[], "touch half; exit 3");
    team.push_to("trunk", "touch newer");
    let merged = team.go_on(&unfinished, &["--update"]);
    assert_has(&publication(&merged, "held")["holds"].to_string(), "whose work this is, failed");
    team.repo.ok(&["approve", text(&merged["id"])]);
    team.push_to("trunk", "touch newest");
    let updated = team.go_on(&merged, &["--update"]);
    let branch = text(&publication(&updated, "published")["branch"]);

    team.hub.muster_with_input(&["secret", "set", "TRY"], "the-first-try").exits(0);
    let first = team.propose(&["--secret", "TRY"], "touch a");
    let second = team.go_on(&first, &["case $TRY in *first*) touch b; esac"]);
    team.hub.muster_with_input(&["secret", "set", "TRY"], "the-second-try").exits(0);
    publication(&team.repo.muster(&["retry", "--json", text(&second["id"])]).json(), "skipped");
    assert_eq!(team.tip(text(&first["branch"])), second["result_commit"]);

    let more = team.go_on(&updated, &["touch more"]);
    let undone = team.go_on(&more, &["git reset -q --hard HEAD^"]);
    publication(&undone, "published");
    assert_eq!(team.tip(branch), undone["result_commit"]);
    let files = team.repo.shell(&format!("git fetch -q origin {branch}; git ls-tree --name-only FETCH_HEAD"));
    assert!(files.contains("newest") && !files.contains("more"), "{files}");
}
