//! Who runs a second time, because the object changed after their first.

use std::collections::BTreeSet;

/// What the mutating policies, or the mutating webhooks, have done to one object.
#[derive(Default)]
pub struct Reinvocation {
    /// Those that ask to be reinvoked and have seen the object as it is now.
    current: BTreeSet<String>,
    /// Those that ask to be reinvoked and have not.
    due: BTreeSet<String>,
    is_second_round: bool,
    has_changed: bool,
}

impl Reinvocation {
    /// Whether the one called `key` sits this round out.
    pub fn skips(&self, key: &str) -> bool {
        self.is_second_round && !self.due.contains(key)
    }

    /// Notes a run. `is_if_needed` is its reinvocation policy.
    pub fn ran(&mut self, key: &str, has_changed: bool, is_if_needed: bool) {
        if has_changed {
            self.has_changed = true;
            self.outdate();
        }
        if is_if_needed {
            self.current.insert(key.to_owned());
        }
    }

    pub fn round(&self) -> u8 {
        self.is_second_round.into()
    }

    /// Notes that the object has changed.
    pub(super) fn outdate(&mut self) {
        self.due.append(&mut self.current);
    }

    /// Whether a run changed the object since this was last asked.
    pub(super) fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    pub(super) fn begin_second_round(&mut self) {
        self.is_second_round = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_that_asked_and_was_followed_by_a_change_runs_again() {
        let mut memory = Reinvocation::default();
        for (key, has_changed, is_if_needed) in [("never", true, false), ("early", false, true), ("last", true, true)] {
            assert!(!memory.skips(key));
            memory.ran(key, has_changed, is_if_needed);
        }
        memory.begin_second_round();
        assert_eq!(["never", "early", "last"].map(|key| memory.skips(key)), [true, false, true]);
        memory.ran("early", true, true);
        assert!(!memory.skips("last"));
    }
}
