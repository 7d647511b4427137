//! What a person must approve before a result is published.

use super::closing;
use super::lineage::Lineage;
use crate::repos::UnpublishedChanges;
use crate::repos::paths::Paths;
use muster_common::base::ids::CommitId;
use muster_common::base::text::{one_line, quoted, shorten};
use muster_common::job::spec::Step;
use muster_common::job::{Job, JobState};

const MAX_NAMED: usize = 10;
const MAX_TESTS: usize = 100;
const MAX_COMMITS: usize = 100;
const PROTECTED: &str = "it changes what is protected";

/// Whether only an admin, or somebody who had no hand in the work, may approve these.
pub(super) fn need_a_second_person(holds: &[String]) -> bool {
    holds.iter().any(|hold| hold.starts_with(PROTECTED))
}

pub(super) fn of_skipped_checks(job: &Job, of_repository: &[Step]) -> Vec<String> {
    let skipped = of_repository.iter().filter(|check| !job.spec.steps.contains(check));
    skipped.map(|check| format!("it has not run the repository's check {}", quoted(&check.name()))).collect()
}

pub(super) fn of_closed_issues(unpublished: &UnpublishedChanges, lineage: &Lineage) -> Option<String> {
    let prompts = || lineage.jobs().flat_map(|job| job.spec.tasks()).map(|(_, task)| &task.prompt);
    let closed: std::collections::BTreeSet<_> =
        unpublished.commits.iter().flat_map(|(_, message)| closing::closed_by(message)).collect();
    let mut unasked = closed
        .into_iter()
        .filter(|issue| !prompts().any(|prompt| closing::is_named_in(prompt, issue)))
        .peekable();
    unasked.peek()?;
    let named = capped(unasked.take(100).map(|issue| quoted(&issue)).collect(), MAX_NAMED);
    Some(format!("a commit's message would close {}, which the prompt does not name", named.join(", ")))
}

/// Each as its short id and its subject.
pub(super) fn commit_lines(unpublished: &UnpublishedChanges) -> Vec<String> {
    let line = |(id, message): &(CommitId, String)| {
        format!("{} {}", id.short(), one_line(&shorten(message.lines().next().unwrap_or_default(), 100)))
    };
    capped(unpublished.commits.iter().map(line).collect(), MAX_COMMITS)
}

/// What is wrong with how the job went.
pub(super) fn of_job(job: &Job, result: &CommitId) -> Vec<String> {
    let mut holds = Vec::new();
    for check in job.checks() {
        let name = quoted(&check.step.name());
        let judged = check.run.and_then(|run| run.checked_commit.as_ref());
        match check.passed() {
            Some(false) => holds.push(format!("the check {name} failed")),
            Some(true) if judged == Some(result) => {}
            _ => holds.push(format!("the check {name} gave no verdict on this commit")),
        }
    }
    let open = job
        .warnings()
        .into_iter()
        .filter(|warning| warning.kind == muster_common::job::WarningKind::ConflictOpen);
    holds.extend(open.map(|warning| warning.message));
    holds.extend(job.open_review());
    holds.extend(job.spec.strangers_commit.iter().map(|commit| {
        format!("it builds on {}, from somebody who cannot write to the repository", commit.short())
    }));
    if let Some(ending) = bad_ending(job) {
        holds.insert(0, format!("the job {ending}"));
    }
    holds
}

/// A job that only merges judges the work beneath it by its checks, and does not finish it.
pub(super) fn of_merged_work(lineage: &Lineage) -> Option<String> {
    let only_merged = |job: &Job| job.spec.revision.is_some() && job.spec.tasks().next().is_none();
    let is_approved = |job: &Job| job.publication.as_ref().is_some_and(|asked| asked.approval.is_some());
    let mut earlier = lineage.contributors().skip(1).map(|record| &record.job);
    let worker = earlier.find(|job| !only_merged(job) || is_approved(job))?;
    let unreviewed = || worker.open_review().map(|why| format!("is not cleared: {why}"));
    let ending = bad_ending(worker)
        .or_else(unreviewed)
        .filter(|_| only_merged(&lineage.newest.job) && !is_approved(worker))?;
    Some(format!("job {}, whose work this is, {ending}", worker.id))
}

/// How a job ended, unless it succeeded or a check says why not.
fn bad_ending(job: &Job) -> Option<String> {
    (job.state != JobState::Succeeded && !job.checks().any(|check| check.passed() == Some(false)))
        .then(|| one_line(&shorten(&job.ending(), 300)))
}

/// What is wrong with what it changed.
pub(super) fn of_change(unpublished: &UnpublishedChanges, protected: &Paths) -> Vec<String> {
    let touched: Vec<_> = unpublished.touched.iter().filter(|path| protected.contains(path)).collect();
    let found = [
        (PROTECTED, touched),
        ("it adds a private key or a token", unpublished.credentials.keys().collect()),
        ("it has conflict markers", unpublished.marked.iter().collect()),
        ("its merge drops the other branch's change", unpublished.unmerged.iter().collect()),
    ];
    let found = found.into_iter().filter(|(_, paths)| !paths.is_empty());
    found
        .map(|(what, paths)| {
            let named = capped(paths.into_iter().map(|path| quoted(path)).collect(), MAX_NAMED);
            format!("{what}: {}", named.join(", "))
        })
        .collect()
}

/// A test that was deleted or changed can hide more than a new one, so those come first.
pub(super) fn changed_tests(unpublished: &UnpublishedChanges) -> Vec<String> {
    let tests = Paths::tests();
    let mut changed: Vec<_> = unpublished.changes.iter().filter(|(path, _)| tests.contains(path)).collect();
    changed.sort_by_key(|(_, change)| (**change == "added", **change));
    let line = |(path, change): (&String, &&str)| format!("{change} {}", one_line(&shorten(path, 200)));
    capped(changed.into_iter().map(line).collect(), MAX_TESTS)
}

pub(super) fn capped(mut items: Vec<String>, most: usize) -> Vec<String> {
    if items.len() > most {
        let more = items.split_off(most).len();
        items.push(format!("and {more} more"));
    }
    items
}
