//! What acts with nobody at a terminal: schedules, triggers, campaigns, follow-ups on pull requests, and webhooks.

mod campaigns;
pub(crate) mod pull_requests;
pub(crate) mod runs;
pub(crate) mod schedules;
mod triggers;
pub(crate) mod webhooks;

pub(crate) use runs::{Automations, Change};
pub(crate) use schedules::Schedules;
pub(crate) use webhooks::Webhooks;

use crate::storage::Db;
use crate::storage::db::engine::Statement;
use futures_util::future::BoxFuture;
use muster_common::base::ids::{Name, RepositoryId};
use muster_common::{Error, Result};

/// For good: whoever is given the name later does not bring them back.
pub(crate) fn stop_all_of(owner: &Name) -> Vec<Statement> {
    vec![schedules::stop_all_of(owner), runs::stop_all_of(owner)]
}

/// Refuses if a schedule or a trigger runs on the repository.
pub(crate) fn check_unused(db: Db, id: RepositoryId) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let schedule = schedules::schedule_on(&db, &id).await?.map(|name| ("schedule", name));
        match schedule.or(runs::trigger_on(&db, &id).await?.map(|name| ("trigger", name))) {
            Some((kind, name)) => Err(Error::refused(format!("a {kind} runs on repository {id}"))
                .hint(format!("first run `muster {kind} rm {name}`"))),
            None => Ok(()),
        }
    })
}
