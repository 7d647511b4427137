//! What a submitter asks for.

mod image;
mod source;

use crate::agent::context::{self, Attachment};
use crate::agent::usage::Money;
use crate::base::ids::{CommitId, JobId, Name, SecretName};
use crate::base::is_default;
use crate::base::text::quoted;
use crate::base::wire::{self};
use crate::fleet::posture::Isolation;
use crate::git::refs::SourceRefs;
use crate::job::cache::{self, CachePath};
use crate::job::cause::Issue;
use crate::job::publish::{Publish, Revision};
use crate::job::service::{self, Service};
use crate::job::{artifact, tools};
use crate::network::Selector;
use crate::{Error, require, wording};
use muster_proto::v1 as proto;
use prost::Message;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub use crate::job::step::{AgentTask, Step, StepKind};
pub use image::{check_image, check_job_image, dockerfile_in, is_devcontainer};
pub use source::{GitIdentity, Snapshot, Source, SourceManifest, omitted_path, omitted_paths};

const MAX_SPEC: usize = 1024 * 1024;
pub const MAX_RETRIES: u32 = 100;
const MAX_STEPS: usize = 64;
pub const MAX_FIXES: u32 = 20;
pub(crate) const MIN_MILLICPUS: u64 = 10;
/// Room for the supervisor and a small program.
pub(crate) const MIN_MEMORY: u64 = 16 * 1000 * 1000;
pub const MAX_TIMEOUT_MS: u64 = 366 * 24 * 3600 * 1000;
const MAX_ASK_TIMEOUT_MS: u64 = 3600 * 1000;

pub type Labels = BTreeMap<String, String>;

/// The hub writes it at each change to its job, so the keys that a job does not use are left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub steps: Vec<Step>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<Source>,
    pub isolation: Isolation,
    #[serde(default, skip_serializing_if = "is_default")]
    pub image: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "is_default")]
    pub millicpus: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory_bytes: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow: Vec<Selector>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: Vec<SecretName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub caches: Vec<CachePath>,
    /// How often the output of failed checks goes back to the last agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fix: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_cost: Option<Money>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_tokens: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub stall_ms: Option<u64>,
    /// The job from whose result this one starts. `source` is then that job's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Option<JobId>,
    /// Whether the first agent goes on with that job's conversation, on its branch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub continues: bool,
    /// An id that all variants of one task share.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub group_size: Option<u32>,
    /// Whether the repository's `.muster.toml` is left unread.
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_defaults: bool,
    /// How long a connection that no rule allows waits for an admin's answer.
    #[serde(rename = "hold_ms", default, skip_serializing_if = "is_default")]
    pub ask_timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub publish: Option<Publish>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub revision: Option<Revision>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub services: Vec<Service>,
    /// Patterns of the files to bring back from each step.
    #[serde(default, skip_serializing_if = "is_default")]
    pub artifacts: Vec<String>,
    /// The programs that its node must have.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tools: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attachments: Vec<Attachment>,
    /// How long an agent's question waits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub answer_timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub issue: Option<Issue>,
    /// The job, or one that it follows, starts from this commit of somebody who cannot write to the repository.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strangers_commit: Option<CommitId>,
}

impl JobSpec {
    /// Of its protobuf encoding, which a new field does not change for the jobs that do not use it.
    /// It leaves out what only the hub acts on, and the names of the source's commit: a node may be too old to know of them.
    pub fn sha256(&self) -> String {
        let mut spec = Self { group_size: None, issue: None, strangers_commit: None, ..self.clone() };
        spec.publish.iter_mut().for_each(|publish| publish.pull_request = Default::default());
        spec.source.iter_mut().for_each(|source| source.refs = SourceRefs::default());
        crate::base::keys::sha256_hex(&proto::JobSpec::from(spec).encode_to_vec())
    }

    /// Whether it goes on with the branch of the job that it follows.
    pub fn stays_on_branch(&self) -> bool {
        self.continues || self.revision.is_some()
    }

    pub fn has(&self, kind: StepKind) -> bool {
        self.steps.iter().any(|step| step.kind == kind)
    }

    /// The path of the Dockerfile or the devcontainer.json from the top of the repository, if `image` names one.
    pub fn dockerfile(&self) -> Option<&str> {
        dockerfile_in(self.image.as_deref()?)
    }

    pub fn devcontainer(&self) -> Option<&str> {
        self.dockerfile().filter(|path| is_devcontainer(path))
    }

    pub fn needs_container(&self) -> bool {
        self.image.is_some() || self.services.iter().any(|service| service.image.is_some())
    }

    /// The index and the task of each agent step, and of the review.
    pub fn agents(&self) -> impl DoubleEndedIterator<Item = (usize, &AgentTask)> {
        self.steps.iter().enumerate().filter_map(|(index, step)| Some((index, step.agent.as_ref()?)))
    }

    pub fn reviewer(&self) -> Option<(usize, &AgentTask)> {
        self.agents().find(|(index, _)| self.steps[*index].kind == StepKind::Review)
    }

    /// Each agent step's index and task.
    pub fn tasks(&self) -> impl DoubleEndedIterator<Item = (usize, &AgentTask)> {
        self.agents().filter(|(index, _)| self.steps[*index].kind == StepKind::Agent)
    }

    fn check_agent_options(&self) -> Result<(), Error> {
        let options = [
            (self.fix > Some(0)).then(|| wording!([fix], "{fix}")),
            self.max_cost.map(|_| wording!([max_cost], "{max_cost}")),
            self.max_tokens.map(|_| wording!([max_tokens], "{max_tokens}")),
            self.continues.then(|| "a conversation".into()),
            self.has(StepKind::Review).then(|| wording!([review], "{review}")),
            self.attachments.first().map(|_| wording!([attach], "{attach}")),
            self.answer_timeout_ms.map(|_| wording!([answer_timeout], "{answer_timeout}")),
        ];
        if let Some(what) = options.into_iter().flatten().next().filter(|_| !self.has(StepKind::Agent)) {
            let fault = Error::invalid(what.map(|what| format!("{what} is for an agent")));
            return Err(fault.hint(wording!([agent], "give one with {agent}")));
        }
        let reviews = Vec::from_iter(self.steps.iter().filter(|step| step.kind == StepKind::Review));
        require!(reviews.len() <= 1, "a job has at most one review");
        require!(reviews.iter().all(|step| !step.on_host), "a review runs where its job does");
        require!(
            self.answer_timeout_ms.is_none_or(|timeout| (1..=MAX_TIMEOUT_MS).contains(&timeout)),
            [answer_timeout],
            "{answer_timeout} must be between 1ms and 366days"
        );
        context::check_attachments(&self.attachments).map_err(|fault| fault.in_field("attach"))?;
        require!(self.fix <= Some(MAX_FIXES), [fix], "{fix} must be at most {MAX_FIXES}");
        require!(self.max_cost != Some(Money(0)), [max_cost], "{max_cost} must be more than 0");
        require!(self.max_tokens != Some(0), [max_tokens], "{max_tokens} must be more than 0");
        require!(
            self.stall_ms.is_none_or(|stall| (1..=MAX_TIMEOUT_MS).contains(&stall)),
            [stall],
            "{stall} must be between 1ms and 366days"
        );
        require!(
            !self.stays_on_branch() || self.after.is_some(),
            "the job does not say which job it continues"
        );
        Ok(())
    }

    pub fn check(&self) -> Result<(), Error> {
        require!(!self.steps.is_empty(), "the job has no step");
        require!(self.steps.len() <= MAX_STEPS, "a job has at most {MAX_STEPS} steps");
        require!(
            self.steps.is_sorted_by_key(|step| step.kind.phase()),
            "setup steps must come first, and checks last"
        );
        self.steps.iter().try_for_each(Step::check)?;
        self.check_agent_options()?;
        self.publish.iter().try_for_each(Publish::check)?;
        check_variables(&self.env)?;
        service::check_all(&self.services).map_err(|fault| fault.in_field("services"))?;
        require!(
            self.artifacts.len() <= artifact::MAX_PATTERNS,
            [artifacts],
            "{artifacts} takes at most {} patterns",
            artifact::MAX_PATTERNS
        );
        let is_limited = |service: &&Service| {
            service.image.is_some() || service.millicpus.or(service.memory_bytes).is_some()
        };
        if let Some(Service { name, .. }) = self.services.iter().find(is_limited) {
            require!(
                self.isolation != Isolation::Host,
                [isolation],
                "{isolation} host runs without a sandbox, so the service {name} cannot have `image`, `cpus` or `memory`"
            );
        }
        for name in &self.secrets {
            require!(
                !self.env.contains_key(name.as_str()),
                [env, secrets],
                "{name} is given with both {env} and {secrets}"
            );
        }
        require!(
            self.secrets.len() <= 32 && self.allow.len() <= 256,
            "a job names at most 32 secrets and 256 rules"
        );
        require!(
            self.allow.is_empty() || self.isolation != Isolation::Host,
            [isolation, allow],
            "{isolation} host has all of the node's network, so {allow} could not be enforced; leave one of them out"
        );
        check_labels(&self.labels).map_err(|fault| fault.in_field("labels"))?;
        cache::check_all(&self.caches)?;
        if let Some(image) = &self.image {
            check_job_image(image)?;
        }
        let needs_container = self.image.is_some() || self.millicpus.is_some() || self.memory_bytes.is_some();
        require!(
            !(needs_container && self.isolation == Isolation::Host),
            [isolation, image, cpus, memory],
            "{isolation} host runs without a sandbox, so it cannot have {image}, {cpus} or {memory}"
        );
        require!(
            self.millicpus.is_none_or(|cpus| cpus >= MIN_MILLICPUS),
            [cpus],
            "{cpus} must be at least 0.01"
        );
        require!(
            self.memory_bytes.is_none_or(|bytes| bytes >= MIN_MEMORY),
            [memory],
            "{memory} must be at least 16MB; give a unit, as in 512MiB or 2GiB"
        );
        require!(
            self.timeout_ms.is_none_or(|timeout| (1..=MAX_TIMEOUT_MS).contains(&timeout)),
            [timeout],
            "{timeout} must be between 1ms and 366days"
        );
        require!(
            self.ask_timeout_ms.is_none_or(|timeout| (1..=MAX_ASK_TIMEOUT_MS).contains(&timeout)),
            "--hold must be between 1ms and 1h"
        );
        require!(self.retries <= MAX_RETRIES, [retries], "{retries} must be at most {MAX_RETRIES}");
        Ok(())
    }
}

pub(crate) fn check_variables(env: &BTreeMap<String, String>) -> Result<(), Error> {
    for (name, value) in env {
        let fits = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
        if !fits {
            return Err(
                Error::invalid(format!("{} cannot be an environment variable", quoted(name))).in_field("env")
            );
        }
        require!(
            name.len() + value.len() + 1 < crate::job::step::MAX_ARGUMENT_BYTES,
            "the variable {} is longer than 128 KiB, which no program can be started with; put it in a file",
            quoted(name)
        );
    }
    Ok(())
}

pub fn check_labels(labels: &Labels) -> Result<(), Error> {
    require!(labels.len() <= 64, "there are more than 64 labels");
    for (key, value) in labels {
        let fits = |text: &str| text.len() <= 256 && !text.contains(char::is_control);
        require!(
            !key.is_empty() && !key.contains('=') && fits(key) && fits(value),
            "{} is not a label; write KEY=VALUE, each of at most 256 printable characters",
            quoted(&format!("{key}={value}"))
        );
    }
    Ok(())
}

impl From<JobSpec> for proto::JobSpec {
    fn from(spec: JobSpec) -> Self {
        Self {
            steps: spec.steps.into_iter().map(Into::into).collect(),
            source: spec.source.map(|source| proto::Source {
                repository: source.repository.into(),
                commit: source.commit.into(),
                snapshot: source.snapshot.map(Into::into),
                author: Some(proto::GitIdentity { name: source.author.name, email: source.author.email }),
                omit: source.omit,
                refs: source.refs.into_wire(),
                companions: source.companions.into_iter().map(Into::into).collect(),
            }),
            isolation: spec.isolation.to_string(),
            image: spec.image,
            node: spec.node.map(String::from),
            labels: spec.labels,
            millicpus: spec.millicpus,
            memory_bytes: spec.memory_bytes,
            timeout_ms: spec.timeout_ms,
            priority: spec.priority,
            retries: spec.retries,
            env: spec.env,
            allow: wire::strings(spec.allow),
            secrets: wire::strings(spec.secrets),
            caches: wire::strings(spec.caches),
            fix: spec.fix,
            max_cost: spec.max_cost.map(|cost| cost.0),
            max_tokens: spec.max_tokens,
            stall_ms: spec.stall_ms,
            after: spec.after.map(String::from),
            continues: spec.continues,
            group: spec.group.map(String::from),
            group_size: spec.group_size,
            no_defaults: spec.no_defaults,
            hold_ms: spec.ask_timeout_ms,
            publish: spec.publish.map(Into::into),
            revision: spec.revision.map(Into::into),
            services: spec.services.into_iter().map(Into::into).collect(),
            artifacts: spec.artifacts,
            tools: spec.tools,
            attachments: spec.attachments.into_iter().map(Into::into).collect(),
            answer_timeout_ms: spec.answer_timeout_ms,
            issue: spec.issue.map(Into::into),
            strangers_commit: spec.strangers_commit.map(String::from),
        }
    }
}

impl TryFrom<proto::JobSpec> for JobSpec {
    type Error = Error;
    fn try_from(spec: proto::JobSpec) -> Result<Self, Error> {
        require!(
            spec.encoded_len() <= MAX_SPEC,
            "the commands, prompts and environment together exceed 1 MiB"
        );
        let spec = Self {
            steps: wire::convert_all(spec.steps)?,
            source: spec.source.map(Source::try_from).transpose()?,
            isolation: match spec.isolation.as_str() {
                "" => Isolation::default(),
                isolation => wire::word(isolation, "isolation")?,
            },
            image: spec.image,
            node: wire::parse_optional(spec.node)?,
            labels: spec.labels,
            millicpus: spec.millicpus,
            memory_bytes: spec.memory_bytes,
            timeout_ms: spec.timeout_ms,
            priority: spec.priority,
            retries: spec.retries,
            env: spec.env,
            allow: wire::parse_all(&spec.allow)?,
            secrets: wire::parse_all(&spec.secrets)?,
            caches: wire::parse_all(&spec.caches)?,
            fix: spec.fix,
            max_cost: spec.max_cost.map(Money),
            max_tokens: spec.max_tokens,
            stall_ms: spec.stall_ms,
            after: wire::parse_optional(spec.after)?,
            continues: spec.continues,
            group: wire::parse_optional(spec.group)?,
            group_size: spec.group_size,
            no_defaults: spec.no_defaults,
            ask_timeout_ms: spec.hold_ms,
            publish: spec.publish.map(Publish::try_from).transpose()?,
            revision: spec.revision.map(Revision::try_from).transpose()?,
            services: spec.services.into_iter().map(Into::into).collect(),
            artifacts: spec.artifacts.iter().map(|text| artifact::pattern(text)).collect::<Result<_, _>>()?,
            tools: spec.tools.iter().map(|text| tools::tool(text)).collect::<Result<_, _>>()?,
            attachments: spec.attachments.into_iter().map(Into::into).collect(),
            answer_timeout_ms: spec.answer_timeout_ms,
            issue: spec.issue.map(Into::into),
            strangers_commit: wire::parse_optional(spec.strangers_commit)?,
        };
        spec.check()?;
        Ok(spec)
    }
}
