//! Starts a follow-up for a review, a failed check or a conflict, and asks for the merge when there is none of them.

use super::Look;
use super::replies::Round;
use crate::automation::runs::{Automation, DEFAULT_CI_ROUNDS, DEFAULT_ROUNDS, NoRoom};
use crate::automation::triggers::Sighting;
use crate::publishing::Feedback;
use jiff::Timestamp;
use muster_common::Result;
use muster_common::base::ids::JobId;
use muster_common::base::keys::sha256_hex;
use muster_common::base::text::count;
use muster_common::fleet::role::Role;
use muster_common::job::cause::{Cause, CauseKind};
use muster_common::json::RunState;
use muster_proto::v1::ContinueRequest;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Feedback that never pauses, or CI that never ends, delays a round by this many quiet times.
const MAX_DELAY: u32 = 20;
/// A forge also refuses a merge when the pull request has changed since the hub looked, as when its CI has just passed.
const MAX_MERGE_REFUSALS: u32 = 3;

/// Feedback for which no round has started yet. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Waiting {
    key: String,
    began_at: Timestamp,
    changed_at: Timestamp,
}

impl Waiting {
    fn with(earlier: Option<Self>, key: String, now: Timestamp) -> Self {
        match earlier {
            Some(earlier) if earlier.key == key => earlier,
            earlier => {
                Self { key, began_at: earlier.map_or(now, |earlier| earlier.began_at), changed_at: now }
            }
        }
    }

    fn is_over(&self, more_may_come: bool, quiet: Duration, now: Timestamp) -> bool {
        (!more_may_come && now >= self.changed_at + quiet) || now >= self.began_at + quiet * MAX_DELAY
    }
}

/// On whose behalf rounds start.
enum Keeper {
    Nobody,
    /// Its cause is gone, so it is not merged either.
    Stopped,
    Submitter,
    Automation(Box<Automation>),
}

impl Look<'_> {
    /// Feedback that comes within this time of other feedback joins its round.
    fn quiet(&self) -> Duration {
        self.automations.settings.poll_every * 2
    }

    async fn keeper(&self) -> Result<Keeper> {
        let groups = self.lineage.jobs().filter_map(|job| job.spec.group.as_ref().map(ToString::to_string));
        let ids = Vec::from_iter(self.lineage.jobs().map(|job| job.id.to_string()).chain(groups));
        let Some((automation, run)) = self.automations.run_with(&ids).await? else {
            return Ok(if self.destination.rules.follow_up { Keeper::Submitter } else { Keeper::Nobody });
        };
        if !run.is_open && matches!(run.state, RunState::Failed | RunState::Closed | RunState::Unchanged) {
            self.automations.reopen(&run, &self.lineage.newest.job.id).await?;
        }
        Ok(if run.record.is_stopped { Keeper::Stopped } else { Keeper::Automation(automation.into()) })
    }

    /// Returns whether something is under way, so that the next look should come soon.
    pub(super) async fn look_after(&mut self) -> Result<bool> {
        let (newest, now) = (&self.lineage.newest, crate::clock::now());
        if newest.is_active() || newest.job.is_publishing() {
            return Ok(true);
        }
        self.reply().await?;
        let keeper = self.keeper().await?;
        let has_agent = self.lineage.jobs().any(|job| job.spec.tasks().next().is_some());
        let follows_up = has_agent && matches!(keeper, Keeper::Submitter | Keeper::Automation(_));
        let wants_merge = !matches!(keeper, Keeper::Stopped) && self.wants_merge();
        if self.lineage.newest.job.awaits_approval() || !(follows_up || wants_merge) {
            return Ok(false);
        }
        let sighting =
            Sighting::after(self.memory.sighting, self.pull.updated_at, now).filter(|_| follows_up);
        let feedback =
            Feedback::unseen(&self.destination, &self.pull, &self.lineage, sighting.is_some()).await?;
        let has_conflict = follows_up && self.has_new_conflict().await?;
        let asks = Vec::from_iter(
            feedback
                .points
                .iter()
                .filter(|point| follows_up && point.asks_for_work)
                .map(|point| &point.digest),
        );
        if asks.is_empty() && !has_conflict {
            (self.memory.sighting, self.memory.waiting) = (sighting.or(self.memory.sighting), None);
            if wants_merge && !feedback.has_ci_failed {
                self.ask_for_merge(now).await?;
            }
            return Ok(wants_merge && feedback.is_ci_running);
        }
        let key = sha256_hex(format!("{} {asks:?} {has_conflict}", self.lineage.newest.job.id).as_bytes());
        self.memory.sighting = None;
        if self.memory.passed_over.as_ref() == Some(&key) {
            return Ok(false);
        }
        let by = feedback
            .points
            .iter()
            .rev()
            .filter(|point| point.asks_for_work)
            .find_map(|point| point.by.clone());
        let waiting = Waiting::with(self.memory.waiting.take(), key.clone(), now);
        let is_over =
            waiting.is_over(by.is_none() && !has_conflict && feedback.is_ci_running, self.quiet(), now);
        self.memory.waiting = Some(waiting);
        if !is_over {
            return Ok(true);
        }
        let kind = match (&by, has_conflict) {
            (Some(_), _) => CauseKind::Review,
            (None, true) => CauseKind::Conflict,
            (None, false) => CauseKind::Ci,
        };
        let automation =
            if let Keeper::Automation(automation) = &keeper { Some(&**automation) } else { None };
        let cause = Cause {
            kind,
            name: automation.map(|one| one.name.clone()),
            by,
            url: Some(self.pull.url.clone()),
        };
        let by_hand = format!("`muster continue {} --from-pr --update` starts one by hand.", self.pull.url);
        if let Some(cap) = self.cap_reached(kind, automation) {
            self.note(
                &cap,
                &format!("Muster has made {cap}, which is its cap, and starts no more. {by_hand}"),
            )
            .await?;
            self.memory.passed_over = Some(key);
            return Ok(false);
        }
        match Box::pin(self.start_round(automation, cause, feedback, has_conflict)).await {
            Ok(None | Some(NoRoom::AtOnce(_) | NoRoom::Reserved)) => return Ok(true),
            Ok(Some(no_room)) => {
                let why = format!("the {} {no_room}", automation.map_or("", Automation::noun));
                self.note(&why, &format!("Muster has not started on this feedback: {why}.")).await?;
            }
            Err(fault) if fault.is_transient() => return Err(fault),
            Err(refusal) => {
                let note = format!("no follow-up could start: {refusal}");
                self.automations
                    .publisher
                    .amend(&self.row.job, |publication| publication.notes = vec![note])
                    .await?;
                self.note(
                    &key,
                    &format!(
                        "Muster could not start a follow-up; `muster show {}` tells why. {by_hand}",
                        self.row.job
                    ),
                )
                .await?;
                self.memory.passed_over = Some(key);
            }
        }
        Ok(false)
    }

    fn cap_reached(&self, kind: CauseKind, automation: Option<&Automation>) -> Option<String> {
        let (most, most_for_ci) = automation
            .map_or((DEFAULT_ROUNDS, DEFAULT_CI_ROUNDS), |one| (one.plan.rounds, one.plan.ci_rounds));
        let made = |kinds: &[CauseKind]| {
            self.lineage
                .jobs()
                .filter(|job| job.cause.as_ref().is_some_and(|cause| kinds.contains(&cause.kind)))
                .count()
        };
        if made(&[CauseKind::Review, CauseKind::Ci, CauseKind::Conflict]) >= most as usize {
            return Some(format!("{} here", count(most as usize, "follow-up")));
        }
        (kind == CauseKind::Ci && made(&[kind]) >= most_for_ci as usize)
            .then(|| format!("{} for CI", count(most_for_ci as usize, "follow-up")))
    }

    /// The forge's word is only a hint, so the hub tries the merge itself.
    async fn has_new_conflict(&mut self) -> Result<bool> {
        let (destination, pull) = (&self.destination, &self.pull);
        let Some(head) = pull.head.clone().filter(|_| pull.may_conflict) else { return Ok(false) };
        let tip = destination.connection.forge.tip(&destination.route.target, &pull.target).await?;
        let has_conflict = match &self.memory.merge {
            Some((known_head, known_tip, has_conflict)) if (known_head, known_tip) == (&head, &tip) => {
                *has_conflict
            }
            _ => self.automations.publisher.conflicts(&self.lineage.newest, destination, pull).await?,
        };
        self.memory.merge = Some((head, tip, has_conflict));
        Ok(has_conflict)
    }

    async fn start_round(
        &mut self,
        automation: Option<&Automation>,
        cause: Cause,
        feedback: Feedback,
        update: bool,
    ) -> Result<Option<NoRoom>> {
        let (automations, earlier) = (self.automations, &self.lineage.newest);
        let owner = match automation {
            Some(one) if let Err(no_room) = automations.room(one).await? => return Ok(Some(no_room)),
            Some(one) => automations.owner_of(one).await?,
            None => {
                automations
                    .act_as(
                        &earlier.job.submitter,
                        if earlier.submitter_is_admin { Role::Admin } else { Role::Submitter },
                    )
                    .await?
            }
        };
        // One job has one round after it, so a hub that is killed here makes no second.
        let id = JobId::for_request(&owner.name, &format!("round after {}", earlier.job.id));
        self.memory.round = Some(Round::new(id.clone(), &feedback));
        self.save().await?;
        let request =
            ContinueRequest { id: earlier.job.id.to_string(), from_pr: true, update, ..Default::default() };
        let spec = Box::pin(automations.submitter.continuation(&owner, request, Some(feedback))).await?;
        let prepared =
            Box::pin(automations.submitter.prepare_job(&owner, id, spec, true)).await?.caused_by(cause);
        match automation {
            Some(one) => {
                if let Err(no_room) = automations.admit(one, &owner, vec![prepared]).await? {
                    return Ok(Some(no_room));
                }
            }
            None => drop(automations.store_as(&owner, None, prepared).await?),
        }
        self.memory.waiting = None;
        self.memory.merge.iter_mut().for_each(|(_, _, has_conflict)| *has_conflict = false);
        Ok(None)
    }

    /// Only the hub's own commit is merged, and not what people have pushed on top of it.
    fn wants_merge(&self) -> bool {
        let published = self.lineage.jobs().find(|job| job.id == self.row.job).and_then(|job| job.tip());
        self.lineage.last_request().is_some_and(|request| request.pull_request.auto_merge)
            && published.is_some_and(|tip| {
                self.pull.head.as_ref() == Some(tip) && self.memory.merge_asked_for.as_ref() != Some(tip)
            })
    }

    async fn ask_for_merge(&mut self, now: Timestamp) -> Result<()> {
        let Some(head) = self.pull.head.clone() else { return Ok(()) };
        let since =
            self.memory.head.take().filter(|(known, _)| *known == head).map_or(now, |(_, since)| since);
        self.memory.head = Some((head.clone(), since));
        // Until its CI has begun, a forge may take a commit for one that has passed.
        if now < since + self.quiet() {
            return Ok(());
        }
        let (automations, destination, job) = (self.automations, &self.destination, &self.lineage.newest.job);
        let asked = async {
            let submitter = automations.act_as(&job.submitter, Role::Admin).await?;
            automations.repositories.usable_repository(&submitter, destination.repository.as_str()).await?;
            automations.db.check_leading()?;
            destination.connection.forge.merge_when_ready(&destination.route, &self.pull, &head).await
        };
        match asked.await {
            Err(not_yet) if not_yet.is_transient() => return Ok(()),
            Err(_) if self.memory.merge_refusals + 1 < MAX_MERGE_REFUSALS => {
                self.memory.merge_refusals += 1;
                return Ok(());
            }
            Err(refusal) => {
                automations
                    .publisher
                    .amend(&self.row.job, |publication| {
                        publication.notes.push(format!("auto-merge is not on: {refusal}"))
                    })
                    .await?;
            }
            Ok(()) => {}
        }
        (self.memory.merge_asked_for, self.memory.merge_refusals) = (Some(head), 0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_waits_for_a_pause_in_the_feedback_but_not_for_ever() {
        let (quiet, at) = (Duration::from_secs(30), |second| Timestamp::from_second(second).unwrap());
        let first = Waiting::with(None, "a".to_owned(), at(0));
        assert!(!first.is_over(false, quiet, at(29)) && first.is_over(false, quiet, at(30)));
        let second = Waiting::with(Some(first), "a b".to_owned(), at(20));
        let same = Waiting::with(Some(second), "a b".to_owned(), at(40));
        assert!(!same.is_over(false, quiet, at(49)) && same.is_over(false, quiet, at(50)));
        assert!(!same.is_over(true, quiet, at(599)) && same.is_over(true, quiet, at(600)));
    }
}
