//! Kubernetes' functions on lists: `isSorted`, `sum`, `min`, `max`, `indexOf` and `lastIndexOf`.

use std::cmp::Ordering;

use super::arguments::Arguments;
use super::cost::MAX_NESTING;
use crate::function::{Estimate, Operand, Overload, Range, Run, TRAVERSAL};
use crate::{CALL_LIMIT, Error, List, Type, Value, work};

/// The types whose values have an order.
pub const ORDERED: [Type; 8] =
    [Type::Int, Type::Uint, Type::Double, Type::Bool, Type::Duration, Type::Timestamp, Type::String, Type::Bytes];

pub fn overloads() -> Vec<Overload> {
    let of = |item: &Type, name, result: &Type, run: Run| {
        Overload::member(name, [Type::list(item.clone())], result.clone(), run)
    };
    let search = |name, run: Run| Overload::member(name, [Type::list(Type::Param(0)), Type::Param(0)], Type::Int, run);
    let mut overloads = vec![
        of(&Type::Int, "sum", &Type::Int, |args| sum(args.list(0)?, Value::Int(0))),
        of(&Type::Uint, "sum", &Type::Uint, |args| sum(args.list(0)?, Value::Uint(0))),
        of(&Type::Double, "sum", &Type::Double, |args| sum(args.list(0)?, Value::Double(0.0))),
        of(&Type::Duration, "sum", &Type::Duration, |args| sum(args.list(0)?, Value::Duration(0))),
        search("indexOf", |args| position(args, 0..args.list(0)?.len())),
        search("lastIndexOf", |args| position(args, (0..args.list(0)?.len()).rev())),
    ];
    for item in &ORDERED {
        overloads.extend([
            of(item, "isSorted", &Type::Bool, is_sorted),
            of(item, "min", item, |args| extreme(args.list(0)?, "min", Ordering::Less)),
            of(item, "max", item, |args| extreme(args.list(0)?, "max", Ordering::Greater)),
        ]);
    }
    overloads.into_iter().map(|overload| overload.estimate(estimate).cost(|args, _| traversal(&args[0]))).collect()
}

pub fn is_ordered(value: &Value<'_>) -> bool {
    use Value::{Bool, Bytes, Double, Duration, Int, String, Timestamp, Uint};
    matches!(value, Int(_) | Uint(_) | Double(_) | Bool(_) | Duration(_) | Timestamp(_) | String(_) | Bytes(_))
}

fn ordered<'a>(item: Result<Value<'a>, Error>) -> Result<Value<'a>, Error> {
    Some(item?).filter(is_ordered).ok_or_else(Error::no_overload)
}

/// Two items that cannot be compared count as equal here and in [`extreme`], as they do upstream.
fn is_sorted<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let mut previous: Option<Value<'a>> = None;
    for item in args.list(0)?.iter() {
        let item = ordered(item)?;
        if previous.is_some_and(|previous| previous.compare(&item).is_ok_and(Ordering::is_gt)) {
            return Ok(false.into());
        }
        previous = Some(item);
    }
    Ok(true.into())
}

fn extreme<'a>(list: &List<'a>, name: &str, wanted: Ordering) -> Result<Value<'a>, Error> {
    let mut items = list.iter().map(ordered);
    let first = items.next().ok_or_else(|| Error::new(format!("{name} called on empty list")))??;
    items.try_fold(first, |best, item| {
        item.map(|item| if item.compare(&best).is_ok_and(|order| order == wanted) { item } else { best })
    })
}

/// The first item decides the type, since that of a dynamic list is not known sooner.
fn sum<'a>(list: &List<'a>, zero: Value<'a>) -> Result<Value<'a>, Error> {
    let mut items = list.iter();
    let first = items.next().unwrap_or(Ok(zero))?;
    if !matches!(first, Value::Int(_) | Value::Uint(_) | Value::Double(_) | Value::Duration(_)) {
        return Err(Error::no_overload());
    }
    items.try_fold(first, |total, item| {
        let (total, kind) = match (total, item?) {
            (Value::Int(left), Value::Int(right)) => (left.checked_add(right).map(Value::Int), "integer"),
            (Value::Uint(left), Value::Uint(right)) => (left.checked_add(right).map(Value::Uint), "unsigned integer"),
            (Value::Duration(left), Value::Duration(right)) => {
                (left.checked_add(right).map(Value::Duration), "integer")
            }
            (Value::Double(left), Value::Double(right)) => return Ok(Value::Double(left + right)),
            _ => return Err(Error::no_overload()),
        };
        total.ok_or_else(|| Error::new(format!("{kind} overflow")))
    })
}

fn position(args: &[Value<'_>], indexes: impl Iterator<Item = usize>) -> Result<Value<'static>, Error> {
    let list = args.list(0)?;
    for index in indexes {
        if list.get(index)?.equals(&args[1]) {
            return Ok(Value::Int(index as i64));
        }
    }
    Ok(Value::Int(-1))
}

fn estimate(operands: &[Operand<'_>]) -> Estimate {
    let list = operands[0];
    Estimate::of(match list.ty {
        Type::List(item) if matches!(**item, Type::String | Type::Bytes) => {
            list.size * (Range::exactly(1) + list.item_size.scaled(TRAVERSAL))
        }
        Type::List(_) => list.size,
        _ => list.size.scaled(TRAVERSAL),
    })
}

/// The cost of reading all of a value.
pub fn traversal(value: &Value<'_>) -> u64 {
    walk(value, 0).unwrap_or(CALL_LIMIT + 1)
}

fn walk(value: &Value<'_>, depth: usize) -> Option<u64> {
    // A list may hold another many times over, and short strings are free, so the walk itself needs a bound.
    work::spend(work::VISIT).ok().filter(|()| depth <= MAX_NESTING)?;
    let inner = |value: &Value<'_>| walk(value, depth + 1);
    match value {
        Value::String(text) => Some((text.len() as f64 * TRAVERSAL) as u64),
        Value::Bytes(bytes) => Some((bytes.len() as f64 * TRAVERSAL) as u64),
        Value::List(list) => list.iter().flatten().map(|item| inner(&item)).sum(),
        Value::Map(map) => map.iter().flatten().map(|(key, value)| Some(inner(&key)? + inner(&value)?)).sum(),
        _ => Some(1),
    }
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{fail, hold};

    #[test]
    fn lists_are_summed_ordered_and_searched() {
        hold(&[
            "[1, 1, 2].isSorted() && !['b', 'a'].isSorted() && [].isSorted() && [dyn(1), dyn('a')].isSorted()",
            "[1, 2].sum() == 3 && dyn([1.5, 2.0]).sum() == 3.5 && [duration('1s')].sum() == duration('1s')",
            "type([1.0].filter(x, false).sum()) == double",
            "[2, 1, 3].min() == 1 && ['a', 'b'].max() == 'b' && [dyn(1), dyn(2.5)].max() == 2.5",
            "[1, 2, 1].indexOf(1) == 0 && [1, 2, 1].lastIndexOf(1) == 2 && [[1]].indexOf([2]) == -1",
        ]);
        fail(&[
            ("[9223372036854775807, 1].sum()", "integer overflow"),
            ("dyn(['a']).sum()", "no such overload"),
            ("[dyn(1), dyn(1.0)].sum()", "no such overload"),
            ("[1].filter(x, false).min()", "min called on empty list"),
            ("dyn([[1]]).max()", "no such overload"),
        ]);
    }

    #[test]
    fn a_traversal_counts_scalars_and_tens_of_bytes() {
        let list = crate::Value::from(vec![1_i64.into(), "0123456789012345678".into(), vec![true.into()].into()]);
        assert_eq!(super::traversal(&list), 3);
    }
}
