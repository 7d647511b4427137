//! Turns an attempt whose steps are over into what the hub is told: how it ended, and its work.

use crate::attempt::collector::Collector;
use crate::workspace::worktree::{Collected, Worktree};
use anyhow::{Result, bail};
use jiff::Timestamp;
use muster_common::base::ids::CommitId;
use muster_common::base::wire;
use muster_common::describe;
use muster_common::job::checkpoint::ResumePoint;
use muster_common::job::report::{Ending, Exit, SideBranch, Work};
use muster_common::job::{Warning, WarningKind};

const MAX_NOTED_OMISSIONS: usize = 10;

pub(super) struct Outcome {
    pub exit: Exit,
    pub ended_at: Timestamp,
    pub work: Work,
    /// Whether the tree holds something that `work` does not.
    pub keep_tree: bool,
    /// Set if `work` is all that the job has done.
    pub resume_point: Option<ResumePoint>,
}

pub(super) struct StepsOutcome {
    pub exit: Exit,
    pub ended_at: Timestamp,
    /// When the last run in the job's own tree ended. `None` if that tree holds no work.
    pub worked_until: Option<Timestamp>,
    /// What the last round of checks judged, unless an agent has run since.
    pub checked_commit: Option<CommitId>,
}

impl Collector<'_> {
    pub(super) async fn conclude(
        &self,
        StepsOutcome { exit, ended_at, worked_until, checked_commit }: StepsOutcome,
    ) -> Outcome {
        let mut outcome =
            Outcome { exit, ended_at, work: Work::default(), keep_tree: false, resume_point: None };
        let mut is_whole = false;
        if let Some((worktree, at)) = self.folder.worktree().zip(worked_until) {
            match self.collect(&worktree, at, &mut outcome).await {
                Ok(()) => is_whole = true,
                Err(error) => outcome = self.undelivered(outcome, &describe(&error)),
            }
        } else if self.folder.record.resumption.is_some() && self.folder.spool.has_started(0) {
            match self.pass_on_checkpoint(&mut outcome) {
                Ok(()) => is_whole = true,
                Err(error) => {
                    outcome = self.undelivered(outcome, &format!("its checkpoint is gone ({error})"))
                }
            }
        }
        if is_whole {
            self.match_with_checks(checked_commit, &mut outcome);
        }
        outcome.work.secret_found = outcome.work.secret_found.or(self.folder.record.secret_found.clone());
        let conversation_of = self.save_conversation(is_whole && outcome.exit.ending.is_cut_short()).await;
        outcome.resume_point = is_whole
            .then(|| self.folder.resume_point(self.folder.position(), conversation_of).ok())
            .flatten();
        outcome.exit.reason = outcome.exit.reason.map(|reason| self.folder.masked(&reason));
        outcome
            .work
            .warnings
            .iter_mut()
            .for_each(|warning| warning.message = self.folder.masked(&warning.message));
        outcome
    }

    /// An attempt that has added nothing to its checkpoint has that for its result.
    fn pass_on_checkpoint(&self, outcome: &mut Outcome) -> std::io::Result<()> {
        if let Some((worktree, commit)) = self.folder.worktree().zip(self.folder.record.resumed_commit()) {
            std::fs::copy(worktree.inherited_pack(), worktree.result_pack())?;
            outcome.work.commit = Some(commit.clone());
        }
        Ok(())
    }

    /// A shell can change the tree while the checks run.
    fn match_with_checks(&self, checked: Option<CommitId>, Outcome { exit, work, .. }: &mut Outcome) {
        let result = work.commit.as_ref().or(self.folder.record.base());
        if let Some(checked) = checked.filter(|checked| Some(checked) != result) {
            exit.code = exit.code.max(1);
            exit.add_reason(&format!(
                "its tree changed after its checks had taken {checked}, so the result is unchecked"
            ));
        }
    }

    async fn collect(&self, worktree: &Worktree, at: Timestamp, outcome: &mut Outcome) -> Result<()> {
        let Collected { work, left_out } = match self.collect_with_room(worktree, at).await {
            Ok(collected) => collected,
            Err(error) => bail!("its work could not be collected ({why})", why = describe(&error)),
        };
        outcome.work = self.search_for_secrets(worktree, work).await?;
        for omission in left_out.iter().take(MAX_NOTED_OMISSIONS) {
            self.folder.note(&format!("left out of the result: {omission}"));
        }
        if let [first, others @ ..] = &left_out[..] {
            let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            outcome
                .exit
                .add_reason(&format!("left out of the result: {first}{more}; {}", self.folder.where_kept()));
            outcome.keep_tree = true;
            outcome.work.warnings.push(Warning::new(
                WarningKind::WorkLeftBehind,
                format!("left out of the result: {first}{more}"),
            ));
        }
        Ok(())
    }

    pub(super) async fn search_for_secrets(&self, worktree: &Worktree, mut work: Work) -> Result<Work> {
        if work.is_empty() {
            return Ok(work);
        }
        let found = match async { worktree.find_secrets(&work, self.folder.secrets()?).await }.await {
            Ok(found) => found,
            Err(error) => {
                bail!("its result could not be searched for secrets ({why})", why = describe(&error))
            }
        };
        if let Some(kept_here) = self
            .folder
            .record
            .grant
            .secrets
            .iter()
            .find(|granted| granted.on_node && found.contains(&granted.name))
        {
            bail!("its result holds the secret {}, which must not leave the node", kept_here.name);
        }
        if !found.is_empty() {
            work.secret_found = Some(format!("it holds the secret {}", wire::strings(found).join(" and ")));
            work.side_branches
                .iter_mut()
                .for_each(|side| side.name = SideBranch::safe_name(&self.folder.masked(&side.name)));
        }
        Ok(work)
    }

    /// A job whose work did not come back has not succeeded, whatever its own exit code.
    pub(super) fn undelivered(&self, Outcome { exit, ended_at, .. }: Outcome, why: &str) -> Outcome {
        let ending =
            if matches!(exit.ending, Ending::Exited | Ending::Moved) { Ending::NotRun } else { exit.ending };
        let how = exit.reason.unwrap_or_else(|| "it ended".to_owned());
        let exit = Exit::because(ending, format!("{how}, but {why}; {}", self.folder.where_kept()));
        Outcome { exit, ended_at, work: Work::default(), keep_tree: true, resume_point: None }
    }
}
