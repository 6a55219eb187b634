//! `shardSelector`: the objects whose hashed uid or namespace lies in one of some ranges.
//!
//! The syntax is a corner of CEL: calls of `shardRange(FIELD, 'START', 'END')`, joined by `||`.

use std::fmt;
use std::ops::Range;

use keelson_store::Object;

const UID: &str = "object.metadata.uid";
const NAMESPACE: &str = "object.metadata.namespace";
/// Every range is tried for every event, on the store's thread.
const MAX_RANGES: usize = 1024;

/// A parsed selector.
#[derive(Debug)]
pub struct Shard {
    field: &'static str,
    /// Wider than a hash, since the last range ends at 2^64.
    ranges: Vec<Range<u128>>,
}

impl Shard {
    pub fn parse(expression: &str) -> Result<Self, String> {
        let (mut text, mut open) = (Text(expression), 0_usize);
        let mut shard = Self { field: "", ranges: Vec::new() };
        // With only one operator, parentheses change nothing and just have to balance.
        loop {
            while text.skip("(") {
                open += 1;
            }
            shard.add(text.call()?)?;
            while open > 0 && text.skip(")") {
                open -= 1;
            }
            if !text.skip("||") {
                break;
            }
        }
        match text.0.trim() {
            "" if open == 0 => Ok(shard),
            "" => Err("a closing parenthesis is missing".into()),
            rest => Err(format!("unexpected {rest:?}; only shardRange() and || are allowed")),
        }
    }

    fn add(&mut self, (field, range): (&'static str, Range<u128>)) -> Result<(), String> {
        if !["", field].contains(&self.field) {
            return Err(format!("all shard ranges must use the same field, got {:?} and {field:?}", self.field));
        }
        if self.ranges.len() == MAX_RANGES {
            return Err(format!("there may be at most {MAX_RANGES} ranges"));
        }
        self.field = field;
        self.ranges.push(range);
        Ok(())
    }

    pub fn contains(&self, object: &Object) -> bool {
        let hash = u128::from(hash(if self.field == UID { object.uid() } else { object.namespace() }));
        self.ranges.iter().any(|range| range.contains(&hash))
    }
}

/// The spelling that a list's `shardInfo` has.
impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ranges.iter().enumerate().try_for_each(|(i, Range { start, end })| {
            let separator = if i == 0 { "" } else { " || " };
            write!(f, "{separator}shardRange({}, '{start:#018x}', '{end:#018x}')", self.field)
        })
    }
}

/// FNV-1a of 64 bits, which clients also compute.
fn hash(value: &str) -> u64 {
    value.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// What is left of an expression.
struct Text<'a>(&'a str);

impl<'a> Text<'a> {
    fn skip(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn name(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !(c.is_ascii_alphanumeric() || c == '_' || c == '.')).unwrap_or(text.len());
        self.0 = &text[end..];
        &text[..end]
    }

    fn call(&mut self) -> Result<(&'static str, Range<u128>), String> {
        let function = self.name();
        if function != "shardRange" || !self.skip("(") {
            return Err(format!("unsupported function {function:?}; only shardRange() and || are allowed"));
        }
        let path = self.name();
        let field = [UID, NAMESPACE].into_iter().find(|field| *field == path);
        let field = field.ok_or_else(|| format!("unsupported field path {path:?}; supported: {UID}, {NAMESPACE}"))?;
        let (start, end) = (self.bound("hexStart")?, self.bound("hexEnd")?);
        self.punctuation(")")?;
        if start >= end {
            return Err(format!("shard range start {start:#018x} must be less than end {end:#018x}"));
        }
        Ok((field, start..end))
    }

    fn punctuation(&mut self, token: &str) -> Result<(), String> {
        if self.skip(token) { Ok(()) } else { Err("shardRange() requires exactly 3 arguments".into()) }
    }

    fn bound(&mut self, argument: &str) -> Result<u128, String> {
        self.punctuation(",")?;
        let quote = ["'", "\""].into_iter().find(|quote| self.skip(quote));
        let (literal, rest) = quote
            .and_then(|quote| self.0.split_once(quote))
            .ok_or_else(|| format!("{argument} must be a string literal"))?;
        self.0 = rest;
        let value = literal.strip_prefix("0x").and_then(|digits| u128::from_str_radix(digits, 16).ok());
        value.filter(|value| *value <= 1 << 64 && format!("{value:#018x}") == literal).ok_or_else(|| {
            format!("{argument} must be a 0x-prefixed 16-digit hex value in lower case, or 2^64, got {literal:?}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOW: &str = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')";
    const HIGH: &str = "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')";

    #[test]
    fn the_hash_is_fnv_1a() {
        assert_eq!([hash(""), hash("foobar")], [0xcbf2_9ce4_8422_2325, 0x8594_4171_f739_67e8]);
    }

    #[test]
    fn any_spelling_is_echoed_in_one_form() {
        let loose = format!(" (({})||\n{}) ", LOW.replace(' ', ""), HIGH.replace('\'', "\""));
        assert_eq!(Shard::parse(&loose).unwrap().to_string(), format!("{LOW} || {HIGH}"));
    }

    #[test]
    fn a_fault_is_named() {
        #[rustfmt::skip]
        let cases = [
            (" ".to_owned(),                                           "unsupported function"),
            (format!("{LOW} && {HIGH}"),                               "only shardRange() and ||"),
            (format!("({LOW}"),                                        "parenthesis"),
            (format!("{LOW} || {}", HIGH.replace("uid", "namespace")), "same field"),
            (LOW.replace("uid", "name"),                               "unsupported field path"),
            (LOW.replace("0x0000000000000000", "0x0"),                 "16-digit"),
            (LOW.replace("0x8", "0xA"),                                "16-digit"),
            (HIGH.replace("0x1", "0x2"),                               "16-digit"),
            (LOW.replace("0x8", "0x0"),                                "must be less than"),
            (LOW.replace('\'', ""),                                    "string literal"),
            (LOW.replace(')', ", 1)"),                                 "exactly 3 arguments"),
            ([LOW; MAX_RANGES + 1].join("||"),                         "at most"),
        ];
        for (expression, phrase) in cases {
            let fault = Shard::parse(&expression).unwrap_err();
            assert!(fault.contains(phrase), "{expression}: {fault}");
        }
    }
}
