//! The keywords for numbers, and the ranges of their formats.

use keelson_primitives::JsonExt;
use serde_json::{Number, Value};

use super::Validator;
use crate::node::{Kind, Node};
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

/// Whether the node's type and format can hold a number.
fn fits(node: &Node, float: f64) -> bool {
    let is_within = |bits: i32| float.fract() == 0.0 && (-(2_f64.powi(bits))..2_f64.powi(bits)).contains(&float);
    match (node.kind, node.constraints.format_name.as_str()) {
        (Kind::Integer, "int32") => is_within(31),
        (Kind::Integer, _) => is_within(63),
        (Kind::Number, "float") => (float as f32).is_finite(),
        _ => true,
    }
}

impl Validator<'_> {
    pub(super) fn number(&mut self, node: &Node, number: &Number, place: &Place) {
        let (value, float) = (Value::Number(number.clone()), number.as_f64().unwrap_or_default());
        // The largest integers round up to a float that is out of range.
        if !(fits(node, float) || number.is_i64() && node.constraints.format_name != "int32") {
            self.out_of_range(node, "Checked", place);
        }
        let Some(limits) = &node.constraints.limits else { return };
        if let Some(factor) = limits.factor {
            let (is_positive, divides) = match self.as_integers(node, number, factor, "MultipleOf", place) {
                Some((integer, factor)) => (factor > 0, integer.checked_rem(factor) == Some(0)),
                None => (factor > 0.0, is_nearly_whole(float / factor)),
            };
            if !is_positive {
                self.invalid(place, &value, format_args!("has a factor MultipleOf that must be positive: {factor}"));
            } else if !divides {
                self.invalid(place, &value, format_args!("should be a multiple of {factor}"));
            }
        }
        for (limit, is_excluded, name, side, wanted) in [
            (limits.minimum, limits.excludes_minimum, "Minimum boundary", "greater", std::cmp::Ordering::Greater),
            (limits.maximum, limits.excludes_maximum, "Maximum boundary", "less", std::cmp::Ordering::Less),
        ] {
            let Some(limit) = limit else { continue };
            let order = match self.as_integers(node, number, limit, name, place) {
                Some((integer, limit)) => integer.cmp(&limit),
                None => float.partial_cmp(&limit).unwrap_or(wanted),
            };
            if order != wanted && (is_excluded || order.is_ne()) {
                let equal = if is_excluded { "" } else { " or equal to" };
                self.invalid(place, &value, format_args!("should be {side} than{equal} {limit}"));
            }
        }
    }

    /// Upstream compares an integer with a limit that it has truncated, and refuses a limit that the type cannot hold.
    fn as_integers(&mut self, node: &Node, number: &Number, limit: f64, name: &str, at: &Place) -> Option<(i64, i64)> {
        if !fits(node, limit) {
            self.out_of_range(node, name, at);
            return None;
        }
        Some((number.as_i64()?, limit as i64))
    }

    fn out_of_range(&mut self, node: &Node, what: &str, place: &Place) {
        let format = match node.constraints.has_format {
            true => format!("with format {}", node.constraints.format_name),
            false => "(default format)".to_owned(),
        };
        self.unplaced(format_args!("{what} value must be of type {} {format} in {}", node.kind.name(), place.path()));
    }
}
