//! Lets equal values share one allocation, as the labels and specs of a workload's pods can.

use std::hash::{BuildHasher, Hash};

use parking_lot::Mutex;

const SLOTS: usize = 1024;

/// Remembers recent values of a type that is cheap to clone.
///
/// Values whose hashes collide displace each other. That only costs a copy, and the table never needs sweeping.
pub struct Sharing<T> {
    slots: Mutex<Vec<Option<T>>>,
}

impl<T: Clone + Eq + Hash> Default for Sharing<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Clone + Eq + Hash> Sharing<T> {
    /// Remembers nothing yet.
    pub const fn new() -> Self {
        Self { slots: Mutex::new(Vec::new()) }
    }

    /// An equal value that was seen before, or else this one.
    pub fn share(&self, value: T) -> T {
        let slot = foldhash::quality::FixedState::default().hash_one(&value) as usize % SLOTS;
        let mut slots = self.slots.lock();
        slots.resize(SLOTS, None);
        match &slots[slot] {
            Some(known) if *known == value => known.clone(),
            _ => slots[slot].insert(value).clone(),
        }
    }
}
