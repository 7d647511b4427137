//! When a provider that has refused a request for its rate will take one again.

use jiff::{SignedDuration, Timestamp};
use std::collections::BTreeMap;
use std::time::Duration;

const DEFAULT_WAIT: SignedDuration = SignedDuration::from_secs(60);
const SHORTEST_WAIT: SignedDuration = SignedDuration::from_secs(1);
/// The longest windows are a week.
const MAX_WAIT: SignedDuration = SignedDuration::from_hours(8 * 24);

/// The time to try again, if the response is a rate limit.
pub fn rate_limit<'a>(
    status: u16,
    headers: impl IntoIterator<Item = (&'a str, &'a str)>,
    now: Timestamp,
) -> Option<Timestamp> {
    if status != 429 {
        return None;
    }
    let headers: BTreeMap<_, _> =
        headers.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value.trim())).collect();
    let get = |name: &str| headers.get(name).copied();
    let number = |name: &str| get(name)?.parse::<f64>().ok();
    let after = |seconds: f64| now.checked_add(Duration::try_from_secs_f64(seconds).ok()?).ok();
    let since_1970 = |name: &str| Timestamp::from_second(get(name)?.parse().ok()?).ok();

    let told = number("retry-after-ms")
        .and_then(|milliseconds| after(milliseconds / 1000.0))
        .or_else(|| after(number("retry-after")?))
        .or_else(|| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(get("retry-after")?).ok())
        .or_else(|| since_1970("anthropic-ratelimit-unified-reset"));

    // Each limit as what is left of it, and when it is whole again.
    let limits = ["requests", "tokens", "input-tokens", "output-tokens"].into_iter().flat_map(|kind| {
        let anthropic = get(&format!("anthropic-ratelimit-{kind}-reset")).and_then(|time| time.parse().ok());
        let openai = get(&format!("x-ratelimit-reset-{kind}"))
            .and_then(|wait| after(humantime::parse_duration(wait).ok()?.as_secs_f64()));
        [
            (number(&format!("anthropic-ratelimit-{kind}-remaining")), anthropic),
            (number(&format!("x-ratelimit-remaining-{kind}")), openai),
        ]
    });
    let windows = ["primary", "secondary"].map(|window| {
        let left = number(&format!("x-codex-{window}-used-percent")).map(|used| 100.0 - used);
        (left, since_1970(&format!("x-codex-{window}-reset-at")))
    });
    let used_up = limits.chain(windows).filter(|(left, _)| left.is_some_and(|left| left <= 0.0));
    Some(reset_time(told.or_else(|| used_up.filter_map(|(_, reset)| reset).max()), now))
}

/// Makes a time to wait for out of what a provider or an agent said, if it said anything.
pub fn reset_time(said: Option<Timestamp>, now: Timestamp) -> Timestamp {
    let wait = said.map_or(DEFAULT_WAIT, |reset| reset.duration_since(now));
    now.checked_add(wait.clamp(SHORTEST_WAIT, MAX_WAIT)).unwrap_or(now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_providers_headers_give_the_wait() {
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        for (headers, seconds) in [
            ("Retry-After=30", 30),
            ("retry-after=30;retry-after-ms=2000", 2),
            ("retry-after=Tue, 01 Jan 2030 00:02:00 GMT", 120),
            ("anthropic-ratelimit-unified-reset=1893456500", 500),
            (
                "anthropic-ratelimit-tokens-remaining=0;anthropic-ratelimit-tokens-reset=2030-01-01T00:00:07Z",
                7,
            ),
            (
                "x-ratelimit-remaining-tokens=0;x-ratelimit-reset-tokens=6m0.5s;\
                 x-ratelimit-remaining-requests=9;x-ratelimit-reset-requests=20h",
                360,
            ),
            ("x-codex-primary-used-percent=100;x-codex-primary-reset-at=1893456900", 900),
            ("", 60),
            ("retry-after=-5", 60),
            ("retry-after=NaN", 60),
            ("retry-after=0", 1),
            ("retry-after=999999999", 8 * 24 * 3600),
        ] {
            let pairs = || headers.split(';').filter_map(|header| header.split_once('='));
            assert_eq!(
                rate_limit(429, pairs(), now).unwrap().duration_since(now).as_secs(),
                seconds,
                "{headers}"
            );
            assert_eq!(rate_limit(200, pairs(), now), None);
        }
    }
}
