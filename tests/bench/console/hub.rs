//! A throwaway hub with one node and one repository.

use serde_json::Value;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// An agent that says 300 things, and changes a file.
const SETTINGS: &str = r#"
[agents.talker]
program = 'sh'
arguments = ['-c', '''seq -f '{"type": "assistant", "message": {"content": [{"type": "text", "text": "Step %g"}]}}' 300; echo >> src/0/0.rs''']
host_arguments = []
events = 'claude'
"#;

/// Copies of job `$1`, `$2` in all, spread over the last 23 hours, so that every chart has to count each of them.
/// Nobody has dealt with any, so all are in the inbox.
const COPIES: &str = "
    WITH RECURSIVE numbers (n) AS (SELECT MAX(sequence) + 1 FROM jobs UNION ALL SELECT n + 1 FROM numbers WHERE n < $2)
    INSERT INTO job_summaries (sequence, id, state, submitter, node, repository, has_result, cost, submitted_at, dequeued_at,
        finished_at, words, agent, repository_name, need)
    SELECT n, printf('%012d', n), iif(n % 10 = 0, 'failed', state), submitter, node, repository, has_result, 250000,
        submitted_at - ago - 90000, submitted_at - ago - 60000, submitted_at - ago, words || ' ' || hex(randomblob(90)),
        agent, repository_name, iif(n % 10 = 0, 'failure', need)
    FROM job_summaries, (SELECT n, ($2 - n) * 82800000 / $2 AS ago FROM numbers) WHERE id = $1";
const RECORDS: &str = "
    INSERT INTO jobs (id, sequence, state, active, branch_of, record)
    SELECT copy.id, copy.sequence, copy.state, FALSE, copy.id, json_set(replace(record, $1, copy.id),
        '$.sequence', copy.sequence, '$.job.state', copy.state,
        '$.job.submitted_at', strftime('%FT%TZ', submitted_at / 1000, 'unixepoch'),
        '$.job.started_at', strftime('%FT%TZ', dequeued_at / 1000, 'unixepoch'),
        '$.job.finished_at', strftime('%FT%TZ', finished_at / 1000, 'unixepoch'))
    FROM jobs, job_summaries AS copy
    WHERE jobs.id = $1 AND copy.sequence > (SELECT MAX(sequence) FROM jobs) AND copy.sequence <= $2";
/// A booking for each copy, spread over 20 repositories, 5 agents and 40 people. A tenth of them are today's.
const SPENDING: &str = "
    INSERT INTO spending (job, number, day, person, repository, booking, submitted_at, agent, cost, tokens, is_last, is_last_of_agent)
    SELECT id, 0, day, 'person' || (sequence % 40), printf('%012d', sequence % 20),
        json_object('attempt', 1, 'day', day, 'usage', json_object(), 'is_priced', json('true')),
        submitted_at, 'agent' || (sequence / 40 % 5), 250000, 90000, 1, 1
    FROM (SELECT *, date('now', -(sequence / 200 % 10) || ' days') AS day FROM job_summaries)
    WHERE id <> $1 AND sequence <= $2";

/// A paused campaign over `$2` repositories, which is the most. It uses the copies of job `$1`, of which a tenth failed.
const CAMPAIGN: [&str; 4] = [
    "INSERT INTO repositories (id, origin)
     SELECT id, 'url:example.com/team/service-' || sequence FROM job_summaries WHERE sequence BETWEEN 11 AND $2 + 10 AND id <> $1",
    "INSERT INTO repository_users (repository, person)
     SELECT repositories.id, submitter FROM repositories, job_summaries AS job WHERE job.id = $1 AND origin LIKE 'url:%' LIMIT $2",
    "INSERT INTO automations (id, name, owner, state, budget, created_at, resumed_at, plan, progress)
     SELECT 'bump', 'bump', submitter, 'paused', $2 * 1000000, submitted_at - 82800000, submitted_at,
        json_object('kind', json_object('Campaign', json_object('first', 3, 'pace', 100, 'max_failures', 25)),
            'specs', json_array(), 'sealed_env', json_array(), 'omit', json_array(), 'companions', json_array(),
            'queue', json('true'), 'role', 'admin', 'at_once', 5, 'rounds', 5, 'ci_rounds', 2),
        json_object('is_red', json('false'))
     FROM job_summaries WHERE id = $1",
    "INSERT INTO automation_runs (id, automation, position, repository, state, is_open, job, has_failed, decided_at, record)
     SELECT id, 'bump', sequence, id, iif(state = 'failed', 'failed', 'merged'), FALSE, id, state = 'failed', finished_at,
        json_object('cause', json_object('kind', 'campaign', 'name', 'bump'), 'start', 'Target', 'variants', json_array(id),
            'is_stopped', json('false'), 'url', 'https://example.com/team/service-' || sequence || '/pulls/1',
            'started_at', at, 'opened_at', at, 'settled_at', at)
     FROM (SELECT *, strftime('%FT%TZ', finished_at / 1000 + sequence * 40, 'unixepoch') AS at FROM job_summaries)
     WHERE sequence BETWEEN 11 AND $2 + 10 AND id <> $1",
];
const CAMPAIGN_REPOSITORIES: u32 = 2000;
/// Job `$1` awaits approval.
const HOLD: &str = "
    INSERT INTO publications (job, record, under_way, due_at, failures, version, awaits_approval)
    SELECT id, json_object('state', 'held', 'request', json_object('mode', 'pr', 'allow_unpushed', json('false')),
        'requested_by', submitter, 'holds', json_array('it changes protected files'), 'changed_tests', json_array()),
        FALSE, 0, 0, 0, TRUE
    FROM job_summaries WHERE id = $1";

pub(crate) struct Hub {
    binary: PathBuf,
    folder: tempfile::TempDir,
}

impl Hub {
    pub(crate) fn start(binary: &Path, files: u32) -> Self {
        let hub =
            Self { binary: binary.canonicalize().unwrap(), folder: tempfile::tempdir_in("/tmp").unwrap() };
        let root = hub.folder.path();
        // A root node runs its jobs as another user.
        fs::set_permissions(root, PermissionsExt::from_mode(0o755)).unwrap();
        for number in 0..files {
            let folder = root.join(format!("repo/src/{}", number / 100));
            let function = |n| {
                format!(
                    "/// Number {n}.\npub fn sum_{number}_{n}(left: u32, right: u32) -> u32 {{\n    left + right\n}}\n\n"
                )
            };
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(format!("{number}.rs")), (0..4).map(function).collect::<String>()).unwrap();
        }
        fs::create_dir(root.join("state")).unwrap();
        fs::write(root.join("state/muster.toml"), SETTINGS).unwrap();
        let commit = "git init -q && git add . && git -c user.name=Bench -c user.email=bench@example.com commit -qm files";
        assert!(hub.command("sh".as_ref()).args(["-c", commit]).status().unwrap().success());
        hub.muster(&["up", "--executor", "host"]);
        hub
    }

    fn command(&self, program: &Path) -> Command {
        let (mut command, root) = (Command::new(program), self.folder.path());
        command
            .current_dir(root.join("repo"))
            .env_clear()
            .envs(std::env::var("PATH").map(|path| ("PATH", path)));
        command.env("HOME", root).env("MUSTER_HOME", root.join("state"));
        command
    }

    pub(crate) fn muster(&self, arguments: &[&str]) -> String {
        let output = self.command(&self.binary).args(arguments).output().unwrap();
        assert!(output.status.success(), "muster {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// Returns the job's id.
    pub(crate) fn run(&self, arguments: &[&str]) -> String {
        self.muster(&[&["run", "--detach", "--isolation", "any"], arguments].concat())
    }

    pub(crate) fn node(&self) -> String {
        let nodes: Value = serde_json::from_str(&self.muster(&["nodes", "--json"])).unwrap();
        nodes[0]["name"].as_str().unwrap().to_owned()
    }

    pub(crate) fn repository(&self) -> String {
        let repositories: Value = serde_json::from_str(&self.muster(&["repo", "list", "--json"])).unwrap();
        // Those of the campaign come after it.
        repositories[0]["id"].as_str().unwrap().to_owned()
    }

    /// Running so many jobs would take hours, so this copies a real one's rows while the hub is down. It also writes
    /// what would need a forge: a campaign, and that `held` awaits approval.
    pub(crate) fn fill(&self, job: &str, total: u32, held: &str) {
        self.muster(&["down"]);
        let database = rusqlite::Connection::open(self.folder.path().join("state/hub/hub.db")).unwrap();
        for statement in [COPIES, RECORDS, SPENDING] {
            database.execute(statement, rusqlite::named_params! {"$1": job, "$2": total}).unwrap();
        }
        for statement in CAMPAIGN {
            database
                .execute(statement, rusqlite::named_params! {"$1": job, "$2": CAMPAIGN_REPOSITORIES})
                .unwrap();
        }
        database.execute(HOLD, [held]).unwrap();
        drop(database);
        self.muster(&["up", "--executor", "host"]);
        let status: Value = serde_json::from_str(&self.muster(&["status", "--json"])).unwrap();
        let stored: u64 = status["jobs"].as_object().unwrap().values().filter_map(Value::as_u64).sum();
        assert_eq!(stored, u64::from(total));
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let _ = self.command(&self.binary).arg("down").output();
    }
}
