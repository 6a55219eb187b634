//! The keys that need work: each at most once, never with two workers, now or at a deadline.

use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::Backoff;
use crate::metrics::{self, Counts, Measured, Reading};

const BACKOFF: Backoff = Backoff { first: Duration::from_millis(5), longest: Duration::from_secs(300) };
/// Keeps deadlines that come from objects within what an `Instant` can hold.
const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

/// A work queue. Clones share it.
pub struct WorkQueue<K>(Arc<Shared<K>>);

struct Shared<K> {
    state: Mutex<State<K>>,
    changed: Notify,
}

struct State<K> {
    entries: HashMap<K, Entry>,
    ready: VecDeque<K>,
    deadlines: BTreeMap<Deadline, K>,
    deadlines_set: u64,
    counts: Counts,
}

/// The number tells equal instants apart.
type Deadline = (Instant, u64);

#[derive(Default)]
struct Entry {
    phase: Phase,
    deadline: Option<Deadline>,
    failures: u32,
    /// When it became ready, or was taken.
    since: Option<Instant>,
}

impl Entry {
    /// The seconds since the last call.
    fn lap(&mut self) -> f64 {
        let now = Instant::now();
        self.since.replace(now).map_or(0.0, |since| (now - since).as_secs_f64())
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Idle,
    Ready,
    Taken,
    /// Added again while taken.
    Outdated,
}

impl<K> Clone for WorkQueue<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        let state = State {
            entries: HashMap::default(),
            ready: VecDeque::new(),
            deadlines: BTreeMap::new(),
            deadlines_set: 0,
            counts: Counts::default(),
        };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new() }))
    }
}

impl<K: Send + 'static> WorkQueue<K> {
    /// Reports the queue in the process's metrics. [`drive`](crate::drive) does so for a controller's.
    pub fn measure_as(&self, name: &str) {
        metrics::register(name, &(self.0.clone() as Arc<dyn Measured>));
    }
}

impl<K: Send> Measured for Shared<K> {
    fn add_to(&self, reading: &mut Reading) {
        let state = self.state.lock();
        reading.counts.adds += state.counts.adds;
        reading.counts.retries += state.counts.retries;
        reading.counts.waits.absorb(&state.counts.waits);
        reading.counts.work.absorb(&state.counts.work);
        reading.depth += state.ready.len();
        let held = state.entries.values().filter(|entry| matches!(entry.phase, Phase::Taken | Phase::Outdated));
        reading.held_seconds.extend(held.filter_map(|entry| Some(entry.since?.elapsed().as_secs_f64())));
    }
}

impl<K: Clone + Eq + Hash> WorkQueue<K> {
    /// Queues a key. One that a worker holds is queued again when the worker is done.
    pub fn add(&self, key: K) {
        if self.0.state.lock().add(key) {
            self.0.changed.notify_waiters();
        }
    }

    /// Queues a key after `delay`, unless it already has an earlier deadline.
    pub fn add_after(&self, key: K, delay: Duration) {
        self.0.state.lock().add_after(key, delay);
        self.0.changed.notify_waiters();
    }

    /// Takes the next key, which must be given back to [`done`](Self::done) or [`failed`](Self::failed). Cancel safe.
    pub async fn next(&self) -> K {
        loop {
            let changed = self.0.changed.notified();
            let next = self.0.state.lock().take();
            match next {
                Ok(key) => return key,
                Err(Some(deadline)) => drop(tokio::time::timeout_at(deadline, changed).await),
                Err(None) => changed.await,
            }
        }
    }

    /// Gives a key back, and forgets its failures.
    pub fn done(&self, key: K) {
        if self.0.state.lock().release(key, 0) {
            self.0.changed.notify_waiters();
        }
    }

    /// Gives a key back to be tried again after a back-off. Returns how many times in a row it has failed.
    pub fn failed(&self, key: K) -> u32 {
        let mut state = self.0.state.lock();
        let failures = state.entries.get(&key).map_or(0, |entry| entry.failures).saturating_add(1);
        state.add_after(key.clone(), BACKOFF.delay(failures));
        state.counts.retries += 1;
        state.release(key, failures);
        self.0.changed.notify_waiters();
        failures
    }
}

impl<K: Clone + Eq + Hash> State<K> {
    /// Returns whether the key became ready.
    fn add(&mut self, key: K) -> bool {
        let entry = self.entries.entry(key.clone()).or_default();
        match entry.phase {
            Phase::Idle => {
                entry.phase = Phase::Ready;
                entry.lap();
                self.counts.adds += 1;
                self.ready.push_back(key);
                return true;
            }
            Phase::Taken => entry.phase = Phase::Outdated,
            Phase::Ready | Phase::Outdated => {}
        }
        false
    }

    fn add_after(&mut self, key: K, delay: Duration) {
        self.deadlines_set += 1;
        let deadline = (Instant::now() + delay.min(LONGEST_DELAY), self.deadlines_set);
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.deadline.is_none_or(|set| deadline < set) {
            if let Some(later) = entry.deadline.replace(deadline) {
                self.deadlines.remove(&later);
            }
            self.deadlines.insert(deadline, key);
        }
    }

    /// A ready key, or else the time at which there will be one.
    fn take(&mut self) -> Result<K, Option<Instant>> {
        while let Some(due) = self.deadlines.first_entry().filter(|first| first.key().0 <= Instant::now()) {
            let key = due.remove();
            self.entries.entry(key.clone()).or_default().deadline = None;
            self.add(key);
        }
        let key = self.ready.pop_front().ok_or_else(|| self.deadlines.keys().next().map(|first| first.0))?;
        let entry = self.entries.entry(key.clone()).or_default();
        entry.phase = Phase::Taken;
        self.counts.waits.observe(entry.lap());
        Ok(key)
    }

    /// Returns whether the key became ready.
    fn release(&mut self, key: K, failures: u32) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        entry.failures = failures;
        self.counts.work.observe(entry.lap());
        if std::mem::take(&mut entry.phase) == Phase::Outdated {
            return self.add(key);
        }
        if entry.deadline.is_none() {
            self.entries.remove(&key);
        }
        false
    }
}
