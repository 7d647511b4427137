//! An issue and its comments, as the text of a task.

use super::Destination;
use super::forge::{Issue, IssueComment, MARK, Subject, Writers, http_status, visible_text};
use muster_common::base::text::{count, one_line, shorten};
use muster_common::job::cause;
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::{Error, refuse_unless};

/// In bytes. Some agents take their prompt as an argument, which Linux holds to 128 KiB.
const MAX_TEXT: usize = 50_000;
const MAX_COMMENTS: usize = 40_000;

/// What a forge has for an agent to do. This is a stored format.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Assignment {
    pub headline: String,
    pub details: String,
    /// What a pull request closes.
    pub issue: Option<cause::Issue>,
}

impl Assignment {
    /// The job's own prompt stands between the two.
    pub(crate) fn give_to(&self, spec: &mut JobSpec) {
        for task in
            spec.steps.iter_mut().filter(|step| step.kind == StepKind::Agent).flat_map(|step| &mut step.agent)
        {
            task.prompt = format!("{}\n\n{}\n\n{}", self.headline, task.prompt.trim_end(), self.details);
        }
        spec.issue.clone_from(&self.issue);
    }
}

fn cut(mut text: String, most: usize) -> String {
    if text.len() > most {
        text.truncate(text.floor_char_boundary(most));
        text += "\n[The rest is left out for its length.]";
    }
    text
}

impl Destination {
    pub(crate) fn writers(&self, pull: Option<u64>) -> Writers<'_> {
        Writers::new(&self.connection, &self.route, pull)
    }

    /// For a person who has named the issue, and so answers for its text.
    pub(crate) async fn read_issue(&self, asked: &cause::Issue) -> Result<Assignment, Error> {
        let (forge, project, subject) =
            (&self.connection.forge, &self.route.target, Subject::issue(asked.number));
        let issue = forge.issue(project, subject).await.map_err(|fault| match http_status(&fault) {
            Some(404 | 410) => Error::refused(format!("{} has no {subject}", project.path)),
            _ => fault,
        })?;
        let place = |url: &str| url.to_lowercase().replace("/work_items/", "/issues/");
        refuse_unless!(
            asked.url.as_ref().is_none_or(|url| place(url) == place(&issue.url)),
            "that issue is not in the job's repository, {}; run the job in the issue's own",
            project.path
        );
        refuse_unless!(!issue.subject.is_pull, "{} is a pull request, and not an issue", issue.url);
        refuse_unless!(issue.is_open, "{} is closed; reopen it first", issue.url);
        self.assignment(&issue, &forge.comments(project, subject).await?, &mut self.writers(None)).await
    }

    /// Nothing shows that a writer has read a stranger's comment, so only the writers' own are in it.
    pub(crate) async fn assignment(
        &self,
        issue: &Issue,
        comments: &[IssueComment],
        writers: &mut Writers<'_>,
    ) -> Result<Assignment, Error> {
        let (mut said, mut room, mut left_out) = (Vec::new(), MAX_COMMENTS, 0);
        // The newest matter most.
        for IssueComment { written, text, .. } in
            comments.iter().rev().filter(|comment| !comment.text.starts_with(MARK))
        {
            match &written.by {
                Some(by) if room > 0 && writers.has(Some(by)).await? => {
                    let text = format!(
                        "\n\n{} has commented:\n\n{}",
                        one_line(&by.login),
                        cut(visible_text(text), room)
                    );
                    room = room.saturating_sub(text.len());
                    said.push(text);
                }
                _ => left_out += 1,
            }
        }
        let note = match left_out {
            0 => String::new(),
            _ => format!(
                " Left out, for length or as not by somebody with write access: {}.",
                count(left_out, "comment")
            ),
        };
        // A title is shown as it is typed, so it is read as code.
        let title = shorten(
            visible_text(&format!("    {}", issue.title.replace(['\n', '\r'], " ")))
                .trim_matches(['`', '\n', ' ']),
            250,
        );
        let (Subject { number, is_pull }, text) = (issue.subject, cut(visible_text(&issue.text), MAX_TEXT));
        Ok(Assignment {
            headline: if is_pull {
                format!("Follow up on pull request {number}: {title}")
            } else {
                format!("Issue #{number}: {title}")
            },
            details: format!(
                "This is the text of {}.{note}\n\n{text}{}",
                issue.url,
                String::from_iter(said.into_iter().rev())
            ),
            issue: (!is_pull).then(|| cause::Issue {
                number,
                url: Some(issue.url.clone()),
                title: Some(title),
            }),
        })
    }
}
