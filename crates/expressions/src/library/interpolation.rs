//! `'%s'.format([...])`, as version 2 of cel-go's string extensions has it: `%f` and `%e` follow American English.

use super::arguments::Arguments;
use super::conversions::to_string;
use super::cost::{MAX_NESTING, fit_bytes, stored};
use super::numbers::{format_double, scientific};
use super::strings::short_escape;
use crate::function::Overload;
use crate::{Error, Type, Value, work};

const DEFAULT_PRECISION: usize = 6;
const MAX_PRECISION: usize = 255;
const SUPERSCRIPTS: [char; 10] = ['⁰', '¹', '²', '³', '⁴', '⁵', '⁶', '⁷', '⁸', '⁹'];

pub fn overloads() -> Vec<Overload> {
    let format = Overload::member("format", [Type::String, Type::list(Type::Dyn)], Type::String, |args| {
        let values = args.list(1)?;
        let write = |out: &mut String, verb, precision, index| write_clause(out, verb, precision, &values.get(index)?);
        interpolate(args.str(0)?, values.len(), write).and_then(|(text, _)| stored(text))
    });
    vec![format.reads_text()]
}

/// Checks a literal template against the types of a literal list's items. A fault may name the item that it is about.
pub fn check_format(template: &str, items: &[&Type]) -> Result<(), (Option<usize>, String)> {
    let mut culprit = None;
    let checked = interpolate(template, items.len(), |_, verb, _, index| {
        if suits(verb, items[index]) {
            return Ok(());
        }
        culprit = Some(index);
        Err(misfit(verb, items[index].name()))
    });
    let (_, used) = checked.map_err(|error| (culprit, error.to_string()))?;
    if used < items.len() {
        return Err((
            None,
            format!("too many arguments supplied to string.format (expected {used}, got {})", items.len()),
        ));
    }
    Ok(())
}

fn suits(verb: char, ty: &Type) -> bool {
    match ty {
        Type::Dyn | Type::Param(_) | Type::Error => true,
        Type::Object(_) | Type::Opaque(_) | Type::Optional(_) => false,
        Type::Int | Type::Uint => !matches!(verb, 'e' | 'f'),
        Type::Bool => matches!(verb, 's' | 'b'),
        Type::Double => matches!(verb, 's' | 'e' | 'f'),
        Type::String => matches!(verb, 's' | 'e' | 'f' | 'x' | 'X'),
        Type::Bytes => matches!(verb, 's' | 'x' | 'X'),
        _ => verb == 's',
    }
}

/// The filled template, and how many of the `count` values it took. `write` is given each clause's verb, precision and
/// index.
fn interpolate(
    template: &str,
    count: usize,
    mut write: impl FnMut(&mut String, char, usize, usize) -> Result<(), Error>,
) -> Result<(String, usize), Error> {
    let (mut out, mut rest, mut used) = (String::new(), template, 0);
    while let Some((literal, clause)) = rest.split_once('%') {
        out += literal;
        if let Some(after) = clause.strip_prefix('%') {
            out.push('%');
            rest = after;
            continue;
        }
        if used == count {
            return Err(Error::new(format!("index {used} out of range")));
        }
        if clause.is_empty() {
            return Err(Error::new("unexpected end of string"));
        }
        let (precision, verb, after) =
            parse_clause(clause).map_err(|why| Error::new(format!("could not parse formatting clause: {why}")))?;
        write(&mut out, verb, precision, used)?;
        fit_bytes(out.len())?;
        (rest, used) = (after, used + 1);
    }
    Ok((out + rest, used))
}

/// Splits what follows a `%` into a precision, a verb and the rest of the template.
fn parse_clause(clause: &str) -> Result<(usize, char, &str), String> {
    let (precision, rest) = match clause.strip_prefix('.') {
        None => (DEFAULT_PRECISION, clause),
        Some(rest) => {
            let fault = |why: &str| format!("error while parsing precision: {why}");
            let end = rest.find(|c: char| !c.is_ascii_digit());
            let (digits, rest) = rest.split_at(end.ok_or_else(|| fault("could not find end of precision specifier"))?);
            let precision = digits.parse().ok().filter(|&precision| precision <= MAX_PRECISION);
            (precision.ok_or_else(|| fault(&format!("it must be a number up to {MAX_PRECISION}")))?, rest)
        }
    };
    match rest.chars().next().unwrap_or_default() {
        verb @ ('s' | 'd' | 'f' | 'e' | 'b' | 'x' | 'X' | 'o') => Ok((precision, verb, &rest[1..])),
        other => Err(format!("unrecognized formatting clause \"{other}\"")),
    }
}

fn write_clause(out: &mut String, verb: char, precision: usize, value: &Value<'_>) -> Result<(), Error> {
    let text = match (verb, value) {
        ('s', Value::List(_) | Value::Map(_)) => return write_literal(out, value, 0),
        ('s', _) => plain(value),
        ('f', _) => double(value).map(|number| fixed_point(number, precision)),
        // Upstream takes the precision for a width here.
        ('e', _) => double(value).map(|number| format!("{:>precision$}", powers_of_ten(number))),
        (_, Value::Int(number)) => Some(integer(verb, (*number).into())),
        (_, Value::Uint(number)) => Some(integer(verb, (*number).into())),
        ('b', Value::Bool(truth)) => Some(integer(verb, (*truth).into())),
        ('x' | 'X', Value::String(text)) => Some(hexadecimal(verb, text.as_bytes())),
        ('x' | 'X', Value::Bytes(bytes)) => Some(hexadecimal(verb, bytes)),
        _ => None,
    };
    *out += &text.ok_or_else(|| misfit(verb, value.type_name()))?;
    Ok(())
}

fn misfit(verb: char, type_name: &str) -> Error {
    let rule = match verb {
        'b' => "only integers and bools can be formatted as binary",
        'd' => "decimal clause can only be used on integers",
        'e' => "scientific clause can only be used on doubles",
        'f' => "fixed-point clause can only be used on doubles",
        'o' => "octal clause can only be used on integers",
        'x' | 'X' => "only integers, byte buffers, and strings can be formatted as hex",
        _ => {
            "string clause can only be used on strings, bools, bytes, ints, doubles, maps, lists, types, durations, \
            and timestamps"
        }
    };
    Error::new(format!("error during formatting: {rule}, was given {type_name}"))
}

fn plain(value: &Value<'_>) -> Option<String> {
    match value {
        Value::Null => Some("null".to_owned()),
        Value::Type(name) => Some(str::to_owned(name)),
        _ => to_string(value).ok()?.as_str().map(str::to_owned),
    }
}

fn double(value: &Value<'_>) -> Option<f64> {
    match value {
        Value::Double(number) => Some(*number),
        _ => value.as_str().filter(|text| matches!(*text, "NaN" | "Infinity" | "-Infinity"))?.parse().ok(),
    }
}

fn integer(verb: char, number: i128) -> String {
    let (sign, magnitude) = (if number < 0 { "-" } else { "" }, number.unsigned_abs());
    match verb {
        'b' => format!("{sign}{magnitude:b}"),
        'o' => format!("{sign}{magnitude:o}"),
        'x' => format!("{sign}{magnitude:x}"),
        'X' => format!("{sign}{magnitude:X}"),
        _ => number.to_string(),
    }
}

fn hexadecimal(verb: char, bytes: &[u8]) -> String {
    let digits = if verb == 'X' { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]).map(|half| char::from(digits[usize::from(half)])).collect()
}

/// A number with a sign if it is below zero, and with the magnitude written by `digits` if it is finite.
fn signed(number: f64, digits: impl FnOnce(f64) -> String) -> String {
    let magnitude = match number {
        _ if number.is_nan() => "NaN".to_owned(),
        _ if number.is_infinite() => "∞".to_owned(),
        _ => digits(number.abs()),
    };
    if number < 0.0 { format!("-{magnitude}") } else { magnitude }
}

/// As in `1,234.50`.
fn fixed_point(number: f64, precision: usize) -> String {
    signed(number, |magnitude| {
        let mut text = format!("{magnitude:.precision$}");
        let point = text.find('.').unwrap_or(text.len());
        for at in (1..=point).rev().step_by(3).skip(1) {
            text.insert(at, ',');
        }
        text
    })
}

/// As in `1.234500×10⁰³`.
fn powers_of_ten(number: f64) -> String {
    signed(number, |magnitude| {
        let (digits, exponent) = scientific(magnitude, Some(DEFAULT_PRECISION));
        let raise = |digit: u8| SUPERSCRIPTS[usize::from(digit - b'0')];
        let power: String = format!("{:02}", exponent.unsigned_abs()).bytes().map(raise).collect();
        format!("{digits}×10{}{power}", if exponent < 0 { "⁻" } else { "" })
    })
}

/// Writes a value as it appears within a list or a map.
fn write_literal(out: &mut String, value: &Value<'_>, depth: usize) -> Result<(), Error> {
    fit_bytes(out.len())?;
    work::spend(work::STORE)?;
    if depth > MAX_NESTING {
        return Err(Error::new("error during formatting: the value is nested too deeply"));
    }
    match value {
        Value::List(list) => {
            out.push('[');
            for (index, item) in list.iter().enumerate() {
                *out += if index == 0 { "" } else { ", " };
                write_literal(out, &item?, depth + 1)?;
            }
            out.push(']');
        }
        Value::Map(map) => {
            let with_written_key = |(key, value)| Ok((scalar_literal(&key)?, value));
            let entries = map.iter().map(|entry| entry.and_then(with_written_key));
            let mut entries: Vec<(String, Value<'_>)> = entries.collect::<Result<_, Error>>()?;
            entries.sort_by(|left, right| left.0.cmp(&right.0));
            out.push('{');
            for (index, (key, value)) in entries.iter().enumerate() {
                out.extend([if index == 0 { "" } else { ", " }, key, ":"]);
                write_literal(out, value, depth + 1)?;
            }
            out.push('}');
        }
        _ => *out += &scalar_literal(value)?,
    }
    Ok(())
}

fn scalar_literal(value: &Value<'_>) -> Result<String, Error> {
    let text = plain(value).ok_or_else(|| misfit('s', value.type_name()))?;
    Ok(match value {
        Value::String(_) => quoted(&text),
        Value::Bytes(_) => format!("b{}", quoted(&text)),
        Value::Double(number) if number.is_finite() => format!("{number:.DEFAULT_PRECISION$}"),
        Value::Double(number) => quoted(&format_double(*number)),
        Value::Duration(_) => format!("duration(\"{text}\")"),
        Value::Timestamp(_) => format!("timestamp(\"{text}\")"),
        _ => text,
    })
}

/// Go's `%q`.
fn quoted(text: &str) -> String {
    // Rust escapes what Go does, and combining marks too unless they follow another character.
    let is_printable = |c: char| match c {
        _ if c.is_ascii() => !c.is_ascii_control(),
        _ => String::from_iter(['a', c]).escape_debug().count() == 2,
    };
    let mut out = String::from('"');
    for c in text.chars() {
        match (short_escape(c), u32::from(c)) {
            (Some(escape), _) => out.extend(['\\', escape]),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..0x80) => out += &format!(r"\x{code:02x}"),
            (_, code @ ..0x1_0000) => out += &format!(r"\u{code:04x}"),
            (_, code) => out += &format!(r"\U{code:08x}"),
        }
    }
    out + "\""
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{fail, hold};

    #[test]
    fn clauses_write_what_upstream_does() {
        hold(&[
            "'%s %s %s %s 100%%'.format(['a', 1.5, null, type(1)]) == 'a 1.5 null int 100%'",
            "'%d %x %X %b %o %b'.format([1u, -255, 'é', -5, 8, true]) == '1 -ff C3A9 -101 10 1'",
            "'%f %.0f %.2f %.1f'.format([1234567.891, 2.5, -0.001, 123.0]) == '1,234,567.891000 2 -0.00 123.0'",
            "'%f %f %f'.format(['NaN', '-Infinity', -0.0]) == 'NaN -∞ 0.000000'",
            "'%.2e|%e|%e'.format([1052.032911275, -0.000012345678, 'NaN']) == '1.052033×10⁰³|-1.234568×10⁻⁰⁵|   NaN'",
            r#"'%s'.format([[1.5, 'é\n\x01\u00a0', b'a']]) == r'[1.500000, "é\n\x01\u00a0", b"a"]'"#,
            r#"'%s'.format([{'b': [duration('1m')], 'a': double('inf')}]) == '{"a":"+Inf", "b":[duration("60s")]}'"#,
            "('%d' + blank).format([1, 2]) == '1'",
        ]);
    }

    #[test]
    fn faults_are_named() {
        fail(&[
            ("'%d'.format([1, 2])", "too many arguments supplied to string.format (expected 1, got 2)"),
            ("'%d %d'.format([1])", "index 1 out of range"),
            ("'%'.format([1])", "unexpected end of string"),
            ("'%é'.format([1])", "unrecognized formatting clause \"é\""),
            ("'%.2'.format([1.0])", "could not find end of precision specifier"),
            ("'%.999999999f'.format([1.0])", "error while parsing precision"),
            ("false && '%d'.format([blank]) == ''", "decimal clause can only be used on integers"),
            ("'%d'.format([dyn(blank)])", "decimal clause can only be used on integers, was given string"),
            ("'%s'.format([ip('::1')])", "was given net.IP"),
        ]);
    }
}
