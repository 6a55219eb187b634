//! Times and durations between their JSON text and their protobuf numbers.
//!
//! Times go through civil dates: `jiff::Timestamp` ends before `9999-12-31`, which people use for "never".

use jiff::SignedDuration;
use jiff::civil::{DateTime, date};

use crate::catalog::Repr;

const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// A moment since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Moment {
    pub seconds: i64,
    pub micros: u32,
}

impl Moment {
    /// Go's zero time, the start of the year 1, which JSON writes as `null`.
    pub const ZERO: Moment = Moment { seconds: -62_135_596_800, micros: 0 };

    /// Reads RFC 3339. A `MicroTime` has exactly six digits of fraction; a `Time` loses any that it has.
    pub fn parse(text: &str, repr: Repr) -> Option<Moment> {
        let (clock, rest) = text.split_at_checked(19)?;
        let [year, month, day, hour, minute, second] = numbers(clock, "0000-00-00T00:00:00")?;
        let digits =
            rest.strip_prefix(['.', ',']).map_or(0, |tail| tail.bytes().take_while(u8::is_ascii_digit).count());
        let (fraction, zone) = if digits > 0 { rest[1..].split_at(digits) } else { ("", rest) };
        let micros = match repr {
            Repr::MicroTime => fraction.parse().ok().filter(|_| digits == 6)?,
            _ => 0,
        };
        let offset = match zone.split_at_checked(1)? {
            ("Z", "") => 0,
            (sign @ ("+" | "-"), offset) => {
                let [hours, minutes] = numbers(offset, "00:00").filter(|[h, m]| *h <= 24 && *m <= 60)?;
                (i64::from(hours) * 3600 + i64::from(minutes) * 60) * if sign == "-" { -1 } else { 1 }
            }
            _ => return None,
        };
        let civil = DateTime::new(year, month as i8, day as i8, hour as i8, minute as i8, second as i8, 0).ok()?;
        Some(Moment { seconds: civil.duration_since(EPOCH).as_secs() - offset, micros })
    }

    /// Writes RFC 3339 in UTC, unless the year has no four digits.
    pub fn format(self, repr: Repr) -> Option<String> {
        let civil =
            EPOCH.checked_add(SignedDuration::from_secs(self.seconds)).ok().filter(|civil| civil.year() >= 0)?;
        Some(if repr == Repr::MicroTime { format!("{civil}.{:06}Z", self.micros) } else { format!("{civil}Z") })
    }
}

/// Why [`Moment::parse`] refused `text`, naming the part of Go's reference time that it does not fit.
pub(crate) fn parse_problem(text: &str, repr: Repr) -> String {
    let fraction = if repr == Repr::MicroTime { ".000000" } else { "" };
    let parts = ["2006", "-", "01", "-", "02", "T", "15", ":", "04", ":", "05", fraction, "Z07:00"];
    let alike = |(found, wanted): (u8, u8)| found == wanted || found.is_ascii_digit() && wanted.is_ascii_digit();
    let mut rest = text;
    for part in parts {
        match rest.split_at_checked(part.len()) {
            Some((head, tail)) if head.bytes().zip(part.bytes()).all(alike) => rest = tail,
            _ if part.starts_with('Z') && rest.starts_with(['Z', '+', '-', '.']) => break,
            _ => return format!("parsing time {text:?} as {:?}: cannot parse {rest:?} as {part:?}", parts.concat()),
        }
    }
    format!("parsing time {text:?}: a part is malformed or out of range")
}

/// The numbers in `text`, which has a digit wherever `pattern` has a zero, and its other characters.
fn numbers<const N: usize>(text: &str, pattern: &str) -> Option<[i16; N]> {
    let mut numbers = [0; N];
    let mut index = 0;
    for (byte, expected) in text.bytes().zip(pattern.bytes()) {
        match expected {
            b'0' if byte.is_ascii_digit() => numbers[index] = numbers[index] * 10 + i16::from(byte - b'0'),
            _ if byte == expected => index += 1,
            _ => return None,
        }
    }
    (text.len() == pattern.len()).then_some(numbers)
}

/// Reads a duration such as `1h30m` or `-1.5s`, in nanoseconds.
pub fn parse_duration(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut total: i128 = 0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(in_number).unwrap_or(tail.len()));
        let unit_nanos = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => NANOS_PER_SECOND,
            "m" => 60 * NANOS_PER_SECOND,
            "h" => 3600 * NANOS_PER_SECOND,
            _ => return None,
        };
        number.parse::<f64>().ok()?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = &fraction[..fraction.len().min(18)];
        let value = |digits: &str| if digits.is_empty() { Some(0) } else { digits.parse::<u64>().ok().map(i128::from) };
        total += value(whole)? * i128::from(unit_nanos);
        total += value(fraction)? * i128::from(unit_nanos) / 10_i128.pow(fraction.len() as u32);
        let signed = i64::try_from(if text.starts_with('-') { -total } else { total }).ok()?;
        if tail.is_empty() {
            return Some(signed);
        }
        rest = tail;
    }
}

/// Writes a duration as Go does: `0s`, `1.5ms`, `2m0s`, `1h0m0.5s`.
pub(crate) fn format_duration(signed_nanos: i64) -> String {
    let nanos = signed_nanos.unsigned_abs();
    let decimal = |nanos: u64, places: u32, unit: &str| {
        let (whole, fraction, width) = (nanos / 10_u64.pow(places), nanos % 10_u64.pow(places), places as usize);
        format!("{whole}.{fraction:0width$}").trim_end_matches('0').trim_end_matches('.').to_owned() + unit
    };
    let minutes = nanos / (60 * NANOS_PER_SECOND);
    let seconds = || decimal(nanos % (60 * NANOS_PER_SECOND), 9, "s");
    let magnitude = match nanos {
        1..1_000 => format!("{nanos}ns"),
        1_000..1_000_000 => decimal(nanos, 3, "µs"),
        1_000_000..NANOS_PER_SECOND => decimal(nanos, 6, "ms"),
        _ if minutes == 0 => seconds(),
        _ if minutes < 60 => format!("{minutes}m{}", seconds()),
        _ => format!("{}h{}m{}", minutes / 60, minutes % 60, seconds()),
    };
    if signed_nanos < 0 { format!("-{magnitude}") } else { magnitude }
}
