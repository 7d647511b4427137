//! An attempt's dealings with the shells in its tree.

use crate::attempt::runner::Runner;
use crate::supervisor::RunPosition;
use muster_common::describe;
use muster_common::job::step::StepKind;

impl Runner<'_> {
    /// For a run that has started. Shells come in only once what they change will be collected.
    pub(super) async fn admit_shells(&self, mark: &RunPosition) {
        let (spec, job) = (&self.folder.record.spec, &self.folder.record.attempt.job);
        let is_setup = spec.steps.get(mark.step).is_some_and(|step| step.kind == StepKind::Setup);
        let is_checking = mark.checked_commit.is_some();
        if is_checking && !spec.has(StepKind::Agent) && !spec.has(StepKind::Command) {
            self.folder
                .sessions
                .close(format!("job {job} only runs checks, and has no worktree of its own"))
                .await;
        } else if is_checking
            && self.folder.record.resumption.is_some()
            && self.folder.work_runs().next().is_none()
        {
            // An earlier attempt did all the work, and none of it is in this one's own tree.
        } else if is_checking || !is_setup || self.folder.record.starting_point().is_none() {
            match self.folder.prepared() {
                Ok(prepared) => {
                    let mut sibling = self.folder.sibling(&self.folder.sandbox, &prepared.platform);
                    // An admin may open the shell too.
                    sibling.env.retain(|name, value| {
                        !muster_common::base::sensitive::is_credential_variable(name, value)
                    });
                    sibling.network = self.services.own_network().await;
                    self.folder.sessions.open(sibling);
                }
                Err(error) => self.folder.sessions.close(describe(&error)).await,
            }
        }
    }

    /// Must come before the work is collected, and while no step runs.
    pub(super) async fn end_shells(&self) {
        let job = &self.folder.record.attempt.job;
        self.folder
            .sessions
            .close(format!("the steps of job {job} are over; `muster wait {job}` says how it ends"))
            .await;
        match self.folder.sessions.take_unnoted().await {
            Ok(shells) => shells.iter().for_each(|shell| {
                let (person, at) = (&shell.by, shell.opened_at);
                let kind = if shell.confined { "a confined" } else { "an unconfined" };
                self.folder.note(&match shell.port {
                    Some(port) => format!("{person} forwarded this job's port {port}, from {at:.0}"),
                    None => format!("{person} had {kind} shell in this job's tree, from {at:.0}"),
                });
            }),
            Err(error) => tracing::warn!("cannot list its shells: {error:#}"),
        }
    }
}
