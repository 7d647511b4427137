//! What people ask of triggers and campaigns alike.

use super::{Automation, Automations, DEFAULT_CI_ROUNDS, DEFAULT_ROUNDS, Kind, Plan, Progress, Run};
use crate::access::audit::AuditTarget;
use crate::access::teams::whole_name;
use crate::access::{Action, Actor, Resource, authorize, no_such_automation};
use crate::repos::rows::RepositoryRow;
use crate::storage::db::StoreError;
use jiff::Timestamp;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{self, JobId, Name, RepositoryId};
use muster_common::base::text::shorten;
use muster_common::config::job_file::{DEFAULT_PROMPT, Options};
use muster_common::git::url;
use muster_common::job::Job;
use muster_common::job::publish::PublishMode;
use muster_common::json::{AutomationState, RunState};
use muster_common::{Error, Result, refuse_unless, require};
use muster_proto::v1 as proto;
use std::collections::HashMap;

const MAX_BUDGET: u64 = 1_000_000_000_000_000;

#[derive(Clone, Copy)]
pub(crate) enum Change {
    Pause,
    /// With a new budget, in millionths of a dollar.
    Resume(Option<u64>),
    Cancel,
    Remove,
}

fn checked_budget(budget: u64) -> Result<Money> {
    require!((10_000..=MAX_BUDGET).contains(&budget), "a budget is between one cent and a billion dollars");
    Ok(Money(budget))
}

/// The hub has no checkout, and each run starts from the forge.
fn check_keys(options: &Options, noun: &str) -> Result<()> {
    let unfit = [
        ("dirty", options.dirty),
        ("include", !options.include.is_empty()),
        ("attach", !options.attach.is_empty()),
        ("after", options.after.is_some()),
        ("no_repo", options.no_repo),
        ("issue", options.issue.is_some()),
        ("allow_unpushed", options.allow_unpushed),
        ("ref", options.r#ref.is_some()),
    ];
    let Some((key, _)) = unfit.into_iter().find(|(_, is_given)| *is_given) else { return Ok(()) };
    let fault = Error::invalid(format!(
        "each job of a {noun} starts from its forge's branch, which `base` names; take this out"
    ));
    let place = options.written_at.get(key).cloned().flatten();
    Err(place.iter().fold(fault.about(key).in_field(key), Error::about))
}

impl Automations {
    /// `defaults` are for what `caps` leaves unset.
    pub(in crate::automation) async fn draft(
        &self,
        caller: &Actor,
        (name, team, kind): (&str, Option<Name>, Kind),
        mut options: Options,
        (caps, defaults): (proto::Caps, proto::Caps),
    ) -> Result<Automation> {
        let is_trigger = matches!(kind, Kind::Trigger { .. });
        check_keys(&options, if is_trigger { "trigger" } else { "campaign" })?;
        options.publish.get_or_insert(PublishMode::Pr);
        if is_trigger && !options.agent.is_empty() && options.steps.is_empty() {
            options.prompt.get_or_insert_with(|| DEFAULT_PROMPT.to_owned());
        }
        let mut specs = options.specs()?;
        let sealed_env =
            specs.iter().map(|spec| self.secrets.seal_variables(spec)).collect::<Result<_, _>>()?;
        specs.iter_mut().flat_map(|spec| spec.env.values_mut()).for_each(String::clear);
        let (at_once, rounds) =
            (caps.at_once.unwrap_or(defaults.at_once()), caps.rounds.unwrap_or(DEFAULT_ROUNDS));
        require!((1..=1000).contains(&at_once), [at_once], "{at_once} must be between 1 and 1000");
        require!(
            rounds <= 100 && caps.ci_rounds() <= 100,
            [rounds, ci_rounds],
            "{rounds} and {ci_rounds} must be at most 100"
        );
        let plan = Plan {
            kind,
            specs,
            sealed_env,
            companions: Box::pin(self.submitter.companions(caller, &options.with)).await?,
            omit: options.omit,
            queue: options.queue,
            role: caller.role,
            at_once,
            rounds,
            ci_rounds: caps.ci_rounds.unwrap_or(DEFAULT_CI_ROUNDS),
            team,
        };
        let now = Timestamp::from_millisecond(crate::clock::now().as_millisecond()).unwrap_or_default();
        Ok(Automation {
            id: ids::random_id(),
            name: self.people.new_name(plan.team.as_ref(), name).await?,
            owner: caller.name.clone(),
            state: AutomationState::Active,
            reason: None,
            budget: checked_budget(caps.budget.unwrap_or(defaults.budget()))?,
            created_at: now,
            resumed_at: now,
            plan,
            progress: Progress::default(),
        })
    }

    /// `sample` is a run like its first, which must be one that could start.
    pub(in crate::automation) async fn create(
        &self,
        caller: &Actor,
        new: &Automation,
        sample: &Run,
        runs: &[Run],
    ) -> Result<()> {
        for spec in self.specs_for(new, sample, caller).await? {
            let id = JobId::for_request(&caller.name, &ids::random_id());
            self.submitter
                .check_job(self.submitter.prepare_job(caller, id, spec, new.plan.queue).await?)
                .await?;
        }
        self.insert(new, runs).await.map_err(|taken| match taken {
            StoreError::Conflict(_) => Error::from(taken).in_field("name"),
            failure => failure.into(),
        })
    }

    /// By its id or its URL. An admin adds it by naming it.
    pub(in crate::automation) async fn repository_named(
        &self,
        caller: &Actor,
        given: &str,
    ) -> Result<RepositoryRow> {
        let id = match given.parse::<RepositoryId>() {
            Ok(id) => id.into(),
            Err(_) => {
                let identity = proto::open_request::Identity::RemoteUrl(format!(
                    "https://{}",
                    url::check_fetchable(given)?
                ));
                self.repositories.open(caller, Some(identity)).await?.repository
            }
        };
        let mut row = self.repositories.usable_repository(caller, &id).await?;
        if row.defaults.is_none() && caller.is_admin() {
            // Checked first, so that a mistyped address is not left added.
            row.defaults = Some(Default::default());
            self.repositories.check_has_forge(&row).await?;
            self.repositories
                .set_repository(caller, proto::SetRepositoryRequest { id, ..Default::default() })
                .await?;
        }
        self.repositories.check_has_forge(&row).await.map(|()| row)
    }

    async fn whole_name(&self, caller: &Actor, typed: &str) -> Result<Name> {
        let all = self.all().await?;
        let visible = all.iter().filter(|one| caller.may(Action::ReadAutomation, *one));
        whole_name(typed, visible.map(|one| (&one.name, one.plan.team.as_ref())))
    }

    pub(in crate::automation) async fn find(
        &self,
        caller: &Actor,
        action: Action,
        name: &str,
        is_trigger: bool,
    ) -> Result<Automation> {
        authorize(caller, action, Resource::Hub)?;
        let one = self
            .named(&self.whole_name(caller, name).await?)
            .await?
            .ok_or_else(|| no_such_automation(name))?;
        authorize(caller, action, &one)?;
        refuse_unless!(one.is_trigger() == is_trigger, "{name} is a {0}; use `muster {0}`", one.noun());
        Ok(one)
    }

    pub(in crate::automation) async fn readable(
        &self,
        caller: &Actor,
        is_trigger: bool,
    ) -> Result<Vec<Automation>> {
        authorize(caller, Action::ReadAutomation, Resource::Hub)?;
        let mut all = self.all().await?;
        all.retain(|one| one.is_trigger() == is_trigger && caller.may(Action::ReadAutomation, one));
        Ok(all)
    }

    pub(in crate::automation) async fn change(
        &self,
        caller: &Actor,
        action: Action,
        name: &str,
        is_trigger: bool,
        change: Change,
    ) -> Result<Automation> {
        use AutomationState::*;
        let budget = if let Change::Resume(budget) = change { budget } else { None };
        let whole = self.whole_name(caller, name).await;
        let target = whole.as_ref().map(AuditTarget::named).unwrap_or_default();
        let work = async {
            let _starting = self.starting.lock(&whole?).await;
            let mut one = self.find(caller, action, name, is_trigger).await?;
            let is_live = matches!(one.state, Active | Paused);
            refuse_unless!(is_live || matches!(change, Change::Remove), "{name} is {}", one.state);
            match change {
                Change::Pause => {
                    self.set_state(&mut one, Paused, Some(format!("{} paused it", caller.name))).await?
                }
                Change::Resume(_) => {
                    (one.budget, one.resumed_at) =
                        (budget.map_or(Ok(one.budget), checked_budget)?, crate::clock::now());
                    let spent = self.spent(&one).await?;
                    refuse_unless!(
                        is_trigger || spent < one.budget,
                        "{name} has spent {spent}; give it a larger budget than that"
                    );
                    self.set_state(&mut one, Active, None).await?;
                }
                Change::Cancel => {
                    self.set_state(&mut one, Cancelled, Some(format!("{} cancelled it", caller.name)))
                        .await?;
                    for job in self.jobs_under_way(&one).await? {
                        self.cancel(&job.id, &caller.name).await?;
                    }
                }
                Change::Remove => {
                    refuse_unless!(
                        is_trigger || !is_live,
                        "{name} is {}; `muster campaign cancel {name}` ends it",
                        one.state
                    );
                    self.delete(&one).await?;
                }
            }
            self.changed.send_replace(());
            Ok(one)
        };
        caller.audited(action, target.with("budget", budget.map(Money)), Box::pin(work)).await
    }

    pub(in crate::automation) async fn repository_name(&self, id: &RepositoryId) -> Result<String> {
        Ok(self.repositories.repository(id).await?.map_or(id.to_string(), |row| row.name()))
    }

    pub(in crate::automation) async fn describe_runs(
        &self,
        runs: Vec<Run>,
    ) -> Result<Vec<proto::AutomationRun>> {
        let names = self.repositories.names(&Vec::from_iter(runs.iter().map(|run| &run.repository))).await?;
        let jobs = self.store.jobs_with(&Vec::from_iter(runs.iter().filter_map(Run::job_to_explain))).await?;
        let jobs: HashMap<_, _> = jobs.iter().map(|record| (&record.job.id, &record.job)).collect();
        let describe = |run: Run| {
            let job = run.job_to_explain().and_then(|id| jobs.get(id).copied());
            let name = names.get(&run.repository).cloned().unwrap_or_else(|| run.repository.to_string());
            run.describe(name, job)
        };
        Ok(runs.into_iter().map(describe).collect())
    }
}

impl Run {
    /// The job that has the reason why it needs a person.
    fn job_to_explain(&self) -> Option<&JobId> {
        self.job
            .as_ref()
            .filter(|_| matches!(self.state, RunState::Failed | RunState::Held | RunState::Asking))
    }

    fn describe(self, repository_name: String, job: Option<&Job>) -> proto::AutomationRun {
        let of_job = job.map(|job| match (job.question(), &job.publication) {
            (Some(question), _) => question.sentence(),
            (_, Some(publication)) if self.state == RunState::Held => publication.holds.join("; "),
            (_, Some(publication)) if job.exit_code == Some(0) => {
                publication.reason.clone().unwrap_or_default()
            }
            _ => format!("the job {}", job.ending()),
        });
        let record = self.record;
        proto::AutomationRun {
            repository_name,
            repository: self.repository.into(),
            state: self.state.to_string(),
            reason: of_job
                .map(|reason| shorten(&reason, 300))
                .or(record.reason.filter(|_| self.state != RunState::Merged)),
            job: self.job.map(String::from),
            url: record.url,
            cause_url: record.cause.url,
            started_at: record.started_at.map(Timestamp::as_millisecond),
            opened_at: record.opened_at.map(Timestamp::as_millisecond),
            settled_at: record.settled_at.map(Timestamp::as_millisecond),
        }
    }
}

impl Automation {
    pub(in crate::automation) fn caps(&self) -> Option<proto::Caps> {
        let Plan { at_once, rounds, ci_rounds, .. } = self.plan;
        Some(proto::Caps {
            at_once: Some(at_once),
            rounds: Some(rounds),
            ci_rounds: Some(ci_rounds),
            budget: Some(self.budget.0),
        })
    }
}
