//! One job file over many repositories: a few first, and then the rest at a set pace.

use super::runs::{Automation, Automations, Change, Kind, NoRoom, Run};
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor};
use crate::storage::db::engine::sql;
use jiff::{SignedDuration, Timestamp};
use muster_common::base::ids::Name;
use muster_common::base::text::{count, quoted};
use muster_common::config::job_file::Options;
use muster_common::git::url;
use muster_common::job::cause::{Cause, CauseKind};
use muster_common::json::{AutomationState, RunState};
use muster_common::{Result, require};
use muster_proto::v1 as proto;

const MAX_REPOSITORIES: usize = 2000;
const DEFAULT_FIRST: u32 = 3;
/// GitHub lets a token make 500 things in an hour, and a pull request comes with a few.
const DEFAULT_PACE: u32 = 100;
const DEFAULT_MAX_FAILURES: u32 = 25;
const DEFAULT_CAPS: proto::Caps =
    proto::Caps { at_once: Some(5), rounds: None, ci_rounds: None, budget: Some(100_000_000) };

/// Why it must pause. `failures` has whether each run since it was last resumed has failed.
fn too_many(failures: &[bool], first: u32, max_failures: u32) -> Option<String> {
    let failed = failures.iter().filter(|has_failed| **has_failed).count();
    // Until as many have ended as are tried first, each counts as one of that many.
    let is_over = failed * 100 > failures.len().max(first as usize) * max_failures as usize;
    is_over.then(|| {
        format!("{failed} of {} failed, which is more than {max_failures}%", count(failures.len(), "job"))
    })
}

/// Why the run at that place must wait, whatever the caps say.
fn held_back(runs: &[Run], place: usize, first: u32, pace: u32, now: Timestamp) -> Option<String> {
    let is_being_tried = |run: &Run| run.decided.is_none() && !run.state.is_settled();
    let lately = runs.iter().filter(|run| run.record.started_at > Some(now - SignedDuration::from_hours(1)));
    if place >= first as usize && runs.iter().take(first as usize).any(is_being_tried) {
        return Some(format!("the campaign tries its first {first} before the rest"));
    }
    (lately.count() >= pace as usize).then(|| format!("the campaign starts at most {pace} in an hour"))
}

impl Automations {
    /// `request.file` is not read: `options` are what it says.
    pub(crate) async fn start_campaign(
        &self,
        caller: &Actor,
        request: proto::StartCampaignRequest,
        options: Result<Options>,
    ) -> Result<proto::Campaign> {
        let target =
            AuditTarget::valid::<Name>(&request.name).with("repositories", Some(request.repositories.len()));
        let work = async {
            let (first, pace) =
                (request.first.unwrap_or(DEFAULT_FIRST), request.pace.unwrap_or(DEFAULT_PACE));
            let max_failures = request.max_failures.unwrap_or(DEFAULT_MAX_FAILURES);
            require!(first > 0 && pace > 0, [first, pace], "{first} and {pace} must be at least 1");
            require!(max_failures <= 100, [max_failures], "{max_failures} is a percentage, from 0 to 100");
            require!(
                (1..=MAX_REPOSITORIES).contains(&request.repositories.len()),
                "a campaign has 1 to {MAX_REPOSITORIES} repositories"
            );
            let kind = Kind::Campaign { first, pace, max_failures };
            let (options, mut ids, mut teams) = (options?, Vec::new(), std::collections::BTreeSet::new());
            for given in &request.repositories {
                let repository = self.repository_named(caller, given).await.map_err(|fault| {
                    fault.about(quoted(&url::without_login(given))).in_field("repositories")
                })?;
                teams.insert(repository.team.or(caller.home_team().cloned()));
                ids.push(repository.id);
            }
            // One that spans teams is its owner's alone, since it names all of its repositories.
            let team =
                teams.pop_first().flatten().filter(|team| teams.is_empty() && caller.submits_for(team));
            let caps = (request.caps.unwrap_or_default(), DEFAULT_CAPS);
            let new = self.draft(caller, (&request.name, team, kind), options, caps).await?;
            let (mut runs, mut named) = (Vec::new(), std::collections::HashSet::new());
            for id in ids {
                if named.insert(id.clone()) {
                    let run = new.new_run(id.as_str(), id.clone(), Cause::of(CauseKind::Campaign, &new.name));
                    runs.push(Run { position: runs.len() as i64, ..run });
                }
            }
            self.create(caller, &new, &runs[0], &runs).await?;
            self.describe_campaign(new, true).await
        };
        caller
            .audited_creation(
                Action::StartCampaign,
                target,
                |started: &proto::Campaign| Some(started.name.clone()),
                Box::pin(work),
            )
            .await
    }

    pub(crate) async fn campaigns(&self, caller: &Actor) -> Result<Vec<proto::Campaign>> {
        let mut described = Vec::new();
        for one in self.readable(caller, false).await? {
            described.push(self.describe_campaign(one, false).await?);
        }
        Ok(described)
    }

    pub(crate) async fn campaign(&self, caller: &Actor, name: &str) -> Result<proto::Campaign> {
        self.describe_campaign(self.find(caller, Action::ReadAutomation, name, false).await?, true).await
    }

    pub(crate) async fn change_campaign(
        &self,
        caller: &Actor,
        name: &str,
        change: Change,
    ) -> Result<proto::Campaign> {
        let action = match change {
            Change::Pause => Action::PauseCampaign,
            Change::Resume(_) => Action::ResumeCampaign,
            Change::Cancel => Action::CancelCampaign,
            Change::Remove => Action::RemoveCampaign,
        };
        self.describe_campaign(self.change(caller, action, name, false, change).await?, false).await
    }

    async fn describe_campaign(&self, one: Automation, with_repositories: bool) -> Result<proto::Campaign> {
        let Kind::Campaign { first, pace, max_failures } = one.plan.kind else {
            return Ok(Default::default());
        };
        let counts = sql("SELECT state, COUNT(*) FROM automation_runs WHERE automation = $1 GROUP BY state")
            .text(&one.id);
        let repositories = match with_repositories {
            true => self.describe_runs(self.runs_of(&one, "ORDER BY position").await?).await?,
            false => Vec::new(),
        };
        let unstarted = sql(
            "SELECT COUNT(*) FROM automation_runs WHERE automation = $1 AND state = 'failed' AND job IS NULL",
        );
        Ok(proto::Campaign {
            unstarted: self.db.total(unstarted.text(&one.id), |row| row.number(0)).await?,
            caps: one.caps(),
            team: one.plan.team.clone().map(String::from),
            spent: self.spent(&one).await?.0,
            counts: self.db.all(counts, |row| Ok((row.get(0)?, row.number(1)?))).await?.into_iter().collect(),
            name: one.name.into(),
            owner: one.owner.into(),
            state: one.state.to_string(),
            reason: one.reason,
            started_at: one.created_at.as_millisecond(),
            first,
            pace,
            max_failures,
            repositories,
        })
    }

    /// Returns whether a job's event may give it more to do.
    pub(super) async fn run_campaign(&self, one: &mut Automation) -> Result<bool> {
        let Kind::Campaign { first, pace, max_failures } = one.plan.kind else { return Ok(false) };
        let mut runs = self.runs_of(one, "ORDER BY position").await?;
        for run in runs.iter_mut().filter(|run| run.is_open) {
            let mut read = run.clone();
            if one.state == AutomationState::Cancelled && !run.record.is_stopped {
                self.stop_run(one, run, "the campaign was cancelled").await?;
            }
            self.follow(run).await?;
            run.is_open = !run.state.is_settled();
            self.save_run(run, &mut read).await?;
        }
        while one.state == AutomationState::Active
            && let Some(place) = runs.iter().position(|run| run.state == RunState::Waiting)
        {
            let failures = self.failures_since(one, one.resumed_at, u32::MAX).await?;
            if let Some(why) = too_many(&failures, first, max_failures) {
                self.set_state(one, AutomationState::Paused, Some(why)).await?;
                break;
            }
            let (why_not, run) =
                (held_back(&runs, place, first, pace, crate::clock::now()), &mut runs[place]);
            let mut read = run.clone();
            if why_not.is_some() {
                run.record.reason = why_not;
            } else {
                match self.start_run(one, run, None).await {
                    Ok(Some(spent @ NoRoom::Spent(_))) => {
                        self.set_state(one, AutomationState::Paused, Some(format!("it {spent}"))).await?
                    }
                    Ok(_) => {}
                    Err(fault) => run.record.reason = Some(format!("{fault}; the hub keeps trying")),
                }
            }
            run.is_open = !run.state.is_settled();
            self.save_run(run, &mut read).await?;
            if run.state == RunState::Waiting {
                break;
            }
        }
        if one.state == AutomationState::Active && !runs.iter().any(|run| run.is_open) {
            self.set_state(one, AutomationState::Done, None).await?;
        }
        Ok(runs.iter().any(|run| run.is_open && run.job.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use super::too_many;

    #[test]
    fn one_failure_among_the_first_stops_it_and_later_ones_count_as_a_share() {
        let of = |failed: usize, passed: usize| [vec![true; failed], vec![false; passed]].concat();
        for (failed, passed, most, is_over) in [
            (0, 0, 25, false),
            (1, 0, 25, true),
            (1, 2, 25, true),
            (1, 3, 25, false),
            (1, 0, 50, false),
            (6, 14, 25, true),
            (9, 0, 100, false),
            (1, 99, 0, true),
        ] {
            assert_eq!(too_many(&of(failed, passed), 3, most).is_some(), is_over, "{failed} {passed} {most}");
        }
    }
}
