//! The little of DER that writing a certificate takes. `rcgen` cannot name more than one group in a subject.

use jiff::Timestamp;

pub const BOOLEAN: u8 = 0x01;
pub const INTEGER: u8 = 0x02;
pub const BIT_STRING: u8 = 0x03;
pub const OCTET_STRING: u8 = 0x04;
pub const OID: u8 = 0x06;
pub const SEQUENCE: u8 = 0x30;
pub const SET: u8 = 0x31;
/// Plus a number: a field whose own tag is replaced.
pub const IMPLICIT: u8 = 0x80;
/// Plus a number: a field that wraps a whole value.
pub const EXPLICIT: u8 = 0xa0;
const UTF8_STRING: u8 = 0x0c;
const PRINTABLE_STRING: u8 = 0x13;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;

pub fn value(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let digits = &length[length.iter().take_while(|byte| **byte == 0).count()..];
    match content.len() {
        short @ 0..0x80 => [&[tag, short as u8], content].concat(),
        _ => [&[tag, 0x80 | digits.len() as u8], digits, content].concat(),
    }
}

pub fn sequence(items: &[&[u8]]) -> Vec<u8> {
    value(SEQUENCE, &items.concat())
}

pub fn text(text: &str) -> Vec<u8> {
    let is_printable = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b" '()+,-./:=?".contains(&byte));
    value(if is_printable { PRINTABLE_STRING } else { UTF8_STRING }, text.as_bytes())
}

/// RFC 5280 wants two digits for a year before 2050.
pub fn time(time: Timestamp) -> Vec<u8> {
    let text = time.strftime("%Y%m%d%H%M%SZ").to_string();
    if &text[..4] < "2050" { value(UTC_TIME, &text.as_bytes()[2..]) } else { value(GENERALIZED_TIME, text.as_bytes()) }
}
