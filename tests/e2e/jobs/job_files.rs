//! Job files, a repository's defaults, and how the command line tells of steps.

use crate::lab::{Kind, Lab, Repo, assert_has, text};
use serde_json::{Value, json};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    each_step_of_a_job_file_says_where_it_runs
);

const JOB: &str = r#"
fix = 1
max_tokens = "1M"
env = { WORD = "file", OTHER = "kept" }

[[steps]]
setup = "mkdir -p build; echo ready > build/setup"

[[steps]]
agent = "scripted"
prompt = """
. ./report.sh; echo "$WORD $OTHER $(cat build/setup)" > made"""

[[steps]]
command = ["touch", "from host"]
on = "host"

[[steps]]
check = "test -e fixed"
"#;

/// At the price of a cent for each token that goes out.
const REPORT: &str = r#"
echo '{"type":"assistant","message":{"id":"a","model":"cent","content":[{"type":"tool_use","name":"Bash","input":{"command":"work"}}],"usage":{"input_tokens":60000,"cache_read_input_tokens":40000,"output_tokens":10}}}'
printf '{"type":"result","is_error":false,"result":"Done."}'
"#;

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn each_step_of_a_job_file_says_where_it_runs(kind: Kind) {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(kind, "", &["--allow-host", "@admins"]);
    std::fs::write(repo.folder.join("report.sh"), REPORT).unwrap();
    repo.commit("echo '. ./report.sh; touch fixed' > fix.sh");
    let windows = format!("\u{feff}{}", JOB.replace('\n', "\r\n"));
    let ran = repo.muster_with_input(&["run", "-f", "-", "--env", "WORD=flag"], &windows).exits(0);
    let (place, label) = if kind == Kind::Host {
        ("host_sandbox", "in the host sandbox")
    } else {
        ("container", "in a container")
    };
    assert_eq!(ran.stdout, "> Bash work\nDone.\n".repeat(2));
    let job = repo.json(&["jobs"])[0].take();
    let id = text(&job["id"]);
    ran.says(&format!("[{label}] agent: scripted"))
        .says("[on the host, unconfined] command: touch 'from host'")
        .says(&format!("[{label}] check: test -e fixed"))
        .says("1 of 1 passed after 1 fix")
        .says("200.0k in (80.0k cached), 20 out")
        .says("$0.20")
        .says(&format!("muster continue {id}"));
    assert_eq!(repo.file(&job, "made"), "flag kept ready");

    assert_eq!(column(&job["steps"], "runs_in"), json!([place, place, "unconfined", place]));
    assert_eq!(
        column(&job["runs"], "kind"),
        json!(["setup", "agent", "command", "setup", "check", "agent", "setup", "check"])
    );
    let check = json!({"step": 3, "name": "test -e fixed", "passed": true, "exit_code": 0, "runs_in": place,
        "commit": job["result_commit"], "tests": null});
    assert_eq!(job["checks"], json!([check]));
    let usage = json!({"input_tokens": 200_000, "cached_input_tokens": 80_000, "output_tokens": 20,
        "cost_usd": 0.2, "partial": false});
    assert_eq!((&job["usage"], &job["summary"]), (&usage, &json!("Done.")));
    assert_eq!(job["limits"]["max_tokens"], 1_000_000);

    let shown = repo.ok(&["show", id]);
    let line_of = |start: &str| shown.lines().find(|line| line.starts_with(start)).unwrap();
    assert_has(line_of("agent "), label);
    assert_has(line_of("command "), "on the host, unconfined");
    assert_has(&repo.ok(&["jobs"]), "scripted: . ./report.sh");
    assert_eq!(repo.ok(&["logs", id]), "> Bash work\nDone.\n".repeat(2).trim());
    assert!(repo.ok(&["logs", id, "--raw"]).starts_with(r#"{"type": "system""#));
    assert!(column(&repo.json(&["logs", id]), "runs_in").as_array().unwrap().contains(&json!("unconfined")));
}

#[test]
fn mistakes_in_asking_for_a_job_are_found_before_any_daemon_starts() {
    let lab = Lab::new();
    let repo = Repo::new(&lab.machine("laptop"), "repo");
    repo.shell("printf 'command = \"true\"\\n\\ntimout = \"1h\"\\n' > job.toml");
    for (arguments, expected) in [
        (
            &["-f", "job.toml"][..],
            "job.toml:3: timout: `timout` is not a known key of a job; did you mean `timeout`?",
        ),
        (&["-f", "absent.toml"], "cannot read the job file absent.toml"),
        (&["make", "test"], "muster run -- make test"),
        (&["Fix it"], "muster run --agent NAME 'Fix it'"),
        (&["--agent", "claude"], "has no prompt"),
        (&["--agent", "claude", "-"], "the prompt is empty"),
        (&["--agent", "claude", "Fix", "it"], "in quotes"),
        (&["--agent", "claude", "--", "Fix it"], "takes no `--`"),
        (&["--agent", "claude", "--max-tokens", "lots", "x"], "500k or 2M"),
        (&["--agent", "claude", "--variants", "0", "x"], "from 1 to 32"),
        (&["--model", "m", "--", "true"], "--model is for an agent"),
        (&["--after", "7f3k", "--dirty", "--", "true"], "--after cannot be used with --dirty"),
        (&["-f", "-", "-"], "not both"),
    ] {
        repo.muster(&[&["run"], arguments].concat()).exits(2).says(expected);
    }
    assert!(!repo.state.exists());
}

#[test]
fn defaults_come_from_the_first_jobs_base_and_never_from_an_agent() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    repo.commit(
        r#"printf 'setup = "echo prepared"\nchecks = "test -e good"\nenv.WORD = "default"\n' > .muster.toml"#,
    );
    assert_eq!(repo.run(&[], "echo $WORD").exits(0).stdout, "prepared\ndefault\n");
    assert_eq!(
        repo.run(&["--setup", "echo mine", "-e", "WORD=own"], "echo $WORD").exits(0).stdout,
        "prepared\nmine\nown\n"
    );

    let agent = |arguments: &[&str], code| repo.muster(&[&["--json"], arguments].concat()).exits(code).json();
    let first = agent(&["run", "--agent", "scripted", "echo 'checks = \"true\"' > .muster.toml"], 1);
    let id = text(&first["id"]);
    let retried = agent(&["retry", id], 1);
    assert_eq!(retried["spec_sha256"], first["spec_sha256"]);
    let after = agent(&["run", "--after", &id[..8], "--agent", "mute", "touch other"], 1);
    assert_eq!((&after["after"], &after["base_commit"]), (&first["id"], &first["result_commit"]));
    for job in [&first, &after, &agent(&["continue", id, "touch more"], 1)] {
        assert_eq!(column(&job["checks"], "name"), json!(["test -e good"]));
        assert_eq!(column(&job["checks"], "passed"), json!([false]));
    }

    let bare = agent(&["run", "--no-defaults", "--agent", "scripted", "touch bare"], 0);
    let id = text(&bare["id"]);
    for job in [&bare, &agent(&["retry", id], 0), &agent(&["continue", id, "touch more"], 0)] {
        assert_eq!(column(&job["steps"], "kind"), json!(["agent"]));
    }
}

#[test]
fn the_hub_refuses_a_file_that_it_cannot_follow_and_says_where() {
    let lab = Lab::new();
    let hub = lab.hub();
    let repo = Repo::new(&hub, "repo");
    for (script, expected) in [
        (
            r#"printf '\nallow = ["example.com"]' > .muster.toml"#,
            ".muster.toml:2: allow: a repository's file cannot",
        ),
        ("ln -s a.txt .muster.toml", "is a symbolic link"),
        ("mkdir .muster.toml; touch .muster.toml/a", "is a folder"),
        ("yes '#' | head -40000 > .muster.toml", "is larger than 64 KiB"),
    ] {
        repo.commit(&format!("rm -rf .muster.toml; {script}"));
        repo.run(&["--queue", "--detach"], "true").exits(2).says(expected).says("--no-defaults");
    }
    repo.muster_with_input(&["run", "--no-repo", "-f", "-"], "[[steps]]\nagent = 'cluade'\nprompt = 'x'")
        .exits(2)
        .says("<stdin>:2: agent: `cluade` is not a known agent; did you mean `claude`?");
    assert_eq!(hub.json(&["jobs"]), json!([]));
    repo.detach(&["--queue", "--no-defaults"], "true");

    repo.shell("echo 'image = \"tools:1\"' > .muster.toml");
    repo.run(&["--dirty"], "true").exits(125).says("From .muster.toml the job has: image");
    let image = |flags: &[&str]| hub.json(&["show", &repo.detach(flags, "true")])["image"].take();
    assert_eq!(image(&["--queue", "--dirty"]), "tools:1");
    assert_eq!(image(&["--queue", "--dirty", "--isolation", "host"]), Value::Null);
}

#[test]
fn a_repositorys_variables_reach_no_unconfined_step() {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(need!(Kind::host()), &["--allow-host", "@admins"]);
    repo.commit(r#"echo 'env.WORD = "default"' > .muster.toml"#);
    let ran = repo.run(&["--isolation", "host"], "echo \"<$WORD>\"").exits(0);
    assert_eq!(ran.says("`env` of .muster.toml is left out").stdout, "<>\n");
}
