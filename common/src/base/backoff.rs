//! Pauses between tries: growing, bounded, and jittered so that a fleet does not retry in step.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
}

impl Backoff {
    pub async fn pause(&mut self) {
        let ceiling = FIRST.saturating_mul(1 << self.failures.min(10)).min(MAX_PAUSE);
        self.failures = self.failures.saturating_add(1);
        tokio::time::sleep(ceiling.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }

    pub fn is_fresh(&self) -> bool {
        self.failures == 0
    }
}
