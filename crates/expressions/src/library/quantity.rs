//! `quantity` and arithmetic on quantities.

use std::any::Any;
use std::cmp::Ordering;

use keelson_primitives::{Quantity, QuantityError};

use super::arguments::Arguments;
use crate::function::{Overload, Run};
use crate::{Error, Opaque, Type, Value};

const NAME: &str = "kubernetes.Quantity";
const QUANTITY: Type = Type::Opaque(NAME);
/// The power of ten of the least amount.
const NANO: i64 = -9;
/// As many digits as an `i128` can always hold, with room for a sum.
const MAX_DIGITS: usize = 37;

pub fn overloads() -> Vec<Overload> {
    let unary = |name, result, run: Run| Overload::member(name, [QUANTITY], result, run);
    let binary = |name, result, run: Run| Overload::member(name, [QUANTITY, QUANTITY], result, run);
    let mut overloads = vec![
        Overload::global("quantity", [Type::String], QUANTITY, |args| {
            Amount::parse(args.str(0)?).map(Value::opaque).map_err(|error| Error::new(error.to_string()))
        })
        .reads_text(),
        Overload::global("isQuantity", [Type::String], Type::Bool, |args| {
            Ok(Quantity::parse(args.str(0)?).is_ok().into())
        })
        .reads_text(),
        // Upstream documents a method but declares a function.
        Overload::global("sign", [QUANTITY], Type::Int, |args| Ok(Value::Int(amount(args, 0)?.digits.signum() as i64))),
        unary("isInteger", Type::Bool, |args| Ok(amount(args, 0)?.to_integer().is_some().into())),
        unary("asInteger", Type::Int, |args| {
            amount(args, 0)?.to_integer().map(Value::Int).ok_or_else(|| Error::new("cannot convert value to integer"))
        }),
        unary("asApproximateFloat", Type::Double, |args| Ok(amount(args, 0)?.to_double().into())),
        binary("isGreaterThan", Type::Bool, |args| Ok(order(args)?.is_gt().into())),
        binary("isLessThan", Type::Bool, |args| Ok(order(args)?.is_lt().into())),
        binary("compareTo", Type::Int, |args| Ok(Value::Int(order(args)? as i64))),
    ];
    for other in [QUANTITY, Type::Int] {
        overloads.push(Overload::member("add", [QUANTITY, other.clone()], QUANTITY, |args| {
            Ok(Value::opaque(amount(args, 0)?.plus(amount(args, 1)?)))
        }));
        overloads.push(Overload::member("sub", [QUANTITY, other], QUANTITY, |args| {
            Ok(Value::opaque(amount(args, 0)?.plus(amount(args, 1)?.negated())))
        }));
    }
    overloads
}

fn amount(args: &[Value<'_>], index: usize) -> Result<Amount, Error> {
    match args[index] {
        Value::Int(number) => Ok(Amount { digits: number.into(), exponent: 0, is_compact: true }),
        _ => args.opaque(index).copied(),
    }
}

fn order(args: &[Value<'_>]) -> Result<Ordering, Error> {
    Ok(amount(args, 0)?.compare(amount(args, 1)?))
}

/// `digits` × 10^`exponent`.
///
/// [`Quantity`] will not do, since expressions can see how Go holds an amount: `1000m` and `1Pi` are no integers to it.
#[derive(Clone, Copy, Debug)]
struct Amount {
    digits: i128,
    exponent: i64,
    /// Whether Go has the digits in 64 bits, rather than in a decimal of any length.
    is_compact: bool,
}

impl Amount {
    fn parse(text: &str) -> Result<Amount, QuantityError> {
        let quantity = Quantity::parse(text)?;
        let unsigned = text.trim_start_matches(['+', '-']);
        let (number, suffix) = unsigned.split_at(unsigned.find(char::is_alphabetic).unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole_digits = whole.trim_start_matches('0').len().max(1);
        let rank = |prefix: &str| "numKMGTPE".find(&prefix.replace('k', "K")).unwrap_or(0) as i64;
        if let Some(prefix) = suffix.strip_suffix('i') {
            let is_compact = fraction.is_empty() && whole_digits as i64 + 3 * (rank(prefix) - 2) <= 14;
            let units = quantity.value();
            let nanos = ((quantity - Quantity::from_value(units)) * 1_000_000_000).value();
            let (digits, exponent) = if is_compact {
                (units.into(), 0)
            } else {
                (i128::from(units) * 1_000_000_000 + i128::from(nanos), NANO)
            };
            return Ok(Amount { digits, exponent, is_compact });
        }
        let power = match suffix {
            "" => 0,
            "n" | "u" | "m" => 3 * (rank(suffix) - 3),
            _ if suffix.len() == 1 => 3 * (rank(suffix) - 2),
            _ => suffix[1..].parse().map_err(|_| QuantityError::Suffix)?,
        };
        let exponent = power - fraction.len() as i64;
        let amount = Amount::rounded_up([whole, fraction].concat().trim_start_matches('0'), exponent);
        let amount = Amount { is_compact: whole_digits + fraction.len() <= 18 && exponent >= NANO, ..amount };
        Ok(if text.starts_with('-') { amount.negated() } else { amount })
    }

    /// Drops the digits below 10^-9, and those that do not fit.
    fn rounded_up(digits: &str, exponent: i64) -> Amount {
        let dropped = (NANO - exponent).max(digits.len().saturating_sub(MAX_DIGITS) as i64);
        let (kept, lost) = digits.split_at((digits.len() as i64 - dropped).max(0) as usize);
        let digits = kept.parse().unwrap_or(0) + i128::from(lost.bytes().any(|digit| digit != b'0'));
        Amount { digits, exponent: exponent + dropped, is_compact: false }
    }

    fn negated(self) -> Amount {
        Amount { digits: -self.digits, ..self }
    }

    /// The digits for an exponent no higher than this one's, if they fit.
    fn digits_at(self, exponent: i64) -> Option<i128> {
        if self.digits == 0 {
            return Some(0);
        }
        let digits = self.digits.checked_mul(10_i128.checked_pow((self.exponent - exponent).try_into().ok()?)?)?;
        (digits.unsigned_abs() <= 10_u128.pow(MAX_DIGITS as u32)).then_some(digits)
    }

    /// The power of ten just above the leading digit.
    fn magnitude(self) -> i64 {
        self.digits.unsigned_abs().checked_ilog10().map_or(NANO, |log| self.exponent + i64::from(log) + 1)
    }

    fn plus(self, other: Amount) -> Amount {
        let is_compact = self.is_compact && other.is_compact;
        if self.digits == 0 || other.digits == 0 {
            return Amount { is_compact, ..if other.digits == 0 { self } else { other } };
        }
        let finest_that_fits = self.magnitude().max(other.magnitude()) - MAX_DIGITS as i64;
        let exponent = self.exponent.min(other.exponent).max(finest_that_fits);
        let [left, right] = [self, other].map(|amount| {
            let divisor = u32::try_from(exponent - amount.exponent).ok().and_then(|power| 10_i128.checked_pow(power));
            divisor.map_or_else(|| amount.digits_at(exponent).unwrap_or(0), |divisor| amount.digits / divisor)
        });
        let fits = [left, right, left + right].into_iter().all(|digits| i64::try_from(digits).is_ok());
        Amount { digits: left + right, exponent, is_compact: is_compact && fits }
    }

    fn compare(self, other: Amount) -> Ordering {
        self.plus(other.negated()).digits.cmp(&0)
    }

    fn to_integer(self) -> Option<i64> {
        self.digits_at(0).filter(|_| self.is_compact && self.exponent >= 0)?.try_into().ok()
    }

    /// Go multiplies the digits by a power of ten, so `0.3` gives 0.30000000000000004. Long amounts count nanos.
    fn to_double(self) -> f64 {
        let scale = if self.is_compact { self.exponent } else { NANO };
        let number = |digits: i128, exponent: i64| format!("{digits}e{exponent}").parse().unwrap_or(f64::NAN);
        if self.digits == 0 { 0.0 } else { number(self.digits, self.exponent - scale) * number(1, scale) }
    }
}

impl Opaque for Amount {
    fn type_name(&self) -> &'static str {
        NAME
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        (other as &dyn Any).downcast_ref().is_some_and(|other| self.compare(*other).is_eq())
    }
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{fail, hold};

    #[test]
    fn quantities_compare_and_add() {
        hold(&[
            "quantity('200M') == quantity('0.2G') && quantity('1.5Ki') == quantity('1536')",
            "quantity('-0.1Ki') == quantity('-102.4') && quantity('1e-30') == quantity('1n')",
            "quantity('1E') == quantity('1e18') && quantity('1u') == quantity('1000n') && quantity('1k') == quantity('1E3')",
            "quantity('50Mi').isGreaterThan(quantity('50M')) && quantity('-1').isLessThan(quantity('0'))",
            "quantity('1e40').compareTo(quantity('1e41')) == -1 && quantity('1e2000000000').compareTo(quantity('1n')) == 1",
            "quantity('50k').add(20).sub(quantity('100k')).sub(-50000).asInteger() == 20",
            "quantity('0').sub(-9223372036854775808).isGreaterThan(quantity('9E'))",
            "sign(quantity('-1m')) == -1 && sign(quantity('0')) == 0",
            "isQuantity('1.3G') && isQuantity('Mi') && !isQuantity('1K') && !isQuantity(' 1') && !isQuantity('')",
        ]);
        fail(&[
            ("quantity('1x')", "quantities must match the regular expression"),
            ("quantity('1.5').asInteger()", "cannot convert value to integer"),
        ]);
    }

    #[test]
    fn conversions_follow_how_go_holds_the_amount() {
        hold(&[
            "['1.5k', '1Ti', '9E', '0e100'].all(text, quantity(text).isInteger())",
            "!['1000m', '1.0', '1.5Gi', '100Ti', '1Pi', '0m', '9223372036854775807', '10E']\
                .exists(text, quantity(text).isInteger())",
            "!quantity('0.5').add(quantity('0.5')).isInteger() && quantity('0m').add(1).isInteger()",
            "quantity('0.3').asApproximateFloat() == 0.30000000000000004",
            "quantity('9999999999999999999999999999999999999G').asApproximateFloat() == 1.0000000000000001e46",
        ]);
    }
}
