//! A second meter, for the time and memory that upstream's cost figures leave out.
//!
//! Comparing two large objects or joining two lists costs about 1 upstream, which relies on a deadline to stop a loop
//! of them. This crate has no clock, so such steps are counted here. The count belongs to the thread, because
//! [`Value::equals`](crate::Value::equals) is called from functions that know nothing of the evaluation.

use std::cell::Cell;

use crate::Error;

/// One unit is about a byte allocated, or a few nanoseconds.
pub(crate) const PER_EXPRESSION: u64 = 1 << 26;
pub(crate) const PER_BUDGET: u64 = 1 << 28;

/// Visiting one value or one node of the expression.
pub(crate) const VISIT: usize = 4;
/// Storing one value.
pub(crate) const STORE: usize = 32;
/// How many bytes one unit scans.
pub(crate) const SCAN_BYTES: usize = 32;

thread_local! {
    static LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
}

/// Fails from the moment that the allowance is used up.
pub(crate) fn spend(units: usize) -> Result<(), Error> {
    let left = LEFT.get().saturating_sub(units as u64);
    LEFT.set(left);
    if left == 0 { Err(Error::CostLimit) } else { Ok(()) }
}

/// Limits this thread's work until it is dropped.
pub(crate) struct Allowance {
    granted: u64,
    outer: u64,
}

impl Allowance {
    pub fn grant(granted: u64) -> Allowance {
        Allowance { granted, outer: LEFT.replace(granted) }
    }

    pub fn used(&self) -> u64 {
        self.granted - LEFT.get()
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        LEFT.set(self.outer.saturating_sub(self.used()));
    }
}
