//! CEL's own functions on sizes and strings.

use super::arguments::Arguments;
use super::cost::one_pass;
use crate::function::{Estimate, Overload, Run, TRAVERSAL};
use crate::{Type, Value};

pub fn overloads() -> Vec<Overload> {
    let test = |name, run: Run| Overload::member(name, [Type::String, Type::String], Type::Bool, run);
    // Upstream estimates by the affix but meters by the whole string.
    let affix =
        |name, run| test(name, run).reads_text().estimate(|operands| Estimate::of(operands[1].size.scaled(TRAVERSAL)));
    let mut overloads = vec![
        test("contains", |args| Ok(args.str(0)?.contains(args.str(1)?).into()))
            .estimate(|operands| Estimate::of(operands[0].size.scaled(TRAVERSAL) * operands[1].size.scaled(TRAVERSAL)))
            .cost(|args, _| one_pass(&args[0]).saturating_mul(one_pass(&args[1]))),
        affix("startsWith", |args| Ok(args.str(0)?.starts_with(args.str(1)?).into())),
        affix("endsWith", |args| Ok(args.str(0)?.ends_with(args.str(1)?).into())),
    ];
    let size: Run = |args| Ok(Value::Int(args[0].size() as i64));
    for sized in [Type::String, Type::Bytes, Type::list(Type::Param(0)), Type::map(Type::Param(0), Type::Param(1))] {
        overloads.push(Overload::global("size", [sized.clone()], Type::Int, size));
        overloads.push(Overload::member("size", [sized], Type::Int, size));
    }
    overloads
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn sizes_count_characters_bytes_or_items() {
        hold(&["size('é') == 1", "bytes('é').size() == 2", "[1, 2].size() == 2", "size({1: 2}) == 1"]);
        fail(&[("size(1)", "no matching overload"), ("size(dyn(1))", "no such overload")]);
    }

    #[test]
    fn strings_are_searched() {
        hold(&["'abc'.contains('b')", "'abc'.startsWith('')", "'abc'.endsWith('bc')", "!'abc'.startsWith('b')"]);
        cost(&[("'01234567890'.contains('01234567890')", 4, 4), ("'01234567890'.startsWith('0')", 1, 2)]);
    }
}
