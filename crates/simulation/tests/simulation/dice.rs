//! Seeded randomness that tasks can share.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

#[derive(Clone)]
pub struct Dice(Arc<Mutex<Rng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Rng::with_seed(seed))))
    }

    /// Dice whose throws do not depend on how often these are thrown from now on.
    pub fn split(&self) -> Self {
        Self::new(self.0.lock().u64(..))
    }

    pub fn percent(&self, chance: u32) -> bool {
        self.between(1..=100) <= chance
    }

    pub fn between(&self, range: RangeInclusive<u32>) -> u32 {
        self.0.lock().u32(range)
    }

    pub fn up_to(&self, longest: Duration) -> Duration {
        longest.mul_f64(self.0.lock().f64())
    }

    /// One of `choices`, or `None` if there are none. Either way it is one throw.
    pub fn pick<'a, T>(&self, choices: &'a [T]) -> Option<&'a T> {
        choices.get(self.0.lock().usize(..) % choices.len().max(1))
    }
}
