//! The keywords for numbers. Their formats restrict nothing.

use std::cmp::Ordering;

use keelson_primitives::JsonExt;
use serde_json::{Number, Value};

use super::Validator;
use crate::place::Place;

/// Beyond this, a float no longer stands for one integer.
pub(crate) const MAX_EXACT_FLOAT: f64 = ((1_u64 << 53) - 1) as f64;

pub(super) struct Limits {
    minimum: Option<f64>,
    maximum: Option<f64>,
    excludes_minimum: bool,
    excludes_maximum: bool,
    factor: Option<f64>,
}

impl Limits {
    pub fn new(schema: &Value) -> Option<Limits> {
        let [minimum, maximum, factor] = ["minimum", "maximum", "multipleOf"].map(|name| schema.at(name).as_f64());
        let [excludes_minimum, excludes_maximum] =
            ["exclusiveMinimum", "exclusiveMaximum"].map(|it| schema.bool_at(it));
        minimum.or(maximum).or(factor).map(|_| Limits { minimum, maximum, excludes_minimum, excludes_maximum, factor })
    }

    pub fn has_fraction(&self) -> bool {
        [self.minimum, self.maximum, self.factor].into_iter().flatten().any(|limit| limit.fract() != 0.0)
    }
}

/// Whether a float is an integer but for the error of decimal fractions in binary.
pub(super) fn is_nearly_whole(float: f64) -> bool {
    float.abs() <= MAX_EXACT_FLOAT && (float - float.round()).abs() <= 1e-9 * float.abs()
}

impl Validator<'_> {
    /// As upstream, an integer is compared with limits that have lost their fractions.
    pub(super) fn number(&mut self, limits: &Limits, number: &Number, place: &Place) {
        let (value, float) = (Value::Number(number.clone()), number.as_f64().unwrap_or_default());
        if let Some(factor) = limits.factor {
            let (is_positive, divides) = match number.as_i64() {
                Some(integer) => (factor >= 1.0, integer.checked_rem(factor as i64) == Some(0)),
                None => (factor > 0.0, is_nearly_whole(float / factor)),
            };
            if !is_positive {
                self.invalid(place, &value, format_args!("needs a positive factor MultipleOf for its type: {factor}"));
            } else if !divides {
                self.invalid(place, &value, format_args!("should be a multiple of {factor}"));
            }
        }
        for (limit, is_excluded, side, wanted) in [
            (limits.minimum, limits.excludes_minimum, "greater", Ordering::Greater),
            (limits.maximum, limits.excludes_maximum, "less", Ordering::Less),
        ] {
            let Some(limit) = limit else { continue };
            let order = match number.as_i64() {
                Some(integer) => integer.cmp(&(limit as i64)),
                None => float.partial_cmp(&limit).unwrap_or(wanted),
            };
            if order != wanted && (is_excluded || order.is_ne()) {
                let equal = if is_excluded { "" } else { " or equal to" };
                self.invalid(place, &value, format_args!("should be {side} than{equal} {limit}"));
            }
        }
    }
}
