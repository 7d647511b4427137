//! Adding, listing and changing triggers.

use super::On;
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor};
use crate::automation::runs::{Automation, Automations, Change, Kind};
use muster_common::base::ids::Name;
use muster_common::config::job_file::Options;
use muster_common::job::cause::{Cause, CauseKind};
use muster_common::{Error, Result, refuse_unless};
use muster_proto::v1 as proto;

const DEFAULT_CAPS: proto::Caps =
    proto::Caps { at_once: Some(3), rounds: None, ci_rounds: None, budget: Some(50_000_000) };

impl Automations {
    /// `request.file` is not read: `options` are what it says.
    pub(crate) async fn add_trigger(
        &self,
        caller: &Actor,
        request: proto::AddTriggerRequest,
        options: Result<Options>,
    ) -> Result<proto::Trigger> {
        let on = request.on.parse::<On>().map_err(|fault| fault.in_field("on"));
        let target = AuditTarget::valid::<Name>(&request.name).with("on", on.as_ref().ok());
        let work = async {
            let (on, options) = (on?, options?);
            let repository = self
                .repository_named(caller, &request.repository)
                .await
                .map_err(|fault| fault.in_field("repo"))?;
            let kind = Kind::Trigger { repository: repository.id.clone(), on: on.clone() };
            let mut new = self
                .draft(
                    caller,
                    (&request.name, repository.team.clone().or(caller.home_team().cloned()), kind),
                    options,
                    (request.caps.unwrap_or_default(), DEFAULT_CAPS),
                )
                .await?;
            let destination = self.repositories.destination(&repository).await?;
            let (forge, project) = (&destination.connection.forge, &destination.route.target);
            match &on {
                On::Red(branch) => {
                    let (_, tip) = destination.fetch_target(&self.repositories, Some(branch)).await?;
                    let statuses = forge
                        .statuses(&destination.route, crate::repos::forge::CiOf::Branch(branch), &tip)
                        .await?;
                    new.progress.is_red = !statuses.failed.is_empty();
                }
                On::Label(_) | On::Mention => {
                    refuse_unless!(
                        forge.account().await?.may_comment,
                        "the hub's token may not comment on issues; an admin can give one that may: muster forge add {}",
                        destination.connection.url()
                    );
                    forge.changed_issues(project, new.created_at).await?;
                }
            }
            let is_same = |other: &Automation| {
                matches!(&other.plan.kind, Kind::Trigger { repository: id, on: theirs } if *id == repository.id && theirs.to_string().to_lowercase() == on.to_string().to_lowercase())
                    && other.state != muster_common::json::AutomationState::Stopped
            };
            if let Some(other) = self.all().await?.into_iter().find(is_same) {
                return Err(Error::refused(format!(
                    "the trigger {} runs on that already, and each cause would be paid for twice",
                    other.name
                ))
                .in_field("on"));
            }
            let sample = new.new_run("", repository.id.clone(), Cause::of(CauseKind::Label, &new.name));
            self.create(caller, &new, &sample, &[]).await?;
            self.describe_trigger(new).await
        };
        caller
            .audited_creation(
                Action::AddTrigger,
                target,
                |added: &proto::Trigger| Some(added.name.clone()),
                Box::pin(work),
            )
            .await
    }

    pub(crate) async fn triggers(&self, caller: &Actor) -> Result<Vec<proto::Trigger>> {
        let mut described = Vec::new();
        for one in self.readable(caller, true).await? {
            described.push(self.describe_trigger(one).await?);
        }
        Ok(described)
    }

    pub(crate) async fn change_trigger(
        &self,
        caller: &Actor,
        name: &str,
        change: Change,
    ) -> Result<proto::Trigger> {
        let action = match change {
            Change::Pause => Action::PauseTrigger,
            Change::Resume(_) => Action::ResumeTrigger,
            Change::Cancel | Change::Remove => Action::RemoveTrigger,
        };
        self.describe_trigger(self.change(caller, action, name, true, change).await?).await
    }

    async fn describe_trigger(&self, one: Automation) -> Result<proto::Trigger> {
        let Kind::Trigger { repository, on } = &one.plan.kind else { return Ok(Default::default()) };
        let runs = self.describe_runs(self.runs_of(&one, "ORDER BY position DESC LIMIT 10").await?).await?;
        Ok(proto::Trigger {
            caps: one.caps(),
            team: one.plan.team.clone().map(String::from),
            spent: self.spent(&one).await?.0,
            on: on.to_string(),
            repository: repository.to_string(),
            repository_name: self.repository_name(repository).await?,
            name: one.name.into(),
            owner: one.owner.into(),
            state: one.state.to_string(),
            reason: one.reason,
            last_error: one.progress.last_error,
            runs,
        })
    }
}
