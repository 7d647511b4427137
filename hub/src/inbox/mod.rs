//! Everything that needs a person, in one list.

mod fleet;
mod jobs;
mod settling;

use crate::access::Actor;
use crate::automation::{Automations, Schedules};
use crate::fleet::{Dispatcher, JobStore};
use crate::jobs::{Denial, Jobs};
use crate::nodes::Nodes;
use crate::publishing::Publisher;
use crate::storage::Db;
use crate::storage::db::engine::sql;
use jiff::Timestamp;
use muster_common::Result;
use muster_common::base::text::{one_line, shorten};
use muster_common::job::Job;
use muster_common::job::need::Need;
use muster_proto::v1 as proto;
use std::collections::HashSet;
use std::sync::Arc;

const MAX_ENTRIES: usize = 200;

pub(crate) struct Inbox {
    pub db: Db,
    pub store: JobStore,
    pub fleet: Dispatcher,
    pub jobs: Arc<Jobs>,
    pub nodes: Arc<Nodes>,
    pub publisher: Arc<Publisher>,
    pub automations: Arc<Automations>,
    pub schedules: Arc<Schedules>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Job(String),
    Trigger(String),
    Campaign(String),
    Schedule(String),
    Node(String),
}

impl std::fmt::Display for Subject {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Job(id) => out.write_str(id),
            Self::Trigger(name) => write!(out, "trigger:{name}"),
            Self::Campaign(name) => write!(out, "campaign:{name}"),
            Self::Schedule(name) => write!(out, "schedule:{name}"),
            Self::Node(name) => write!(out, "node:{name}"),
        }
    }
}

impl From<&str> for Subject {
    fn from(typed: &str) -> Self {
        let (kind, name) = typed.trim().split_once(':').unwrap_or_default();
        match kind.to_lowercase().as_str() {
            "trigger" => Self::Trigger(name.to_owned()),
            "campaign" => Self::Campaign(name.to_owned()),
            "schedule" => Self::Schedule(name.to_owned()),
            "node" => Self::Node(name.to_owned()),
            _ => Self::Job(typed.to_owned()),
        }
    }
}

pub(crate) struct Entry {
    pub subject: Subject,
    pub need: Need,
    pub repository_name: Option<String>,
    pub title: String,
    pub message: String,
    pub next: String,
    pub since: Option<Timestamp>,
    /// The one to look at first, and how many the entry stands for.
    pub job: Option<Job>,
    pub jobs: usize,
    pub denial: Option<Denial>,
    /// For what lasts, such as a question: what tells this occasion from a later one.
    mark: Option<String>,
}

impl Entry {
    fn new(subject: Subject, need: Need, message: &str, next: String) -> Self {
        let message = one_line(&shorten(&Vec::from_iter(message.split_whitespace()).join(" "), 400));
        let title = subject.to_string().replacen(':', " ", 1);
        Self {
            subject,
            need,
            repository_name: None,
            title,
            message,
            next,
            since: None,
            job: None,
            jobs: 0,
            denial: None,
            mark: None,
        }
    }

    fn marked(self, mark: impl std::fmt::Debug) -> Self {
        let mark = muster_common::base::keys::sha256_hex(format!("{} {mark:?}", self.need).as_bytes());
        Self { mark: Some(mark), ..self }
    }
}

impl From<Entry> for proto::InboxEntry {
    fn from(entry: Entry) -> Self {
        Self {
            id: entry.subject.to_string(),
            kind: entry.need.to_string(),
            url: entry.job.as_ref().and_then(|job| job.publication.as_ref()?.url.clone()),
            job: entry.job.map(|job| job.id.into()),
            repository_name: entry.repository_name,
            title: entry.title,
            message: entry.message,
            next: entry.next,
            jobs: entry.jobs as u32,
            since: entry.since.map(Timestamp::as_millisecond),
        }
    }
}

impl Inbox {
    /// The most urgent first, and whether there are more. With `all`, also what the caller may see of other teams.
    pub(crate) async fn list(&self, caller: &Actor, all: bool) -> Result<(Vec<Entry>, bool)> {
        let (visible, campaigns) =
            (self.store.visible_to(caller)?, self.automations.campaigns(caller).await?);
        let visible = if all { visible } else { visible.concerning(caller) };
        let (mut entries, rest, (ended, is_cut)) = tokio::try_join!(
            self.of_jobs_under_way(caller, &visible),
            self.of_the_fleet(caller, &campaigns, all),
            self.of_ended_jobs(&visible, &campaigns),
        )?;
        entries.extend(rest);
        self.drop_dismissed(&mut entries).await?;
        jobs::fold_variants(&mut entries);
        for entry in ended {
            // A campaign has one entry with its jobs.
            match entries.iter_mut().find(|other| other.subject == entry.subject) {
                Some(paused) => {
                    paused.message = format!("{}; {}", paused.message, entry.message);
                    (paused.job, paused.jobs) = (entry.job, entry.jobs);
                }
                None => entries.push(entry),
            }
        }
        entries.sort_by_key(|entry| (entry.need, std::cmp::Reverse(entry.since)));
        let has_more = is_cut || entries.len() > MAX_ENTRIES;
        entries.truncate(MAX_ENTRIES);
        Ok((entries, has_more))
    }

    async fn drop_dismissed(&self, entries: &mut Vec<Entry>) -> Result<()> {
        let mut dismissed = HashSet::<(String, String)>::new();
        for some in entries.chunks(500) {
            let subjects = Vec::from_iter(some.iter().map(|entry| &entry.subject));
            let query = sql("SELECT subject, mark FROM dismissals WHERE subject IN").then_list(&subjects);
            dismissed.extend(self.db.all(query, |row| Ok((row.get(0)?, row.get(1)?))).await?);
        }
        entries.retain(|entry| {
            !dismissed.contains(&(entry.subject.to_string(), entry.mark.clone().unwrap_or_default()))
        });
        Ok(())
    }
}
