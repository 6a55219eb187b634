//! The operators that evaluate all their operands, declared like any other function.

use std::cmp::Ordering;

use cel::common::ast::operators as names;
use jiff::SignedDuration;
use jiff::civil::DateTime;

use crate::function::{Estimate, Operand, Overload, Range, Run, TRAVERSAL, scaled};
use crate::{Error, Type, Value, work};

pub(crate) fn overloads() -> Vec<Overload> {
    use Type::{Bool, Bytes, Double, Duration, Int, String, Timestamp, Uint};
    let (a, b) = (Type::Param(0), Type::Param(1));
    let list = Type::list(a.clone());
    let closed = |name, ty: &Type, run| Overload::global(name, [ty.clone(), ty.clone()], ty.clone(), run);
    let test = |name, left: &Type, right: &Type, run| Overload::global(name, [left.clone(), right.clone()], Bool, run);

    let mut all = vec![
        Overload::global(names::LOGICAL_NOT, [Bool], Bool, negate),
        Overload::global(names::NEGATE, [Int], Int, negate),
        Overload::global(names::NEGATE, [Double], Double, negate),
        test(names::EQUALS, &a, &a, equal as Run).estimate(estimate_equality).cost(equality_cost),
        test(names::NOT_EQUALS, &a, &a, unequal).estimate(estimate_comparison).cost(comparison_cost),
        test(names::IN, &a, &list, contained)
            .estimate(|args| Estimate::of(args[1].size))
            .cost(|args, _| args[1].size()),
        test(names::IN, &a, &Type::map(a.clone(), b), contained),
        closed(names::MODULO, &Int, remainder as Run),
        closed(names::MODULO, &Uint, remainder),
        closed(names::ADD, &list, add).estimate(|args| Estimate::sized(Range::exactly(1), args[0].size + args[1].size)),
        closed(names::ADD, &Duration, add),
        closed(names::SUBSTRACT, &Duration, subtract),
        Overload::global(names::ADD, [Timestamp, Duration], Timestamp, add),
        Overload::global(names::ADD, [Duration, Timestamp], Timestamp, add),
        Overload::global(names::SUBSTRACT, [Timestamp, Duration], Timestamp, subtract),
        Overload::global(names::SUBSTRACT, [Timestamp, Timestamp], Duration, subtract),
    ];
    for text in [&String, &Bytes] {
        let cost = |args: &[Value<'_>], _: &Value<'_>| scaled(args[0].size() + args[1].size(), TRAVERSAL);
        all.push(closed(names::ADD, text, add).estimate(estimate_concatenation).cost(cost));
    }
    let numbers = [Int, Uint, Double];
    let arithmetic: [(_, Run); 4] =
        [(names::ADD, add), (names::SUBSTRACT, subtract), (names::MULTIPLY, multiply), (names::DIVIDE, divide)];
    for (name, run) in arithmetic {
        all.extend(numbers.iter().map(|number| closed(name, number, run)));
    }
    let orders: [(_, Run); 4] = [
        (names::LESS, |args| ordered(args, Ordering::is_lt)),
        (names::LESS_EQUALS, |args| ordered(args, Ordering::is_le)),
        (names::GREATER, |args| ordered(args, Ordering::is_gt)),
        (names::GREATER_EQUALS, |args| ordered(args, Ordering::is_ge)),
    ];
    for (name, run) in orders {
        for left in &numbers {
            all.extend(numbers.iter().map(|right| test(name, left, right, run)));
        }
        all.extend([Bool, Duration, Timestamp].map(|ty| test(name, &ty, &ty, run)));
        all.extend(
            [String, Bytes].map(|ty| test(name, &ty, &ty, run).estimate(estimate_comparison).cost(comparison_cost)),
        );
    }
    all
}

fn estimate_concatenation(args: &[Operand<'_>]) -> Estimate {
    let size = args[0].size + args[1].size;
    Estimate::sized(size.scaled(TRAVERSAL), size)
}

fn estimate_comparison(args: &[Operand<'_>]) -> Estimate {
    let shorter = args[0].size.max.min(args[1].size.max);
    Estimate::of(Range::new(shorter.min(1), shorter).scaled(TRAVERSAL))
}

/// Upstream has figures for `==` on its own types, and none for `!=`.
fn estimate_equality(args: &[Operand<'_>]) -> Estimate {
    let longest = match args[0].ty {
        Type::Opaque(_) if args[0].ty != args[1].ty => return estimate_comparison(args),
        Type::Opaque("kubernetes.NamedFormat") => 64,
        Type::Opaque("kubernetes.URL") if args[1].size != Range::UNKNOWN => args[1].size.max,
        Type::Opaque(_) => 1,
        _ => return estimate_comparison(args),
    };
    Estimate::of(Range::new(1, longest).scaled(TRAVERSAL))
}

fn comparison_cost(args: &[Value<'_>], _: &Value<'_>) -> u64 {
    let shorter = match args {
        // A character has at most four bytes, so the far longer string need not be counted.
        [Value::String(a), Value::String(b)] if a.len() <= b.len() / 4 => args[0].size(),
        [Value::String(a), Value::String(b)] if b.len() <= a.len() / 4 => args[1].size(),
        _ => args[0].size().min(args[1].size()),
    };
    scaled(shorter, TRAVERSAL)
}

fn equality_cost(args: &[Value<'_>], result: &Value<'_>) -> u64 {
    if matches!(args[0], Value::Opaque(_)) { 1 } else { comparison_cost(args, result) }
}

fn equal<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    args[0].try_equals(&args[1]).map(Value::Bool)
}

fn unequal<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    args[0].try_equals(&args[1]).map(|equal| Value::Bool(!equal))
}

fn ordered<'a>(args: &[Value<'a>], wanted: fn(Ordering) -> bool) -> Result<Value<'a>, Error> {
    args[0].compare(&args[1]).map(|order| Value::Bool(wanted(order)))
}

fn contained<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [key, Value::Map(map)] => Ok(map.get(key)?.is_some().into()),
        [wanted, Value::List(list)] => {
            for item in list.iter() {
                if wanted.try_equals(&item?)? {
                    return Ok(true.into());
                }
            }
            Ok(false.into())
        }
        _ => Err(Error::no_overload()),
    }
}

fn negate<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [Value::Bool(value)] => Ok(Value::Bool(!value)),
        [Value::Int(number)] => signed(number.checked_neg()).map(Value::Int),
        [Value::Double(number)] => Ok(Value::Double(-number)),
        _ => Err(Error::no_overload()),
    }
}

fn add<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [Value::Int(a), Value::Int(b)] => signed(a.checked_add(*b)).map(Value::Int),
        [Value::Uint(a), Value::Uint(b)] => unsigned(a.checked_add(*b)),
        [Value::Double(a), Value::Double(b)] => Ok(Value::Double(a + b)),
        [Value::String(a), Value::String(b)] => work::spend(a.len() + b.len()).map(|()| [&**a, &**b].concat().into()),
        [Value::Bytes(a), Value::Bytes(b)] => {
            work::spend(a.len() + b.len()).map(|()| Value::Bytes([&**a, &**b].concat().into()))
        }
        [Value::List(a), Value::List(b)] => a.concatenate(b).map(Value::List),
        [Value::Duration(a), Value::Duration(b)] => signed(a.checked_add(*b)).map(Value::Duration),
        [Value::Timestamp(time), Value::Duration(nanos)] | [Value::Duration(nanos), Value::Timestamp(time)] => {
            timestamp(time.checked_add(SignedDuration::from_nanos(*nanos)).ok())
        }
        _ => Err(Error::no_overload()),
    }
}

fn subtract<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [Value::Int(a), Value::Int(b)] => signed(a.checked_sub(*b)).map(Value::Int),
        [Value::Uint(a), Value::Uint(b)] => unsigned(a.checked_sub(*b)),
        [Value::Double(a), Value::Double(b)] => Ok(Value::Double(a - b)),
        [Value::Duration(a), Value::Duration(b)] => signed(a.checked_sub(*b)).map(Value::Duration),
        [Value::Timestamp(a), Value::Timestamp(b)] => {
            signed(a.duration_since(*b).as_nanos().try_into().ok()).map(Value::Duration)
        }
        [Value::Timestamp(time), Value::Duration(nanos)] => {
            timestamp(time.checked_sub(SignedDuration::from_nanos(*nanos)).ok())
        }
        _ => Err(Error::no_overload()),
    }
}

fn multiply<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [Value::Int(a), Value::Int(b)] => signed(a.checked_mul(*b)).map(Value::Int),
        [Value::Uint(a), Value::Uint(b)] => unsigned(a.checked_mul(*b)),
        [Value::Double(a), Value::Double(b)] => Ok(Value::Double(a * b)),
        _ => Err(Error::no_overload()),
    }
}

fn divide<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [_, Value::Int(0) | Value::Uint(0)] => Err(Error::new("division by zero")),
        [Value::Int(a), Value::Int(b)] => signed(a.checked_div(*b)).map(Value::Int),
        [Value::Uint(a), Value::Uint(b)] => unsigned(a.checked_div(*b)),
        [Value::Double(a), Value::Double(b)] => Ok(Value::Double(a / b)),
        _ => Err(Error::no_overload()),
    }
}

fn remainder<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    match args {
        [_, Value::Int(0) | Value::Uint(0)] => Err(Error::new("modulus by zero")),
        [Value::Int(a), Value::Int(b)] => signed(a.checked_rem(*b)).map(Value::Int),
        [Value::Uint(a), Value::Uint(b)] => unsigned(a.checked_rem(*b)),
        _ => Err(Error::no_overload()),
    }
}

fn signed(result: Option<i64>) -> Result<i64, Error> {
    result.ok_or_else(|| Error::new("integer overflow"))
}

fn unsigned<'a>(result: Option<u64>) -> Result<Value<'a>, Error> {
    result.map(Value::Uint).ok_or_else(|| Error::new("unsigned integer overflow"))
}

fn timestamp<'a>(result: Option<DateTime>) -> Result<Value<'a>, Error> {
    let in_range = result.filter(|time| time.year() >= 1);
    in_range.map(Value::Timestamp).ok_or_else(|| Error::new("timestamp overflow"))
}
