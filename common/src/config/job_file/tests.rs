use super::*;
use crate::Error;
use crate::agent::Agents;
use crate::agent::usage::Money;
use crate::job::spec::{JobSpec, Step, StepKind};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const JOB: &str = r#"# A comment
image = "debian:12"
timeout = "2h"
max_tokens = "1.5M"
max_cost = 2.5
fix = 2
model = { claude = "opus" }
secrets = "TOKEN"

[env]
VERSION = 1.10

[[steps]]
setup = "make deps"

[[steps]]
agent = "claude"
prompt = """
Fix it.
Then stop."""

[[steps]]
command = ["sleep", 5]
on = "host"

[[steps]]
check = "make test"
"#;

const DEFAULTS: &str = r#"image = "debian:12"
isolation = "container"
cpus = 2
setup = "make deps"
checks = ["make test", ["make", "lint"]]
fix = 2
model = "opus"
max_cost = 5
env = { CI = true, TOKEN = "x" }
"#;

fn read(text: &str) -> Options {
    Options::read("job.toml", text.as_bytes()).unwrap()
}

fn spec(text: &str) -> JobSpec {
    read(text).specs().unwrap().remove(0)
}

fn defaults(text: &str) -> Result<RepositoryDefaults, Error> {
    RepositoryDefaults::read(text.as_bytes(), &Agents::default())
}

fn names(spec: &JobSpec) -> Vec<String> {
    spec.steps.iter().map(|step| format!("{} {}", step.kind, step.name())).collect()
}

#[test]
fn a_file_gives_steps_and_options() {
    let spec = spec(JOB);
    assert_eq!(names(&spec), ["setup make deps", "agent claude", "command sleep 5", "check make test"]);
    assert_eq!(spec.steps.iter().map(|step| step.on_host).collect::<Vec<_>>(), [false, false, true, false]);
    let (_, task) = spec.tasks().next().unwrap();
    assert_eq!((task.prompt.as_str(), task.model.as_deref()), ("Fix it.\nThen stop.", Some("opus")));
    assert_eq!(
        (spec.max_tokens, spec.max_cost, spec.fix),
        (Some(1_500_000), Some(Money(2_500_000)), Some(2))
    );
    assert_eq!((spec.env["VERSION"].as_str(), spec.timeout_ms, spec.group), ("1.10", Some(7_200_000), None));
}

#[test]
fn every_listed_key_is_read() {
    for key in keys::KEYS.iter().map(|key| key.name) {
        let fault =
            Options::read("job.toml", format!("{key} = [[{{}}]]").as_bytes()).unwrap_err().to_string();
        assert!(
            fault.starts_with(&format!("job.toml:1: {key}: ")) && !fault.contains("not a key"),
            "{fault}"
        );
    }
}

#[test]
fn a_key_for_agents_may_stand_before_or_after_the_agent_and_needs_one() {
    let (agent, step) = ("agent = 'claude'\nprompt = 'Go'", "[[steps]]\nagent = 'claude'\nprompt = 'Go'");
    for key in [
        "review = 'codex'",
        "answer_timeout = '1h'",
        "fix = 1",
        "max_cost = 1",
        "max_tokens = 1000",
        "model = 'opus'",
        "endpoint = 'https://example.com'",
        "attach = 'note'",
    ] {
        let [first, rest @ ..] =
            [format!("{key}\n{agent}"), format!("{agent}\n{key}"), format!("{key}\n{step}")];
        assert!(rest.iter().all(|file| spec(file) == spec(&first)), "{key}");
        let fault = read(&format!("{key}\ncommand = 'true'")).specs().unwrap_err().to_string();
        assert!(fault.starts_with("job.toml:1: ") && fault.contains("is for an agent"), "{fault}");
    }
    assert_eq!(spec(&format!("review = 'codex'\n{agent}")).reviewer().unwrap().1.name, "codex");
}

#[test]
fn flags_override_a_file() {
    let flags = Options {
        agent: vec!["codex".to_owned(), "gemini".to_owned()],
        prompt: Some("Other".to_owned()),
        variants: Some(2),
        fix: Some(0),
        checks: vec![Step::shell(StepKind::Check, "true".to_owned())],
        env: [("MORE".to_owned(), "1".to_owned())].into(),
        ..Options::default()
    };
    let specs = flags.over(read(JOB)).specs().unwrap();
    let tasks: Vec<_> = specs.iter().flat_map(JobSpec::tasks).map(|(_, task)| task).collect();
    assert_eq!(
        tasks.iter().map(|task| &task.name).collect::<Vec<_>>(),
        ["codex", "gemini", "codex", "gemini"]
    );
    assert!(tasks.iter().all(|task| task.prompt == "Other" && task.model.is_none()));
    assert!(specs.iter().all(|spec| spec.group.is_some() && spec.group == specs[0].group));
    assert_eq!((specs[0].fix, specs[0].env.len(), &*names(&specs[0])[3]), (Some(0), 2, "check true"));

    let flags = Options { command: vec!["ls".to_owned()], no_repo: true, ..Options::default() };
    let specs = flags.over(read(&format!("ref = 'main'\n{JOB}"))).specs().unwrap();
    assert_eq!(names(&specs[0]), ["setup make deps", "command ls", "check make test"]);
}

#[test]
fn a_mistake_names_the_file_the_line_and_the_key() {
    for (text, place, hint) in [
        ("\ntimout = '1h'", "2: timout", "did you mean `timeout`?"),
        ("max-cost = 5", "1: max-cost", "did you mean `max_cost`?"),
        ("timeout = 30", "1: timeout", "give a unit"),
        ("timeout = '2years'", "1: timeout", "366days"),
        ("\n\ntimeout = 30m", "3: timeout", "text goes in quotes"),
        ("fix = 1\nfix = 2", "2: fix", "duplicate"),
        ("isolation = 'contaner'", "1: isolation", "did you mean `container`?"),
        ("secrets = [\n'A',\n'b c']", "3: secrets", "not a name for a secret"),
        ("[env]\nA = 1\ntimeout = '1h'", "3: env.timeout", "move it above [env]"),
        ("[steps]\ncommand = 'x'", "1: steps", "double brackets"),
        ("[[step]]\ncommand = 'x'", "1: step", "did you mean `steps`?"),
        ("[[steps]]\ncommand = 'x'\n[[steps]]\non = 'host'", "3: steps", "one of `setup`"),
        ("[[steps]]\nagent = 'a'\npromt = 'x'", "3: steps.promt", "did you mean `prompt`?"),
        ("[[steps]]\nagent = 'a'", "2: steps.agent", "needs a `prompt`"),
        ("[[steps]]\ncommand = 'x'\non = 'hots'", "3: steps.on", "did you mean `host`?"),
        ("[[steps]]\ncommand = 'x'\nfix = 1", "3: steps.fix", "above the first [[steps]]"),
        ("[[steps]]\ncommand = 'x'\ncheck = 'y'", "3: steps.check", "already has `command`"),
        ("[[steps]]\ncheck = 'x'\n[[steps]]\ncommand = 'y'", "4: steps.command", "checks come last"),
        ("[[steps]]\ncommand = []", "2: steps.command", "empty"),
        ("command = 'x'\n[[steps]]\ncommand = 'y'", "1: command", "belongs in one of them"),
        ("command = 'x'\nfix = 2", "2: fix", "is for an agent"),
        ("prompt = 'x'", "1: prompt", "--agent"),
        ("command = 'x'\nisolation = 'host'\nimage = 'a'", "3: image", "without a container"),
        ("command = 'x'\nref = 'a'\ndirty = true", "2: ref", "cannot be used with `dirty`"),
    ] {
        let fault =
            Options::read("job.toml", text.as_bytes()).and_then(|file| file.specs()).unwrap_err().to_string();
        assert!(fault.starts_with(&format!("job.toml:{place}: ")) && fault.contains(hint), "{fault}");
    }
}

#[test]
fn defaults_fill_only_what_a_job_leaves_unset_and_can_use() {
    let filled = |job: &str| {
        let (mut spec, defaults) = (spec(job), defaults(DEFAULTS).unwrap());
        let filled = defaults.fill(&mut spec, &["TOKEN".parse().unwrap()]);
        let mut again = spec.clone();
        assert_eq!((defaults.fill(&mut again, &["TOKEN".parse().unwrap()]).keys, &again), (vec![], &spec));
        spec.check().unwrap();
        (spec, filled.keys.join(" "), filled.warnings.len())
    };
    let (spec, keys, _) = filled("agent = 'a'\nprompt = 'b'");
    assert_eq!(keys, "isolation image cpus setup checks fix max_cost model env");
    assert_eq!(names(&spec), ["setup make deps", "agent a", "check make test", "check make lint"]);
    assert_eq!(spec.env, [("CI".to_owned(), "true".to_owned())].into());
    for (job, keys, warnings) in [
        (
            "agent = 'a'\nprompt = 'b'\nfix = 0\nmodel = 'm'\nchecks = 'c'\ncpus = 1",
            "isolation image setup checks max_cost env",
            0,
        ),
        ("command = 'x'", "isolation image cpus setup env", 0),
        ("command = 'x'\nisolation = 'host'", "setup", 1),
        ("command = 'x'\nisolation = 'any'", "image cpus setup", 1),
        ("[[steps]]\ncommand = 'x'\non = 'host'", "isolation image cpus setup", 1),
    ] {
        let (_, found, warned) = filled(job);
        assert_eq!((found.as_str(), warned), (keys, warnings), "{job}");
    }
}

#[test]
fn defaults_cannot_widen_a_job() {
    for (text, place, instead) in [
        ("fix = 1\nallow = ['example.com']", "2: allow", "muster repo set --allow"),
        ("secrets = ['A']", "1: secrets", "muster repo set --secret"),
        ("endpoint = 'https://example.com'", "1: endpoint", "--endpoint"),
        ("isolation = 'host'", "1: isolation", "--isolation host"),
        ("isolation = 'any'", "1: isolation", "--isolation any"),
        ("[[steps]]\ncheck = 'x'\non = 'host'", "3: steps.on", "muster run -f"),
        ("steps = [{ setup = 'x', on = 'host' }]", "1: steps.on", "muster run -f"),
        ("[[steps]]\nagent = 'a'\nprompt = 'b'", "2: steps.agent", "job file"),
        ("priority = 9", "1: priority", "--priority"),
        ("env.ANTHROPIC_BASE_URL = 'x'", "1: env.ANTHROPIC_BASE_URL", "--endpoint"),
        ("[env]\nOPENAI_API_KEY = 'x'", "2: env.OPENAI_API_KEY", "muster secret set"),
        ("[env]\nhttps_proxy = 'x'", "2: env.https_proxy", "--env"),
        ("check = 'x'", "1: check", "did you mean `checks`?"),
    ] {
        let fault = defaults(text).unwrap_err().to_string();
        assert!(fault.starts_with(&format!(".muster.toml:{place}: ")) && fault.contains(instead), "{fault}");
    }
}

/// A good file after a few slips of the hand.
fn edited_file() -> impl Strategy<Value = String> {
    let edit = (
        any::<prop::sample::Index>(),
        0..12usize,
        r#"([\[\]{}"'=.,#\\\n é\x00\x1b0-9]|steps|on|host|env){0,3}"#,
    );
    (prop::sample::select(vec![JOB, DEFAULTS]), prop::collection::vec(edit, 0..3)).prop_map(
        |(file, edits)| {
            let mut characters: Vec<_> = file.chars().collect();
            for (at, removed, added) in edits {
                let start = at.index(characters.len());
                characters.splice(start..characters.len().min(start + removed), added.chars());
            }
            characters.into_iter().collect()
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_byte_order_mark_and_crlf_change_neither_a_file_nor_its_mistakes(text in edited_file()) {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let read = Options::read("job.toml", text.as_bytes());
        prop_assert_eq!(&Options::read("job.toml", windows.as_bytes()), &read);
        prop_assert_eq!(defaults(&windows), defaults(&text));
        match read {
            Ok(options) => drop(options.specs()),
            Err(fault) => prop_assert!(fault.to_string().starts_with("job.toml:") && !fault.to_string().contains('\x1b'), "{}", fault),
        }
    }

    #[test]
    fn any_bytes_are_read_or_refused_with_a_line(bytes in prop::collection::vec(any::<u8>(), 0..40)) {
        if let Err(fault) = Options::read("job.toml", &bytes).map_err(|fault| fault.to_string()) {
            prop_assert!(fault.split(':').nth(1).is_some_and(|line| line.parse::<usize>().is_ok()), "{}", fault);
        }
    }
}
