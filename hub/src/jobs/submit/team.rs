//! Settles which team a job belongs to.

use super::Submitter;
use crate::access::people::Principal;
use crate::fleet::JobRecord;
use muster_common::base::ids::Name;
use muster_common::job::spec::JobSpec;
use muster_common::{Result, refuse_unless};
use std::collections::BTreeSet;

/// A job's team, if it has one.
pub(super) struct Belonging {
    pub team: Option<Name>,
    /// Whether the team owns the job's repository, so that its admins have chosen the defaults.
    pub owns_repository: bool,
    pub has_budget: bool,
}

impl Submitter {
    /// The team of a new job like this one.
    pub(crate) async fn team_of(&self, caller: &Principal, spec: &JobSpec) -> Result<Option<Name>> {
        Ok(self.belonging(caller, spec, None).await?.team)
    }

    /// It is the team of its repository, or else that of the job which it repeats or follows, or else its submitter's.
    pub(super) async fn belonging(
        &self,
        caller: &Principal,
        spec: &JobSpec,
        origin: Option<&JobRecord>,
    ) -> Result<Belonging> {
        let of_repository = match &spec.source {
            Some(source) => {
                self.repositories.usable_repository(caller, source.repository.as_str()).await?.team
            }
            None => None,
        };
        let owns_repository = of_repository.is_some();
        let team = match origin.and_then(|origin| origin.job.team.as_ref()) {
            _ if owns_repository => of_repository,
            // What came from one team never passes to another.
            Some(team) => caller.submits_for(team).then(|| team.clone()),
            None => caller.home_team().cloned(),
        };
        for companion in spec.source.iter().flat_map(|source| &source.companions) {
            let other = self.repositories.usable_repository(caller, companion.repository.as_str()).await?;
            refuse_unless!(
                other.team.is_none() || other.team == team,
                "the repository {} is a team's, and this job is not that team's; leave it out",
                other.name()
            );
        }
        let has_budget = match team.clone() {
            Some(team) => self.fleet.apply(move |fleet, _| fleet.daily_budget(Some(&team)).is_some()).await?,
            None => false,
        };
        Ok(Belonging { team, owns_repository, has_budget })
    }

    /// Who may see a job of that team.
    pub(super) async fn readers(
        &self,
        caller: &Principal,
        team: Option<&Name>,
    ) -> Result<Option<BTreeSet<Name>>> {
        let Some(team) = team else { return Ok(None) };
        let mut readers = self.secrets.people.readers_of(team).await?;
        readers.insert(caller.name.clone());
        Ok(Some(readers))
    }
}
