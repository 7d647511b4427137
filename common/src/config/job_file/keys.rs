//! Every key of a job, declared once. The declaration makes its field of [`Options`], its place in a file and in a
//! request, its flag with its help, and its part of the JSON Schema.

use super::entry::Entry;
use super::read::{self, some_text};
use super::{MAX_VARIANTS, Model, services, steps};
use crate::Result;
use crate::agent::usage::Money;
use crate::base::ids::{BranchName, Name, SecretName};
use crate::config::settings::values::{self, any_text, whole_number};
use crate::fleet::posture::Isolation;
use crate::job::cache::CachePath;
use crate::job::cause::Issue;
use crate::job::companion::WantedCompanion;
use crate::job::publish::PublishMode;
use crate::job::service::Service;
use crate::job::spec::{self, Labels, MAX_FIXES, MAX_RETRIES, Step};
use crate::job::{artifact, step, tools};
use crate::network::Selector;
use std::collections::BTreeMap;
use std::time::Duration;

pub struct Key {
    pub name: &'static str,
    /// In the command line's help.
    pub heading: Option<&'static str>,
    pub shape: Shape,
    /// What the help calls its flag's value. A key that has none, and is not a switch, has no flag.
    pub value_name: Option<&'static str>,
    pub(super) about: &'static [&'static str],
    pub(super) read: fn(&mut Options, &Entry) -> Result<()>,
    /// Copies its value from the second to the first, and leaves the second as it is.
    pub(super) copy: fn(&mut Options, &Options),
    pub(super) is_set: fn(&Options) -> bool,
}

/// What a key's value looks like. Each has a reader of its own, which the declaration gives the parser of one value.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Switch,
    One,
    List,
    /// Names with a value each.
    Table,
    /// A line for `sh -c`, or a list of a program and its arguments.
    Command,
    Commands,
    Steps,
    Services,
    /// One value, or one for each agent.
    OneOrTable,
}

macro_rules! read {
    (Switch, $field:expr, $entry:expr) => {
        $field = $entry.one(values::switch)?
    };
    (One, $field:expr, $entry:expr, $parse:expr) => {
        $field = Some($entry.one($parse)?)
    };
    (List, $field:expr, $entry:expr, $parse:expr) => {
        $field = $entry.list($parse)?
    };
    (Table, $field:expr, $entry:expr, $parse:expr) => {
        $field = read::pairs($entry, $parse)?
    };
    (OneOrTable, $field:expr, $entry:expr, $read:expr) => {
        $field = Some($read($entry)?)
    };
    ($shape:ident, $field:expr, $entry:expr, $read:expr) => {
        $field.extend($read($entry)?)
    };
}

/// `ref` is a word of Rust's own, so its field is `r#ref`.
const fn key_name(field: &'static str) -> &'static str {
    match field.as_bytes() {
        [b'r', b'#', ..] => field.split_at(2).1,
        _ => field,
    }
}

macro_rules! keys {
    ($($heading:expr => {$(
        $(#[doc = $about:literal])+
        $name:ident: $type:ty = $shape:ident $(($parse:expr))? $(, $value_name:literal)?;
    )+})+) => {
        /// What a person asks for. `None` and an empty list are unset.
        #[derive(Debug, Clone, Default, PartialEq, Eq)]
        pub struct Options {
            $($(pub $name: $type,)+)+
            /// For each key that a file or a request set, its place, as in `job.toml:3`. A request has no places.
            pub written_at: BTreeMap<String, Option<String>>,
            /// The same for each name of an agent, which only a hub can judge.
            pub agents_at: BTreeMap<String, Option<String>>,
        }

        pub const KEYS: &[Key] = &[$($(Key {
            name: key_name(stringify!($name)),
            heading: $heading,
            shape: Shape::$shape,
            value_name: [$(Some($value_name),)? None][0],
            about: &[$($about),+],
            read: |options, entry| {
                read!($shape, options.$name, entry $(, $parse)?);
                Ok(())
            },
            copy: |options, from| options.$name.clone_from(&from.$name),
            is_set: |options| options.$name != <$type>::default(),
        },)+)+];
    };
}

keys! {
    None => {
        /// The job's steps, in the place of one command or agent
        steps: Vec<Step> = Steps(steps::read);
        /// The program and its arguments, or a line for `sh -c`
        command: Vec<String> = Command(steps::work);
        /// What the agent should do
        prompt: Option<String> = One(some_text);
        /// Set a variable in the job. A name alone passes this shell's value on
        env: BTreeMap<String, String> = Table(any_text), "K=V";
        /// Run this line with `sh -c` first. If it fails, so does the job
        setup: Vec<Step> = Commands(steps::setup), "COMMAND";
        /// Run this line with `sh -c` on the result, in a fresh tree. If it fails, so does the job
        checks: Vec<Step> = Commands(steps::checks), "COMMAND";
        /// Start the job's own steps in this folder of the tree
        workdir: Option<String> = One(step::workdir), "DIR";
        /// Programs that run beside the job, on its localhost
        services: Vec<Service> = Services(services::read);
        /// Bring back the files that match this, from each step, as in 'test-results/**'. JUnit reports are counted
        artifacts: Vec<String> = List(artifact::pattern), "GLOB";
        /// Let the job reach this: [METHOD,... ]HOST[:PORT][/PATH], or a host group. HOST may start with `*.`, PATH may
        /// end in `*`, and PORT is 443 unless given
        allow: Vec<Selector> = List(str::parse), "RULE|@GROUP";
        /// Give the job this secret, from `muster secret list`, in a variable of the same name
        secrets: Vec<SecretName> = List(str::parse), "NAME";
        /// Stop the job after this long, as in 90s or 2h
        timeout: Option<Duration> = One(values::duration), "DURATION";
        /// Stop the job if a step prints nothing for this long [default: 30m for an agent with events]
        stall: Option<Duration> = One(values::duration), "DURATION";
        /// Start with a copy of the repository's cache of this folder, as in target or ~/.cargo. Setup steps fill it
        caches: Vec<CachePath> = List(str::parse), "FOLDER";
        /// Run it again, up to N times, if it is lost or Muster cannot run it. Its own exit code is never retried
        retries: Option<u32> = One(|text| whole_number(text, 0..=MAX_RETRIES)), "N";
        /// Run the task N times, with each agent, and compare the results
        variants: Option<u32> = One(|text| whole_number(text, 1..=MAX_VARIANTS)), "N";
        /// Do not read the repository's .muster.toml
        no_defaults: bool = Switch;
    }
    Some("Agent") => {
        /// claude, codex, gemini, opencode, copilot, cursor, or one of the hub's own. Each one named gets a job
        agent: Vec<String> = List(read::agent), "NAME";
        /// Take the task from this issue and its comments. A pull request then closes it
        issue: Option<Issue> = One(str::parse), "N|URL";
        /// The model that the agent uses [default: the agent's own]
        model: Option<Model> = OneOrTable(read::model), "NAME";
        /// Use this model server, as in http://models.example.com:11434
        endpoint: Option<String> = One(read::endpoint), "URL";
        /// Give the agent this image or file with its prompt
        attach: Vec<String> = List(some_text), "FILE";
        /// Have this agent review the change once the checks pass. With variants, only the best is published
        review: Option<String> = One(read::agent), "AGENT";
        /// How long a question of the agent's waits for an answer [default: 12h]
        answer_timeout: Option<Duration> = One(values::duration), "DURATION";
        /// Give the output of a failed check, or a reviewer's findings, back to the agent, up to N times
        fix: Option<u32> = One(|text| whole_number(text, 0..=MAX_FIXES)), "N";
        /// Stop the job once it has cost this much, and keep its work
        max_cost: Option<Money> = One(values::cost), "DOLLARS";
        /// The same for tokens in and out, as in 500k or 2M
        max_tokens: Option<u64> = One(values::tokens), "N";
    }
    Some("Placement") => {
        /// sandbox: in a container or the host sandbox; container: only in a container; host: unconfined; any: the
        /// strongest that its node has [default: sandbox]
        isolation: Option<Isolation> = One(read::isolation), "ISOLATION";
        /// Run in a container of this image, or of a Dockerfile or devcontainer.json in the repository [default: the node's]
        image: Option<String> = One(values::job_image), "REF|./DOCKERFILE";
        /// Run only on this node
        node: Option<Name> = One(str::parse), "NAME";
        /// Run only on a node with this label
        labels: Labels = Table(any_text), "K=V";
        /// Run only on a node that has this program of a toolchain, as in cargo or mvn
        tools: Vec<String> = List(tools::tool), "NAME";
        /// Reserve this many CPUs, and hold the job to them
        cpus: Option<u64> = One(values::millicpus), "N";
        /// Reserve this much memory, and hold the job to it, as in 512MiB or 4GiB
        memory: Option<u64> = One(values::size), "SIZE";
        /// Higher goes first [default: 0]
        priority: Option<i32> = One(read::integer), "N";
        /// Wait even if no enrolled node could take the job
        queue: bool = Switch;
    }
    Some("Source") => {
        /// A checkout, or an https or ssh URL for the hub to fetch [default: the checkout you are in]
        repo: Option<String> = One(some_text), "PATH|URL";
        /// The branch, tag or commit to start from [default: HEAD]
        r#ref: Option<String> = One(some_text), "REF";
        /// Include uncommitted changes and untracked files, but not ignored ones
        dirty: bool = Switch;
        /// Have --dirty take this file or folder, even if it looks like credentials
        include: Vec<String> = List(some_text), "PATH";
        /// Leave submodules empty and Git LFS files as pointers, at and beneath this path; `.` for all of them
        omit: Vec<String> = List(spec::omitted_path), "PATH";
        /// Put this repository beside the tree, as ../NAME, for the job to read
        with: Vec<WantedCompanion> = List(str::parse), "[NAME=]REPO[#REF]";
        /// Start in an empty folder, and bring back nothing but the log
        no_repo: bool = Switch;
        /// Start from this job's result, once it has one
        after: Option<String> = One(some_text), "ID";
    }
    Some("Publishing") => {
        /// Push the result to the repository's forge, and with `pr` open a pull request. The job then starts from the
        /// target branch as the forge has it, unless --ref or --allow-unpushed is given
        publish: Option<PublishMode> = One(|text| values::word(text, "way to publish")), "branch|pr";
        /// The target branch [default: the repository's]
        base: Option<BranchName> = One(str::parse), "BRANCH";
        /// Start from this checkout, and publish its unpushed commits and, with --dirty, its uncommitted changes too
        allow_unpushed: bool = Switch;
        /// Open the pull request as a draft
        draft: bool = Switch;
        /// Ask this person on the forge to review it
        pr_reviewers: Vec<String> = List(some_text), "LOGIN";
        /// Give it this label
        pr_labels: Vec<String> = List(some_text), "LABEL";
        /// Ask the forge to merge it once the forge's own rules are met
        auto_merge: bool = Switch;
    }
}

impl Key {
    pub fn named(name: &str) -> Option<&'static Self> {
        KEYS.iter().find(|key| key.name == name)
    }

    pub fn about(&self) -> String {
        self.about.concat().trim().to_owned()
    }

    /// Whether `continue` and `retry` take it. They keep the earlier job's work and its source.
    pub fn can_change(&self) -> bool {
        self.heading != Some("Source")
            && !["steps", "command", "prompt", "variants", "no_defaults", "queue", "attach", "issue"]
                .contains(&self.name)
    }

    pub fn has_flag(&self) -> bool {
        self.value_name.is_some() || self.shape == Shape::Switch
    }
}
