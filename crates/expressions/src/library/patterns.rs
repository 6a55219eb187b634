//! `matches`, `find` and `findAll`.

use std::cell::RefCell;

use regex::Regex;

use super::arguments::{Arguments, slice};
use super::cost::{afford, bounded_list, estimate_search, search};
use super::re2;
use crate::function::{Estimate, Overload, Prepared, Range, Refusal};
use crate::{Error, Type, Value, work};

/// A function of a compiled pattern, and of arguments that begin with the text and the pattern's source.
type Search = for<'a> fn(&Regex, &[Value<'a>]) -> Result<Value<'a>, Error>;

pub fn overloads() -> Vec<Overload> {
    use Type::{Bool, Int, String};
    let finder = |overload: Overload| {
        overload
            .estimate(|operands| Estimate::sized(estimate_search(operands), Range::new(0, operands[0].size.max)))
            .cost(|args, _| cost(args))
    };
    let find_all_of = |params: &[Type]| {
        Overload::member("findAll", params, Type::list(String), |args| computed(args, find_all, "Illegal regex: "))
            .prepare(|args| constant(args, find_all).map_err(Refusal::Program))
    };
    vec![
        Overload::member("matches", [String, String], Bool, |args| computed(args, is_match, ""))
            .prepare(|args| {
                constant(args, is_match).map_err(|_| Refusal::Argument(1, "invalid matches argument".into()))
            })
            .estimate(|operands| Estimate::of(estimate_search(operands)))
            .cost(|args, _| cost(args)),
        // Upstream prices this form at 1. The search still counts as work.
        Overload::global("matches", [String, String], Bool, |args| computed(args, is_match, ""))
            .prepare(|args| constant(args, is_match).map_err(Refusal::Program)),
        finder(Overload::member("find", [String, String], String, |args| computed(args, find, "Illegal regex: ")))
            .prepare(|args| constant(args, find).map_err(Refusal::Program)),
        finder(find_all_of(&[String, String])),
        finder(find_all_of(&[String, String, Int])),
    ]
}

fn cost(args: &[Value<'_>]) -> u64 {
    search(args[0].size(), args[1].size())
}

fn admit(args: &[Value<'_>]) -> Result<(), Error> {
    let cost = cost(args);
    afford(cost)?;
    work::spend(cost as usize * work::VISIT)
}

fn compile(pattern: &str) -> Result<Regex, String> {
    let shown = &pattern[..pattern.floor_char_boundary(256)];
    re2::compile(pattern).map_err(|fault| format!("error parsing regexp: {fault}: `{shown}`"))
}

fn constant(args: &[Option<&Value<'static>>], search: Search) -> Result<Option<Prepared>, String> {
    let Some(pattern) = args[1].and_then(Value::as_str) else { return Ok(None) };
    let regex = compile(pattern)?;
    Ok(Some(Box::new(move |args| admit(args).and_then(|()| search(&regex, args)))))
}

fn computed<'a>(args: &[Value<'a>], search: Search, fault_prefix: &str) -> Result<Value<'a>, Error> {
    thread_local! {
        /// A loop mostly tries one pattern on many texts, and compiling costs far more than matching.
        static LATEST: RefCell<Option<(String, Regex)>> = const { RefCell::new(None) };
    }
    admit(args)?;
    let pattern = args.str(1)?;
    LATEST.with_borrow_mut(|latest| {
        let entry = match latest.take().filter(|(source, _)| source == pattern) {
            Some(entry) => entry,
            None => (pattern.to_owned(), compile(pattern).map_err(|why| Error::new(format!("{fault_prefix}{why}")))?),
        };
        search(&latest.insert(entry).1, args)
    })
}

fn is_match<'a>(regex: &Regex, args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    Ok(regex.is_match(args.str(0)?).into())
}

fn find<'a>(regex: &Regex, args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let text = args.text(0)?;
    Ok(slice(text, regex.find(text).map_or(0..0, |found| found.range())))
}

fn find_all<'a>(regex: &Regex, args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let text = args.text(0)?;
    bounded_list(regex.find_iter(text).take(args.limit(2)).map(|found| slice(text, found.range())))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn constant_and_computed_patterns_search() {
        hold(&[
            "'abc'.matches('b') && matches('abc', '^a') && !'abc'.matches('^b' + blank)",
            "['a', 'b', 'b', 'a'].map(pattern, 'a'.matches(pattern)) == [true, false, false, true]",
            "'a 12 34'.find('[0-9]+') == '12' && 'a'.find('b' + blank) == ''",
            "'1 2 3'.findAll('[0-9]', 2) == ['1', '2'] && '1'.findAll('1', 0) == [] && '1'.findAll('1', -1) == ['1']",
            "'abc'.findAll('b*') == ['', 'b', ''] && 'éa'.findAll('') == ['', '', '']",
        ]);
        fail(&[
            ("'a'.matches('(')", "invalid matches argument"),
            ("false && 'a'.find('(') == ''", "error parsing regexp: missing closing ): `(`"),
            ("'a'.find('(' + blank)", "Illegal regex: error parsing regexp"),
        ]);
        cost(&[("'abc 123 def 123'.find('[0-9]+')", 4, 4), ("''.matches('[0-9]+')", 2, 2)]);
    }
}
