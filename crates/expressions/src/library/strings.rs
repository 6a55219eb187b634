//! Version 2 of cel-go's string extensions, but for `format`. Positions count characters.

use std::iter;

use super::arguments::{Arguments, slice};
use super::cost::{bounded_list, fit_bytes, stored, two_passes};
use super::lists::traversal;
use crate::function::{Estimate, Operand, Overload, Range, Run, TRAVERSAL};
use crate::{Error, Type, Value, work};

pub fn overloads() -> Vec<Overload> {
    use Type::{Int, String};
    let rewrite = |name, params: &[Type], run: Run| Overload::member(name, params, String, run).rewrites_text();
    let mut overloads = vec![
        Overload::member("charAt", [String, Int], String, char_at),
        rewrite("lowerAscii", &[String], |args| Ok(args.str(0)?.to_ascii_lowercase().into())),
        rewrite("upperAscii", &[String], |args| Ok(args.str(0)?.to_ascii_uppercase().into())),
        rewrite("substring", &[String, Int], substring),
        rewrite("substring", &[String, Int, Int], substring),
        rewrite("trim", &[String], trim),
        Overload::global("strings.quote", [String], String, quote).reads_text().estimate(|operands| {
            let size = operands[0].size;
            Estimate::sized(size.scaled(TRAVERSAL), size * Range::new(1, 2) + Range::exactly(2))
        }),
    ];
    // Each of these has a last argument that may be left out.
    let mut add = |name, params: &[Type], result: Type, run: Run, price: fn(Overload) -> Overload| {
        for params in [&params[..params.len() - 1], params] {
            overloads.push(price(Overload::member(name, params, result.clone(), run)));
        }
    };
    let search = |overload: Overload| overload.reads_text().cost(|args, _| traversal(&args[0]));
    add("indexOf", &[String, String, Int], Int, index_of, search);
    add("lastIndexOf", &[String, String, Int], Int, last_index_of, search);
    add("replace", &[String, String, String, Int], String, replace, |overload| {
        overload.estimate(estimate_replace).cost(|args, _| two_passes(&args[0]))
    });
    add("split", &[String, String, Int], Type::list(String), split, |overload| {
        overload.estimate(estimate_split).cost(|args, _| two_passes(&args[0]))
    });
    add("join", &[Type::list(String), String], String, join, |overload| {
        overload.estimate(estimate_join).cost(|_, result| two_passes(result))
    });
    overloads
}

fn out_of_range(position: i64) -> Error {
    Error::new(format!("index out of range: {position}"))
}

/// Where the character at `position` starts. The end of the text is a position too.
fn byte_offset(text: &str, position: i64) -> Result<usize, Error> {
    let mut starts = text.char_indices().map(|(at, _)| at).chain([text.len()]);
    usize::try_from(position).ok().and_then(|position| starts.nth(position)).ok_or_else(|| out_of_range(position))
}

fn position(text: &str, byte_offset: Option<usize>) -> Value<'static> {
    Value::Int(byte_offset.map_or(-1, |at| text[..at].chars().count() as i64))
}

fn char_at<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let text = args.text(0)?;
    let start = byte_offset(text, args.int(1)?)?;
    Ok(slice(text, start..text.ceil_char_boundary(start + 1)))
}

fn substring<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (text, start, end) = (args.text(0)?, args.int(1)?, args.int(2).ok());
    if let Some(end) = end.filter(|&end| start > end) {
        return Err(Error::new(format!("invalid substring range. start: {start}, end: {end}")));
    }
    Ok(slice(text, byte_offset(text, start)?..end.map_or(Ok(text.len()), |end| byte_offset(text, end))?))
}

fn trim<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let text = args.text(0)?;
    let start = text.len() - text.trim_start().len();
    Ok(slice(text, start..start + text.trim().len()))
}

/// Where a search from `from` begins, unless that is at or past the end.
fn search_start(text: &str, from: i64) -> Result<Option<usize>, Error> {
    if from < 0 { Err(out_of_range(from)) } else { Ok(byte_offset(text, from).ok().filter(|&at| at < text.len())) }
}

fn index_of<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (text, wanted, from) = (args.str(0)?, args.str(1)?, args.int(2).unwrap_or(0));
    if wanted.is_empty() {
        return Ok(from.into());
    }
    Ok(position(text, search_start(text, from)?.and_then(|start| Some(start + text[start..].find(wanted)?))))
}

fn last_index_of<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (text, wanted) = (args.str(0)?, args.str(1)?);
    let found = match args.int(2).ok() {
        None => text.rfind(wanted),
        Some(from) if wanted.is_empty() => return Ok(from.into()),
        Some(from) => search_start(text, from)?
            .and_then(|start| text[..text.floor_char_boundary(start + wanted.len())].rfind(wanted)),
    };
    Ok(position(text, found))
}

fn replace<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (text, old, new) = (args.str(0)?, args.str(1)?, args.str(2)?);
    let count = text.matches(old).take(args.limit(3)).count();
    fit_bytes((text.len() - count * old.len()).saturating_add(count.saturating_mul(new.len())))?;
    stored(text.replacen(old, new, count))
}

fn split<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (text, separator, limit) = (args.text(0)?, args.str(1)?, args.limit(2));
    if limit == 0 || text.is_empty() && separator.is_empty() {
        return bounded_list(iter::empty());
    }
    // An empty separator lies between characters, but not at either end.
    let cuts = text.match_indices(separator).map(|(at, _)| at);
    let cuts = cuts.filter(|at| !separator.is_empty() || (1..text.len()).contains(at));
    let mut start = 0;
    bounded_list(cuts.take(limit - 1).chain([text.len()]).map(|end| {
        let piece = slice(text, start..end);
        start = end + separator.len();
        piece
    }))
}

fn join<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let separator = args.str(1).unwrap_or("");
    let mut joined = String::new();
    for (index, item) in args.list(0)?.iter().enumerate() {
        work::spend(work::VISIT)?;
        let item = item?;
        let text = item.as_str().ok_or_else(|| Error::new(format!("join: invalid input: {}", item.type_name())))?;
        let separator = if index == 0 { "" } else { separator };
        fit_bytes(joined.len() + separator.len() + text.len())?;
        joined.extend([separator, text]);
    }
    Ok(joined.into())
}

/// What follows the backslash, for a character that has a short escape.
pub fn short_escape(c: char) -> Option<char> {
    "\x07\x08\x0c\n\r\t\x0b\\\"".chars().zip("abfnrtv\\\"".chars()).find(|pair| pair.0 == c).map(|pair| pair.1)
}

fn quote<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let mut quoted = String::from('"');
    for c in args.str(0)?.chars() {
        match short_escape(c) {
            Some(escape) => quoted.extend(['\\', escape]),
            None => quoted.push(c),
        }
    }
    fit_bytes(quoted.len())?;
    Ok((quoted + "\"").into())
}

fn estimate_replace(operands: &[Operand<'_>]) -> Estimate {
    let (text, old, new) = (operands[0].size, operands[1].size, operands[2].size);
    let size = |text: u64, old: u64, new: u64, is_unchanged_at_worst: bool| match old {
        0 => text.saturating_add(1).saturating_mul(new).saturating_add(text),
        _ if is_unchanged_at_worst => text,
        _ => text.div_ceil(old).saturating_mul(new),
    };
    let shortest = size(text.min, old.max, new.min, old.max <= new.min);
    let longest = size(text.max, old.min, new.max, new.max <= old.min);
    Estimate::sized(text.scaled(2.0 * TRAVERSAL), Range::new(shortest, longest))
}

fn estimate_split(operands: &[Operand<'_>]) -> Estimate {
    let text = operands[0].size;
    let limit = operands.get(2).and_then(|limit| limit.literal?.as_int());
    Estimate::sized(text.scaled(2.0 * TRAVERSAL), Range::new(0, limit.map_or(text.max, i64::cast_unsigned)))
}

fn estimate_join(operands: &[Operand<'_>]) -> Estimate {
    let list = operands[0];
    // Upstream counts no items for a receiver that is not known to be a list.
    let items = if matches!(list.ty, Type::List(_)) { list.size * list.item_size } else { Range::exactly(0) };
    let gaps = Range::new(list.size.min.saturating_sub(1), list.size.max.saturating_sub(1));
    let size = items + operands.get(1).map_or(Range::exactly(0), |separator| separator.size * gaps);
    Estimate::sized(size.scaled(TRAVERSAL), size)
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, fail, hold};

    #[test]
    fn positions_count_characters() {
        hold(&[
            "'aéb'.charAt(1) == 'é' && 'aéb'.charAt(3) == ''",
            "'éaéa'.indexOf('a') == 1 && 'éaéa'.indexOf('a', 2) == 3 && 'abc'.indexOf('a', 5) == -1",
            "'abc'.indexOf('', 5) == 5 && 'éé'.lastIndexOf('') == 2 && ''.lastIndexOf('a') == -1",
            "'éaéa'.lastIndexOf('éa') == 2 && 'éaéa'.lastIndexOf('éa', 1) == 0 && 'aéa'.lastIndexOf('a', 1) == 0",
            "'aébc'.substring(1, 3) == 'éb' && 'aé'.substring(2) == ''",
        ]);
        fail(&[
            ("'a'.charAt(2)", "index out of range: 2"),
            ("'a'.indexOf('a', -1)", "index out of range: -1"),
            ("'abc'.substring(2, 1)", "invalid substring range. start: 2, end: 1"),
            ("'abc'.substring(0, 4)", "index out of range: 4"),
        ]);
    }

    #[test]
    fn strings_are_rewritten() {
        hold(&[
            "'ÉA'.lowerAscii() == 'Éa' && 'éa'.upperAscii() == 'éA'",
            r"' \u00a0a b\n'.trim() == 'a b' && '  '.trim() == ''",
            "'aaa'.replace('a', 'b', 2) == 'bba' && 'aa'.replace('a', '', -1) == '' && 'é'.replace('', '-') == '-é-'",
            "'a,b,'.split(',') == ['a', 'b', ''] && 'a,b,c'.split(',', 2) == ['a', 'b,c'] && 'a'.split(',', 0) == []",
            "'aéb'.split('') == ['a', 'é', 'b'] && 'abc'.split('', 2) == ['a', 'bc']",
            "''.split('') == [] && ''.split(',') == ['']",
            "['a', 'b'].join() == 'ab' && ['a', 'b'].join(', ') == 'a, b'",
            r#"strings.quote('a"\n\\é') == r'"a\"\n\\é"'"#,
        ]);
        fail(&[("'abc'.reverse()", "no matching overload"), ("dyn([1]).join()", "join: invalid input")]);
    }

    #[test]
    fn growth_is_bounded_and_paid_for() {
        let long = "lists.range(10000).map(i, 'a').join()";
        fail(&[
            (&format!("[{long}].map(s, s.replace('', s))"), "cost limit"),
            (&format!("[{long}].map(s, lists.range(10000).map(i, 'aaaaaaaaa'.replace('', s)))"), "cost limit"),
        ]);
    }

    #[test]
    fn costs_are_upstreams() {
        cost(&[
            ("'ABCDEFGHIJ abcdefghij'.lowerAscii()", 3, 3),
            ("'abc 123 def 123'.replace('123', '456')", 3, 3),
            ("'abc 123 def 123'.split(' ')", 3, 3),
            ("'abc 123 def 123'.indexOf('1')", 2, 1),
            ("'abcde'.replace('a', '0123456789').trim()", 6, 3),
        ]);
    }
}
