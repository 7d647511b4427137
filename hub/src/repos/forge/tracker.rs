//! What Muster asks of a forge's issues, and of the conversations on pull requests.

use super::{Person, Project};
use jiff::Timestamp;
use muster_common::Error;
use serde::{Deserialize, Serialize};

#[async_trait::async_trait]
pub(crate) trait Tracker {
    /// Those that have changed since then, closed ones and pull requests too.
    async fn changed_issues(&self, project: &Project, since: Timestamp) -> Result<Vec<Issue>, Error>;

    async fn issue(&self, project: &Project, subject: Subject) -> Result<Issue, Error>;

    /// Oldest first, and none that only some of the project's members may read.
    async fn comments(&self, project: &Project, subject: Subject) -> Result<Vec<IssueComment>, Error>;

    /// Each time that a label was put on, oldest first.
    async fn labellings(&self, project: &Project, number: u64) -> Result<Vec<Labelling>, Error>;

    /// Whatever may have changed its title or its text. `None` if the forge does not tell.
    async fn edits(&self, project: &Project, subject: Subject) -> Result<Option<Vec<Act>>, Error>;

    /// Returns its id.
    async fn add_comment(&self, project: &Project, subject: Subject, text: &str) -> Result<u64, Error>;

    async fn edit_comment(
        &self,
        project: &Project,
        subject: Subject,
        id: u64,
        text: &str,
    ) -> Result<(), Error>;
}

/// An issue or a pull request. GitLab numbers the two apart. This is a stored format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Subject {
    pub number: u64,
    pub is_pull: bool,
}

impl Subject {
    pub(crate) fn issue(number: u64) -> Self {
        Self { number, is_pull: false }
    }

    pub(crate) fn pull(number: u64) -> Self {
        Self { number, is_pull: true }
    }
}

impl std::fmt::Display for Subject {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {}", if self.is_pull { "pull request" } else { "issue" }, self.number)
    }
}

#[derive(Clone)]
pub(crate) struct Act {
    /// `None` if the account is gone.
    pub by: Option<Person>,
    /// By the forge's clock.
    pub at: Timestamp,
}

pub(crate) struct Issue {
    pub subject: Subject,
    pub url: String,
    pub is_open: bool,
    pub title: String,
    pub text: String,
    pub labels: Vec<String>,
    pub opened: Act,
    pub updated_at: Timestamp,
}

impl Issue {
    pub(crate) fn has_label(&self, label: &str) -> bool {
        self.labels.iter().any(|own| own.to_lowercase() == label.to_lowercase())
    }
}

pub(crate) struct IssueComment {
    pub id: u64,
    pub written: Act,
    pub text: String,
}

impl IssueComment {
    pub(crate) fn is_by(&self, login: &str) -> bool {
        self.written.by.as_ref().is_some_and(|person| person.login == login)
    }
}

pub(crate) struct Labelling {
    pub id: u64,
    pub label: String,
    pub act: Act,
}
