//! What the API answers with. A test holds real answers against these, and fails on a field that is missing here.

use super::kind::Kind::{self, *};
use super::kind::{field, optional};
use muster_common::fleet::node::NodeState;
use muster_common::job::JobState;
use muster_common::json::events::{ContainerState, Topic};
use strum::VariantNames;

const TEXTS: Kind = List(&Text);
const ANY_TEXT: Kind = OrNull(&Text);
const ANY_TIME: Kind = OrNull(&Time);
const ANY_INTEGER: Kind = OrNull(&Integer);
const ANY_NUMBER: Kind = OrNull(&Number);

/// An object whose fields are always there, under a name of its own if one is given.
macro_rules! object {
    ($title:literal; $($fields:tt)+) => { Named($title, &object!($($fields)+)) };
    ($($name:ident: $kind:expr),+ $(,)?) => { Object(&[$(field(stringify!($name), $kind)),+]) };
}

pub(super) const ERROR: Kind = object!("Error"; error: object!(code: Text, message: Text));

const TOKENS: Kind = object!(input_tokens: ANY_INTEGER, cached_input_tokens: ANY_INTEGER, output_tokens: ANY_INTEGER, partial: Flag);

const STEP: Kind = object! { "Step";
    kind: Text, command: OrNull(&TEXTS), agent: ANY_TEXT, prompt: ANY_TEXT, model: ANY_TEXT, endpoint: ANY_TEXT,
    runs_in: ANY_TEXT,
};

const RUN: Kind = object! { "Run";
    step: Integer, kind: ANY_TEXT, round: Integer, runs_in: Text, checked_commit: ANY_TEXT, exit_code: ANY_INTEGER,
    usage: TOKENS, started_at: Time, finished_at: ANY_TIME,
};

const CHECK: Kind = object! { "Check";
    step: Integer, name: Text, passed: OrNull(&Flag), exit_code: ANY_INTEGER, commit: ANY_TEXT, runs_in: ANY_TEXT,
};

const PUBLICATION: Kind = object! { "Publication";
    state: Text, mode: Text, base: ANY_TEXT, requested_by: Text, reason: ANY_TEXT, holds: TEXTS,
    approval: OrNull(&object!(by: Text, at: Time, commit: Text)), branch: ANY_TEXT, url: ANY_TEXT,
    changed_tests: TEXTS, commits: TEXTS, retry_at: ANY_TIME,
};

/// `kind` is open, since a newer node may send one that this hub does not know.
const WARNING: Kind = object!("Warning"; kind: Text, message: Text);

pub(super) const JOB_STATE: Kind = Word(JobState::VARIANTS);

pub(super) const JOB: Kind = object! { "Job";
    id: Text, state: JOB_STATE, reason: ANY_TEXT, exit_code: ANY_INTEGER, attempt: Integer, node: ANY_TEXT,
    posture: ANY_TEXT, repository: ANY_TEXT, base_commit: ANY_TEXT, result_commit: ANY_TEXT, branch: ANY_TEXT,
    side_branches: List(&object!(branch: Text, commit: Text)), held: ANY_TEXT,
    checkpoint: OrNull(&object!(attempt: Integer, taken_at: Time, commit: ANY_TEXT, held: ANY_TEXT)),
    publish: ANY_TEXT, publication: OrNull(&PUBLICATION), usage: Extended(&TOKENS, &[field("cost_usd", ANY_NUMBER)]),
    submitter: Text, steps: List(&STEP), runs: List(&RUN), checks: List(&CHECK), summary: ANY_TEXT,
    limits: object! {
        fix: Integer, max_cost_usd: ANY_NUMBER, max_tokens: ANY_INTEGER, stall_seconds: ANY_NUMBER,
        timeout_seconds: ANY_NUMBER,
    },
    isolation: Text, image: ANY_TEXT, priority: Integer, allow: TEXTS, secrets: TEXTS, spec_sha256: Text,
    retry_of: ANY_TEXT, after: ANY_TEXT, group: ANY_TEXT, paused_until: ANY_TIME, submitted_at: Time,
    started_at: ANY_TIME, finished_at: ANY_TIME, warnings: List(&WARNING),
};

pub(super) const LOG_ENTRY: Kind = Named(
    "LogEntry",
    &Extended(
        &object!(attempt: Integer, stream: Word(&["stdout", "stderr", "muster", "step"]), text: Text),
        &[optional("runs_in", Text, "For a step's heading")],
    ),
);

pub(super) const CHANGED_FILE: Kind =
    object!("ChangedFile"; path: Text, status: Text, additions: Integer, deletions: Integer);

pub(super) const EXPLANATION: Kind = object! { "Explanation";
    id: Text, state: JOB_STATE, summary: Text, nodes: List(&object!(node: Text, could_ever: Flag, reasons: TEXTS)),
};

pub(super) const RECEIPT: Kind = object!("Receipt"; payloadType: Text, payload: Text, signatures: List(&Any));

pub(super) const EGRESS: Kind = object! { "Egress";
    rules: TEXTS, agent_rules: TEXTS, setup_rules: TEXTS, in_effect: Flag,
    contacts: List(&object! {
        verdict: Text, host: Text, port: Integer, method: ANY_TEXT, path: ANY_TEXT, reason: ANY_TEXT, count: Integer,
    }),
};

const NODE_STATE: Kind = Word(NodeState::VARIANTS);
const SIZE: Kind = OrNull(&object!(slots: Integer, cpus: Number, memory_bytes: Integer));

pub(super) const NODE: Kind = object! { "Node";
    name: Text, state: NODE_STATE, reason: ANY_TEXT, posture: ANY_TEXT, capabilities: TEXTS, agents: TEXTS,
    host_agents: TEXTS, labels: Table(&Text), version: ANY_TEXT, allow_host: TEXTS, offered: SIZE, used: SIZE,
    version_drift: Flag, attested_at: ANY_TIME, evidence: Any,
};

pub(super) const NODE_WITH_CONTAINERS: Kind = Extended(&NODE, &[field("containers", List(&CONTAINER))]);

pub(super) const DRAINED_NODE: Kind = Extended(
    &NODE,
    &[
        optional("moving", TEXTS, "With `move`: the jobs that move"),
        optional("staying", Table(&Text), "With `move`: why each other job stays"),
    ],
);

pub(super) const CONTAINER: Kind = object! { "Container";
    version: Integer, id: Text, name: Text, image: Text, state: Word(ContainerState::VARIANTS),
    ports: List(&object!(host_ip: Text, host_port: Integer, container_port: Integer, protocol: Text)),
    started_at: ANY_TIME, kind: Text, node: ANY_TEXT, person: ANY_TEXT, job: ANY_TEXT,
};

pub(super) const TOPIC: Kind = Word(Topic::VARIANTS);

pub(super) const EVENT: Kind = object! { "Event";
    id: Integer, at: Time, topic: TOPIC,
    data: OneOf(&[
        object!("JobRemoved"; id: Text, submitter: Text),
        object! { "JobStatus";
            id: Text, state: JOB_STATE, reason: ANY_TEXT, exit_code: ANY_INTEGER, attempt: Integer, node: ANY_TEXT,
            posture: ANY_TEXT, result_commit: ANY_TEXT, submitter: Text, warnings: List(&WARNING),
        },
        object!("NodeStatus"; name: Text, state: NODE_STATE, reason: ANY_TEXT, posture: ANY_TEXT),
        CONTAINER,
    ]),
};

pub(super) const STATUS: Kind = object! { "Status";
    hub: object!(advertised: TEXTS, version: Text), user: object!(name: Text, role: Text), nodes: Table(&Integer),
    version_drift: Table(&Integer), jobs: Table(&Integer),
};

const SUM: Kind =
    Extended(&TOKENS, &[field("jobs", Integer), field("cost_usd", ANY_NUMBER), field("cost_partial", Flag)]);

pub(super) const USAGE: Kind = object! { "Usage";
    since: Text,
    rows: List(&Extended(&SUM, &[
        optional("day", ANY_TEXT, ""), optional("person", ANY_TEXT, ""), optional("agent", ANY_TEXT, ""),
        optional("repository", ANY_TEXT, ""),
    ])),
    total: OrNull(&SUM), daily_budget_usd: ANY_NUMBER, spent_today_usd: Number,
};

pub(super) const AUDIT_ENTRY: Kind = object! { "AuditEntry";
    id: Integer, at: Time, actor: Text, role: Text, through: Text, api_token: ANY_TEXT, action: Text, target: Text,
    detail: Text, outcome: Text,
};

pub(super) const REMOVAL: Kind = object!("Removal"; jobs: TEXTS, notes: TEXTS);

pub(super) const USER: Kind =
    object!("User"; name: Text, role: Text, state: Text, created_at: Time, all_repositories: Flag);

pub(super) const TOKEN: Kind = object! { "Token";
    id: Text, role: Text, name: ANY_TEXT, posture: ANY_TEXT, uses_left: Integer, expires_at: Time, created_by: Text,
    all_repositories: Flag,
};

pub(super) const NEW_TOKEN: Kind = Extended(&TOKEN, &[field("token", Text)]);

pub(super) const API_TOKEN: Kind =
    object!("ApiToken"; id: Text, name: Text, owner: Text, role: Text, created_at: Time, expires_at: Time);

pub(super) const SECRET: Kind =
    object!("Secret"; name: Text, hosts: TEXTS, users: TEXTS, node: ANY_TEXT, updated_at: ANY_TIME);

pub(super) const SCHEDULE: Kind = object! { "Schedule";
    name: Text, owner: Text, cron: Text, time_zone: Text, pinned_commit: ANY_TEXT, next_run: ANY_TIME,
    last_run: ANY_TIME, last_jobs: TEXTS, skipped: Integer, last_skipped: ANY_TIME, last_error: ANY_TEXT,
};

pub(super) const REPOSITORY: Kind = object! { "Repository";
    id: Text, origin: Text, added: Flag, allow_build: Flag, users: TEXTS, allow: TEXTS, setup_allow: TEXTS,
    secrets: TEXTS, setup_secrets: TEXTS, upstream: ANY_TEXT, fork: ANY_TEXT, base: ANY_TEXT, protected: TEXTS,
};

pub(super) const WEBHOOK: Kind = object! { "Webhook";
    name: Text, origin: Text, format: Text, topics: List(&TOPIC), states: TEXTS, added_by: Text, added_at: Time,
    delivered: Integer, dropped: Integer, last_error: ANY_TEXT, retry_at: ANY_TIME,
};

pub(super) const DONE: Kind = Object(&[]);
