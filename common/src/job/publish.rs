//! Getting a result to a forge: what is asked for, and how far it has come.

use crate::base::ids::{BranchName, CommitId, Name};
use crate::base::wire::{self};
use crate::{Error, require};
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

crate::string_enum! {
    pub enum ForgeKind { Github, Gitlab, Gitea, Forgejo }
}

crate::string_enum! {
    pub enum PublishMode { Branch, Pr }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    pub mode: PublishMode,
    /// The target branch. The hub fills in the repository's default.
    pub base: Option<BranchName>,
    /// Whether the job may start from something that the target branch lacks, which is then published too.
    pub allow_unpushed: bool,
    #[serde(default)]
    pub pull_request: PullOptions,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullOptions {
    pub draft: bool,
    pub reviewers: Vec<String>,
    pub labels: Vec<String>,
    pub auto_merge: bool,
}

crate::string_enum! {
    pub enum PullState { Open, Merged, Closed }
}

impl Publish {
    pub fn new(mode: PublishMode) -> Self {
        Self { mode, base: None, allow_unpushed: false, pull_request: PullOptions::default() }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let PullOptions { draft, reviewers, labels, auto_merge } = &self.pull_request;
        require!(
            self.mode == PublishMode::Pr || self.pull_request == PullOptions::default(),
            [draft, pr_reviewers, pr_labels, auto_merge, publish],
            "{draft}, {pr_reviewers}, {pr_labels} and {auto_merge} are for a pull request; give {publish} pr"
        );
        require!(
            !(*draft && *auto_merge),
            [draft, auto_merge],
            "no forge merges a draft; leave out {draft} or {auto_merge}"
        );
        let fits = |names: &[String]| {
            names.len() <= 20
                && names.iter().all(|name| name.len() <= 255 && !name.contains(char::is_control))
        };
        require!(
            fits(reviewers) && fits(labels),
            "a pull request has at most 20 reviewers and 20 labels, each a short line"
        );
        Ok(())
    }
}

/// What a follow-up takes up from the forge. It stays on the branch of the job that it follows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// What the hub merges into the earlier result before the job starts, in order.
    pub merges: Vec<Merge>,
    /// Digests of the feedback in the prompt.
    pub comments: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Merge {
    pub branch: BranchName,
    pub commit: CommitId,
}

crate::string_enum! {
    pub enum PublicationState {
        Pending,
        /// A try has failed, and the hub will make another.
        Retrying,
        /// Until a person approves.
        #[serde(rename = "held")]
        #[strum(serialize = "held")]
        AwaitingApproval,
        Published,
        Failed,
        /// There was nothing to publish.
        Skipped,
    }
}

impl PublicationState {
    /// Whether the hub will go on by itself.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Pending | Self::Retrying)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    /// Set for a reviewed variant until all of its task's have ended. Only the best goes on.
    #[serde(default)]
    pub awaits_ranking: bool,
    pub state: PublicationState,
    pub request: Publish,
    pub requested_by: Name,
    /// Why it is retrying, has failed or was skipped.
    pub reason: Option<String>,
    /// What needs approval, or needed it.
    pub holds: Vec<String>,
    pub approval: Option<Approval>,
    /// On the forge. A retry has that of the job that it retries.
    pub branch: Option<String>,
    /// Of the branch's pull request.
    pub url: Option<String>,
    /// Each as `added PATH`, `modified PATH` or `deleted PATH`.
    pub changed_tests: Vec<String>,
    pub retry_at: Option<Timestamp>,
    /// What it would have pushed when it was held, each as a short id and a subject. A long list is cut.
    #[serde(default)]
    pub commits: Vec<String>,
    /// These two are for the hub alone: how many commits those were, and the tips that the forge had then.
    #[serde(default)]
    pub commit_count: usize,
    #[serde(default)]
    pub on_forge: Vec<CommitId>,
    /// As the hub last saw it.
    #[serde(default)]
    pub pull_request: Option<PullState>,
    /// Only the hub knows this. Others see that it was skipped, and why.
    #[serde(default)]
    pub is_rejected: bool,
    /// What the forge would not do, such as add a label.
    #[serde(default)]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    pub by: Name,
    pub at: Timestamp,
    pub commit: CommitId,
}

impl Publication {
    pub fn pending(request: Publish, requested_by: Name) -> Self {
        Self {
            awaits_ranking: false,
            state: PublicationState::Pending,
            request,
            requested_by,
            reason: None,
            holds: Vec::new(),
            approval: None,
            branch: None,
            url: None,
            changed_tests: Vec::new(),
            retry_at: None,
            commits: Vec::new(),
            pull_request: None,
            is_rejected: false,
            notes: Vec::new(),
            commit_count: 0,
            on_forge: Vec::new(),
        }
    }
}

impl From<Publish> for proto::Publish {
    fn from(Publish { mode, base, allow_unpushed, pull_request }: Publish) -> Self {
        let PullOptions { draft, reviewers, labels, auto_merge } = pull_request;
        Self {
            mode: mode.to_string(),
            base: base.map(String::from),
            allow_unpushed,
            draft,
            reviewers,
            labels,
            auto_merge,
        }
    }
}

impl TryFrom<proto::Publish> for Publish {
    type Error = Error;
    fn try_from(publish: proto::Publish) -> Result<Self, Error> {
        let proto::Publish { mode, base, allow_unpushed, draft, reviewers, labels, auto_merge } = publish;
        Ok(Self {
            pull_request: PullOptions { draft, reviewers, labels, auto_merge },
            mode: wire::word(&mode, "way to publish")?,
            base: wire::parse_optional(base)?,
            allow_unpushed,
        })
    }
}

impl From<Revision> for proto::Revision {
    fn from(Revision { merges, comments }: Revision) -> Self {
        let merge = |Merge { branch, commit }| proto::Merge { branch: branch.into(), commit: commit.into() };
        Self { merges: merges.into_iter().map(merge).collect(), comments }
    }
}

impl TryFrom<proto::Revision> for Revision {
    type Error = Error;
    fn try_from(proto::Revision { merges, comments }: proto::Revision) -> Result<Self, Error> {
        let merge = |proto::Merge { branch, commit }| {
            Ok(Merge { branch: branch.try_into()?, commit: commit.try_into()? })
        };
        Ok(Self { merges: merges.into_iter().map(merge).collect::<Result<_, Error>>()?, comments })
    }
}

impl From<Publication> for proto::Publication {
    fn from(publication: Publication) -> Self {
        Self {
            state: publication.state.to_string(),
            request: Some(publication.request.into()),
            requested_by: publication.requested_by.into(),
            reason: publication.reason,
            holds: publication.holds,
            approval: publication.approval.map(|Approval { by, at, commit }| proto::Approval {
                by: by.into(),
                at: at.as_millisecond(),
                commit: commit.into(),
            }),
            branch: publication.branch,
            url: publication.url,
            changed_tests: publication.changed_tests,
            retry_at: publication.retry_at.map(Timestamp::as_millisecond),
            pull_request: publication.pull_request.map(|state| state.to_string()),
            notes: publication.notes,
            commits: publication.commits,
        }
    }
}

impl TryFrom<proto::Publication> for Publication {
    type Error = Error;
    fn try_from(publication: proto::Publication) -> Result<Self, Error> {
        let approval = |proto::Approval { by, at, commit }| {
            Ok::<_, Error>(Approval {
                by: by.try_into()?,
                at: wire::timestamp(at)?,
                commit: commit.try_into()?,
            })
        };
        Ok(Self {
            awaits_ranking: false,
            state: wire::word(&publication.state, "state of a publication")?,
            request: wire::required(publication.request, "request")?.try_into()?,
            requested_by: publication.requested_by.try_into()?,
            reason: publication.reason,
            holds: publication.holds,
            approval: publication.approval.map(approval).transpose()?,
            branch: publication.branch,
            url: publication.url,
            changed_tests: publication.changed_tests,
            retry_at: publication.retry_at.map(wire::timestamp).transpose()?,
            pull_request: publication.pull_request.and_then(|state| state.parse().ok()),
            is_rejected: false,
            notes: publication.notes,
            commits: publication.commits,
            commit_count: 0,
            on_forge: Vec::new(),
        })
    }
}
