//! Who can set a trigger off, what stops it, and its caps.

use super::night::Night;
use crate::fakes::forge::{Forge, prompt_of, response};
use crate::fakes::stand_ins::Flavour;
use crate::lab::gitea::{self, APP, Gitea};
use crate::lab::{Kind, Lab, assert_has, eventually, text, until};
use serde_json::{Value, json};

const AGENT: &str = "agent = 'scripted'";

on_each_forge!(strangers_and_bots_start_nothing, #[ignore = "slow; tests/run --full runs it"]);

fn strangers_and_bots_start_nothing(night: Night) {
    let forge = &night.forge;
    let labelled_before = forge.open_issue("writer", "Old", "touch old");
    night.add_trigger("labelled", "label:agent", &[], AGENT).exits(0);
    night.add_trigger("asked", "mention", &[], AGENT).exits(0);
    night.add_trigger("again", "Label:AGENT", &[], AGENT).exits(125).says("labelled runs on that already");

    let [labelled, edited] = ["Labelled", "Edited"]
        .map(|title| forge.open_issue("reader", title, "@bot please\n\ntouch harmless"));
    forge.label("reader", labelled, true);
    forge.comment("reader", labelled, "@bot touch stolen");
    forge.comment("bot", labelled, "@bot touch looped");
    forge.comment("writer", labelled_before, "> @bot touch quoted\n\nThat is `@bot`, not me.");
    night.await_polls(2);
    let together = forge.front().hold();
    forge.label("writer", edited, true);
    forge.edit("reader", edited, "touch stolen");
    drop(together);
    night.await_said(edited, "may have changed this");
    night.await_polls(2);
    assert_eq!((night.jobs().len(), forge.said_by_the_hub(labelled).len()), (0, 1));

    // The writer reads the new text, and hands that over.
    forge.edit("reader", edited, "touch fine");
    night.await_polls(2);
    forge.label("writer", edited, false);
    forge.label("writer", edited, true);
    assert_eq!(night.await_said(edited, "has opened").len(), 1);
    forge.edit("reader", edited, "touch fine # for now");
    night.await_polls(2);
    forge.comment("writer", edited, "@bot one more thing");
    let jobs = eventually("the mention is followed up", || Some(night.jobs()).filter(|jobs| jobs.len() == 2));
    assert!(
        prompt_of(&jobs[0]).ends_with("touch fine") && prompt_of(&jobs[1]).ends_with("one more thing"),
        "{jobs:?}"
    );
    assert_eq!((&jobs[1]["after"], &jobs[1]["cause"]["by"]), (&jobs[0]["id"], &json!("writer")));
}

#[test]
fn a_writer_answers_and_steers_on_the_issue_and_the_label_or_a_close_stops_the_job() {
    let (night, stand_in) = need!(Night::on(Flavour::Github));
    let forge = &night.forge;
    night.add_trigger("labelled", "label:agent", &["--at-once", "1"], AGENT).exits(0);
    night.add_trigger("asked", "mention", &[], AGENT).exits(0);

    let asking =
        forge.open_issue("writer", "Paint", "spend 1; $MUSTER_TOOL ask 'Which colour, @team?' Ochre Teal");
    forge.label("writer", asking, true);
    assert_has(&night.await_said(asking, "has a question")[0], "@\u{2060}team?\n\n1. Ochre\n2. Teal");
    forge.comment("reader", asking, "Ochre");
    forge.comment("writer", asking, "@bot 2");
    night.await_said(asking, "has opened");
    let answer = night.team.repo.file(&night.jobs()[0], "answer");
    assert!(answer.contains("Teal\n\n(writer has answered") && night.jobs().len() == 1, "{answer}");

    let [first, second] = ["First", "Second"].map(|title| forge.open_issue("writer", title, "sleep 600"));
    forge.label("writer", first, true);
    night.await_said(first, "is working");
    forge.label("writer", second, true);
    night.await_said(second, "runs at most 1 job at once");
    forge.comment("writer", first, "@bot keep it short");
    until("it has the message", || night.jobs()[1]["messages"][0].to_string().contains("keep it short"));
    forge.label("writer", first, false);
    night.await_said(first, "the label was taken off");
    night.await_said(second, "is working");
    forge.close(second);
    until("both are cancelled", || night.jobs()[1..].iter().all(|job| job["state"] == "cancelled"));
    let state = stand_in.state();
    assert!(
        state.spared > state.counted,
        "{} of the requests were free, and {} not",
        state.spared,
        state.counted
    );
}

#[test]
fn a_mention_goes_on_with_a_result_that_awaits_approval_and_a_rejection_is_told() {
    let (night, _) = need!(Night::on(Flavour::Github));
    night.add_trigger("asked", "mention", &[], AGENT).exits(0);
    let issue = night.forge.open_issue(
        "writer",
        "CI",
        "@bot please\n\nmkdir -p .github/workflows; touch .github/workflows/ci.yml",
    );
    night.await_said(issue, "needs approval");
    night.forge.comment("writer", issue, "@bot you are asked again");
    let jobs = eventually("it is followed up", || Some(night.jobs()).filter(|jobs| jobs.len() == 2));
    assert_eq!(jobs[1]["after"], jobs[0]["id"]);
    night.await_said(issue, &format!("muster approve {}", text(&jobs[1]["id"])));
    night.hub().ok(&["reject", text(&jobs[0]["id"])]);
    night.await_said(issue, "was rejected");
    assert_eq!(night.hub().json(&["inbox"]), json!([]));
}

#[test]
fn a_trigger_pauses_after_failures_keeps_to_its_budget_and_outlasts_a_rate_limit() {
    let (night, _) = need!(Night::on(Flavour::Gitlab));
    let (forge, hub) = (&night.forge, night.hub());
    night
        .add_trigger("fixer", "label:agent", &[], "agent = 'scripted'\ndirty = true")
        .exits(2)
        .says("<stdin>:2: dirty");
    night
        .add_trigger("fixer", "label:agent", &[], "agent = 'scripted'\nsecrets = 'ABSENT'")
        .exits(125)
        .says("no secret ABSENT");
    night.add_trigger("fixer", "label:agent", &["--at-once", "1", "--budget", "1"], AGENT).exits(0);
    let trigger = || hub.json(&["trigger", "list"])[0].take();
    let hand_over = |title, text| {
        let issue = forge.open_issue("writer", title, text);
        forge.label("writer", issue, true);
        issue
    };

    forge.front().answer_once("GET /issues", response(429, &["Retry-After: 6"], &Value::Null));
    until("it says so", || trigger()["last_error"].to_string().contains("rate limit"));
    // While the hub rewrites a job's comment, that job has time to fail.
    forge.front().interfere(|request, _| {
        std::thread::sleep(std::time::Duration::from_secs((request.method == "PUT").into()));
        None
    });
    hand_over("Confidential", "true");
    let failing = [(); 3].map(|()| hand_over("Fails", "spend 10; exit 1"));
    let (dear, late) = (hand_over("Dear", "spend 80; sleep 600"), hand_over("Late", "true"));
    night.await_said(failing[2], "has failed");
    night.await_said(dear, "the trigger is paused");
    forge.front().leave_alone();
    assert_has(text(&trigger()["reason"]), "last 3 jobs failed");
    assert_has(&hub.ok(&["inbox"]), "next: muster trigger resume fixer");
    assert_has(&hub.ok(&["events", "--topic", "triggers.status"]), "is paused");
    night
        .lab
        .teammate(&night.team.repo, "mate")
        .muster(&["trigger", "resume", "fixer"])
        .exits(125)
        .says("only they");

    hub.ok(&["trigger", "resume", "fixer"]);
    night.await_said(late, "has spent its budget of $1");
    let jobs = night.jobs();
    assert_eq!(
        (jobs.len(), &jobs[3]["limits"]["max_cost_usd"], &jobs[3]["exit_code"]),
        (4, &json!(0.7), &json!(123))
    );
    hub.muster(&["repo", "rm", text(&jobs[0]["repository"])]).exits(125).says("muster trigger rm fixer");
    hub.ok(&["trigger", "resume", "fixer", "--budget", "2"]);
    night.await_said(late, "with no change");
}

on_each_forge!(a_branch_that_turns_red_gets_one_job, #[ignore = "slow; tests/run --full runs it"]);

fn a_branch_that_turns_red_gets_one_job(night: Night) {
    let (forge, repository) = (&night.forge, night.forge.repository());
    night.add_trigger("mender", "red:absent", &[], AGENT).exits(125).says("has no branch");
    night.add_trigger("mender", "red:trunk", &[], AGENT).exits(0);
    forge.report_ci(repository, &night.team.tip("trunk"), Some("sum is wrong; touch mended\ntouch mended"));
    assert_eq!(night.await_pull(repository, "it is opened", |_| true).title, "Fix the CI of trunk");

    let later = night.team.push_to("trunk", "touch later");
    forge.report_ci(repository, &later, Some("still wrong"));
    let looks = || {
        forge
            .front()
            .server
            .requests()
            .iter()
            .filter(|request| request.path().contains(&format!("{later}/status")))
            .count()
    };
    let before = looks();
    until("it has seen that", || looks() > before + 2);
    let [job] = &night.jobs()[..] else { panic!("not one job") };
    assert_has(prompt_of(job), "sum is wrong");
}

#[test]
fn a_strangers_branch_gets_no_secret_fills_no_cache_and_is_not_published() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    team.poll_often();
    team.hub.muster_with_input(&["secret", "set", "KEY"], "a-long-secret-value").exits(0);
    team.repo.ok(&["repo", "set", "--secret", "KEY"]);
    let file = "agent = 'scripted'\nenv = { TOKEN = 'private' }\nsecrets = 'KEY'\nsetup = 'mkdir -p built'\ncaches = 'built'";
    team.repo
        .muster_with_input(&["trigger", "add", "asked", "--on", "mention", "--file", "-"], file)
        .exits(0);

    gitea.call("reader", &format!("POST {APP}/forks"), json!({}));
    let mention = |by: &str, repository: &str, head: &str| {
        let change = json!({"new_branch": by, "content": "dGhlaXJzCg=="});
        gitea.call(by, &format!("POST /repos/{repository}/contents/theirs"), change);
        let pull = gitea.call(
            by,
            &format!("POST {APP}/pulls"),
            json!({"title": "Mine", "base": "trunk", "head": head}),
        );
        let number = pull["number"].as_u64().unwrap();
        until("the hub has seen it", || gitea.front.count(&format!("GET /issues/{number}/comments")) > 1);
        gitea.comment("writer", number, "@bot look\n\necho ${#KEY} ${#TOKEN} $(cat theirs) > seen");
        eventually("it has ended", || {
            gitea.said_by_the_hub(number).pop().filter(|said| !said.contains("is working"))
        });
        team.hub.json(&["jobs"])[0].take()
    };
    let strangers = mention("reader", "reader/app", "reader:reader");
    assert_eq!(
        (team.repo.file(&strangers, "seen").as_str(), &strangers["publish"]),
        ("0 0 theirs", &Value::Null)
    );
    assert!(!team.hub.muster(&["logs", text(&strangers["id"])]).stderr.contains("caches"));
    let later = team.repo.job(&["--after", text(&strangers["id"]), "--secret", "KEY"], "echo ${#KEY} > seen");
    assert_eq!(team.repo.file(&later, "seen"), "0");
    team.repo.muster(&["publish", text(&strangers["id"])]).exits(125).says("who cannot write");

    let writers = mention("writer", "owner/app", "writer");
    assert_eq!(
        (team.repo.file(&writers, "seen").as_str(), text(&writers["publication"]["base"])),
        ("19 7 theirs", "writer")
    );
}
