//! A pull request's title and description. What an agent or a submitter wrote stays text in them.

use super::holds::capped;
use super::lineage::Lineage;
use bytesize::ByteSize;
use muster_common::base::text::{one_line, shorten};
use muster_common::job::Job;
use muster_common::job::publish::Publication;
use muster_common::job::spec::StepKind;

const BEGIN: &str = "<!-- Muster rewrites what lies between this line and its end mark. -->";
const END: &str = "<!-- Muster's end mark -->";
/// It has no width, and keeps a forge from reading the characters around it as one.
const JOINER: char = '\u{2060}';
const WIDTH: usize = 100;
/// With these, a description stays below the 65,536 characters that GitHub takes.
const MAX_BLOCK: usize = 5500;
const MAX_EARLIER_SUMMARY: usize = 2000;
const MAX_EARLIER_JOBS: usize = 8;

/// Leaves nothing that a forge acts on: no mention, no number or link of an issue for a keyword to close, no line that
/// starts with a quick action, and no end of a code block. GitLab closes issues even from within a code block.
fn inert(line: &str) -> String {
    let (mut text, mut before) = (String::new(), ' ');
    for character in one_line(line).chars() {
        let starts_command = character == '/' && text.trim().is_empty();
        let is_joined = match before {
            '@' => true,
            '#' | '!' | '/' | '-' => character.is_ascii_digit(),
            '`' => character == '`',
            '<' => character == '!',
            _ => false,
        };
        text.extend((starts_command || is_joined).then_some(JOINER).into_iter().chain([character]));
        before = character;
    }
    text
}

/// A code block does not wrap by itself.
fn wrapped(line: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in line.split_inclusive(' ') {
        match lines.last_mut() {
            Some(last) if last.chars().count() + word.trim_end().chars().count() <= WIDTH => {
                last.push_str(word)
            }
            _ => lines.push(word.to_owned()),
        }
    }
    if lines.is_empty() { vec![String::new()] } else { lines }
}

fn block(text: &str, longest: usize) -> String {
    let text = text.trim().replace('\t', "    ");
    let lines: Vec<_> = text.lines().flat_map(wrapped).map(|line| inert(line.trim_end())).collect();
    format!("```text\n{}\n```\n\n", shorten(&lines.join("\n"), longest))
}

/// For a comment.
pub(crate) fn quotation(text: &str) -> String {
    block(text, MAX_BLOCK)
}

/// The first job's prompt, or its command.
fn task(lineage: &Lineage) -> String {
    let spec = &lineage.oldest().job.spec;
    let prompt = spec.tasks().next().map(|(_, task)| task.prompt.clone());
    let command = || spec.steps.iter().find(|step| step.kind == StepKind::Command).map(|step| step.name());
    prompt.or_else(command).unwrap_or_default()
}

/// The first sentence, if the whole line is too long for a title.
fn headline(line: &str) -> String {
    let first =
        line.split_once(". ").map(|(first, _)| first).filter(|first| line.len() > 72 && first.len() > 15);
    shorten(&inert(first.unwrap_or(line)), 72)
}

/// That of the issue, or else the start of the task.
pub(super) fn title(lineage: &Lineage) -> String {
    let Job { id, spec, .. } = &lineage.oldest().job;
    if let Some(title) =
        spec.issue.as_ref().and_then(|issue| issue.title.as_ref()).filter(|title| !title.is_empty())
    {
        return shorten(&inert(title), 200);
    }
    let task = task(lineage);
    let line =
        task.lines().map(|line| line.trim_start_matches(['#', ' ']).trim()).find(|line| !line.is_empty());
    line.map_or_else(|| format!("Work of job {id}"), headline)
}

fn cost(job: &Job) -> String {
    match job.cost {
        _ if !job.spec.has(StepKind::Agent) => "none".to_owned(),
        Some(cost) if job.usage.is_partial() => format!("at least {cost}"),
        Some(cost) => cost.to_string(),
        None => "unknown".to_owned(),
    }
}

fn summary(job: &Job, longest: usize) -> String {
    let merges = job.spec.revision.iter().flat_map(|revision| &revision.merges);
    let merges = merges.map(|merge| format!("Merged {} at {}.", merge.branch, merge.commit.short()));
    let lines: Vec<_> = merges.chain(job.progress.summary.clone()).collect();
    if lines.is_empty() { String::new() } else { block(&lines.join("\n\n"), longest) }
}

/// `receipt` is the SHA-256 of the newest job's.
pub(super) fn section(
    lineage: &Lineage,
    publication: &Publication,
    receipt: Option<&str>,
    link: &str,
) -> String {
    let job = &lineage.newest.job;
    let mut text =
        String::from_iter(job.spec.issue.iter().map(|issue| format!("Closes #{}\n\n", issue.number)));
    text += &summary(job, MAX_BLOCK);
    text +=
        &format!("<details><summary>Task</summary>\n\n{}</details>\n\n", block(&task(lineage), MAX_BLOCK));
    let receipt = receipt.map_or_else(|| "none".to_owned(), |digest| format!("`sha256:{digest}`"));
    text += &format!(
        "| Job | Submitter | Commit | Cost |\n|---|---|---|---|\n| [`{}`]({link}) | `{}` | `{}` | {} |\n\nReceipt: {receipt}\n\n",
        job.id,
        job.submitter,
        job.tip().map_or("", |tip| tip.short()),
        cost(job),
    );
    let checks = job.checks().map(|check| {
        let verdict = check.passed().map_or("no verdict", |passed| if passed { "passed" } else { "FAILED" });
        format!("{verdict}: {}", one_line(&check.step.name()))
    });
    let said = job.review().into_iter().flat_map(|review| {
        [review.summary.clone()]
            .into_iter()
            .chain(review.findings.iter().map(|finding| format!("open: {finding}")))
    });
    let review =
        muster_common::job::summary::review(job).into_iter().chain(said.filter(|line| !line.is_empty()));
    let approver = publication.approval.as_ref().map(|approval| &approval.by);
    let approved = approver.map(|by| format!("Held, and approved by `{by}`")).unwrap_or_default();
    if !job.spec.has(StepKind::Check) {
        text += "The job ran no checks.\n\n";
    }
    for (heading, lines) in [
        ("Checks", checks.collect()),
        ("Review", review.collect()),
        ("Changed tests", publication.changed_tests.clone()),
        (
            "Artifacts, on the job's page",
            capped(job.files().map(|file| format!("{} ({})", file.path, ByteSize(file.size))).collect(), 30),
        ),
        (&approved, approver.map(|_| publication.holds.clone()).unwrap_or_default()),
        ("Warnings", job.result_warnings()),
    ] {
        if !lines.is_empty() {
            text += &format!("**{heading}**\n\n{}", block(&lines.join("\n"), MAX_BLOCK));
        }
    }
    for earlier in lineage.contributors().skip(1).take(MAX_EARLIER_JOBS).map(|record| &record.job) {
        text +=
            &format!("**Earlier: job `{}`** by `{}`, cost {}", earlier.id, earlier.submitter, cost(earlier));
        if let Some(approval) = earlier.publication.as_ref().and_then(|published| published.approval.as_ref())
        {
            text += &format!(", held and approved by `{}`", approval.by);
        }
        text += &format!("\n\n{}", summary(earlier, MAX_EARLIER_SUMMARY));
    }
    format!("{BEGIN}\n\n{text}{END}")
}

/// Keeps what people have written around the section.
pub(super) fn with_section(description: &str, section: &str) -> String {
    let around =
        description.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    match around {
        Some((before, after)) => format!("{before}{section}{after}"),
        None => format!("{}\n\n{section}", description.replace(BEGIN, "").trim_end()).trim_start().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_can_mention_close_and_command_nothing_and_still_reads_the_same() {
        let summary =
            format!("@team fixes #12, !3, GH-4 and https://example.com/a/b/issues/5\n  /merge\n````\n{END}");
        let shown = block(&summary, 1000);
        let inside = shown.strip_prefix("```text\n").unwrap().strip_suffix("\n```\n\n").unwrap();
        for active in ["@t", "#1", "!3", "GH-4", "issues/5", " /merge", "``", END] {
            assert!(!inside.contains(active), "{active} in {inside}");
        }
        assert_eq!(inside.replace(JOINER, ""), summary);
        assert!(!block(&format!("{} /close\r/close", "a".repeat(WIDTH)), 1000).contains("\n/"));
    }

    #[test]
    fn a_summary_can_neither_reorder_its_lines_nor_hide_words_in_them() {
        let shown = block("a\u{202e}b\u{200f}c\u{2028}/merge \u{e0041}\x1b[2J <img src=x> [a](b) ~~~", 1000);
        let inside = r"a\u{202e}b\u{200f}c\u{2028}/merge \u{e0041}\u{1b}[2J <img src=x> [a](b) ~~~";
        assert_eq!(shown, format!("```text\n{inside}\n```\n\n"));
    }

    #[test]
    fn what_people_wrote_in_a_description_stays() {
        let section = |text| format!("{BEGIN}{text}{END}");
        assert_eq!(
            with_section(&format!("a{}b", section("old")), &section("new")),
            format!("a{}b", section("new"))
        );
        let without_end = with_section(&format!("{BEGIN}mine"), &section("one"));
        assert_eq!(with_section(&without_end, &section("two")), format!("mine\n\n{}", section("two")));
    }
}
