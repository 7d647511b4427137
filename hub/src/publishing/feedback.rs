//! What reviewers and a forge's CI have said about a pull request, as a prompt.

use super::Lineage;
use crate::repos::forge::{CiOf, FailedStatus, MARK, Pull, ReplyTo, Thread, mentions, visible_text};
use crate::repos::{Destination, indented};
use muster_common::Error;
use muster_common::base::keys;
use muster_common::base::text::{count, one_line, shorten};
use muster_common::job::{Job, JobState};
use std::collections::HashSet;

const MAX_COMMENT: usize = 4000;
/// In bytes. Some agents take their prompt as an argument, which Linux holds to 128 KiB.
const MAX_FEEDBACK: usize = 60_000;
/// What is set aside for a failed status before its log has been read.
const ROOM_FOR_A_STATUS: usize = 9000;

/// One thing for the agent to deal with.
#[derive(Clone)]
pub(crate) struct Point {
    pub digest: String,
    pub reply_to: Option<ReplyTo>,
    /// Who spoke last. `None` for a failed status.
    pub by: Option<String>,
    /// False for an approval, and for what is meant for somebody else.
    pub asks_for_work: bool,
    text: String,
}

#[derive(Default)]
pub(crate) struct Feedback {
    pub points: Vec<Point>,
    /// Those of the points whose logs have yet to be read.
    failed: Vec<(usize, FailedStatus)>,
    pub is_ci_running: bool,
    /// Also by a status that an earlier job was given.
    pub has_ci_failed: bool,
    /// Comments by bots, and by people who cannot write to the repository.
    pub strangers: usize,
    bytes: usize,
    without_room: usize,
}

fn digest(text: &str) -> String {
    keys::sha256_hex(text.as_bytes())[..16].to_owned()
}

fn given_to<'a>(jobs: impl Iterator<Item = &'a Job>) -> HashSet<&'a String> {
    jobs.filter_map(|job| job.spec.revision.as_ref()).flat_map(|revision| &revision.comments).collect()
}

impl Feedback {
    /// For a person who asks: all that is open, and each remark until a job that was given it has succeeded.
    pub(super) async fn all_open(
        destination: &Destination,
        pull: &Pull,
        lineage: &Lineage,
    ) -> Result<Self, Error> {
        let done = given_to(
            lineage.contributors().map(|record| &record.job).filter(|job| job.state == JobState::Succeeded),
        );
        let mut feedback = Self::default();
        feedback
            .read_threads(destination, pull, |is_remark, digest| is_remark && done.contains(digest))
            .await?;
        feedback.read_statuses(destination, pull, &HashSet::new()).await?;
        Ok(feedback)
    }

    /// What no job has been given yet, however that job ended.
    pub(crate) async fn unseen(
        destination: &Destination,
        pull: &Pull,
        lineage: &Lineage,
        with_threads: bool,
    ) -> Result<Self, Error> {
        let (mut feedback, given) = (Self::default(), given_to(lineage.jobs()));
        if with_threads {
            feedback.read_threads(destination, pull, |_, digest| given.contains(digest)).await?;
        }
        feedback.read_statuses(destination, pull, &given).await?;
        Ok(feedback)
    }

    async fn read_threads(
        &mut self,
        destination: &Destination,
        pull: &Pull,
        is_done: impl Fn(bool, &String) -> bool,
    ) -> Result<(), Error> {
        let (connection, mut writers) = (&destination.connection, destination.writers(Some(pull.number)));
        for Thread { remark_id, path, line, comments, reply_to, is_approval } in
            connection.forge.threads(&destination.route, pull.number).await?
        {
            let (mut said, mut last) = (String::new(), None);
            for comment in comments.into_iter().filter(|comment| !comment.text.starts_with(MARK)) {
                let text = visible_text(&comment.text);
                match &comment.author {
                    _ if text.is_empty() => {}
                    Some(author) if writers.has(Some(author)).await? => {
                        said += &format!(
                            "  {} wrote:\n{}",
                            one_line(&author.login),
                            indented(&shorten(&text, MAX_COMMENT))
                        );
                        let is_for_others = is_approval || text.starts_with(['@', '/']);
                        last = Some((
                            author.login.clone(),
                            !is_for_others || mentions(&comment.text, &connection.account),
                        ));
                    }
                    _ => self.strangers += 1,
                }
            }
            let place = match (path.as_deref().map(one_line), line) {
                (Some(path), Some(line)) => format!("{path}, line {line}"),
                (Some(path), None) => path,
                (None, _) => "the whole pull request".to_owned(),
            };
            let id = match &reply_to {
                Some(ReplyTo::Thread(id)) => id,
                _ => &place,
            };
            let digest = digest(&format!("{}\n{said}", remark_id.as_ref().unwrap_or(id)));
            if let Some((by, asks_for_work)) = last.filter(|_| !is_done(remark_id.is_some(), &digest)) {
                let text = shorten(&format!("On {place}:\n{said}"), MAX_FEEDBACK / 5);
                self.add(text.len(), Point { digest, reply_to, by: Some(by), asks_for_work, text });
            }
        }
        Ok(())
    }

    async fn read_statuses(
        &mut self,
        destination: &Destination,
        pull: &Pull,
        given: &HashSet<&String>,
    ) -> Result<(), Error> {
        let Some(head) = &pull.head else { return Ok(()) };
        let statuses =
            destination.connection.forge.statuses(&destination.route, CiOf::Pull(pull.number), head).await?;
        (self.is_ci_running, self.has_ci_failed) = (statuses.is_running, !statuses.failed.is_empty());
        for status in statuses.failed {
            let point = Point {
                digest: digest(&format!("{head} {}", status.name)),
                reply_to: None,
                by: None,
                asks_for_work: true,
                text: String::new(),
            };
            if !given.contains(&point.digest) && self.add(ROOM_FOR_A_STATUS, point) {
                self.failed.push((self.points.len() - 1, status));
            }
        }
        Ok(())
    }

    /// Returns whether there was room for it.
    fn add(&mut self, bytes: usize, point: Point) -> bool {
        let fits = self.bytes + bytes <= MAX_FEEDBACK;
        self.without_room += usize::from(!fits);
        self.bytes += if fits { bytes } else { 0 };
        self.points.extend(fits.then_some(point));
        fits
    }

    pub(super) async fn prompt(&self, destination: &Destination) -> Result<Option<String>, Error> {
        let mut texts = Vec::from_iter(self.points.iter().map(|point| point.text.clone()));
        for (index, status) in &self.failed {
            texts[*index] = destination.describe_failure(status).await?;
        }
        let mut text = "Your work is in a pull request, and has had this feedback. Deal with each point, or say why not. \
            End with one line for each that starts with its number, as in `[1] Renamed it.`; the reviewer will read that.\n"
            .to_owned();
        if self.strangers > 0 {
            text +=
                &format!("Left out: {} by people without write access.\n", count(self.strangers, "comment"));
        }
        if self.without_room > 0 {
            text += &format!("Left for another round: {}.\n", count(self.without_room, "more point"));
        }
        text.extend(texts.iter().zip(1..).map(|(point, number)| format!("\n[{number}] {point}")));
        Ok((!texts.is_empty()).then_some(text))
    }
}

/// What an agent's last words say of the point with that number, or all of them if it did not number its lines.
pub(crate) fn answer_to(number: usize, summary: &str) -> &str {
    let start =
        |line: &str| line.trim_start_matches([' ', '-', '*', '`']).starts_with(&format!("[{number}]"));
    summary
        .lines()
        .find(|line| start(line))
        .and_then(|line| line.split_once(']'))
        .map_or(summary, |(_, said)| said.trim_matches([' ', '*', '`', ':']))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_point_gets_its_own_line_or_else_the_whole_summary() {
        let summary = "Done.\n- **[12]** Kept it.\n[1] Renamed it.";
        assert_eq!(
            [1, 12, 2].map(|number| super::answer_to(number, summary)),
            ["Renamed it.", "Kept it.", summary]
        );
    }
}
