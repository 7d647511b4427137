//! The decisions of an attempt that need no process: the order of its runs, and what each run is given.

use super::record::Record;
use super::sequence::{self, Action, History, Resume, RunPlan, RunResult};
use super::step_config::{Conversation, StepInputs};
use crate::base::confine::User;
use crate::base::sandbox_dir::SandboxDir;
use crate::supervisor::{AgentState, Interruption, RunPosition, Start};
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId};
use muster_common::config::settings::Settings;
use muster_common::fleet::posture::Posture;
use muster_common::job::checkpoint::{Position, Resumption};
use muster_common::job::grant::{Grant, GrantedAgent, GrantedSecret, Secret};
use muster_common::job::report::{Ending, Exit};
use muster_common::job::review::Review;
use muster_common::job::spec::JobSpec;
use muster_common::job::step::{AgentTask, Step, StepKind};
use muster_common::network::Rule;
use muster_proto::v1 as proto;
use std::time::Duration;

const KEY: &str = "ANTHROPIC_API_KEY";

fn host(name: &str) -> Vec<Rule> {
    vec![Rule::parse_host(name).unwrap()]
}

/// `kinds` has a word for each step.
fn record(kinds: &str) -> Record {
    let step = |kind: &str| match kind.parse().unwrap() {
        StepKind::Agent => Step::agent(AgentTask {
            name: "claude".into(),
            prompt: "the task".into(),
            model: None,
            endpoint: None,
        }),
        StepKind::Review => Step::review("claude".into(), None, None),
        kind => Step::shell(kind, "make".to_owned()),
    };
    let job = JobId::for_request(&"ops".parse().unwrap(), "key");
    let assignment = proto::Assignment {
        posture: Posture::LinuxLandlock.to_string(),
        spec: Some(JobSpec { steps: vec![step("command")], ..JobSpec::default() }.into()),
        grant: Some(Grant::default().into()),
        branch_of: job.to_string(),
        submitter: "ops".to_owned(),
        ..Default::default()
    };
    let mut record = Record::new(AttemptId { job, number: 1 }, assignment, |_| User::current()).unwrap();
    record.spec.steps = kinds.split(' ').map(step).collect();
    let definition =
        Settings::default().agents.all().find(|agent| agent.name.as_str() == "claude").unwrap().clone();
    let hosts = host("model.example.com");
    let granted = |(step, _)| GrantedAgent {
        step,
        definition: definition.clone(),
        key: KEY.parse().ok(),
        key_hosts: hosts.clone(),
        rules: hosts.clone(),
    };
    record.grant.agents = record.spec.agents().map(granted).collect();
    record
}

/// Each round of checks is about the commit whose digits are all `1`.
fn source(digit: &str) -> Option<muster_common::job::spec::Source> {
    let (repository, author) = (
        muster_common::base::ids::RepositoryId::random(),
        serde_json::json!({"name": "owner", "email": "owner@example.com"}),
    );
    serde_json::from_value(
        serde_json::json!({"repository": repository, "commit": digit.repeat(40), "author": author}),
    )
    .unwrap()
}

/// The runs end as the words say: `ok`, `fail`, `limit` for a rate limit, `silent` for an agent that no model answered,
/// `denied` for a failure after more than downloads was wanted, or `lost`.
/// An agent may end with `asks` or `told`, and a reviewer with `pass` or `findings`. Returns the actions in short, the plans, and why the job failed.
fn play(record: &Record, results: &str) -> (String, Vec<RunPlan>, Option<String>) {
    let (mut history, mut results) = (History::default(), results.split(' '));
    let (mut actions, mut plans) = (Vec::new(), Vec::new());
    loop {
        match sequence::next(record, &history) {
            Action::Run(plan) => {
                let kind = record.spec.steps[plan.mark.step].kind;
                actions.push(format!("{kind}{}", if plan.saves_caches { "+save" } else { "" }));
                history.runs.push(result(&plan, results.next().expect("a run too many")));
                plans.push(*plan);
            }
            Action::Collect { .. } => {
                actions.push("collect".to_owned());
                history.commits_to_check.push("1".repeat(40).parse().unwrap());
            }
            Action::LookForCache { run } => {
                history.skipped_setups.insert(run, results.next() == Some("cached"));
            }
            Action::Park(_) => {
                actions.push("park".to_owned());
                history.parks += 1;
            }
            Action::End(end) => {
                assert_eq!(results.next(), None, "a run too few");
                return (
                    actions.join(" "),
                    plans,
                    end.failure.and_then(|failure| failure.into_exit(None).reason),
                );
            }
        }
    }
}

fn result(plan: &RunPlan, word: &str) -> RunResult {
    let exit = match word {
        "ok" | "silent" | "asks" | "told" | "pass" | "findings" => {
            Exit { ending: Ending::Exited, code: 0, reason: None }
        }
        "lost" => Exit::because(Ending::Lost, "lost"),
        _ => Exit { code: 2, ..Exit::because(Ending::Exited, "exited with code 2") },
    };
    let interruption = match word {
        "asks" => Some(Interruption::Question(Default::default())),
        "told" => Some(Interruption::Message),
        _ => None,
    };
    let words = match word {
        "pass" => r#"{"verdict": "pass"}"#,
        "findings" => r#"{"verdict": "fail", "findings": [{"message": "It leaks."}]}"#,
        _ => "",
    };
    RunResult {
        review: plan.mark.checked_commit.as_ref().map(|commit| Review::read("claude", commit, Ok(words))),
        has_started: true,
        mark: RunPosition { log_offset: plan.run as u64, ..plan.mark.clone() },
        exit,
        ended_at: Timestamp::UNIX_EPOCH,
        wanted_more_than_downloads: word == "denied",
        agent: AgentState {
            session: "session".parse().ok(),
            interruption,
            delivered: plan.run as u32,
            ..AgentState::default()
        },
        usage: Default::default(),
        time_spent: Duration::from_secs(10),
        limited_until: (word == "limit").then_some(Timestamp::UNIX_EPOCH),
        was_answered: word != "silent",
    }
}

#[test]
fn the_order_of_runs_follows_from_how_the_earlier_ones_ended() {
    #[rustfmt::skip]
    let cases = [
        ("setup setup command", 0, "ok ok ok", "setup setup+save command", None),
        ("setup command", 0, "fail", "setup+save", Some("its setup failed: exited with code 2")),
        ("setup check check", 0, "ok ok ok", "collect setup check check+save", None),
        ("setup check check", 0, "ok fail ok", "collect setup check check", Some("the check `make` failed: exited with code 2")),
        ("setup agent check", 0, "ok ok fail", "setup+save agent collect setup", Some("the setup for its checks failed: exited with code 2")),
        ("agent check", 2, "ok fail ok ok", "agent collect check agent collect check", None),
        ("agent check", 1, "ok fail ok fail", "agent collect check agent collect check", Some("the check `make` failed after 1 attempt to fix it: exited with code 2")),
        ("agent check", 1, "ok lost", "agent collect check", Some("lost")),
        ("agent check", 1, "fail", "agent", Some("claude failed: exited with code 2")),
        ("agent", 0, "asks told asks ok", "agent park agent agent park agent", None),
        ("agent review", 1, "ok findings ok pass", "agent collect review agent collect review", None),
        ("agent review", 0, "ok findings", "agent collect review", None),
        ("agent review", 5, "ok ok fail", "agent collect review review", None),
        ("agent review", 5, "ok lost", "agent collect review", Some("lost")),
        ("agent check review", 2, "ok fail ok ok limit findings ok ok findings", "agent collect check agent collect check review park review agent collect check review", None),
        ("agent", 0, "silent", "agent", Some("claude failed: it never asked the model")),
        ("agent", 0, "limit limit ok", "agent park agent park agent", None),
    ];
    for (kinds, fix, results, actions, failure) in cases {
        let mut record = record(kinds);
        (record.spec.fix, record.spec.source) = (Some(fix), source("a").filter(|_| kinds.contains("review")));
        let (played, _, reason) = play(&record, results);
        assert_eq!((played.as_str(), reason.as_deref()), (actions, failure), "{kinds}: {results}");
    }
}

#[test]
fn setup_runs_on_the_result_and_on_the_base_only_if_it_needs_its_own_rights() {
    #[rustfmt::skip]
    let cases = [
        (false, "ok ok ok ok", "result", None),
        (false, "ok ok fail", "result", Some("its setup failed on its result: exited with code 2")),
        (false, "ok ok denied ok ok ok", "result base result", None),
        (true, "ok ok ok ok ok", "base result", None),
        (true, "ok ok ok fail ok ok", "base result base", None),
        (true, "ok ok fail", "base", Some("the setup for its checks failed: exited with code 2")),
    ];
    for (has_secret, results, setups, failure) in cases {
        let mut record = record("setup agent check");
        record.spec.source = source("a");
        let (name, maker_hosts) = ("TOKEN".parse().unwrap(), Vec::new());
        let secret = GrantedSecret { name, on_node: false, setup_only: true, agent_only: false, maker_hosts };
        record.grant.secrets.extend(has_secret.then_some(secret));
        let (_, plans, reason) = play(&record, results);
        let for_checks =
            plans.iter().filter(|plan| plan.mark.step == 0 && plan.mark.checked_commit.is_some());
        let played: Vec<_> =
            for_checks.map(|plan| if plan.mark.is_on_result { "result" } else { "base" }).collect();
        assert_eq!((played.join(" ").as_str(), reason.as_deref()), (setups, failure), "{results}");
        assert!(plans[1..].iter().all(|plan| !plan.saves_caches));
    }
}

#[test]
fn setup_is_skipped_only_in_a_tree_at_the_base_whose_cache_has_all_of_it() {
    for (kinds, commit, results, actions) in [
        ("setup command check", "a", "cached ok ok ok", "command collect setup check"),
        ("setup command check", "1", "cached ok cached ok", "command collect check"),
        ("setup command check", "1", "no ok ok cached ok", "setup+save command collect check"),
        ("setup", "1", "ok", "setup+save"),
    ] {
        let mut record = record(kinds);
        (record.spec.source, record.spec.caches) = (source(commit), vec!["build".parse().unwrap()]);
        assert_eq!(play(&record, results).0, actions, "{results}");
    }
}

#[test]
fn a_key_that_is_refused_for_ever_ends_the_job() {
    let (_, _, reason) = play(&record("agent"), &["limit"; 31].join(" "));
    assert!(reason.unwrap().contains("rate limit again and again"));
}

#[test]
fn a_fix_goes_on_in_the_conversation_with_the_output_of_each_failed_check() {
    let mut record = record("agent check check check");
    record.spec.fix = Some(1);
    let (_, plans, _) = play(&record, "ok fail ok fail ok ok ok ok");
    let turn = plans[4].turn.as_ref().unwrap();
    assert!(matches!(turn.resume, Resume::Own(_)));
    let prompt = turn.prompt_with(|run, _| format!("output {run}"));
    let has = ["output 1", "output 2", "output 3", "the task"].map(|text| prompt.contains(text));
    assert_eq!(has, [true, false, true, false], "{prompt}");
    assert_eq!(plans[4].time_spent, Duration::from_secs(40));
}

#[test]
fn after_a_checkpoint_setup_runs_again_on_the_base_and_finished_steps_do_not() {
    let mut record = record("setup command agent");
    let (position, commit) =
        (Position { step: 2, is_under_way: true, round: 0, delivered: 0 }, "2".repeat(40).parse().ok());
    record.resumption = Some(Resumption {
        position,
        commit: Option::clone(&commit),
        time_spent: Duration::ZERO,
        conversation_of: None,
        earlier: Vec::new(),
    });
    let (actions, plans, _) = play(&record, "ok ok");
    assert_eq!(
        (actions.as_str(), &plans[0].move_to, &plans[1].move_to),
        ("setup+save agent", &None, &commit)
    );
    assert!(plans[1].turn.as_ref().unwrap().prompt_with(|_, _| String::new()).contains("was interrupted"));
}

#[test]
fn each_step_gets_only_its_own_secrets_and_hosts() {
    let mut record = record("setup agent check");
    record.grant.setup_rules = host("packages.example.com");
    let mut secrets = Vec::new();
    for name in ["PLAIN", "BOUND", "FOR_SETUP", KEY] {
        let hosts = if name == "BOUND" { host("api.example.com") } else { Vec::new() };
        secrets.push(Secret { name: name.parse().unwrap(), value: format!("value-of-{name}"), hosts });
        let (setup_only, agent_only) = (name == "FOR_SETUP", name == KEY);
        record.grant.secrets.push(GrantedSecret {
            name: name.parse().unwrap(),
            on_node: false,
            setup_only,
            agent_only,
            maker_hosts: Vec::new(),
        });
    }
    let (confined, unconfined) = (Posture::LinuxLandlock, Posture::LinuxHost);
    // A name in brackets has a placeholder for its value.
    for (step, posture, variables, hosts) in [
        (0, confined, "PLAIN (BOUND) FOR_SETUP", host("packages.example.com")),
        (1, confined, "PLAIN (BOUND) (ANTHROPIC_API_KEY)", host("model.example.com")),
        (2, confined, "PLAIN (BOUND)", Vec::new()),
        (1, unconfined, "PLAIN", host("model.example.com")),
    ] {
        let plan = RunPlan { mark: RunPosition { step, ..Default::default() }, ..Default::default() };
        let place =
            SandboxDir { id: record.sandbox.clone(), folder: "/sandbox".into(), posture, user: record.user };
        let conversation = Some(Conversation { prompt: "the task".to_owned(), ..Conversation::default() });
        let mut start = Start::default();
        let inputs = StepInputs {
            record: &record,
            plan: &plan,
            place: &place,
            secrets: &secrets,
            conversation,
            reached: &[],
        };
        let proxy = inputs.configure(&mut start).unwrap();
        let seen = secrets.iter().filter_map(|Secret { name, value, .. }| {
            Some(if start.env.get(name.as_str())? == value { name.to_string() } else { format!("({name})") })
        });
        assert_eq!((Vec::from_iter(seen).join(" ").as_str(), proxy.rules), (variables, hosts), "step {step}");
        assert!(secrets.iter().all(|secret| !start.masks.mask_text(&secret.value).contains("value-of")));
    }
}

#[test]
fn a_message_is_given_once_to_a_conversation_and_again_to_an_agent_that_has_none() {
    for (can_resume, expected) in [(true, [0, 0, 1, 2]), (false, [0; 4])] {
        let mut record = record("agent");
        record.grant.agents[0].definition.resume_arguments.retain(|_| can_resume);
        let (_, plans, _) = play(&record, "told told asks ok");
        assert_eq!(Vec::from_iter(plans.iter().map(|plan| plan.turn.as_ref().unwrap().delivered)), expected);
    }
}

#[test]
fn an_agent_that_only_asks_is_parked_twenty_times_and_then_fails() {
    let (actions, _, reason) = play(&record("agent"), &["asks"; 41].join(" "));
    assert_eq!(
        (actions.matches("park").count(), reason.as_deref()),
        (20, Some("its agent asked question after question"))
    );
}
