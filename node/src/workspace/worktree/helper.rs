//! The helper process's side of a worktree's tasks.

use super::{Task, Worktree, checkout, collect, leaks, live, recycle, warm};
use anyhow::Result;
use serde_json::to_value;

pub(crate) fn serve() -> Result<()> {
    muster_common::git::objects::ignore_machine_configuration()?;
    crate::base::file_worker::serve(|(worktree, task): (Worktree, Task)| {
        Ok(match task {
            Task::CheckOut { from, commit, spare } => {
                to_value(checkout::run(&worktree, &from, &commit, spare.as_ref())?)?
            }
            Task::Salvage { remains } => to_value(recycle::recycle_from(&worktree, &remains)?)?,
            Task::Restore { warm, from } => to_value(warm::restore(&worktree, &warm, from.as_ref())?)?,
            Task::Save { warm, saving } => to_value(warm::save(&worktree, &warm, &saving)?)?,
            Task::Collect(request) => to_value(match &worktree.borrows_from {
                Some(lender) => live::collect(&worktree, lender, &request)?,
                None => collect::run(&worktree, &request)?,
            })?,
            Task::PrepareReview => to_value(super::review::prepare(&worktree)?)?,
            Task::FindSecrets { work, secrets } => to_value(leaks::find(&worktree, &work, &secrets)?)?,
        })
    })
}
