//! How a function declares its overloads and what they cost.

use std::ops::{Add, Mul};

use crate::{Error, Type, Value};

/// Runs an overload. The receiver, if any, is the first argument. The evaluator has matched each argument's outermost
/// type against the overload's; the items of a list or map may be of any type.
pub type Run = for<'a> fn(&[Value<'a>]) -> Result<Value<'a>, Error>;

/// A [`Run`] that has done part of its work, such as compiling a regular expression, ahead of time.
pub type Prepared = Box<dyn for<'a> Fn(&[Value<'a>]) -> Result<Value<'a>, Error> + Send + Sync>;

/// Looks at a call's constant arguments (`None` where one is computed) when an expression is compiled.
pub type Prepare = fn(&[Option<&Value<'static>>]) -> Result<Option<Prepared>, Refusal>;

/// Why a constant argument makes an expression fail to compile.
#[derive(Debug)]
pub enum Refusal {
    /// Reported like a type error, at the argument with this index.
    Argument(usize, String),
    /// Reported without a position, as upstream does when it cannot instantiate a program.
    Program(String),
}

/// One signature of a function.
pub struct Overload {
    pub name: &'static str,
    /// Whether it is called as `first.name(rest)`.
    pub member: bool,
    pub params: Vec<Type>,
    pub result: Type,
    pub run: Run,
    pub estimate: fn(&[Operand<'_>]) -> Estimate,
    /// The cost of a finished call, from its arguments and its result (null if it failed).
    pub cost: fn(&[Value<'_>], &Value<'_>) -> u64,
    pub prepare: Option<Prepare>,
}

impl Overload {
    /// `name(params)`, at a cost of 1. The name may be qualified, as `sets.contains` is.
    pub fn global(name: &'static str, params: impl Into<Vec<Type>>, result: Type, run: Run) -> Overload {
        let estimate = |_: &[Operand<'_>]| Estimate::of(Range::exactly(1));
        Overload { name, member: false, params: params.into(), result, run, estimate, cost: |_, _| 1, prepare: None }
    }

    /// `first.name(rest)`, at a cost of 1.
    pub fn member(name: &'static str, params: impl Into<Vec<Type>>, result: Type, run: Run) -> Overload {
        Overload { member: true, ..Overload::global(name, params, result, run) }
    }

    pub fn estimate(self, estimate: fn(&[Operand<'_>]) -> Estimate) -> Overload {
        Overload { estimate, ..self }
    }

    pub fn cost(self, cost: fn(&[Value<'_>], &Value<'_>) -> u64) -> Overload {
        Overload { cost, ..self }
    }

    pub fn prepare(self, prepare: Prepare) -> Overload {
        Overload { prepare: Some(prepare), ..self }
    }
}

/// What is known of an argument before the expression runs.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub ty: &'a Type,
    /// [`Range::UNKNOWN`] if nothing bounds it.
    pub size: Range,
    /// The size of a list's items, or [`Range::UNKNOWN`].
    pub item_size: Range,
    pub literal: Option<&'a Value<'static>>,
}

/// The cost of a call without that of its arguments, and the size of its result.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub cost: Range,
    pub size: Option<Range>,
}

impl Estimate {
    pub fn of(cost: Range) -> Estimate {
        Estimate { cost, size: None }
    }

    pub fn sized(cost: Range, size: Range) -> Estimate {
        Estimate { cost, size: Some(size) }
    }
}

/// Bounds on a size or a cost. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    pub min: u64,
    pub max: u64,
}

impl Range {
    pub const UNKNOWN: Range = Range { min: 0, max: u64::MAX };

    pub const fn new(min: u64, max: u64) -> Range {
        Range { min, max }
    }

    pub const fn exactly(value: u64) -> Range {
        Range { min: value, max: value }
    }

    /// Multiplies by a cost factor, rounding up.
    pub fn scaled(self, factor: f64) -> Range {
        Range { min: scaled(self.min, factor), max: scaled(self.max, factor) }
    }

    pub fn union(self, other: Range) -> Range {
        Range { min: self.min.min(other.min), max: self.max.max(other.max) }
    }
}

impl Add for Range {
    type Output = Range;

    fn add(self, other: Range) -> Range {
        Range { min: self.min.saturating_add(other.min), max: self.max.saturating_add(other.max) }
    }
}

impl Mul for Range {
    type Output = Range;

    fn mul(self, other: Range) -> Range {
        Range { min: self.min.saturating_mul(other.min), max: self.max.saturating_mul(other.max) }
    }
}

/// The cost of reading one character or byte.
pub const TRAVERSAL: f64 = 0.1;

/// Multiplies by a cost factor, rounding up. It is done in floating point because upstream's figures are.
pub fn scaled(size: u64, factor: f64) -> u64 {
    (size as f64 * factor).ceil() as u64
}
