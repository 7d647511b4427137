//! The flags of `muster run` that say what to run, as the options that a job file has too.

use clap::builder::NonEmptyStringValueParser;
use muster_common::agent::Endpoint;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{BranchName, Name, SecretName};
use muster_common::base::text::quoted;
use muster_common::base::wire::{self, Invalid};
use muster_common::config::job_file::{Model, Options};
use muster_common::config::settings::values;
use muster_common::fleet::posture::Isolation;
use muster_common::job::cache::CachePath;
use muster_common::job::publish::PublishMode;
use muster_common::job::spec::{Step, StepKind};
use muster_common::network::Selector;
use std::time::Duration;

#[derive(clap::Args)]
pub(super) struct Flags {
    /// The program and its arguments. No shell is involved unless you name one
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
    /// Set a variable in the job. A name alone passes this shell's value on
    #[arg(short, long, value_name = "K=V", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Run this line with `sh -c` first. If it fails, so does the job
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    setup: Vec<String>,
    /// Run this line with `sh -c` on the result, in a fresh tree. If it fails, so does the job
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    check: Vec<String>,
    /// Let the job reach this: [METHOD,... ]HOST[:PORT][/PATH], or a host group. HOST may start with `*.`, PATH may
    /// end in `*`, and PORT is 443 unless given
    #[arg(long, value_name = "RULE|@GROUP")]
    allow: Vec<Selector>,
    /// Give the job this secret, from `muster secret list`, in a variable of the same name
    #[arg(long, value_name = "NAME")]
    secret: Vec<SecretName>,
    /// Stop the job after this long, as in 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Stop the job if a step prints nothing for this long [default: 30m for an agent with events]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    stall: Option<Duration>,
    /// Start with a copy of the repository's cache of this folder, as in target or ~/.cargo. Setup steps fill it
    #[arg(long, value_name = "FOLDER")]
    cache: Vec<CachePath>,
    /// Run it again, up to N times, if it is lost or Muster cannot run it. Its own exit code is never retried
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Run the task N times, with each agent, and compare the results
    #[arg(long, value_name = "N")]
    variants: Option<u32>,
    /// Do not read the repository's .muster.toml
    #[arg(long)]
    no_defaults: bool,
    #[command(flatten)]
    agent: AgentFlags,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    publishing: PublishingFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Agent")]
struct AgentFlags {
    /// claude, codex, gemini, opencode, copilot, cursor, or one of the hub's own. Each one named gets a job
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    agent: Vec<String>,
    /// [default: the agent's own]
    #[arg(long, value_name = "NAME", value_parser = values::model)]
    model: Option<String>,
    /// Use this model server, as in http://models.example.com:11434
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Give the output of a failed check back to the agent, up to N times
    #[arg(long, value_name = "N")]
    fix: Option<u32>,
    /// Stop the job once it has cost this much, and keep its work
    #[arg(long, value_name = "DOLLARS", value_parser = values::cost)]
    max_cost: Option<Money>,
    /// The same for tokens in and out, as in 500k or 2M
    #[arg(long, value_name = "N", value_parser = values::tokens)]
    max_tokens: Option<u64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Placement")]
struct Placement {
    /// sandbox: confined; container: only in a container; host: unconfined; any: the strongest that its node has
    /// [default: sandbox]
    #[arg(long, value_parser = |text: &str| wire::word::<Isolation>(text, "isolation"))]
    isolation: Option<Isolation>,
    /// Run in a container of this image, or of one built from a Dockerfile in the repository [default: the node's]
    #[arg(long, value_name = "REF|./DOCKERFILE", value_parser = values::job_image)]
    image: Option<String>,
    /// Run only on this node
    #[arg(long, value_name = "NAME")]
    node: Option<Name>,
    /// Run only on a node with this label
    #[arg(long, value_name = "K=V", value_parser = values::key_value)]
    label: Vec<(String, String)>,
    /// Reserve this many CPUs, and hold the job to them
    #[arg(long, value_name = "N", value_parser = values::millicpus)]
    cpus: Option<u64>,
    /// Reserve this much memory, and hold the job to it, as in 512MiB or 4GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    memory: Option<u64>,
    /// Higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Wait even if no enrolled node could take the job
    #[arg(long)]
    queue: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Source")]
struct SourceFlags {
    /// A checkout, or an https or ssh URL for the hub to fetch [default: the checkout you are in]
    #[arg(long, value_name = "PATH|URL")]
    repo: Option<String>,
    /// The branch, tag or commit to start from [default: HEAD]
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    /// Include uncommitted changes and untracked files, but not ignored ones
    #[arg(long)]
    dirty: bool,
    /// Have --dirty take this file or folder, even if it looks like credentials
    #[arg(long, value_name = "PATH")]
    include: Vec<String>,
    /// Leave submodules empty and Git LFS files as pointers, at and beneath this path; `.` for all of them
    #[arg(long, value_name = "PATH", value_parser = muster_common::job::spec::omitted_path)]
    omit: Vec<String>,
    /// Start in an empty folder, and bring back nothing but the log
    #[arg(long)]
    no_repo: bool,
    /// Start from this job's result, once it has one
    #[arg(long, value_name = "ID")]
    after: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Publishing")]
struct PublishingFlags {
    /// Push the result to the repository's forge, and with `pr` open a pull request. The job then starts from the
    /// target branch as the forge has it, unless --ref or --allow-unpushed is given
    #[arg(long, value_name = "branch|pr", value_parser = crate::views::publication::mode)]
    publish: Option<PublishMode>,
    /// The target branch [default: the repository's]
    #[arg(long, value_name = "BRANCH")]
    base: Option<BranchName>,
    /// Start from this checkout, and publish its unpushed commits and, with --dirty, its uncommitted changes too
    #[arg(long)]
    allow_unpushed: bool,
}

fn variable(text: &str) -> Result<(String, String), Invalid> {
    if text.contains('=') {
        return values::key_value(text);
    }
    let value = std::env::var(text)
        .map_err(|_| Invalid(format!("{} is not set here; write NAME=VALUE", quoted(text))))?;
    Ok((text.to_owned(), value))
}

impl Flags {
    pub(super) fn has_agent(&self) -> bool {
        !self.agent.agent.is_empty()
    }

    pub(super) fn into_options(self, prompt: Option<String>) -> Result<Options, Invalid> {
        let AgentFlags { agent, model, endpoint, fix, max_cost, max_tokens } = self.agent;
        let Placement { isolation, image, node, label, cpus, memory, priority, queue } = self.placement;
        let SourceFlags { repo, reference, dirty, include, omit, no_repo, after } = self.source;
        let PublishingFlags { publish, base, allow_unpushed } = self.publishing;
        // Not left to clap, which would repeat a URL that holds a password.
        endpoint.as_deref().map(str::parse::<Endpoint>).transpose()?;
        let lines =
            |kind, lines: Vec<String>| lines.into_iter().map(|line| Step::shell(kind, line)).collect();
        Ok(Options {
            setup: lines(StepKind::Setup, self.setup),
            checks: lines(StepKind::Check, self.check),
            command: self.command,
            agent,
            prompt,
            model: model.map(Model::ForAll),
            endpoint,
            variants: self.variants,
            fix,
            max_cost,
            max_tokens,
            stall: self.stall,
            caches: self.cache,
            timeout: self.timeout,
            retries: self.retries,
            env: self.env.into_iter().collect(),
            allow: self.allow,
            secrets: self.secret,
            isolation,
            image,
            node,
            labels: label.into_iter().collect(),
            cpus,
            memory,
            priority,
            queue,
            no_defaults: self.no_defaults,
            repo,
            r#ref: reference,
            dirty,
            include,
            omit,
            no_repo,
            after,
            publish,
            base,
            allow_unpushed,
            ..Options::default()
        })
    }
}
