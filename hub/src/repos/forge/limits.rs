//! Keeps one token's requests within its forge's rate limits.

use super::http::header;
use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use std::collections::HashMap;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

const DEFAULT_WAIT: i64 = 60;
const MAX_WAIT: i64 = 3600;
/// GitHub asks for this.
const BETWEEN_WRITES: Duration = Duration::from_secs(1);
/// A forge that tells of a limit has one for each minute too.
const BETWEEN_POLLS: Duration = Duration::from_millis(80);
const MAX_CACHED_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Limits {
    /// Until when the forge has asked to be left alone.
    until: Mutex<Timestamp>,
    next_write: Mutex<Option<Instant>>,
    next_poll: Mutex<Option<Instant>>,
    /// Polls go one at a time.
    polling: tokio::sync::Mutex<()>,
    /// Answers that have an `ETag`, by URL, with their size in all. GitHub does not count a request that they spare.
    cached: Mutex<(HashMap<String, Cached>, usize)>,
}

type Cached = (HeaderMap, Bytes);

impl Limits {
    pub(super) fn until(&self) -> Timestamp {
        *self.until.lock()
    }

    pub(super) fn note_reached(&self, headers: &HeaderMap) {
        *self.until.lock() = end_of_limit(headers, crate::clock::now());
    }

    pub(super) fn note_answer(&self, headers: &HeaderMap, is_counted: bool) {
        let has_limit = headers.contains_key("x-ratelimit-limit") || headers.contains_key("ratelimit-limit");
        let pauses = [
            has_limit.then_some(BETWEEN_POLLS),
            is_counted.then(|| pause_in_polling(headers, crate::clock::now())),
        ];
        let next = Instant::now() + pauses.into_iter().flatten().max().unwrap_or_default();
        let mut next_poll = self.next_poll.lock();
        *next_poll = (*next_poll).max(Some(next));
    }

    pub(super) async fn turn_to_poll(&self) -> tokio::sync::MutexGuard<'_, ()> {
        let turn = self.polling.lock().await;
        let next = *self.next_poll.lock();
        sleep_until(next.unwrap_or_else(Instant::now)).await;
        turn
    }

    pub(super) async fn turn_to_write(&self) {
        let turn = {
            let mut next = self.next_write.lock();
            let turn = next.map_or(Instant::now(), |next| next.max(Instant::now()));
            *next = Some(turn + BETWEEN_WRITES);
            turn
        };
        sleep_until(turn).await;
    }

    pub(super) fn cached(&self, url: &str) -> Option<(HeaderMap, Bytes)> {
        self.cached.lock().0.get(url).cloned()
    }

    pub(super) fn cache(&self, url: &str, headers: &HeaderMap, body: &Bytes) {
        let size = |body: &Bytes| body.len() + 2048;
        let (answers, bytes) = &mut *self.cached.lock();
        if *bytes > MAX_CACHED_BYTES {
            (*answers, *bytes) = Default::default();
        }
        let replaced = answers.insert(url.to_owned(), (headers.clone(), body.clone()));
        *bytes = *bytes + size(body) - replaced.map_or(0, |(_, old)| size(&old));
    }
}

fn number(headers: &HeaderMap, name: &str) -> Option<i64> {
    header(headers, name)?.parse().ok()
}

/// Polls are free to use half of a limit. They then spread out, so that a tenth is left for publishing and for people.
fn pause_in_polling(headers: &HeaderMap, now: Timestamp) -> Duration {
    let of = |name| {
        number(headers, &format!("x-ratelimit-{name}")).or(number(headers, &format!("ratelimit-{name}")))
    };
    // GitLab's `limit` is for a minute, and its other figures are for the whole period.
    let whole = of("observed").zip(of("remaining")).map(|(used, left)| used.saturating_add(left));
    match (whole.or(of("limit")), of("remaining"), of("reset")) {
        (Some(limit), Some(left), Some(reset)) if left < limit / 2 => {
            let seconds = reset.saturating_sub(now.as_second()).clamp(0, MAX_WAIT);
            Duration::from_millis((1000 * seconds / left.saturating_sub(limit / 10).max(1)).unsigned_abs())
        }
        _ => Duration::ZERO,
    }
}

fn end_of_limit(headers: &HeaderMap, now: Timestamp) -> Timestamp {
    let number = |name| number(headers, name);
    // GitHub says when its hourly limit starts anew even if it was another limit that was reached.
    let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    let until_reset = reset.or(number("ratelimit-reset")).map(|at| at.saturating_sub(now.as_second()));
    let seconds = number("retry-after").or(until_reset).unwrap_or(DEFAULT_WAIT);
    now + SignedDuration::from_secs(seconds.clamp(1, MAX_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_lasts_as_long_as_the_forge_says_within_bounds() {
        let now = Timestamp::from_second(1000).unwrap();
        for (headers, seconds) in [
            (&[("retry-after", "7"), ("ratelimit-reset", "1500")][..], 7),
            (&[("ratelimit-reset", "1500")], 500),
            (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1200")], 200),
            (&[("x-ratelimit-remaining", "9"), ("x-ratelimit-reset", "1200")], 60),
            (&[("ratelimit-reset", "-9223372036854775808")], 1),
            (&[("retry-after", "9223372036854775807")], 3600),
            (&[("retry-after", "soon")], 60),
        ] {
            let map =
                headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!(end_of_limit(&map, now).as_second() - 1000, seconds, "{headers:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn writes_that_come_together_go_a_second_apart() {
        let (limits, began) = (Limits::default(), Instant::now());
        let write = async || (limits.turn_to_write().await, began.elapsed().as_secs()).1;
        assert_eq!(tokio::join!(write(), write(), write()), (0, 1, 2));
    }

    /// Each request takes 50 ms, and the poller never rests.
    #[test]
    fn polling_without_end_leaves_a_tenth_of_the_limit() {
        let (mut elapsed, mut left) = (Duration::ZERO, 5000);
        while elapsed < Duration::from_secs(3600) {
            left -= 1;
            let headers =
                [("limit", 5000), ("remaining", left), ("reset", 3600)].map(|(name, value): (_, i64)| {
                    (format!("x-ratelimit-{name}").parse().unwrap(), value.into())
                });
            elapsed += Duration::from_millis(50)
                + pause_in_polling(&headers.into_iter().collect(), Timestamp::UNIX_EPOCH + elapsed);
        }
        assert!((480..700).contains(&left), "{left}");
    }
}
