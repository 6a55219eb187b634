//! The formats of strings that Kubernetes knows.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use keelson_expressions::library::url_syntax::Url;
use keelson_expressions::library::{is_base64, is_date, is_date_time, is_uuid};
use keelson_expressions::schema_duration;
use keelson_primitives::names;
use regex::Regex;

/// Whether a string has a format.
pub(super) type Test = fn(&str) -> bool;

/// Whether `text` matches a pattern, which is compiled when first needed.
macro_rules! is_match {
    ($pattern:expr, $text:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("a test uses every format"));
        REGEX.is_match($text)
    }};
}

/// Whether a format restricts strings. Any other is ignored.
pub fn is_known_format(name: &str) -> bool {
    test(name).is_some()
}

pub(super) fn test(name: &str) -> Option<Test> {
    Some(match name.replace('-', "").as_str() {
        "bsonobjectid" => |text| text.len() == 24 && is_hex(text),
        "byte" => is_base64,
        "cidr" => is_cidr,
        "creditcard" => is_card_number,
        "date" => is_date,
        "datetime" => is_date_time,
        "duration" => |text| schema_duration(text).is_some(),
        "email" => is_email,
        "hexcolor" => is_hex_color,
        "hostname" => is_hostname,
        "ipv4" => |text| text.contains('.') && address_bits(text).is_some(),
        "ipv6" => |text| text.parse::<Ipv6Addr>().is_ok(),
        "isbn" => |text| is_isbn(text, 10) || is_isbn(text, 13),
        "isbn10" => |text| is_isbn(text, 10),
        "isbn13" => |text| is_isbn(text, 13),
        "k8slongname" => names::is_dns_subdomain,
        "k8sshortname" => names::is_dns_label,
        "mac" => is_hardware_address,
        "password" => |_| true,
        "rgbcolor" => is_rgb_color,
        "ssn" => |text| is_match!("^[0-9]{3}[- ][0-9]{2}[- ][0-9]{4}$", text),
        "uri" => |text| Url::check(text).is_ok(),
        "uuid" => is_uuid,
        "uuid3" => |text| is_uuid_of(text, b'3', b"0123456789abcdef"),
        "uuid4" => |text| is_uuid_of(text, b'4', b"89ab"),
        "uuid5" => |text| is_uuid_of(text, b'5', b"89ab"),
        _ => return None,
    })
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn is_hex_color(text: &str) -> bool {
    let digits = text.strip_prefix('#').unwrap_or(text);
    matches!(digits.len(), 3 | 6) && is_hex(digits)
}

/// A number of at most 255. It may have leading zeros.
fn octet(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn is_rgb_color(text: &str) -> bool {
    let is_channel = |channel: &str| octet(channel).is_some_and(|number| number.to_string() == channel);
    let channels = text.strip_prefix("rgb(").and_then(|rest| rest.strip_suffix(')')).map(|it| it.split(','));
    channels.is_some_and(|mut it| it.clone().count() == 3 && it.all(|channel| is_channel(channel.trim_ascii())))
}

/// The size of an address, read as Go did before it refused leading zeros.
fn address_bits(text: &str) -> Option<u8> {
    let (head, tail) = text.split_at(text.rfind(':').map_or(0, |at| at + 1));
    let octets: Option<Vec<u8>> = tail.split('.').map(octet).collect();
    match octets.and_then(|octets| <[u8; 4]>::try_from(octets).ok()) {
        Some(_) if head.is_empty() => Some(32),
        Some(octets) => format!("{head}{}", Ipv4Addr::from(octets)).parse::<Ipv6Addr>().ok().map(|_| 128),
        None => text.parse::<Ipv6Addr>().ok().map(|_| 128),
    }
}

fn is_cidr(text: &str) -> bool {
    let sizes = text.split_once('/').and_then(|(address, prefix)| address_bits(address).zip(octet(prefix)));
    sizes.is_some_and(|(bits, prefix)| prefix <= bits)
}

/// Symbols count as letters. A lone label may have a dash only in second place, and a last label has only letters.
fn is_hostname(text: &str) -> bool {
    let is_label =
        |label: &str| label.len() <= names::LABEL_MAX && is_match!(r"^[0-9\pS\pL]([-0-9\pS\pL]*[0-9\pS\pL])?$", label);
    text.len() <= 255
        && match text.rsplit_once('.') {
            None => text.len() <= names::LABEL_MAX && is_match!(r"^[0-9\pS\pL]-?[0-9\pS\pL]*$", text),
            Some((rest, last)) => rest.split('.').all(is_label) && is_label(last) && is_match!(r"^\pL\pL+$", last),
        }
}

/// An address of RFC 5322, bare, after a display name, or alone in a group.
fn is_email(text: &str) -> bool {
    fn pattern() -> String {
        let (atom, quoted) = (r#"[^\x00-\x20\x7f()<>\[\]:;@\\,".]+"#, r#""([^"\\\x00-\x08\x0a-\x1f]|\\.)+""#);
        let address = format!(r"({atom}(\.{atom})*|{quoted})@[ \t]*({atom}(\.{atom})*|\[[0-9a-fA-F:.]+\])");
        let (name, comment) = (format!(r#"({atom}|{quoted}|""|[. \t])*"#), r"(\([^()]*\)[ \t]*)*");
        let mailbox = format!(r"[ \t]*({address}|{name}{comment}<[ \t]*{address}>)[ \t]*{comment}");
        format!(r"^({mailbox}|{name}:{mailbox};[ \t]*)$")
    }
    is_match!(&pattern(), text)
}

fn is_uuid_of(text: &str, version: u8, variants: &[u8]) -> bool {
    let digit = |index| text.bytes().filter(|digit| *digit != b'-').nth(index).unwrap_or_default();
    is_uuid(text) && digit(12) == version && variants.contains(&digit(16).to_ascii_lowercase())
}

fn is_hardware_address(text: &str) -> bool {
    [(':', 2), ('-', 2), ('.', 4)].into_iter().any(|(separator, width)| {
        let mut groups = text.split(separator);
        matches!(groups.clone().count() * width / 2, 6 | 8 | 20)
            && groups.all(|group| group.len() == width && is_hex(group))
    })
}

fn is_isbn(text: &str, length: usize) -> bool {
    let digit = |(index, c): (usize, char)| if (length, index, c) == (10, 9, 'X') { Some(10) } else { c.to_digit(10) };
    let digits: Option<Vec<_>> =
        text.chars().filter(|c| *c != '-' && !c.is_ascii_whitespace()).enumerate().map(digit).collect();
    digits.filter(|digits| digits.len() == length).is_some_and(|digits| match length {
        10 => digits.iter().zip(1..).map(|(digit, weight)| digit * weight).sum::<u32>() % 11 == 0,
        _ => digits.iter().zip([1, 3].iter().cycle()).map(|(digit, weight)| digit * weight).sum::<u32>() % 10 == 0,
    })
}

/// The digits must have the prefix and length of a known issuer, and pass Luhn's check.
fn is_card_number(text: &str) -> bool {
    #[rustfmt::skip]
    const ISSUERS: [(usize, &[&str]); 4] = [
        (13, &["4"]),
        (14, &["300", "301", "302", "303", "304", "305", "36", "38"]),
        (15, &["34", "37", "2131", "1800"]),
        (16, &["4", "51", "52", "53", "54", "55", "6011", "65", "35"]),
    ];
    let digits: String = text.chars().filter(char::is_ascii_digit).collect();
    let weighted = digits.bytes().rev().zip([1, 2].into_iter().cycle()).map(|(digit, weight)| (digit - b'0') * weight);
    ISSUERS.iter().any(|(length, prefixes)| digits.len() == *length && prefixes.iter().any(|it| digits.starts_with(it)))
        && weighted.map(|product| u32::from(product % 10 + product / 10)).sum::<u32>() % 10 == 0
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_format_tells_good_from_bad() {
        #[rustfmt::skip]
        let cases = [
            ("bsonobjectid",   "507f1f77bcf86cd799439011", "507f1f77bcf86cd79943901"),
            ("byte",           "YWI=",                 "YWI"),
            ("cidr",           "010.0.0.1/8",          "10.0.0.0/33"),
            ("cidr",           "::1/128",              "::1"),
            ("creditcard",     "4111 1111 1111 1111",  "4111 1111 1111 1112"),
            ("date",           "2026-02-28",           "2026-02-30"),
            ("date-time",      "2026-01-01T00:00:00Z", "2026-01-01"),
            ("duration",       "3 days",               "soon"),
            ("email",          "A B <a.b@example>",    "a..b@example"),
            ("hexcolor",       "#a1F",                 "#a1"),
            ("hostname",       "A-1.example",          "-a"),
            ("ipv4",           "10.0.0.1",             "::1"),
            ("ipv6",           "::1",                  "10.0.0.1"),
            ("isbn",           "978-0321751041",       "0321751044"),
            ("k8s-long-name",  "a.b",                  "A"),
            ("k8s-short-name", "a-b",                  "a.b"),
            ("mac",            "0000.5e00.5301",       "00:00:5e"),
            ("rgbcolor",       "rgb(0, 1, 255)",       "rgb(0,1,256)"),
            ("ssn",            "111-11 1111",          "111111111"),
            ("uri",            "/path",                "path"),
            ("uuid4",          "9703076a-59dd-4f45-Aedc-b6c17cecac29", "9703076a-59dd-3f45-aedc-b6c17cecac29"),
        ];
        for (format, good, bad) in cases {
            let test = super::test(format).unwrap();
            assert!(test(good) && !test(bad), "{format}");
        }
    }
}
