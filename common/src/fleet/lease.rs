//! When a node must stop an attempt that the hub may start again elsewhere.
//!
//! The node counts a lease from the moment that it asked, and the hub from no sooner than it answered. So the two
//! need no common time, and no delay can make the node's lease the longer one.

use serde::{Deserialize, Serialize};
use std::time::Duration;

const MAX_BETWEEN_RENEWALS: Duration = Duration::from_secs(5);

/// A reading of a clock that is never set, and goes on while its machine sleeps. It means nothing after a reboot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime {
    pub milliseconds: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub length: Duration,
    /// When the node asked for the latest renewal that the hub granted.
    pub asked_at: Uptime,
}

impl Lease {
    pub fn renewal_interval(length: Duration) -> Duration {
        (length / 10).min(MAX_BETWEEN_RENEWALS)
    }

    pub fn renew(&mut self, asked_at: Uptime) {
        self.asked_at = self.asked_at.max(asked_at);
    }

    /// Once it does not, no step starts, and one that runs gets TERM.
    pub fn is_valid(&self, now: Uptime) -> bool {
        self.age(now) < self.length / 10 * 8
    }

    /// The time until KILL. The last tenth is left for clocks that run apart, and for processes to die in.
    pub fn grace_left(&self, now: Uptime) -> Duration {
        (self.length / 10 * 9).saturating_sub(self.age(now))
    }

    fn age(&self, now: Uptime) -> Duration {
        Duration::from_millis(now.milliseconds.saturating_sub(self.asked_at.milliseconds))
    }
}
