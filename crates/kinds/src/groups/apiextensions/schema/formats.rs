//! The values of `format` that Kubernetes knows, and the strings that have them.

use std::net::{Ipv4Addr, Ipv6Addr};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use keelson_primitives::{JsonExt, names, time};
use serde_json::Value;

use super::pattern::matches;
use crate::validation::webhook::Url;

/// The format of a node, if it means nothing for the node's type.
pub fn unrecognized_format(node: &Value) -> Option<&str> {
    let format = node.at("format").as_str()?;
    let is_known = match node.str_at("type") {
        "" | "string" => test(format).is_some(),
        "integer" => matches!(format, "int32" | "int64"),
        "number" => matches!(format, "float" | "double"),
        _ => false,
    };
    (!is_known).then_some(format)
}

/// Whether a string has a format. One that is not known accepts anything.
pub fn accepts(format: &str, text: &str) -> bool {
    test(format).is_none_or(|test| test(text))
}

fn test(format: &str) -> Option<fn(&str) -> bool> {
    Some(match format.replace('-', "").as_str() {
        "bsonobjectid" => |text| matches("^[[:xdigit:]]{24}$", text),
        "byte" => |text| BASE64_STANDARD.decode(text).is_ok(),
        "cidr" => |text| text.parse::<IpNet>().is_ok(),
        "creditcard" => is_card_number,
        "date" => |text| time::parse(&format!("{text}T00:00:00Z")).is_some(),
        "datetime" => |text| time::parse(&text.to_uppercase()).is_some(),
        "duration" => |text| text == "0" || matches(r"(?i)\d\s*(ns|nano|us|µs|micro|m|s|h|d|w)", text),
        "email" => |text| matches(r"^([^<>]*<[^\s@<>]+@[^\s@<>]+>|[^\s@<>]+@[^\s@<>]+)$", text.trim()),
        "hexcolor" => |text| matches("^#?([[:xdigit:]]{3}){1,2}$", text),
        "hostname" => |text| text.len() <= 255 && text.split('.').all(is_host_label),
        "ipv4" => |text| text.parse::<Ipv4Addr>().is_ok(),
        "ipv6" => |text| text.parse::<Ipv6Addr>().is_ok(),
        "isbn" => |text| is_isbn(text, 10) || is_isbn(text, 13),
        "isbn10" => |text| is_isbn(text, 10),
        "isbn13" => |text| is_isbn(text, 13),
        "k8slongname" => names::is_dns_subdomain,
        "k8sshortname" => names::is_dns_label,
        "mac" => is_hardware_address,
        "password" => |_| true,
        "rgbcolor" => |text| matches(r"^rgb\((\s*(1?\d?\d|2[0-4]\d|25[0-5])\s*,){3}$", &text.replace(')', ",")),
        "ssn" => |text| matches(r"^\d{3}[- ]\d{2}[- ]\d{4}$", text),
        "uri" => |text| Url::parse(text).is_ok_and(|url| !url.scheme.is_empty() || text.starts_with('/')),
        "uuid" => |text| is_uuid(text, "[0-9a-f]", "[0-9a-f]"),
        "uuid3" => |text| is_uuid(text, "3", "[0-9a-f]"),
        "uuid4" => |text| is_uuid(text, "4", "[89ab]"),
        "uuid5" => |text| is_uuid(text, "5", "[89ab]"),
        _ => return None,
    })
}

fn is_host_label(label: &str) -> bool {
    (1..=names::LABEL_MAX).contains(&label.len())
        && label.trim_matches('-') == label
        && label.chars().all(|c| c.is_alphanumeric() || c == '-')
}

fn is_uuid(text: &str, version: &str, variant: &str) -> bool {
    let pattern = format!("(?i)^H{{8}}-?H{{4}}-?{version}H{{3}}-?{variant}H{{3}}-?H{{12}}$");
    matches(&pattern.replace('H', "[0-9a-f]"), text)
}

fn is_hardware_address(text: &str) -> bool {
    [(':', 2), ('-', 2), ('.', 4)].into_iter().any(|(separator, width)| {
        let mut groups = text.split(separator);
        matches!(groups.clone().count() * width / 2, 6 | 8 | 20)
            && groups.all(|group| group.len() == width && group.bytes().all(|b| b.is_ascii_hexdigit()))
    })
}

fn is_isbn(text: &str, length: usize) -> bool {
    let digit = |(index, c): (usize, char)| if (length, index, c) == (10, 9, 'X') { Some(10) } else { c.to_digit(10) };
    let digits: Option<Vec<_>> = text.chars().filter(|c| !matches!(c, ' ' | '-')).enumerate().map(digit).collect();
    digits.filter(|digits| digits.len() == length).is_some_and(|digits| match length {
        10 => digits.iter().zip(1..).map(|(digit, weight)| digit * weight).sum::<u32>() % 11 == 0,
        _ => digits.iter().zip([1, 3].iter().cycle()).map(|(digit, weight)| digit * weight).sum::<u32>() % 10 == 0,
    })
}

fn is_card_number(text: &str) -> bool {
    let digits: Vec<_> = text.chars().rev().filter_map(|c| c.to_digit(10)).collect();
    let luhn =
        digits.iter().zip([1, 2].iter().cycle()).map(|(digit, weight)| digit * weight % 10 + digit * weight / 10);
    (13..=16).contains(&digits.len()) && luhn.sum::<u32>() % 10 == 0
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_format_tells_good_from_bad() {
        #[rustfmt::skip]
        let cases = [
            ("creditcard", "4111 1111 1111 1111", "4111 1111 1111 1112"),
            ("date",       "2026-02-28",          "2026-02-30"),
            ("date-time",  "2026-01-01T00:00:00Z", "2026-01-01"),
            ("duration",   "1h30m",               "soon"),
            ("hostname",   "A.example",           "-a"),
            ("isbn",       "978-0321751041",      "0321751044"),
            ("mac",        "0000.5e00.5301",      "00:00:5e"),
            ("rgbcolor",   "rgb(0, 1, 255)",      "rgb(0,1,256)"),
            ("uri",        "/path",               "path"),
            ("uuid4",      "9703076a-59dd-4f45-aedc-b6c17cecac29", "9703076a-59dd-3f45-aedc-b6c17cecac29"),
        ];
        for (format, good, bad) in cases {
            assert!(super::accepts(format, good) && !super::accepts(format, bad), "{format}");
        }
    }
}
