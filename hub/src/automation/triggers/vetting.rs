//! Whether the writer who set a trigger off has seen the very text that the agent would get.

use crate::repos::forge::{Act, Issue, Pull};
use jiff::{SignedDuration, Timestamp};
use muster_common::base::keys::sha256_hex;
use serde::{Deserialize, Serialize};

/// For this long a forge may change an issue again and keep its time. GitLab does so for a minute.
const SETTLING: SignedDuration = SignedDuration::from_secs(90);

/// A change that a poll has found. This is a stored format.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(in crate::automation) struct Sighting {
    updated_at: Timestamp,
    /// By the hub's clock.
    first_seen_at: Timestamp,
    /// Nothing more can have happened without a later `updated_at`.
    pub is_settled: bool,
}

impl Sighting {
    /// For a poll that is about to read it. `None` if there is nothing new to read.
    pub(in crate::automation) fn after(
        last: Option<Self>,
        updated_at: Timestamp,
        now: Timestamp,
    ) -> Option<Self> {
        match last.filter(|last| last.updated_at == updated_at) {
            Some(last) if last.is_settled => None,
            Some(last) => Some(Self { is_settled: now > last.first_seen_at + SETTLING, ..last }),
            None => Some(Self { updated_at, first_seen_at: now, is_settled: false }),
        }
    }
}

/// Of all that its author can change and an agent would get.
pub(super) fn digest(issue: &Issue, strangers: Option<&Pull>) -> String {
    let head = strangers.and_then(|pull| pull.head.as_ref());
    sha256_hex(serde_json::json!([issue.title, issue.text, head]).to_string().as_bytes())
}

/// What is known of changes to an issue by people who cannot write.
pub(super) enum Changes {
    None,
    At(Vec<Timestamp>),
    /// The forge tells only when anything last changed, and the writer's own act is such a change.
    Untold {
        updated_at: Timestamp,
    },
}

/// `is_as_before` compares the text with that of the last poll before the act, if there was one.
pub(super) fn was_seen(changes: &Changes, act: &Act, is_as_before: Option<bool>) -> bool {
    match changes {
        Changes::None => true,
        Changes::At(times) => is_as_before == Some(true) || times.iter().all(|at| *at < act.at),
        Changes::Untold { updated_at } => is_as_before.unwrap_or(*updated_at <= act.at),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn a_text_that_may_have_changed_since_the_act_is_not_taken() {
        let act = Act { by: None, at: at(100) };
        let (told, untold) = (
            |second| Changes::At(vec![at(1), at(second)]),
            |second| Changes::Untold { updated_at: at(second) },
        );
        for (case, (changes, is_as_before, expected)) in [
            (told(99), None, true),
            (told(99), Some(false), true),
            (told(100), None, false),
            (told(101), Some(false), false),
            (told(101), Some(true), true),
            (untold(100), None, true),
            (untold(101), None, false),
            (untold(100), Some(false), false),
            (untold(101), Some(true), true),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(was_seen(&changes, &act, is_as_before), expected, "case {case}");
        }
    }

    #[test]
    fn an_issue_is_read_once_more_after_it_has_settled() {
        let first = Sighting::after(None, at(5), at(1000));
        let early = Sighting::after(first, at(5), at(1060));
        let last = Sighting::after(early, at(5), at(1100));
        assert!(early.is_some() && last.is_some() && Sighting::after(last, at(5), at(1101)).is_none());
        assert!(Sighting::after(last, at(6), at(1101)).is_some_and(|again| !again.is_settled));
    }
}
