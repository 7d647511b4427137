//! A job in JSON, and what can be asked about one.

use super::usage::Tokens;
use super::{json_struct, text};
use crate::agent::usage::Money;
use crate::base::wire::strings;
use crate::fleet::posture::{Isolation, Posture};
use crate::job::artifact::TestCounts;
use crate::job::publish::{self, PublicationState, PublishMode};
use crate::job::spec::{self, StepKind};
use crate::job::step::Place;
use crate::job::{self, JobState};
use crate::network::Contact;
use jiff::Timestamp;
use muster_proto::v1 as proto;

impl job::Job {
    pub fn to_json(&self) -> serde_json::Value {
        Job::value(self)
    }
}

json_struct! {
    Job(job: &job::Job) {
        id: String = job.id.to_string(),
        state: JobState,
        reason: Option<String>,
        warnings: Vec<Warning> = job::Warning::into_wire(job.warnings()).iter().map(Warning::of).collect(),
        exit_code: Option<i32>,
        attempt: u32,
        node: Option<String> = text(&job.node),
        posture: Option<Posture>,
        repository: Option<String> = job.spec.source.as_ref().map(|source| source.repository.to_string()),
        repository_name: Option<String>,
        team: Option<String> = super::text(&job.team),
        /// Null if a person submitted it.
        cause: Option<Cause> = job.cause.as_ref().map(Cause::of),
        issue: Option<Issue> = job.spec.issue.as_ref().map(Issue::of),
        base_commit: Option<String> = text(&job.base()),
        result_commit: Option<String> = text(&job.work.commit),
        branch: Option<String> = job.spec.source.as_ref().map(|_| job.branch()),
        side_branches: Vec<SideBranch> = job.side_branches().map(|(name, tip)| SideBranch::of(name, tip)).collect(),
        held: Option<String> = job.work.secret_found.clone(),
        checkpoint: Option<Checkpoint> = job.checkpoint.as_deref().map(Checkpoint::of),
        publish: Option<PublishMode> = job.spec.publish.as_ref().map(|publish| publish.mode),
        publication: Option<Publication> = job.publication.as_deref().map(Publication::of),
        usage: JobUsage = JobUsage::of(job),
        submitter: String = job.submitter.to_string(),
        steps: Vec<Step> = job.spec.steps.iter().map(|step| Step::of(step, job)).collect(),
        runs: Vec<Run> = job.progress.runs.iter().map(|run| Run::of(run, job)).collect(),
        checks: Vec<Check> = job.checks().map(Check::of).collect(),
        tests: Option<TestCounts> = job.tests(),
        /// Of its own change. Null if it has none, or changes more than 1,000 files.
        change_size: Option<job::summary::DiffSize> = job.work.size,
        artifacts: Vec<Artifact> = job.files().map(Artifact::of).collect(),
        services: Vec<Service> = job.spec.services.iter().map(Service::of).collect(),
        with: Vec<Companion> = job.spec.source.iter().flat_map(|source| &source.companions).map(Companion::of).collect(),
        summary: Option<String> = job.progress.summary.clone(),
        /// Set while the job is paused for an answer.
        question: Option<Question> = job.question().map(|question| Question::of(question, job)),
        messages: Vec<Message> = job.messages_with_states().map(|(message, state)| Message::of(message, state)).collect(),
        review: Option<Review> = job.review().map(Review::of),
        brief: Option<String>,
        attachments: Vec<Attachment> = job.spec.attachments.iter().map(Attachment::of).collect(),
        limits: Limits = Limits::of(&job.spec),
        isolation: Isolation = job.spec.isolation,
        image: Option<String> = job.spec.image.clone(),
        priority: i32 = job.spec.priority,
        allow: Vec<String> = strings(&job.spec.allow),
        secrets: Vec<String> = strings(&job.spec.secrets),
        spec_sha256: String,
        retry_of: Option<String> = text(&job.retry_of),
        after: Option<String> = text(&job.spec.after),
        group: Option<String> = text(&job.spec.group),
        paused_until: Option<Timestamp> = job.paused_until().map(to_the_millisecond),
        submitted_at: Timestamp = to_the_millisecond(job.submitted_at),
        started_at: Option<Timestamp> = job.started_at.map(to_the_millisecond),
        finished_at: Option<Timestamp> = job.finished_at.map(to_the_millisecond),
    }
}

json_struct! {
    Warning(warning: &proto::Warning) {
        /// Any word, since a newer node may send one that this hub does not know.
        kind: String,
        message: String,
    }
}

json_struct! {
    Question(question: &job::message::Question, job: &job::Job) {
        text: String,
        choices: Vec<String>,
        /// The rule that the answer `allow` adds.
        host: Option<String>,
        deadline: Option<Timestamp> = job.progress.parked_until.map(to_the_millisecond),
    }
}

json_struct! {
    Message(message: &job::message::Message, state: job::message::Delivery) {
        by: String = message.by.to_string(),
        at: Timestamp = to_the_millisecond(message.at),
        text: String,
        now: bool = message.is_urgent,
        answers: Option<String>,
        state: job::message::Delivery = state,
        follow_up: Option<String> = text(&message.follow_up),
        reason: Option<String> = message.why_undelivered.clone(),
    }
}

json_struct! {
    Review(review: &job::review::Review) {
        agent: String,
        commit: String = review.commit.to_string(),
        verdict: job::review::Verdict,
        summary: String,
        findings: Vec<job::review::Finding>,
        score: Option<u32>,
    }
}

json_struct! {
    Attachment(file: &crate::agent::context::Attachment) {
        name: String,
        size: u64,
        sha256: String,
    }
}

json_struct! {
    ContextItem(item: &proto::ContextItem) {
        repository: Option<String>,
        #[schemars(with = "crate::agent::context::Kind")]
        kind: String,
        name: String,
        text: Option<String> = Some(item.text.clone()).filter(|text| !text.is_empty()),
        files: Vec<Attachment> = item.files.iter().map(|file| Attachment::of(&file.clone().into())).collect(),
        url: Option<String>,
        secret: Option<String>,
        command: Vec<String>,
    }
}

json_struct! {
    SideBranch(name: String, tip: &crate::base::ids::CommitId) {
        branch: String = name,
        commit: String = tip.to_string(),
    }
}

json_struct! {
    Checkpoint(checkpoint: &job::checkpoint::Checkpoint) {
        attempt: u32,
        taken_at: Timestamp = to_the_millisecond(checkpoint.taken_at),
        commit: Option<String> = text(&checkpoint.work.commit),
        held: Option<String> = checkpoint.work.secret_found.clone(),
    }
}

json_struct! {
    JobUsage(job: &job::Job) {
        #[serde(flatten)]
        tokens: Tokens = Tokens::of(&job.usage),
        cost_usd: Option<f64> = job.cost.map(Money::dollars),
    }
}

fn seconds(milliseconds: Option<u64>) -> Option<f64> {
    milliseconds.map(|count| count as f64 / 1000.0)
}

json_struct! {
    Limits(spec: &spec::JobSpec) {
        fix: u32 = spec.fix.unwrap_or(0),
        max_cost_usd: Option<f64> = spec.max_cost.map(Money::dollars),
        max_tokens: Option<u64>,
        stall_seconds: Option<f64> = seconds(spec.stall_ms),
        timeout_seconds: Option<f64> = seconds(spec.timeout_ms),
    }
}

json_struct! {
    Step(step: &spec::Step, job: &job::Job) {
        kind: StepKind,
        command: Option<Vec<String>> = step.agent.is_none().then(|| step.command.clone()),
        agent: Option<String> = step.agent.as_ref().map(|task| task.name.clone()),
        prompt: Option<String> = step.agent.as_ref().map(|task| task.prompt.clone()),
        model: Option<String> = step.agent.as_ref().and_then(|task| task.model.clone()),
        endpoint: Option<String> = step.agent.as_ref().and_then(|task| task.endpoint.clone()),
        workdir: Option<String>,
        runs_in: Option<Place> = job.place_of(step),
    }
}

json_struct! {
    Run(run: &job::progress::Run, job: &job::Job) {
        step: usize,
        kind: Option<StepKind> = job.spec.steps.get(run.step).map(|step| step.kind),
        round: u32,
        runs_in: Place = run.place,
        checked_commit: Option<String> = text(&run.checked_commit),
        exit_code: Option<i32>,
        usage: Tokens = Tokens::of(&run.usage),
        started_at: Timestamp = to_the_millisecond(run.started_at),
        finished_at: Option<Timestamp> = run.finished_at.map(to_the_millisecond),
    }
}

json_struct! {
    Check(check: job::steps::Check<'_>) {
        step: usize = check.index,
        name: String = check.step.name(),
        passed: Option<bool> = check.passed(),
        exit_code: Option<i32> = check.run.and_then(|run| run.exit_code),
        commit: Option<String> = check.run.and_then(|run| text(&run.checked_commit)),
        runs_in: Option<Place> = check.run.map(|run| run.place),
        tests: Option<TestCounts> = check.run.and_then(|run| run.tests),
    }
}

json_struct! {
    Publication(publication: &publish::Publication) {
        state: PublicationState,
        mode: PublishMode = publication.request.mode,
        base: Option<String> = text(&publication.request.base),
        requested_by: String = publication.requested_by.to_string(),
        reason: Option<String>,
        holds: Vec<String>,
        approval: Option<Approval> = publication.approval.as_ref().map(Approval::of),
        branch: Option<String>,
        url: Option<String>,
        changed_tests: Vec<String>,
        retry_at: Option<Timestamp> = publication.retry_at.map(to_the_millisecond),
        commits: Vec<String>,
        pull_request: Option<publish::PullState>,
        notes: Vec<String>,
    }
}

json_struct! {
    Cause(cause: &job::cause::Cause) {
        kind: job::cause::CauseKind,
        name: Option<String> = text(&cause.name),
        by: Option<String>,
        url: Option<String>,
    }
}

json_struct! {
    Issue(issue: &job::cause::Issue) {
        number: u64,
        url: Option<String>,
        title: Option<String>,
    }
}

json_struct! {
    Approval(approval: &publish::Approval) {
        by: String = approval.by.to_string(),
        at: Timestamp = to_the_millisecond(approval.at),
        commit: String = approval.commit.to_string(),
    }
}

json_struct! {
    ChangedFile(file: &proto::ChangedFile) {
        path: String,
        status: String,
        additions: u64,
        deletions: u64,
    }
}

json_struct! {
    Explanation(why: &proto::Explanation) {
        id: String = why.job.as_ref().map(|job| job.id.clone()).unwrap_or_default(),
        #[schemars(with = "JobState")]
        state: String = why.job.as_ref().map(|job| job.state.clone()).unwrap_or_default(),
        summary: String,
        /// Those that could ever take the job come first.
        nodes: Vec<NodeVerdict> = {
            let mut nodes: Vec<_> = why.nodes.iter().map(NodeVerdict::of).collect();
            nodes.sort_by_key(|node| !node.could_ever);
            nodes
        },
    }
}

json_struct! {
    NodeVerdict(verdict: &proto::NodeVerdict) {
        node: String,
        could_ever: bool,
        reasons: Vec<String>,
    }
}

json_struct! {
    Egress(egress: &proto::Egress, contacts: Vec<Contact>) {
        rules: Vec<String>,
        agent_rules: Vec<String>,
        setup_rules: Vec<String>,
        in_effect: bool,
        contacts: Vec<Contact> = contacts,
    }
}

/// gRPC carries no finer times, and the API and the command line must print the same.
fn to_the_millisecond(time: Timestamp) -> Timestamp {
    super::at(time.as_millisecond())
}

json_struct! {
    Artifact(artifact: &job::artifact::Artifact) {
        path: String,
        size: u64,
        sha256: String,
    }
}

json_struct! {
    Service(service: &job::service::Service) {
        name: String,
        image: Option<String>,
        command: Vec<String>,
    }
}

json_struct! {
    Companion(companion: &job::companion::Companion) {
        name: String,
        repository: String = companion.repository.to_string(),
        commit: String = companion.commit.to_string(),
    }
}
