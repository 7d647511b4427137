//! Finds a trigger's new causes on its forge, and writes a run for each together with the cursor.

use super::vetting::{self, Changes, Sighting};
use super::{On, TriggerRun};
use crate::automation::runs::{Automation, Automations, Run, Start};
use crate::publishing::PullRow;
use crate::repos::forge::{
    Act, CiOf, Issue, IssueComment, MARK, Subject, Writers, http_status, mentions, visible_text,
};
use crate::repos::{Assignment, Destination};
use crate::storage::db::engine::{Statement, sql};
use jiff::{SignedDuration, Timestamp};
use muster_common::Result;
use muster_common::base::ids::BranchName;
use muster_common::base::text::shorten;
use muster_common::job::cause::{Cause, CauseKind};
use muster_common::json::RunState;
use serde::{Deserialize, Serialize};

/// Each poll reads this far back, for a forge whose list lags and for a clock that differs.
const OVERLAP: SignedDuration = SignedDuration::from_mins(2);
const MAX_STATUSES: usize = 6;

/// This is a stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Seen {
    sighting: Sighting,
    digest: String,
}

/// Something that would set the trigger off if a writer had done it.
struct Candidate {
    key: String,
    act: Act,
    comment: Option<(u64, String)>,
}

struct Poll<'a> {
    automations: &'a Automations,
    trigger: &'a Automation,
    on: &'a On,
    destination: &'a Destination,
    writers: Writers<'a>,
    /// Earlier acts have been dealt with, or came before the trigger.
    since: Timestamp,
}

impl Automations {
    /// Returns the issues and pull requests that have changed.
    pub(super) async fn find_causes(
        &self,
        trigger: &mut Automation,
        on: &On,
        destination: &Destination,
    ) -> Result<Vec<Subject>> {
        let (before, mut statements, mut changed) = (trigger.progress.clone(), Vec::new(), Vec::new());
        if let On::Red(branch) = on {
            statements.extend(self.find_red(trigger, branch, destination).await?);
        } else {
            // Some forges' times have no fractions of a second.
            let began = Timestamp::from_second(trigger.created_at.as_second()).unwrap_or_default();
            let from = before.cursor.unwrap_or(began) - OVERLAP;
            let mut issues =
                destination.connection.forge.changed_issues(&destination.route.target, from).await?;
            // Of those that changed in the same second, the older issue goes first.
            issues.sort_by_key(|issue| (issue.updated_at, issue.subject.number));
            let mut poll = Poll {
                automations: self,
                trigger,
                on,
                destination,
                writers: destination.writers(None),
                since: from.max(began),
            };
            for issue in issues.iter().filter(|issue| *on == On::Mention || !issue.subject.is_pull) {
                if !changed.contains(&issue.subject) {
                    changed.push(issue.subject);
                    statements.extend(Box::pin(poll.read(issue)).await?);
                }
            }
            let latest = issues.last().map(|issue| issue.updated_at.min(crate::clock::now()));
            trigger.progress.cursor = before.cursor.max(latest).max(Some(began));
        }
        if !statements.is_empty() || trigger.progress != before {
            statements.push(trigger.save_progress()?);
            let written = self.db.write(statements).await;
            written.inspect_err(|_| trigger.progress = before)?;
        }
        Ok(changed)
    }

    /// A branch that stays red is one cause, however many commits it gets.
    async fn find_red(
        &self,
        trigger: &mut Automation,
        branch: &BranchName,
        destination: &Destination,
    ) -> Result<Option<Statement>> {
        let (forge, route) = (&destination.connection.forge, &destination.route);
        let commit = forge.tip(&route.target, branch).await?;
        let statuses = forge.statuses(route, CiOf::Branch(branch), &commit).await?;
        let is_red = !statuses.failed.is_empty();
        if statuses.is_running || is_red == trigger.progress.is_red || (!is_red && statuses.passed == 0) {
            return Ok(None);
        }
        let mut details =
            format!("On {branch}, commit {commit} has failed its CI. Find the cause, and mend it.\n");
        for failed in statuses.failed.iter().take(MAX_STATUSES) {
            details += &format!("\n{}", destination.describe_failure(failed).await?);
        }
        let url = statuses
            .failed
            .first()
            .and_then(|failed| failed.url.clone())
            .filter(|url| url.starts_with("http") && url.len() < 1024);
        let mut run = trigger.new_run(
            commit.as_str(),
            destination.repository.clone(),
            Cause { url, ..Cause::of(CauseKind::Red, &trigger.name) },
        );
        run.record.assignment =
            Some(Assignment { headline: format!("Fix the CI of {branch}"), details, issue: None });
        (run.record.start, trigger.progress.is_red) = (Start::Branch(branch.clone()), is_red);
        Ok(is_red.then(|| run.insert(trigger)).transpose()?)
    }
}

impl Poll<'_> {
    async fn read(&mut self, issue: &Issue) -> Result<Vec<Statement>> {
        let (db, subject) = (&self.automations.db, issue.subject);
        let trigger = self.trigger;
        let about = |statement: &'static str| sql(statement).text(&trigger.id).text(subject);
        let seen: Option<Seen> = db
            .one(about("SELECT record FROM seen_issues WHERE automation = $1 AND subject = $2"), |row| {
                row.json(0)
            })
            .await?;
        if !issue.is_open {
            return Ok(Vec::from_iter(
                seen.map(|_| about("DELETE FROM seen_issues WHERE automation = $1 AND subject = $2")),
            ));
        }
        let Some(sighting) =
            Sighting::after(seen.as_ref().map(|seen| seen.sighting), issue.updated_at, crate::clock::now())
        else {
            return Ok(Vec::new());
        };
        let upsert = about(
            "INSERT INTO seen_issues (automation, subject, record) VALUES ($1, $2, $3)
             ON CONFLICT (automation, subject) DO UPDATE SET record = excluded.record",
        );
        let (forge, route) = (&self.destination.connection.forge, &self.destination.route);
        let read = async {
            let pull = if subject.is_pull { Some(forge.pull(route, subject.number).await?) } else { None };
            Result::<_>::Ok((pull, self.candidates(issue).await?))
        };
        let (pull, (candidates, comments)) = match read.await {
            Err(fault) if fault.is_transient() || matches!(http_status(&fault), Some(401 | 403)) => {
                return Err(fault);
            }
            // One issue that is gone, or that a stranger has made too long to read, must not stop the trigger.
            Err(fault) => {
                tracing::warn!(trigger = %self.trigger.name, "{subject} is passed over: {fault}");
                return Ok(Vec::new());
            }
            Ok(read) => read,
        };
        let now = Seen { sighting, digest: vetting::digest(issue, pull.as_ref()) };
        let mut statements = Vec::new();
        let since = self.since;
        for candidate in candidates.into_iter().filter(|candidate| candidate.act.at >= since) {
            let kind = if *self.on == On::Mention { CauseKind::Mention } else { CauseKind::Label };
            let by = candidate.act.by.as_ref().map(|person| person.login.clone());
            let cause = Cause { by, url: Some(issue.url.clone()), ..Cause::of(kind, &self.trigger.name) };
            let mut run = self.trigger.new_run(
                &format!("{subject} {}", candidate.key),
                self.destination.repository.clone(),
                cause,
            );
            if self.automations.has_run(&run.id).await?
                || !self.writers.has(candidate.act.by.as_ref()).await?
            {
                continue;
            }
            run.record.on_forge =
                Some(TriggerRun { subject, mention: candidate.comment, comment: None, question: None });
            if let Some(own) = self.automations.publisher.pull_at(&issue.url).await? {
                // The comment is taken for a review, by whoever looks after the pull request, or else by this trigger.
                let keeper =
                    self.automations.run_with(&[own.job.to_string(), own.branch_of.to_string()]).await?;
                if keeper.is_some_and(|(_, other)| other.is_open && !other.record.is_stopped) {
                    run.settle(RunState::Done, "it went to the pull request's next follow-up");
                    run.is_open = false;
                } else {
                    (run.job, run.record.url, run.state) = (Some(own.job), Some(own.url), RunState::Open);
                }
                run.record.on_forge = None;
                statements.push(PullRow::look_at_once(&issue.url));
            } else {
                let is_as_before = seen.as_ref().map(|seen| seen.digest == now.digest);
                self.assign(&mut run, (issue, pull.as_ref(), &comments), &candidate.act, is_as_before)
                    .await?;
            }
            statements.push(run.insert(self.trigger)?);
        }
        if seen.as_ref() != Some(&now) {
            statements.push(
                upsert.text(serde_json::to_string(&now).map_err(crate::storage::db::StoreError::from)?),
            );
        }
        Ok(statements)
    }

    async fn candidates(&self, issue: &Issue) -> Result<(Vec<Candidate>, Vec<IssueComment>)> {
        let (connection, project) = (&self.destination.connection, &self.destination.route.target);
        match self.on {
            On::Label(label) if issue.has_label(label) => {
                let mut all = connection.forge.labellings(project, issue.subject.number).await?.into_iter();
                // Only whoever put it on last answers for it.
                let latest = all.rfind(|one| one.label.to_lowercase() == label.to_lowercase());
                let Some(latest) = latest.filter(|one| one.act.at >= self.since) else {
                    return Ok(Default::default());
                };
                let candidate =
                    Candidate { key: format!("label {}", latest.id), act: latest.act, comment: None };
                Ok((vec![candidate], connection.forge.comments(project, issue.subject).await?))
            }
            On::Mention => {
                let asks = |text: &str| !text.contains(MARK) && mentions(text, &connection.account);
                let comments = connection.forge.comments(project, issue.subject).await?;
                let opening = asks(&issue.text).then(|| Candidate {
                    key: "text".to_owned(),
                    act: issue.opened.clone(),
                    comment: None,
                });
                let later = comments.iter().filter(|comment| asks(&comment.text)).map(|comment| Candidate {
                    key: format!("comment {}", comment.id),
                    act: comment.written.clone(),
                    comment: Some((comment.id, shorten(&visible_text(&comment.text), 7000))),
                });
                Ok((opening.into_iter().chain(later).collect(), comments))
            }
            _ => Ok(Default::default()),
        }
    }

    /// Gives the run its task as it is now, so that no later edit reaches the agent.
    async fn assign(
        &mut self,
        run: &mut Run,
        (issue, pull, comments): (&Issue, Option<&crate::repos::forge::Pull>, &[IssueComment]),
        act: &Act,
        is_as_before: Option<bool>,
    ) -> Result<()> {
        let (forge, project) = (&self.destination.connection.forge, &self.destination.route.target);
        let is_writers = self.writers.has(issue.opened.by.as_ref()).await?;
        if let Some(pull) = pull {
            run.record.start = match &pull.head {
                Some(head) if !is_writers || pull.source != Some(project.id) => {
                    Start::Stranger(head.clone(), pull.target.clone())
                }
                _ => Start::Branch(pull.branch.parse()?),
            };
        }
        // No forge tells reliably when a branch was pushed to.
        let is_strangers_branch = matches!(run.record.start, Start::Stranger(..));
        let edits = if is_strangers_branch { None } else { forge.edits(project, issue.subject).await? };
        let changes = match edits {
            None if is_writers && !is_strangers_branch => Changes::None,
            None => Changes::Untold { updated_at: issue.updated_at },
            Some(edits) => {
                let mut times = Vec::new();
                for edit in edits.iter().filter(|edit| edit.at >= act.at) {
                    times.extend((!self.writers.has(edit.by.as_ref()).await?).then_some(edit.at));
                }
                Changes::At(times)
            }
        };
        if vetting::was_seen(&changes, act, is_as_before) {
            run.record.assignment =
                Some(self.destination.assignment(issue, comments, &mut self.writers).await?);
        } else {
            let again =
                if *self.on == On::Mention { "ask again" } else { "take the label off and put it on again" };
            run.settle(RunState::Cancelled, format!("somebody who cannot write here may have changed this since it was handed over; read it, and then {again}"));
        }
        Ok(())
    }
}
