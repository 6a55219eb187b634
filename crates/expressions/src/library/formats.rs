//! Named formats: `format.dns1123Label().validate(name)` gives the faults, if there are any.

use std::any::Any;

use keelson_primitives::names::{self, Faults};

use super::arguments::Arguments;
use super::cost::{STATES_PER_CHARACTER, search};
use super::time::{is_digits, numbers, read_date};
use super::url_syntax::Url;
use crate::function::{Estimate, Overload, TRAVERSAL};
use crate::{Error, Opaque, Type, Value};

const NAME: &str = "kubernetes.NamedFormat";
const FORMAT: Type = Type::Opaque(NAME);
/// The length of pattern that an estimate assumes, since it does not know the format.
const ESTIMATED_PATTERN_SIZE: f64 = 128.0;

#[derive(Clone, Copy, Debug)]
struct Format {
    function: &'static str,
    /// The length of the regular expression that upstream prices this format as.
    pattern_size: u64,
    faults: fn(&str) -> Faults,
}

const fn format(function: &'static str, pattern_size: u64, faults: fn(&str) -> Faults) -> Format {
    Format { function, pattern_size, faults }
}

#[rustfmt::skip]
const FORMATS: [Format; 13] = [
    format("format.dns1123Label",           30,   names::dns_label),
    format("format.dns1123Subdomain",       60,   names::dns_subdomain),
    format("format.dns1035Label",           30,   names::dns_1035_label),
    format("format.qualifiedName",          60,   names::qualified_name),
    format("format.dns1123LabelPrefix",     30,   |text| names::dns_label(&completed(text))),
    format("format.dns1123SubdomainPrefix", 60,   |text| names::dns_subdomain(&completed(text))),
    format("format.dns1035LabelPrefix",     30,   |text| names::dns_1035_label(&completed(text))),
    format("format.labelValue",             40,   names::label_value),
    format("format.uri",                    1103, |text| Url::check(text).err().into_iter().collect()),
    format("format.uuid",                   70,   |text| unless(is_uuid(text), "does not match the UUID format")),
    format("format.byte",                   84,   |text| unless(is_base64(text), "invalid base64")),
    format("format.date",                   71,   |text| unless(is_date(text), "invalid date")),
    format("format.datetime",               71,   |text| unless(is_date_time(text), "invalid datetime")),
];

impl Opaque for Format {
    fn type_name(&self) -> &'static str {
        NAME
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        (other as &dyn Any).downcast_ref::<Format>().is_some_and(|other| self.function == other.function)
    }
}

pub fn overloads() -> Vec<Overload> {
    // An overload runs a plain function, so each format needs one of its own.
    fn constant<const INDEX: usize>() -> Overload {
        Overload::global(FORMATS[INDEX].function, [], FORMAT, |_| Ok(Value::opaque(FORMATS[INDEX])))
    }
    #[rustfmt::skip]
    let constants: [Overload; FORMATS.len()] = [
        constant::<0>(), constant::<1>(), constant::<2>(), constant::<3>(), constant::<4>(), constant::<5>(),
        constant::<6>(), constant::<7>(), constant::<8>(), constant::<9>(), constant::<10>(), constant::<11>(),
        constant::<12>(),
    ];
    let named = Overload::global("format.named", [Type::String], Type::optional(FORMAT), |args| {
        let name = Some(args.str(0)?);
        let format = FORMATS.into_iter().find(|format| format.function.strip_prefix("format.") == name);
        Ok(Value::optional(format.map(Value::opaque)))
    });
    let validate =
        Overload::member("validate", [FORMAT, Type::String], Type::optional(Type::list(Type::String)), validate)
            .estimate(|operands| {
                Estimate::of(operands[1].size.scaled(TRAVERSAL).scaled(ESTIMATED_PATTERN_SIZE * STATES_PER_CHARACTER))
            })
            .cost(|args, _| args.opaque::<Format>(0).map_or(1, |format| search(args[1].size(), format.pattern_size)));
    constants.into_iter().chain([named, validate]).collect()
}

fn validate<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let faults: Vec<_> = (args.opaque::<Format>(0)?.faults)(args.str(1)?).into_iter().map(Value::from).collect();
    Ok(Value::optional((!faults.is_empty()).then(|| faults.into())))
}

fn unless(is_valid: bool, fault: &str) -> Faults {
    if is_valid { Faults::new() } else { vec![fault.to_owned()] }
}

/// A name that a prefix could grow into. Upstream replaces a final dash and the byte before it.
fn completed(prefix: &str) -> String {
    match prefix.strip_suffix('-') {
        Some(rest) if !rest.is_empty() => format!("{}a", &rest[..rest.floor_char_boundary(rest.len() - 1)]),
        _ => prefix.to_owned(),
    }
}

/// OpenAPI's `uuid`. Each dash may be left out.
pub fn is_uuid(text: &str) -> bool {
    let rest = [8, 4, 4, 4, 12].into_iter().try_fold(text, |rest, width| {
        let rest = rest.strip_prefix('-').filter(|_| width != 8).unwrap_or(rest);
        let (digits, rest) = rest.split_at_checked(width)?;
        digits.bytes().all(|digit| digit.is_ascii_hexdigit()).then_some(rest)
    });
    rest == Some("")
}

/// OpenAPI's `byte`, which is padded and not empty.
pub fn is_base64(text: &str) -> bool {
    let digits = text.strip_suffix("==").or(text.strip_suffix('=')).unwrap_or(text);
    let is_digit = |digit: u8| digit.is_ascii_alphanumeric() || digit == b'+' || digit == b'/';
    !text.is_empty() && text.len().is_multiple_of(4) && digits.bytes().all(is_digit)
}

/// OpenAPI's `date`.
pub fn is_date(text: &str) -> bool {
    read_date(text).is_some()
}

/// OpenAPI's `date-time` is looser than a timestamp: in case, in what starts a fraction and in the offset's range.
pub fn is_date_time(text: &str) -> bool {
    let mut parts = text.split(['t', 'T']);
    let fraction = parts.next().and_then(read_date).and_then(|_| {
        let (clock, rest) = parts.next()?.split_at_checked(8)?;
        numbers(clock, ':', [2, 2, 2]).filter(|&[hour, minute, second]| hour <= 23 && minute <= 59 && second <= 59)?;
        let before_offset =
            || rest.rsplit_once(['+', '-']).filter(|(_, offset)| numbers(offset, ':', [2, 2]).is_some());
        rest.strip_suffix(['z', 'Z']).or_else(|| Some(before_offset()?.0))
    });
    fraction.is_some_and(|fraction| fraction.is_empty() || is_digits(&fraction[fraction.ceil_char_boundary(1)..]))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{cost, hold};

    #[test]
    fn each_format_tells_good_from_bad() {
        #[rustfmt::skip]
        let cases = [
            ("dns1123Label",           "1-a",                                 "a.b"),
            ("dns1123Subdomain",       "a.b",                                 "a."),
            ("dns1035Label",           "a-1",                                 "1-a"),
            ("qualifiedName",          "a.b/C",                               "a/b/c"),
            ("dns1123LabelPrefix",     "a_-",                                 "-"),
            ("dns1123SubdomainPrefix", "a.b-",                                "é.é-"),
            ("dns1035LabelPrefix",     "a-",                                  "1a-"),
            ("labelValue",             "",                                    "-a"),
            ("uri",                    "http://a/b",                          "a/b"),
            ("uuid",                   "123E4567e89b-12d3-a456-426614174000", "-123e4567e89b12d3a456426614174000"),
            ("byte",                   "YR==",                                ""),
            ("byte",                   "YWI=",                                "YQ"),
            ("date",                   "2020-02-29",                          "2021-02-29"),
            ("datetime",               "2020-01-01t10:00:00x5+99:99",         "2020-01-01T10:00:00"),
            ("datetime",               "2020-01-01T10:00:00Z",                "2020-01-01T24:00:00Z"),
        ];
        for (name, good, bad) in cases {
            hold(&[
                &format!("!format.{name}().validate('{good}').hasValue()"),
                &format!("format.named('{name}').value().validate('{bad}').value().size() > 0"),
            ]);
        }
        hold(&["!format.named('nope').hasValue()", "format.uri() == format.uri() && format.uri() != format.uuid()"]);
        cost(&[("format.dns1123Label().validate('my-name')", 33, 9)]);
    }
}
