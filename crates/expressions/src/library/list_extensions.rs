//! Version 3 of cel-go's list extensions. `sortBy` is a macro that calls `@sortByAssociatedKeys`.

use std::cmp::Ordering;
use std::mem::discriminant;

use super::arguments::Arguments;
use super::cost::{MAX_ITEMS, MAX_NESTING, NEW_LIST, afford, bounded_list, stored};
use super::lists::{ORDERED, is_ordered};
use crate::function::{Estimate, Operand, Overload, Range, TRAVERSAL};
use crate::{Error, List, Type, Value, work};

/// What a call that makes a list costs before any item.
const BASE: u64 = 1 + NEW_LIST;
/// The cost of comparing two items, and two strings.
const PAIR: f64 = 2.0;
const PAIR_OF_TEXTS: f64 = PAIR + TRAVERSAL;

pub fn overloads() -> Vec<Overload> {
    let list = || Type::list(Type::Param(0));
    let by_result = |overload: Overload| overload.cost(|_, result| BASE + result.size());
    let flattening = |overload: Overload| {
        overload
            .estimate(|operands| {
                let levels = operands.get(1).map_or(1, |levels| count(levels).unwrap_or(u64::MAX));
                estimate(levels as f64, operands[0].size)
            })
            .cost(|args, _| {
                let levels = args.int(1).unwrap_or(1).max(0).unsigned_abs();
                args[0].size().saturating_mul(levels).saturating_add(BASE)
            })
    };
    let mut overloads = vec![
        by_result(Overload::member("slice", [list(), Type::Int, Type::Int], list(), slice)).estimate(|operands| {
            let (start, end) = (count(&operands[1]).unwrap_or(0), count(&operands[2]).unwrap_or(operands[0].size.max));
            estimate(1.0, Range::exactly(end.wrapping_sub(start)))
        }),
        by_result(Overload::global("lists.range", [Type::Int], Type::list(Type::Int), range))
            .estimate(|operands| estimate(1.0, Range::exactly(count(&operands[0]).unwrap_or(u64::MAX)))),
        by_result(Overload::member("reverse", [list()], list(), reverse))
            .estimate(|operands| estimate(1.0, operands[0].size)),
        flattening(Overload::member("flatten", [Type::list(list())], list(), flatten)),
        flattening(Overload::member("flatten", [Type::list(Type::Dyn), Type::Int], Type::list(Type::Dyn), flatten)),
        Overload::member("distinct", [list()], list(), distinct).estimate(estimate_pairs).cost(|args, _| pairs(args)),
    ];
    for key in ORDERED {
        let estimate = if matches!(key, Type::String | Type::Bytes) { estimate_text_pairs } else { estimate_pairs };
        let keys = || Type::list(key.clone());
        let sorts = [
            Overload::member("sort", [keys()], keys(), sort),
            Overload::member("@sortByAssociatedKeys", [list(), keys()], list(), sort),
        ];
        overloads.extend(sorts.map(|sort| sort.estimate(estimate).cost(|args, _| pairs(args))));
    }
    overloads
}

/// The value of a literal count.
fn count(operand: &Operand<'_>) -> Option<u64> {
    Some(operand.literal?.as_int()?.max(0).unsigned_abs())
}

fn estimate(cost_per_item: f64, items: Range) -> Estimate {
    Estimate::sized(items.scaled(cost_per_item) + Range::exactly(BASE), items)
}

/// Upstream takes the number of pairs for the size of the result too.
fn estimate_pairs(operands: &[Operand<'_>]) -> Estimate {
    let items = operands[operands.len() - 1].size;
    estimate(PAIR, items * items)
}

fn estimate_text_pairs(operands: &[Operand<'_>]) -> Estimate {
    let items = operands[operands.len() - 1].size;
    estimate(PAIR_OF_TEXTS, items * items)
}

/// The cost of comparing each item of the last argument with every other.
fn pairs(args: &[Value<'_>]) -> u64 {
    let Ok(list) = args.list(args.len() - 1) else { return BASE };
    let has_texts = matches!(list.iter().next(), Some(Ok(Value::String(_) | Value::Bytes(_))));
    let pairs = (list.len() as f64).powi(2);
    ((pairs * if has_texts { PAIR_OF_TEXTS } else { PAIR }) as u64).saturating_add(BASE)
}

fn slice<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (list, start, end) = (args.list(0)?, args.int(1)?, args.int(2)?);
    let fault = if start < 0 || end < 0 {
        "negative indexes not supported".to_owned()
    } else if start > end {
        "start index must be less than or equal to end index".to_owned()
    } else if end > list.len() as i64 {
        format!("list is length {}", list.len())
    } else {
        return (start..end).map(|index| list.get(index as usize)).collect::<Result<Vec<_>, _>>().map(Value::from);
    };
    Err(Error::new(format!("cannot slice({start}, {end}), {fault}")))
}

fn range<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let end = args.int(0)?.max(0);
    afford(end.unsigned_abs())?;
    bounded_list((0..end).map(Value::Int))
}

fn reverse<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    bounded_list(args.list(0)?.to_vec()?.into_iter().rev())
}

fn flatten<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let levels = usize::try_from(args.int(1).unwrap_or(1)).map_err(|_| Error::new("level must be non-negative"))?;
    let mut flattener = Flattener { levels, steps: 0, items: Vec::new() };
    flattener.add(args.list(0)?, 0)?;
    work::spend(flattener.steps * work::VISIT)?;
    stored(flattener.items)
}

struct Flattener<'a> {
    levels: usize,
    /// Counts lists too: empty ones add no item, however many there are.
    steps: usize,
    items: Vec<Value<'a>>,
}

impl<'a> Flattener<'a> {
    fn add(&mut self, list: &List<'a>, depth: usize) -> Result<(), Error> {
        for item in list.iter() {
            self.steps += 1;
            if self.steps > MAX_ITEMS || depth > MAX_NESTING {
                return Err(Error::CostLimit);
            }
            match item? {
                Value::List(inner) if depth < self.levels => self.add(&inner, depth + 1)?,
                item => self.items.push(item),
            }
        }
        Ok(())
    }
}

fn distinct<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    afford(pairs(args))?;
    let mut kept: Vec<Value<'a>> = Vec::new();
    for item in args.list(0)?.iter() {
        let item = item?;
        if !kept.iter().any(|other| item.equals(other)) {
            kept.push(item);
        }
    }
    Ok(kept.into())
}

/// Sorts the first argument by the keys in the last, which may be the same one.
fn sort<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    afford(pairs(args))?;
    let (items, keys) = (args.list(0)?.to_vec()?, args.list(args.len() - 1)?.to_vec()?);
    if items.len() != keys.len() {
        return Err(Error::new("the list and its keys differ in size"));
    }
    if !keys.first().is_none_or(is_ordered) {
        return Err(Error::new("list elements must be comparable"));
    }
    if keys.iter().any(|key| discriminant(key) != discriminant(&keys[0])) {
        return Err(Error::new("list elements must have the same type"));
    }
    let mut keyed: Vec<_> = keys.into_iter().zip(items).collect();
    // Sorting panics without a total order, so NaN goes last.
    let is_nan = |key: &Value<'_>| matches!(key, Value::Double(number) if number.is_nan());
    keyed.sort_by(|(left, _), (right, _)| {
        is_nan(left).cmp(&is_nan(right)).then_with(|| left.compare(right).unwrap_or(Ordering::Equal))
    });
    bounded_list(keyed.into_iter().map(|(_, item)| item))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn lists_are_reshaped() {
        hold(&[
            "[1, 2, 3].slice(1, 3) == [2, 3] && [1].slice(1, 1) == []",
            "lists.range(3) == [0, 1, 2] && lists.range(-1) == [] && [1, 2].reverse() == [2, 1]",
            "[[1], [], [2, 3]].flatten() == [1, 2, 3] && [[[1]]].flatten() == [[1]] && [[[1]]].flatten(9) == [1]",
            "[dyn(1), dyn('a'), dyn(1.0)].distinct().size() == 2",
            "[3, 1, 2].sort() == [1, 2, 3] && ['bb', 'a', 'cc'].sortBy(s, -size(s)) == ['bb', 'cc', 'a']",
            "lists.range(99).map(i, i % 3 == 0 ? double('NaN') : double(-i)).sort()[0] == -98.0",
        ]);
        fail(&[
            ("[1].slice(-1, 0)", "cannot slice(-1, 0), negative indexes not supported"),
            ("[1].slice(1, 0)", "start index must be less than or equal to end index"),
            ("[1].slice(0, 2)", "list is length 1"),
            ("[[1]].flatten(-1)", "level must be non-negative"),
            ("[dyn(1), dyn(2.5)].sort()", "list elements must have the same type"),
            ("dyn([[1]]).sort()", "list elements must be comparable"),
        ]);
    }

    #[test]
    fn work_past_the_limit_does_not_start() {
        fail(&[("lists.range(9223372036854775807)", "cost limit"), ("lists.range(2000).distinct()", "cost limit")]);
    }

    #[test]
    fn costs_are_upstreams() {
        cost(&[("lists.range(4)", 15, 15), ("lists.range(4).sort()", 58, 58), ("lists.range(4).slice(1, 3)", 28, 28)]);
    }
}
