//! A few things of several kinds, each made or being made. The oldest gives way.

use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use tokio::task::JoinHandle;

/// It gives `None` if the thing could not be made.
pub(crate) type Pending<T> = JoinHandle<Option<T>>;

pub(crate) struct Pool<K, T> {
    room: usize,
    /// Oldest first.
    entries: Mutex<VecDeque<Entry<K, T>>>,
}

struct Entry<K, T> {
    kind: K,
    since: Instant,
    making: Pending<T>,
}

impl<K: PartialEq, T> Pool<K, T> {
    pub(crate) fn new(room: usize) -> Self {
        Self { room, entries: Mutex::default() }
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry<K, T>>> {
        self.entries.lock()
    }

    /// Unless there are `most` of the kind already. Returns what has had to give way.
    pub(crate) fn add(&self, kind: K, most: usize, make: impl FnOnce() -> Pending<T>) -> Vec<Pending<T>> {
        let mut entries = self.entries();
        if entries.iter().filter(|entry| entry.kind == kind).count() < most.min(self.room) {
            entries.push_back(Entry { kind, since: Instant::now(), making: make() });
        }
        let excess = entries.len().saturating_sub(self.room);
        entries.drain(..excess).map(|entry| entry.making).collect()
    }

    /// The newest that is finished.
    pub(crate) fn take_finished(&self, kind: &K) -> Option<Pending<T>> {
        let mut entries = self.entries();
        let place = entries.iter().rposition(|entry| entry.kind == *kind && entry.making.is_finished())?;
        Some(entries.remove(place)?.making)
    }

    /// Or else the one that was begun first.
    pub(crate) fn take_soonest(&self, kind: &K) -> Option<Pending<T>> {
        self.take_finished(kind).or_else(|| {
            let mut entries = self.entries();
            let place = entries.iter().position(|entry| entry.kind == *kind)?;
            Some(entries.remove(place)?.making)
        })
    }

    pub(crate) fn take_all(&self, is_wanted: impl Fn(&K) -> bool) -> Vec<Pending<T>> {
        let mut entries = self.entries();
        let (taken, left): (VecDeque<_>, _) = entries.drain(..).partition(|entry| is_wanted(&entry.kind));
        *entries = left;
        taken.into_iter().map(|entry| entry.making).collect()
    }

    pub(crate) fn take_older_than(&self, age: Duration) -> Vec<Pending<T>> {
        let mut entries = self.entries();
        let old = entries.iter().take_while(|entry| entry.since.elapsed() >= age).count();
        entries.drain(..old).map(|entry| entry.making).collect()
    }
}
