//! A round of checks, with the setup that it needs.

use super::action::{Failure, RunPlan, RunResult};
use super::{Break, Replay};
use muster_common::base::ids::CommitId;
use muster_common::job::report::Ending;
use muster_common::job::step::{Step, StepKind};

impl RunResult {
    fn has_failed_by_itself(&self) -> bool {
        self.has_started && self.exit.ending == Ending::Exited && self.exit.code != 0
    }
}

type Failed<'a> = (&'a Step, &'a RunResult);

/// How the setup for a round of checks went.
enum Setup<'a> {
    Done,
    /// It failed on the result, perhaps for want of its rights. The checks decide.
    OnlyOnTheBase(Failed<'a>),
    /// This counts as a failed check.
    BrokenByTheWork(Failed<'a>),
}

impl<'a> Replay<'a> {
    /// One round, in a tree that has nothing of the work but its commit. Returns the checks that failed.
    pub(super) fn check(&mut self) -> Result<Vec<Failed<'a>>, Break> {
        let (first_run, mut failures) = (self.next_run, Vec::new());
        let commit = self.collect()?;
        let is_of_the_source =
            first_run == 0 && self.record.spec.after.is_none() && self.record.resumption.is_none();
        let failed_setup = match self.set_up_for_checks(commit)? {
            Setup::Done => None,
            Setup::OnlyOnTheBase(failed) => Some(failed),
            Setup::BrokenByTheWork(failed) => return Ok(vec![failed]),
        };
        let checks = self.steps(&[StepKind::Check]);
        for (number, (index, step)) in checks.iter().enumerate() {
            let is_first_in_tree = self.next_run == first_run;
            let ran = self.run(RunPlan {
                is_first_in_tree,
                starts_services: is_first_in_tree,
                // The tree is reset before each check, since the one before may have been a formatter.
                move_to: Some(commit.clone()),
                saves_caches: is_of_the_source && failures.is_empty() && number + 1 == checks.len(),
                ..self.plan(*index, Some(commit.clone()))
            })?;
            if ran.has_failed_by_itself() {
                failures.push((*step, ran));
            } else if !ran.exit.is_success() {
                return Err(Failure::plain(ran.exit.clone()).into());
            }
        }
        failures.extend(failed_setup.filter(|_| !failures.is_empty()));
        Ok(failures)
    }

    /// Setup runs on the result with only the rights of a check, so that it installs what the result declares. Where it
    /// needs more than those, it runs on the base first, and its failure on the result proves nothing about the work.
    fn set_up_for_checks(&mut self, commit: &CommitId) -> Result<Setup<'a>, Break> {
        let is_base = self.record.spec.source.as_ref().is_none_or(|source| source.base() == commit);
        if is_base && self.skips_setup()? {
            return Ok(Setup::Done);
        } else if is_base || !self.record.sets_up_results {
            return self.set_up_the_base(commit).map(|()| Setup::Done);
        }
        if !self.record.setup_needs_the_base() {
            match self.set_up_the_result(commit, true)? {
                None => return Ok(Setup::Done),
                Some(failed @ (_, ran)) if !ran.wanted_more_than_downloads => {
                    return Ok(Setup::BrokenByTheWork(failed));
                }
                Some(_) => {}
            }
        }
        self.set_up_the_base(commit)?;
        let Some(failed) = self.set_up_the_result(commit, false)? else { return Ok(Setup::Done) };
        // It may have removed what was installed before it failed.
        self.set_up_the_base(commit).map(|()| Setup::OnlyOnTheBase(failed))
    }

    /// In a new tree.
    fn set_up_the_base(&mut self, commit: &CommitId) -> Result<(), Break> {
        for (number, (index, _)) in self.steps(&[StepKind::Setup]).into_iter().enumerate() {
            let plan = self.plan(index, Some(commit.clone()));
            let ran =
                self.run(RunPlan { is_first_in_tree: number == 0, starts_services: number == 0, ..plan })?;
            if !ran.exit.is_success() {
                return Err(Failure::of_run(ran, "the setup for its checks failed: ").into());
            }
        }
        Ok(())
    }

    /// Returns the step that failed. No step runs on the host with the work in its tree.
    fn set_up_the_result(
        &mut self,
        commit: &CommitId,
        is_new_tree: bool,
    ) -> Result<Option<Failed<'a>>, Break> {
        let mut steps = self.steps(&[StepKind::Setup]);
        steps.retain(|(_, step)| !step.on_host || !self.record.posture.is_confined());
        for (number, (index, step)) in steps.into_iter().enumerate() {
            let mut plan = self.plan(index, Some(commit.clone()));
            plan.mark.is_on_result = true;
            if number == 0 {
                (plan.is_first_in_tree, plan.starts_services, plan.move_to) =
                    (is_new_tree, true, Some(commit.clone()));
            }
            let ran = self.run(plan)?;
            if ran.has_failed_by_itself() {
                return Ok(Some((step, ran)));
            } else if !ran.exit.is_success() {
                return Err(Failure::plain(ran.exit.clone()).into());
            }
        }
        Ok(None)
    }
}
