//! Cost formulas that several libraries share, and the bounds on what one call may do.

use crate::function::{Estimate, Operand, Overload, Range, TRAVERSAL, scaled};
use crate::{CALL_LIMIT, Error, MAX_SIZE, Value, work};

/// The cost of making a list.
pub const NEW_LIST: u64 = 10;
/// The states that a character of a regular expression is taken to add.
pub const STATES_PER_CHARACTER: f64 = 0.25;
/// The most items that one call may put in a list.
pub const MAX_ITEMS: usize = 1_000_000;
/// How far a function follows lists and maps into each other.
pub const MAX_NESTING: usize = 128;

impl Overload {
    /// Costs one pass over the first argument.
    pub(super) fn reads_text(self) -> Overload {
        self.estimate(|operands| Estimate::of(operands[0].size.scaled(TRAVERSAL))).cost(|args, _| one_pass(&args[0]))
    }

    /// Costs one pass over the first argument, whose size the result is taken to have.
    pub(super) fn rewrites_text(self) -> Overload {
        self.reads_text().estimate(|operands| Estimate::sized(operands[0].size.scaled(TRAVERSAL), operands[0].size))
    }
}

pub fn one_pass(value: &Value<'_>) -> u64 {
    scaled(value.size(), TRAVERSAL)
}

pub fn two_passes(value: &Value<'_>) -> u64 {
    scaled(value.size(), 2.0 * TRAVERSAL)
}

/// Counts the memory of a result as work. Upstream prices some calls by their input alone, so that a loop could fill
/// memory with their results at almost no cost.
pub fn stored<'a>(result: impl Into<Value<'a>>) -> Result<Value<'a>, Error> {
    let result = result.into();
    work::spend(match &result {
        Value::String(text) => text.len(),
        Value::List(list) => list.len() * work::STORE,
        _ => 0,
    })?;
    Ok(result)
}

/// The cost of running a regular expression. An empty text still pays for the pattern.
pub fn search(text_size: u64, pattern_size: u64) -> u64 {
    scaled(text_size.saturating_add(1), TRAVERSAL).saturating_mul(scaled(pattern_size, STATES_PER_CHARACTER))
}

pub fn estimate_search(operands: &[Operand<'_>]) -> Range {
    let (text, pattern) = (operands[0].size, operands[1].size);
    Range::new(search(text.min, pattern.min), search(text.max, pattern.max))
}

/// Calls are charged when they return, so one that is sure to pass the limit must not start.
pub fn afford(cost: u64) -> Result<(), Error> {
    if cost > CALL_LIMIT { Err(Error::CostLimit) } else { Ok(()) }
}

/// Refuses to make a string of this many bytes if that is too many.
pub fn fit_bytes(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_SIZE { Err(Error::CostLimit) } else { Ok(()) }
}

/// Makes a list, unless it has too many items.
pub fn bounded_list<'a>(items: impl Iterator<Item = Value<'a>>) -> Result<Value<'a>, Error> {
    let items: Vec<_> = items.take(MAX_ITEMS + 1).collect();
    if items.len() > MAX_ITEMS { Err(Error::CostLimit) } else { stored(items) }
}
