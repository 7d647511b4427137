//! The hub's time of day.

use jiff::Timestamp;

#[cfg(not(test))]
pub(crate) fn now() -> Timestamp {
    Timestamp::now()
}

/// It follows Tokio's clock, which a test can move on.
#[cfg(test)]
pub(crate) fn now() -> Timestamp {
    static START: std::sync::LazyLock<(Timestamp, std::time::Instant)> =
        std::sync::LazyLock::new(|| (Timestamp::now(), std::time::Instant::now()));
    let (time, instant) = *START;
    time + tokio::time::Instant::now().into_std().saturating_duration_since(instant)
}
