//! Remembers what a remote service answered, for a time and up to a count.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use parking_lot::Mutex;
use tokio::time::Instant;

type Key = [u8; 32];

/// Keeps a very long time to live from overflowing the clock.
const LONGEST_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);

/// A key of fixed size, from which a token in `parts` cannot be recovered.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> [u8; 32] {
    let mut hash = Context::new(&SHA256);
    for part in parts {
        hash.update(&part.len().to_le_bytes());
        hash.update(part);
    }
    let mut key = Key::default();
    key.copy_from_slice(hash.finish().as_ref());
    key
}

/// When it is full, the entry that would expire first makes room.
pub struct ExpiringCache<V> {
    capacity: usize,
    state: Mutex<State<V>>,
}

struct State<V> {
    entries: HashMap<Key, (Instant, V)>,
    by_expiry: BTreeSet<(Instant, Key)>,
}

impl<V: Clone> ExpiringCache<V> {
    /// Allocates nothing until it is used.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, state: Mutex::new(State { entries: HashMap::new(), by_expiry: BTreeSet::new() }) }
    }

    /// The value under `key`, unless its time is up.
    pub fn get(&self, key: &[u8; 32]) -> Option<V> {
        let state = self.state.lock();
        state.entries.get(key).filter(|(expiry, _)| *expiry > Instant::now()).map(|(_, value)| value.clone())
    }

    /// Keeps `value` for at most `ttl`, which may be zero.
    pub fn insert(&self, key: [u8; 32], value: V, ttl: Duration) {
        let now = Instant::now();
        let expiry = now + ttl.min(LONGEST_LIFE);
        let mut state = self.state.lock();
        if let Some((replaced, _)) = state.entries.insert(key, (expiry, value)) {
            state.by_expiry.remove(&(replaced, key));
        }
        state.by_expiry.insert((expiry, key));
        while let Some(&(first, key)) = state.by_expiry.first()
            && (first <= now || state.entries.len() > self.capacity)
        {
            state.by_expiry.pop_first();
            state.entries.remove(&key);
        }
    }

    /// Forgets `key` before its time.
    pub fn remove(&self, key: &[u8; 32]) {
        let mut state = self.state.lock();
        if let Some((expiry, _)) = state.entries.remove(key) {
            state.by_expiry.remove(&(expiry, *key));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn entries_leave_by_age_and_by_count() {
        let cache = ExpiringCache::new(2);
        let kept = || [1, 2, 3, 4].into_iter().filter_map(|n| cache.get(&[n; 32])).collect::<Vec<u8>>();
        for (n, seconds) in [(1, 5), (2, 10), (1, 30), (3, 20), (4, 0)] {
            cache.insert([n; 32], n, Duration::from_secs(seconds));
        }
        assert_eq!(kept(), [1, 3]);
        tokio::time::advance(Duration::from_secs(20)).await;
        assert_eq!(kept(), [1]);
    }

    #[test]
    fn the_borders_between_parts_count() {
        assert_ne!(digest([&b"ab"[..], b"c"]), digest([&b"a"[..], b"bc"]));
    }
}
