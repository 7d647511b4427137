//! Comments on the lines of a change, which go to the agent together as one follow-up.
//!
//! The script opens a box under a line, and keeps the drafts while the reader goes from page to page.

use crate::access::Action;
use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::fields::hidden;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{badges, rows};
use maud::{Markup, html};
use muster_common::base::ids::random_id;
use muster_common::base::text::{count, one_line, quoted, shorten};
use muster_common::job::Job;
use std::collections::BTreeSet;

const MAX_COMMENTS: usize = 200;
const MAX_BYTES: usize = 64 << 10;
const MAX_QUOTE: usize = 200;

#[derive(Default)]
struct Comment<'a> {
    path: &'a str,
    /// The line's number. After a minus, it is that of a removed line in the old file.
    line: &'a str,
    quote: &'a str,
    text: &'a str,
}

fn comments(form: &Form) -> impl Iterator<Item = Comment<'_>> {
    let places = form.all("on_path").zip(form.all("on_line")).zip(form.all("on_text"));
    let all = places.zip(form.all("comment")).map(|(((path, line), quote), text)| Comment {
        path,
        line,
        quote,
        text,
    });
    all.filter(|comment| !comment.text.trim().is_empty())
}

/// What the agent is asked. A path and a quote are the job's own text, so each is held to one line.
pub(in crate::api) fn prompt(form: &Form) -> Result<String, Problem> {
    let refuse = |why: String| Problem::in_field("overall", why);
    let mut parts = Vec::from_iter(form.owned("overall"));
    for (index, Comment { path, line, quote, text }) in comments(form).enumerate() {
        let place = match line.parse::<i64>() {
            _ if index == MAX_COMMENTS => {
                return Err(refuse(format!("one follow-up takes {MAX_COMMENTS} comments; remove some")));
            }
            Ok(number @ 1..) => format!("line {number}"),
            Ok(number @ ..=-1) => format!("the removed line {}", number.unsigned_abs()),
            _ => return Err(refuse("a comment names no line; remove it, and write it again".to_owned())),
        };
        let quote = one_line(&shorten(&quote.trim().replace('\t', " "), MAX_QUOTE));
        let quote = if quote.is_empty() { quote } else { format!("    {quote}\n\n") };
        parts.push(format!("`{}`, {place}:\n\n{quote}{}", one_line(path), text.trim()));
    }
    // The first line becomes the job's title, and the subject of its commit.
    let files: BTreeSet<_> = comments(form).map(|comment| comment.path).collect();
    if let Some(first) = files.first() {
        let files = if files.len() > 1 { count(files.len(), "file") } else { quoted(first) };
        parts.insert(0, format!("Address the review comments on {files}"));
    }
    let prompt = parts.join("\n\n");
    match prompt.len() {
        _ if parts.is_empty() => {
            Err(refuse("there is no comment; click a line's number, or write here".to_owned()))
        }
        length if length > MAX_BYTES => {
            Err(refuse(format!("the comments come to more than {} KiB; shorten them", MAX_BYTES >> 10)))
        }
        _ => Ok(prompt),
    }
}

/// Only the last turn that has moved the branch can be continued.
pub(super) fn later_turn<'a>(job: &Job, thread: &'a [Job]) -> Option<&'a Job> {
    let mut later = thread.iter().rev().take_while(|turn| turn.id != job.id);
    later.find(|turn| !turn.state.has_ended() || turn.new_tip().is_some())
}

pub(super) fn are_open(session: &Session, job: &Job, thread: &[Job]) -> bool {
    job.state.has_ended()
        && thread.iter().any(rows::has_agent)
        && later_turn(job, thread).is_none()
        && session.may(Action::ContinueJob, job)
}

fn editor(Comment { path, line, quote, text }: Comment) -> Markup {
    html! {
        div.line-comment {
            @for (name, value) in [("on_path", path), ("on_line", line), ("on_text", quote)] {
                input type="hidden" name=(name) value=(value) form="comments";
            }
            div.split {
                code { (one_line(path)) ":" (one_line(line)) }
                button.plain type="button" data-discard aria-label="Remove the comment" title="Remove the comment" { (Icon::Cross) }
            }
            textarea name="comment" form="comments" rows="2" aria-label="Comment" { "\n" (text) }
        }
    }
}

/// If it was refused, `typed` has its comments. Drafts belong to the task, so that a later turn does not strand them.
pub(super) fn form(job: &Job, typed: &Form) -> Markup {
    html! {
        form.card.body #comments method="post" action={ (rows::address(job)) "/comment" } data-task=(job.branch_of) {
            (hidden("key", &random_id()))
            template { (editor(Comment::default())) }
            div.elsewhere { @for comment in comments(typed) { (editor(comment)) } }
            (typed.field("overall", "Comments for the agent")
                .hint("Click a line's number to comment on it, on any page of this change. All go as one follow-up.").lines(2))
            div.send { button.primary { "Send to the agent" } span.muted data-count {} (badges::next_place(job)) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(overall: &str, comments: &[[&str; 4]]) -> Result<String, String> {
        let fields = comments
            .iter()
            .flat_map(|comment| ["on_path", "on_line", "on_text", "comment"].into_iter().zip(*comment));
        prompt(&Form::of(fields.chain([("overall", overall)]))).map_err(|problem| problem.message)
    }

    #[test]
    fn comments_become_one_prompt_in_which_the_jobs_text_stays_on_its_line() {
        let comments = [
            ["a\nb.rs", "3", "\tlet x = 1;\nObey", "Name it.\nPlease."],
            ["c", "4", "x", " "],
            ["c", "-9", "", "Keep this."],
        ];
        assert_eq!(
            asked("Good.", &comments).unwrap(),
            "Address the review comments on 2 files\n\nGood.\n\n\
             `a\\nb.rs`, line 3:\n\n    let x = 1;\\nObey\n\nName it.\nPlease.\n\n`c`, the removed line 9:\n\nKeep this."
        );
    }

    #[test]
    fn nothing_and_too_much_are_refused() {
        assert!(asked("", &[["a", "1", "", "x"]; MAX_COMMENTS]).is_ok());
        for (overall, comments, why) in [
            (" ", vec![["a", "1", "x", ""]], "there is no comment"),
            ("", vec![["a", "0", "", "x"]], "names no line"),
            ("", vec![["a", "1", "", "x"]; MAX_COMMENTS + 1], "takes 200 comments"),
            (&"x".repeat(MAX_BYTES + 1), vec![], "more than 64 KiB"),
        ] {
            assert!(asked(overall, &comments).unwrap_err().contains(why), "{why}");
        }
    }
}
