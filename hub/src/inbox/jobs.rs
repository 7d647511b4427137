//! The entries for jobs.

use super::{Entry, Inbox, MAX_ENTRIES, Subject};
use crate::access::Actor;
use crate::fleet::rows::needs::Waiting;
use crate::fleet::{JobRecord, VisibleJobs};
use crate::jobs::open_denials;
use muster_common::Result;
use muster_common::base::text::count;
use muster_common::job::need::Need;
use muster_common::job::publish::PublicationState;
use muster_common::job::{Job, JobState, summary};
use muster_proto::v1::Campaign;
use std::collections::{BTreeMap, HashMap};

fn entry(job: Job, need: Need, message: &str, next: String) -> Entry {
    Entry {
        repository_name: job.repository_name.clone(),
        title: summary::title(&job),
        since: job.finished_at.or(job.started_at).or(Some(job.submitted_at)),
        jobs: 1,
        ..Entry::new(Subject::Job(job.id.to_string()), need, message, next)
    }
    .about(job)
}

impl Entry {
    fn about(self, job: Job) -> Self {
        Self { job: Some(job), ..self }
    }
}

/// `fresh` is the job's agent, if that cannot go on with its conversation in another job.
fn next_for(job: &Job, need: Need, fresh: Option<&str>) -> String {
    let (id, publication) = (&job.id, job.publication.as_ref().map(|publication| publication.state));
    match need {
        Need::Approval => format!("muster approve {id}"),
        Need::Secret => format!("muster rm {id}"),
        Need::Failure
            if job.state == JobState::Succeeded && publication == Some(PublicationState::Retrying) =>
        {
            format!("muster wait {id}")
        }
        Need::Failure if job.state == JobState::Succeeded => format!("muster publish {id}"),
        Need::Failure | Need::Warning if job.state != JobState::Lost && summary::has_run_an_agent(job) => {
            match fresh {
                None => format!("muster continue {id} PROMPT"),
                Some(agent) if job.state == JobState::Succeeded => {
                    format!("muster run --after {id} --agent {agent} PROMPT")
                }
                Some(_) => format!("muster retry {id}"),
            }
        }
        Need::Failure => format!("muster retry {id}"),
        Need::Warning if job.tip().is_none() => format!("muster show {id}"),
        Need::PullRequest => format!("muster diff {id}"),
        _ => format!("muster pull {id}"),
    }
}

/// As in "2 pull requests to review, 1 failure".
fn tally(members: &[Waiting]) -> String {
    let mut counts = BTreeMap::<Need, usize>::new();
    members.iter().for_each(|member| *counts.entry(member.need).or_default() += 1);
    let words = counts.into_iter().map(|(need, found)| match need {
        Need::Approval => format!("{found} to approve"),
        Need::Secret => format!("{found} with a secret"),
        Need::Warning => format!("{found} with warnings"),
        Need::PullRequest => format!("{} to review", count(found, "pull request")),
        Need::Result => format!("{} to review", count(found, "result")),
        _ => count(found, "failure"),
    });
    Vec::from_iter(words).join(", ")
}

/// Variants that wait for the same reason are one entry. Each question needs an answer of its own.
pub(super) fn fold_variants(entries: &mut Vec<Entry>) {
    let mut folded = Vec::<Entry>::new();
    let task = |entry: &Entry| {
        let job = entry.job.as_ref().filter(|_| entry.need == Need::Stuck)?;
        Some((job.submitter.clone(), job.spec.group.clone()?))
    };
    for entry in entries.drain(..) {
        match folded.iter_mut().find(|other| task(&entry).is_some() && task(other) == task(&entry)) {
            Some(first) => first.jobs += 1,
            None => folded.push(entry),
        }
    }
    *entries = folded;
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Task {
    Campaign(String),
    Variants(String),
    Alone(i64),
}

impl Task {
    fn of(row: &Waiting, campaigns: &[Campaign]) -> Self {
        // The name may have been that of an earlier campaign.
        let is_its = |one: &&Campaign| {
            row.cause_name.as_ref() == Some(&one.name) && row.submitted_at >= one.started_at
        };
        let campaign = campaigns.iter().find(is_its).map(|one| Self::Campaign(one.name.clone()));
        campaign.or(row.group.clone().map(Self::Variants)).unwrap_or(Self::Alone(row.sequence))
    }

    /// One variant that has succeeded makes up for those that have failed.
    fn first<'a>(&self, members: &'a [Waiting]) -> Option<&'a Waiting> {
        let is_variants = matches!(self, Self::Variants(_));
        members.iter().min_by_key(|member| match member.need {
            Need::Failure if is_variants => (2, member.need),
            Need::Warning if is_variants => (1, member.need),
            need => (0, need),
        })
    }
}

impl Inbox {
    pub(super) async fn of_ended_jobs(
        &self,
        visible: &VisibleJobs,
        campaigns: &[Campaign],
    ) -> Result<(Vec<Entry>, bool)> {
        let ((rows, is_cut), mut tasks) = (visible.waiting().await?, HashMap::<Task, Vec<Waiting>>::new());
        rows.into_iter().for_each(|row| tasks.entry(Task::of(&row, campaigns)).or_default().push(row));
        let mut firsts = Vec::from_iter(
            tasks.iter().filter_map(|(task, members)| Some((task.first(members)?, task, members))),
        );
        firsts.sort_unstable_by_key(|(first, ..)| (first.need, std::cmp::Reverse(first.sequence)));
        let is_cut = is_cut || firsts.len() > MAX_ENTRIES;
        firsts.truncate(MAX_ENTRIES);
        let groups = Vec::from_iter(firsts.iter().filter_map(|(first, ..)| first.group.clone()));
        let sequences = Vec::from_iter(firsts.iter().map(|(first, ..)| first.sequence));
        let (unfinished, records) =
            tokio::try_join!(visible.unfinished_groups(&groups), visible.jobs_at(&sequences))?;
        let mut jobs =
            HashMap::<_, _>::from_iter(records.into_iter().map(|record| (record.sequence, record)));
        let entries = firsts.into_iter().filter_map(|(first, task, members)| {
            let record = jobs.remove(&first.sequence)?;
            let fresh = record
                .last_author()
                .filter(|agent| !agent.can_move_conversation())
                .map(|agent| agent.name.clone());
            let job = record.job;
            let ((need, why), id) = (job.need()?, job.id.clone());
            let next = next_for(&job, need, fresh.as_deref());
            let one = match task {
                // They are compared once all have ended.
                Task::Variants(group) if unfinished.contains(group) && need > Need::Secret => return None,
                Task::Campaign(name) => Entry {
                    since: job.finished_at,
                    repository_name: job.repository_name.clone(),
                    ..Entry::new(
                        Subject::Campaign(name.clone()),
                        need,
                        &tally(members),
                        format!("muster campaign show {name}"),
                    )
                }
                .about(job),
                Task::Variants(_) if members.len() > 1 => {
                    let next = if matches!(need, Need::Result | Need::Warning) {
                        format!("muster compare {id}")
                    } else {
                        next
                    };
                    entry(
                        job,
                        need,
                        &format!("its {} variants have {}. This one: {why}", members.len(), tally(members)),
                        next,
                    )
                }
                _ => entry(job, need, &why, next),
            };
            Some(Entry { jobs: members.len(), ..one })
        });
        Ok((entries.collect(), is_cut))
    }

    pub(super) async fn of_jobs_under_way(
        &self,
        caller: &Actor,
        visible: &VisibleJobs,
    ) -> Result<Vec<Entry>> {
        let (mut records, denied, queued) = tokio::try_join!(
            visible.oldest_in(JobState::Paused, MAX_ENTRIES),
            visible.jobs_with_denials(MAX_ENTRIES / 4),
            visible.oldest_in(JobState::Queued, MAX_ENTRIES),
        )?;
        records.retain(|record| record.job.question().is_some());
        records.extend(denied.into_iter().filter(|record| record.job.question().is_none()));
        self.of_unfinished(caller, records.into_iter().chain(queued).collect()).await
    }

    pub(super) async fn of_unfinished(
        &self,
        caller: &Actor,
        mut records: Vec<JobRecord>,
    ) -> Result<Vec<Entry>> {
        records.retain(|record| !record.job.is_the_hubs_own());
        let (queued, started): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| record.job.state == JobState::Queued);
        let mut entries = Vec::new();
        for JobRecord { job, .. } in started {
            let (id, attempt) = (job.id.clone(), job.attempt);
            if let Some(question) = job.question() {
                let (asked, parks) = (format!("it asks: {}", question.sentence()), job.progress.parks);
                entries.push(
                    entry(job, Need::Question, &asked, format!("muster answer {id} TEXT"))
                        .marked((attempt, parks)),
                );
                continue;
            }
            // An unconfined job has no such list.
            let Ok(egress) = self.jobs.egress(caller, id.as_str()).await else { continue };
            let denials = open_denials(&egress);
            let targets = Vec::from_iter(denials.iter().map(|denial| denial.target.clone()));
            let Some(first) = denials.into_iter().next() else { continue };
            let rule = first
                .rule
                .as_ref()
                .and_then(|rule| Some(shlex::try_quote(&rule.to_string()).ok()?.into_owned()));
            let next = rule.map_or(format!("muster egress list {id}"), |rule| {
                format!("muster egress allow {id} {rule}")
            });
            let one = entry(
                job,
                Need::Denied,
                &format!("it is running, and was denied {}", targets.join(", ")),
                next,
            );
            entries.push(Entry { denial: Some(first), ..one.marked((attempt, targets)) });
        }
        if !queued.is_empty() {
            for (JobRecord { job, .. }, why) in
                self.fleet.apply(move |fleet, _| fleet.why_stuck(queued)).await?
            {
                let (next, attempt) = (format!("muster why {}", job.id), job.attempt);
                entries.push(entry(job, Need::Stuck, &why, next).marked(attempt));
            }
        }
        Ok(entries)
    }
}
