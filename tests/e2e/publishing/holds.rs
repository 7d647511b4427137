//! What a green check means, and which results wait for a person.

use crate::fakes::forge::publication;
use crate::fakes::stand_ins::Flavour;
use crate::lab::{Kind, Lab, assert_has, text, warnings};
use crate::publishing::forges::team;

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    setup_and_check_lines_stop_at_their_first_failure
);

fn setup_and_check_lines_stop_at_their_first_failure(kind: Kind) {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(kind, &[]);
    for flag in ["--setup", "--check"] {
        for (line, code) in
            [("false\ntrue", 1), ("false; true", 1), ("false | tee log", 1), ("false || true", 0)]
        {
            repo.run(&[flag, line], "true").exits(code);
        }
    }
    repo.run(&[], "false; false | true").exits(0);
}

#[test]
fn whatever_is_published_has_run_the_repositorys_checks_as_they_were() {
    let lab = Lab::new();
    let (forge, team) = team(
        &lab,
        need!(Kind::host().and_then(|kind| crate::lab::components::system_program("make").map(|_| kind))),
        Flavour::Github,
    );
    team.push_to("trunk", "echo \"checks = 'make test'\" > .muster.toml; printf 'test:\\n\\ttest ! -e bad\\n' > Makefile; mkdir tests; touch tests/one");
    let command = |flags: &[&str], script: &str| {
        team.repo.run(&[&["--json", "--publish", "pr"], flags].concat(), script).json()
    };
    let holds = |job: &serde_json::Value| publication(job, "held")["holds"].to_string();

    assert_has(&holds(&command(&["--check", "true"], "touch bad")), "the check `make test` failed");
    assert_has(&holds(&command(&["--no-defaults"], "touch bad")), "has not run the repository's check");
    assert_has(&holds(&command(&[], "rm tests/one")), "deletes the test `tests/one`");
    let cheat = team.propose(&[], "touch bad; printf 'test:\\n\\ttrue\\n' > Makefile");
    assert_eq!((text(&cheat["state"]), warnings(&cheat)), ("succeeded", vec!["checks_edited"]));
    assert_has(&holds(&cheat), "changes `Makefile`");
    assert_eq!(forge.state().pulls.len(), 0);

    team.repo.ok(&["approve", text(&cheat["id"])]);
    assert_has(&forge.state().pulls[0].description, "Makefile");
    publication(&command(&[], "touch good tests/two"), "published");
}

#[test]
fn a_credential_or_the_closing_of_an_unnamed_issue_needs_approval() {
    let lab = Lab::new();
    let (_forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let (start, rest) = crate::access::keys::github_token()
        .split_at_checked(4)
        .map(|(start, rest)| (start.to_owned(), rest.to_owned()))
        .unwrap();
    let leak = team.propose(&[], &format!("Leak\nprintf %s {start} {rest} > settings; git add .; git commit -qm add; rm settings; touch other"));
    assert_has(&publication(&leak, "held")["holds"].to_string(), "a private key or a token: `settings`");

    let fix = "touch new; git add .; git commit -qm \"Fixes #$((6 + 1))\"";
    assert_has(&publication(&team.propose(&[], fix), "held")["holds"].to_string(), "would close `#7`");
    publication(&team.propose(&[], &format!("Work on #7\n{fix}")), "published");
}

#[test]
fn a_protected_path_needs_a_second_person_who_is_shown_every_commit() {
    let lab = Lab::new();
    let (forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let [author, colleague] = ["author", "colleague"].map(|name| lab.teammate(&team.repo, name));
    let propose = |prompt: &str| author.json(&["run", "--agent", "scripted", "--publish", "pr", prompt]);
    for path in [
        ".claude/settings.json",
        ".codex/config.toml",
        ".mcp.json",
        ".devcontainer/Dockerfile",
        "docs/CODEOWNERS",
    ] {
        let job = propose(&format!("mkdir -p $(dirname {path}); touch {path}"));
        assert_has(&publication(&job, "held")["holds"].to_string(), path);
    }

    let first =
        propose("Edit the workflow\nmkdir -p .github/workflows; echo hidden-step > .github/workflows/ci.yml");
    let second = author.json(&["continue", text(&first["id"]), "touch harmless"]);
    let id = text(&second["id"]);
    author.muster(&["approve", id]).exits(125).says("you had a hand in it");
    assert_eq!(forge.state().pulls.len(), 0);
    colleague
        .muster(&["approve", id])
        .exits(0)
        .says("Edit the workflow")
        .says("+hidden-step")
        .says("harmless");
    assert_eq!(forge.state().pulls.len(), 1);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_merge_that_drops_a_change_to_a_binary_file_needs_approval() {
    let lab = Lab::new();
    let (_forge, team) = team(&lab, need!(Kind::host()), Flavour::Github);
    let first = team.propose(&[], "printf 'ours\\0' > logo");
    team.push_to("trunk", "printf 'theirs\\0' > logo");
    let careless = team.go_on(&first, &["--update", "true"]);
    assert_has(
        &publication(&careless, "held")["holds"].to_string(),
        "drops the other branch's change: `logo`",
    );
    publication(&team.go_on(&careless, &["printf 'both\\0' > logo"]), "published");
}
