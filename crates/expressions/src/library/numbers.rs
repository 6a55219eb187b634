//! Doubles as Go reads and writes them.

/// `value` with one digit before the point, and its power of ten. Without a precision, the fewest digits that
/// identify it are written. It must be finite.
pub fn scientific(value: f64, precision: Option<usize>) -> (String, i32) {
    let text = precision.map_or_else(|| format!("{value:e}"), |precision| format!("{value:.precision$e}"));
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (digits.to_owned(), exponent.parse().unwrap_or(0))
}

/// Go's `%g`.
pub fn format_double(value: f64) -> String {
    if value.is_nan() {
        return "NaN".to_owned();
    }
    if value.is_infinite() {
        return if value > 0.0 { "+Inf" } else { "-Inf" }.to_owned();
    }
    match scientific(value, None) {
        (_, -4..6) => value.to_string(),
        (digits, exponent) => format!("{digits}e{exponent:+03}"),
    }
}

/// Go's `strconv.ParseFloat`, to which a number too large for a double is an error.
pub fn parse_double(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if unsigned.starts_with(|c: char| c.is_ascii_alphabetic()) {
        return text.parse().ok().filter(|value: &f64| !value.is_nan() || unsigned == text);
    }
    let hexadecimal = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X"));
    let is_digit = |c: char| c.is_digit(if hexadecimal.is_some() { 16 } else { 10 });
    let separates_digits = |(at, _): (usize, &str)| {
        (text[..at].ends_with(is_digit) || text[..at].ends_with(['x', 'X'])) && text[at + 1..].starts_with(is_digit)
    };
    if !text.match_indices('_').all(separates_digits) {
        return None;
    }
    let value = match hexadecimal {
        Some(digits) => parse_hexadecimal(&digits.replace('_', ""))? * if text.starts_with('-') { -1.0 } else { 1.0 },
        None => text.replace('_', "").parse().ok()?,
    };
    value.is_finite().then_some(value)
}

/// Reads the likes of `1.8p-2`.
fn parse_hexadecimal(text: &str) -> Option<f64> {
    let (number, exponent) = text.split_once(['p', 'P'])?;
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let mut exponent = i64::from(exponent.parse::<i32>().ok()?) - 4 * fraction.len() as i64;
    let mut bits = 0_u64;
    for digit in whole.chars().chain(fraction.chars()) {
        let digit = u64::from(digit.to_digit(16)?);
        if bits >> 60 == 0 {
            bits = bits << 4 | digit;
        } else {
            // Digits that do not fit still break a tie in rounding.
            bits |= u64::from(digit != 0);
            exponent += 4;
        }
    }
    // Two steps, since the power alone may be out of range when the product is not.
    let exponent = exponent.clamp(-2000, 2000) as i32;
    Some(bits as f64 * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_are_written_as_in_go() {
        #[rustfmt::skip]
        let cases = [
            (1e21, "1e+21"), (123456789.0, "1.23456789e+08"), (100000.0, "100000"), (1e6, "1e+06"),
            (0.0001, "0.0001"), (0.00001, "1e-05"), (-0.0, "-0"), (f64::INFINITY, "+Inf"),
        ];
        for (value, text) in cases {
            assert_eq!(format_double(value), text);
            assert_eq!(parse_double(text), Some(value));
        }
    }

    #[test]
    fn doubles_are_read_as_in_go() {
        for (text, value) in [("0x1p-2", 0.25), ("-0X1.8P1", -3.0), ("1_0", 10.0), (".5", 0.5), ("5.", 5.0)] {
            assert_eq!(parse_double(text), Some(value), "{text}");
        }
        for text in ["", "1e999", "+nan", "_1", "1__0", "1_", "0x1", "0xp1", " 1", "é_é", "0x1p99999"] {
            assert_eq!(parse_double(text), None, "{text}");
        }
    }
}
