//! Holds a step still while its machine's owner is there, and counts for how long.

use super::processes::ProcessTree;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// A process can have a timer wake it, so the step is stopped anew this often.
const REPEAT: Duration = Duration::from_secs(5);

/// All of a run's pauses, by the time of day, as its start and its end are. This is a stored format.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Pauses {
    /// Of those that are over.
    earlier: Duration,
    since: Option<Timestamp>,
}

impl Pauses {
    pub(crate) fn is_under_way(&self) -> bool {
        self.since.is_some()
    }

    /// How much of the time from a run's start until then it was not paused.
    pub(crate) fn time_outside(&self, started_at: Timestamp, until: Timestamp) -> Duration {
        Duration::try_from(until.duration_since(started_at))
            .unwrap_or_default()
            .saturating_sub(self.total(until))
    }

    fn total(&self, now: Timestamp) -> Duration {
        let latest = self.since.and_then(|since| now.duration_since(since).try_into().ok());
        self.earlier.saturating_add(latest.unwrap_or_default())
    }
}

#[derive(Default)]
pub(super) struct Pause {
    pub is_wanted: bool,
    pub so_far: Pauses,
    /// When it began, and when the step was last stopped.
    under_way: Option<(Instant, Instant)>,
}

pub(super) enum Change {
    Began,
    /// After so long.
    Ended(Duration),
}

impl Pause {
    /// When [`Self::apply`] is next due, while the step is paused.
    pub(super) fn next_repeat(&self) -> Option<Instant> {
        self.under_way.map(|(_, stopped_at)| stopped_at + REPEAT)
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.under_way.is_some()
    }

    /// Makes the step's processes do what is wanted.
    pub(super) fn apply(&mut self, processes: &ProcessTree) -> Option<Change> {
        let now = Instant::now();
        match (self.is_wanted, self.under_way) {
            (true, None) => {
                processes.freeze();
                (self.under_way, self.so_far.since) = (Some((now, now)), Some(Timestamp::now()));
                Some(Change::Began)
            }
            (true, Some((began, stopped_at))) if now >= stopped_at + REPEAT => {
                processes.freeze();
                self.under_way = Some((began, now));
                None
            }
            (false, Some((began, _))) => {
                processes.thaw();
                self.under_way = None;
                self.so_far = Pauses { earlier: self.so_far.total(Timestamp::now()), since: None };
                Some(Change::Ended(now - began))
            }
            _ => None,
        }
    }
}
