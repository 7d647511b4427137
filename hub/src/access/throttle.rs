//! How often each caller may do something.

use muster_common::Error;
use muster_common::base::ids::Name;
use parking_lot::{Mutex, MutexGuard};
use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A caller who has been quiet may make this long's worth of requests at once.
const BURST: Duration = Duration::from_secs(10);
const MAX_FAILED_TOKENS_A_MINUTE: u32 = 20;
const MAX_RECORDED_DENIALS_A_MINUTE: u32 = 120;
const MAX_SELF_CHECKS_AT_ONCE: u32 = 20;
const MAX_CALLERS: usize = 100_000;
const MAX_HTTP_STREAMS: usize = 256;
const MAX_GRPC_STREAMS: usize = 1024;

pub(crate) struct Throttles {
    per_second: u32,
    by_key: Throttle<String>,
    by_address: Throttle<IpAddr>,
    failed_tokens: Throttle<IpAddr>,
    failed_api_tokens: Throttle<IpAddr>,
    /// The ids of those that have worked.
    proven_api_tokens: Mutex<HashSet<String>>,
    denials: Throttle<Name>,
    self_checks: Throttle<String>,
    /// Each open stream holds a clone.
    streams: Mutex<HashMap<(Name, bool), Arc<()>>>,
}

impl Throttles {
    pub(crate) fn new(per_second: u32) -> Self {
        let (cost, minute) = (Duration::from_secs(1) / per_second, Duration::from_secs(60));
        Self {
            per_second,
            by_key: Throttle::new(cost, BURST),
            by_address: Throttle::new(cost, BURST),
            failed_tokens: Throttle::new(minute / MAX_FAILED_TOKENS_A_MINUTE, minute),
            failed_api_tokens: Throttle::new(minute / MAX_FAILED_TOKENS_A_MINUTE, minute),
            proven_api_tokens: Mutex::default(),
            denials: Throttle::new(minute / MAX_RECORDED_DENIALS_A_MINUTE, minute),
            self_checks: Throttle::new(minute, minute * MAX_SELF_CHECKS_AT_ONCE),
            streams: Mutex::default(),
        }
    }

    pub(crate) fn request(&self, key_sha256: &str) -> Result<(), Error> {
        self.by_key.take(key_sha256.to_owned(), Instant::now()).then_some(()).ok_or_else(|| self.too_fast())
    }

    pub(crate) fn anonymous_request(&self, address: IpAddr) -> Result<(), Error> {
        self.by_address.take(network(address), Instant::now()).then_some(()).ok_or_else(|| self.too_fast())
    }

    pub(crate) fn may_try_token(&self, address: IpAddr) -> Result<(), Error> {
        if self.failed_tokens.has_room(&network(address), Instant::now()) {
            return self.anonymous_request(address);
        }
        Err(too_many_bad_tokens(address))
    }

    pub(crate) fn token_failed(&self, address: IpAddr) {
        self.failed_tokens.take(network(address), Instant::now());
    }

    /// `id` is that of the token, if it is good. Behind a proxy all callers share an address, so one who guesses must
    /// not lock out the tokens that are in use.
    pub(crate) fn try_api_token(&self, address: IpAddr, id: Option<&str>) -> Result<(), Error> {
        let (network, now) = (network(address), Instant::now());
        let mut proven = self.proven_api_tokens.lock();
        let has_room = match id {
            Some(id) if proven.contains(id) => true,
            Some(id) => self.failed_api_tokens.has_room(&network, now) && proven.insert(id.to_owned()),
            None => self.failed_api_tokens.take(network, now),
        };
        if proven.len() > MAX_CALLERS {
            proven.clear();
        }
        has_room.then_some(()).ok_or_else(|| too_many_bad_tokens(address))
    }

    /// Somebody who may change nothing must not be able to fill the disk with audit entries.
    pub(crate) fn may_add_entry(&self, caller: &Name) -> bool {
        self.denials.take(caller.clone(), Instant::now())
    }

    /// Each is a job on the hub's record.
    pub(crate) fn self_check(&self, key_sha256: &str) -> Result<(), Error> {
        self.self_checks.take(key_sha256.to_owned(), Instant::now()).then_some(()).ok_or_else(|| {
            Error::exhausted(format!(
                "a node may check itself {MAX_SELF_CHECKS_AT_ONCE} times, and then once a minute"
            ))
            .hint("wait, and try again")
        })
    }

    /// The stream counts for as long as the returned value lives. Over HTTP each takes a whole connection.
    pub(crate) fn open_stream(&self, person: &Name, is_over_http: bool) -> Result<Arc<()>, Error> {
        let limit = if is_over_http { MAX_HTTP_STREAMS } else { MAX_GRPC_STREAMS };
        let mut streams = self.streams.lock();
        let open = streams.entry((person.clone(), is_over_http)).or_default();
        if Arc::strong_count(open) > limit {
            return Err(Error::exhausted(format!("{person} has {limit} streams open, which is the most"))
                .hint("close some first"));
        }
        Ok(open.clone())
    }

    fn too_fast(&self) -> Error {
        Error::exhausted(format!(
            "too many requests: the hub takes {} a second from each caller",
            self.per_second
        ))
        .hint("slow down, or raise its `max_request_rate`")
    }
}

fn too_many_bad_tokens(address: IpAddr) -> Error {
    Error::exhausted(format!(
        "too many bad tokens have come from {address}, past {MAX_FAILED_TOKENS_A_MINUTE} a minute"
    ))
    .hint("wait a minute, and try again")
}

/// One machine has a whole /64 to choose from.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

/// A rate limiter (GCRA): one request for each `cost` of time, with bursts of up to `credit / cost`.
struct Throttle<K> {
    cost: Duration,
    credit: Duration,
    paid_off_at: Mutex<HashMap<K, Instant>>,
}

impl<K: Hash + Eq> Throttle<K> {
    fn new(cost: Duration, credit: Duration) -> Self {
        Self { cost, credit, paid_off_at: Mutex::default() }
    }

    fn debts(&self) -> MutexGuard<'_, HashMap<K, Instant>> {
        self.paid_off_at.lock()
    }

    fn after_one_more(&self, paid_off_at: Option<&Instant>, now: Instant) -> Option<Instant> {
        Some(paid_off_at.map_or(now, |at| now.max(*at)) + self.cost).filter(|at| *at <= now + self.credit)
    }

    fn has_room(&self, caller: &K, now: Instant) -> bool {
        self.after_one_more(self.debts().get(caller), now).is_some()
    }

    fn take(&self, caller: K, now: Instant) -> bool {
        let mut debts = self.debts();
        let Some(paid_off_at) = self.after_one_more(debts.get(&caller), now) else { return false };
        if debts.len() >= MAX_CALLERS {
            debts.retain(|_, at| *at > now);
            // Refusing newcomers instead would let a crowd lock everybody out.
            if debts.len() >= MAX_CALLERS / 2 {
                debts.clear();
            }
        }
        debts.insert(caller, paid_off_at);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_gets_a_burst_and_then_the_rate_whatever_others_do() {
        let (second, now) = (Duration::from_secs(1), Instant::now());
        let throttle = Throttle::new(second, second * 3);
        let taken = |caller, at| (0..10).filter(|_| throttle.take(caller, at)).count();
        assert_eq!([taken('a', now), taken('b', now)], [3, 3]);
        assert_eq!([taken('a', now + second), taken('a', now + second * 100)], [1, 3]);
    }

    #[test]
    fn a_crowd_of_callers_takes_bounded_memory() {
        let (throttle, now) = (Throttle::new(BURST, BURST), Instant::now());
        assert!((0..=MAX_CALLERS).all(|caller| throttle.take(caller, now)));
        assert!(throttle.debts().len() <= MAX_CALLERS);
    }

    #[test]
    fn the_addresses_of_one_ipv6_network_count_as_one() {
        let of = |address: &str| network(address.parse().unwrap());
        assert_eq!(of("2001:db8::1"), of("2001:db8::ffff:2"));
        assert_ne!(of("::ffff:192.0.2.1"), of("::ffff:192.0.2.2"));
    }
}
