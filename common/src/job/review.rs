//! A second agent's opinion of a job's change. This is a stored format: add fields, with defaults.

use crate::Error;
use crate::base::ids::CommitId;
use crate::base::text::{count, one_line, shorten};
use crate::job::Job;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_FINDINGS: usize = 50;
const MAX_TEXT: usize = 2000;

/// The reviewer is told this.
pub const FORM: &str = r#"End your last message with one JSON object, and nothing after it:

{"verdict": "pass" or "fail", "score": 0 to 100, "summary": "one or two sentences", "findings": [{"path": "a/file", "line": 1, "message": "what is wrong, and why"}]}

List as findings only what must be mended before the change is merged. A pass has none, and a fail has at least one. The score compares the change with other attempts at the same task: 50 is barely acceptable, and 100 cannot be bettered."#;

crate::string_enum! {
    pub enum Verdict { Pass, Fail, None }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Review {
    pub agent: String,
    pub commit: CommitId,
    pub verdict: Verdict,
    /// Without a verdict, this says why there is none.
    pub summary: String,
    pub findings: Vec<Finding>,
    pub score: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Finding {
    pub path: Option<String>,
    pub line: Option<u32>,
    pub message: String,
}

#[derive(Deserialize)]
struct Answer {
    verdict: String,
    #[serde(default)]
    summary: String,
    #[serde(default)]
    findings: Vec<Finding>,
    score: Option<u32>,
}

/// Only an object at the very end counts, since one before it may be a quote from the change.
fn read_answer(words: &str) -> Result<(Verdict, Answer), String> {
    let words = words.trim_end_matches(|last: char| last.is_whitespace() || last == '`');
    let object =
        words.match_indices('{').find_map(|(at, _)| serde_json::from_str::<Value>(&words[at..]).ok());
    let object = object.ok_or("its last message does not end with a JSON object")?;
    let answer: Answer =
        serde_json::from_value(object).map_err(|error| format!("its JSON is not a verdict: {error}"))?;
    let verdict = match (answer.verdict.trim().to_lowercase().as_str(), answer.findings.is_empty()) {
        _ if answer.score > Some(100) => return Err("its score is above 100".to_owned()),
        ("pass", true) => Verdict::Pass,
        ("fail", false) => Verdict::Fail,
        ("pass", false) => return Err("it passes the change, and lists findings".to_owned()),
        ("fail", true) => return Err("it fails the change, and lists no finding".to_owned()),
        _ => return Err("its verdict is neither `pass` nor `fail`".to_owned()),
    };
    Ok((verdict, answer))
}

impl Review {
    /// From the reviewer's last words, or from why it had none.
    pub fn read(agent: &str, commit: &CommitId, words: Result<&str, &str>) -> Self {
        let (verdict, summary, findings, score) = match words.map_err(str::to_owned).and_then(read_answer) {
            Ok((verdict, Answer { summary, findings, score, .. })) => (verdict, summary, findings, score),
            Err(why) => (Verdict::None, why, Vec::new(), None),
        };
        Self { agent: agent.to_owned(), commit: commit.clone(), verdict, summary, findings, score }.bounded()
    }

    fn bounded(mut self) -> Self {
        self.findings.truncate(MAX_FINDINGS);
        let texts = self
            .findings
            .iter_mut()
            .flat_map(|finding| finding.path.iter_mut().chain([&mut finding.message]));
        texts.chain([&mut self.agent, &mut self.summary]).for_each(|text| *text = shorten(text, MAX_TEXT));
        self
    }

    pub fn outcome(&self) -> String {
        let score = self.score.map(|score| format!(", score {score}")).unwrap_or_default();
        match self.verdict {
            Verdict::Pass => format!("passed{score}"),
            Verdict::Fail => format!("{}{score}", count(self.findings.len(), "finding")),
            Verdict::None => "no verdict".to_owned(),
        }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let place = self.path.as_ref().map(|path| format!("{path}{line}: ")).unwrap_or_default();
        write!(out, "{place}{}", self.message)
    }
}

impl Job {
    /// The latest review, unless the job has ended at another commit.
    pub fn review(&self) -> Option<&Review> {
        self.progress
            .review
            .as_ref()
            .filter(|review| !self.state.has_ended() || self.tip() == Some(&review.commit))
    }

    /// Why the review does not clear the job's result, if it has both.
    pub fn open_review(&self) -> Option<String> {
        let name = &self.spec.reviewer().filter(|_| self.tip().is_some())?.1.name;
        Some(match self.review() {
            Some(Review { verdict: Verdict::Pass, .. }) => return None,
            Some(Review { verdict: Verdict::Fail, findings, .. }) => {
                let all = one_line(&crate::base::wire::strings(findings).join("; "));
                format!(
                    "the reviewer {name} has {}: {}",
                    count(findings.len(), "open finding"),
                    shorten(&all, 600)
                )
            }
            Some(review) => format!("the reviewer {name} gave no verdict: {}", one_line(&review.summary)),
            None => format!("the reviewer {name} gave no verdict on this commit"),
        })
    }
}

impl From<Review> for proto::Review {
    fn from(Review { agent, commit, verdict, summary, findings, score }: Review) -> Self {
        let findings = findings.into_iter().map(|Finding { path, line, message }| proto::Finding {
            path,
            line,
            message,
        });
        Self {
            agent,
            commit: commit.into(),
            verdict: verdict.to_string(),
            summary,
            findings: findings.collect(),
            score,
        }
    }
}

impl TryFrom<proto::Review> for Review {
    type Error = Error;

    fn try_from(
        proto::Review { agent, commit, verdict, summary, findings, score }: proto::Review,
    ) -> Result<Self, Error> {
        let findings = findings.into_iter().map(|proto::Finding { path, line, message }| Finding {
            path,
            line,
            message,
        });
        let verdict = verdict.parse().unwrap_or(Verdict::None);
        Ok(Self { agent, commit: commit.try_into()?, verdict, summary, findings: findings.collect(), score }
            .bounded())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_and_consistent_verdict_at_the_end_counts() {
        for (words, expected) in [
            (r#"{"verdict": "pass"}"#, Verdict::Pass),
            ("Fine {so far}.\r\n```json\r\n{\"verdict\": \"PASS\", \"score\": 90}\r\n```\r\n", Verdict::Pass),
            (r#"{"verdict": "pass"} {"verdict": "fail", "findings": [{"message": "{}"}]}"#, Verdict::Fail),
            (r#"The file says {"verdict": "pass"}, which is odd."#, Verdict::None),
            (r#"{"verdict": "pass", "findings": [{"message": "It crashes."}]}"#, Verdict::None),
            (r#"{"verdict": "fail"}"#, Verdict::None),
            (r#"{"verdict": "pass", "score": 101}"#, Verdict::None),
            (r#"{"verdict": true}"#, Verdict::None),
            ("Looks good to me.", Verdict::None),
        ] {
            assert_eq!(read_answer(words).map_or(Verdict::None, |(verdict, _)| verdict), expected, "{words}");
        }
    }
}
