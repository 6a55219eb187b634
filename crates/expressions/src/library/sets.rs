//! Lists compared as sets.

use super::arguments::Arguments;
use super::cost::afford;
use crate::function::{Estimate, Operand, Overload, Range, Run};
use crate::{Error, Type, Value};

pub fn overloads() -> Vec<Overload> {
    vec![
        relation::<1>("sets.contains", |args| test::<1>(args, contains)),
        relation::<1>("sets.intersects", |args| {
            test::<1>(args, |left, right| left.iter().any(|item| has(right, item)))
        }),
        relation::<2>("sets.equivalent", |args| {
            test::<2>(args, |left, right| contains(left, right) && contains(right, left))
        }),
    ]
}

/// A function that compares each pair of items `PASSES` times.
fn relation<const PASSES: u64>(name: &'static str, run: Run) -> Overload {
    let list = Type::list(Type::Param(0));
    Overload::global(name, [list.clone(), list], Type::Bool, run)
        .estimate(estimate::<PASSES>)
        .cost(|args, _| cost::<PASSES>(args))
}

fn estimate<const PASSES: u64>(operands: &[Operand<'_>]) -> Estimate {
    Estimate::of(operands[0].size * operands[1].size * Range::exactly(PASSES) + Range::exactly(1))
}

fn cost<const PASSES: u64>(args: &[Value<'_>]) -> u64 {
    args[0].size().saturating_mul(args[1].size()).saturating_mul(PASSES).saturating_add(1)
}

fn test<'a, const PASSES: u64>(
    args: &[Value<'a>],
    holds: fn(&[Value<'a>], &[Value<'a>]) -> bool,
) -> Result<Value<'a>, Error> {
    afford(cost::<PASSES>(args))?;
    Ok(holds(&args.list(0)?.to_vec()?, &args.list(1)?.to_vec()?).into())
}

fn has<'a>(set: &[Value<'a>], item: &Value<'a>) -> bool {
    set.iter().any(|member| item.equals(member))
}

fn contains<'a>(set: &[Value<'a>], subset: &[Value<'a>]) -> bool {
    subset.iter().all(|item| has(set, item))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn order_and_repeats_do_not_matter() {
        hold(&[
            "sets.contains([1, 2, 3], [3, 1, 1]) && sets.contains([], []) && !sets.contains([1], [2])",
            "sets.equivalent([1, 2], [2, 1, 1]) && !sets.equivalent([1, 2], [1]) && sets.equivalent([dyn(1)], [1.0])",
            "sets.intersects([[1], [2]], [[2]]) && !sets.intersects([1], [])",
        ]);
        fail(&[("sets.contains(lists.range(2000), lists.range(2000))", "cost limit")]);
        cost(&[("sets.equivalent(lists.range(2), lists.range(3))", 40, 40)]);
    }
}
