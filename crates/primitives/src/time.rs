//! Times as the API writes them.

pub use jiff::{SignedDuration, Timestamp};

/// The present moment as a `metav1.Time`.
pub fn now() -> String {
    format(Timestamp::now())
}

/// The present moment as a `metav1.MicroTime`.
pub fn now_micro() -> String {
    format_micro(Timestamp::now())
}

/// A `metav1.Time`: UTC, in whole seconds.
pub fn format(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// A `metav1.MicroTime`: UTC, with six digits of fraction.
pub fn format_micro(time: Timestamp) -> String {
    format!("{time:.6}")
}

/// Reads an RFC 3339 time, and none of the other forms of ISO 8601.
pub fn parse(text: &str) -> Option<Timestamp> {
    let fits = |text: &str, pattern: &str| {
        text.len() == pattern.len()
            && text.bytes().zip(pattern.bytes()).all(|(c, p)| if p == b'0' { c.is_ascii_digit() } else { c == p })
    };
    let (clock, rest) = text.split_at_checked(19)?;
    let zone =
        rest.strip_prefix('.').map_or(rest, |fraction| fraction.trim_start_matches(|c: char| c.is_ascii_digit()));
    let well_formed =
        fits(clock, "0000-00-00T00:00:00") && (zone == "Z" || fits(zone, "+00:00") || fits(zone, "-00:00"));
    well_formed.then(|| text.parse().ok()).flatten()
}

/// An age as kubectl shows it: two or three significant figures, as in `90s`, `5m30s`, `17h` and `3d4h`.
pub fn human_duration(seconds: i64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    let two_units = |large, large_unit, small, small_unit| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match seconds {
        // A second of skew between clocks is tolerated.
        ..-1 => "<invalid>".to_owned(),
        -1..120 => format!("{}s", seconds.max(0)),
        _ if minutes < 10 => two_units(minutes, 'm', seconds % 60, 's'),
        _ if hours < 3 => format!("{minutes}m"),
        _ if hours < 8 => two_units(hours, 'h', minutes % 60, 'm'),
        _ if days < 2 => format!("{hours}h"),
        _ if days < 8 => two_units(days, 'd', hours % 24, 'h'),
        _ if days < 2 * 365 => format!("{days}d"),
        _ if days < 8 * 365 => two_units(days / 365, 'y', days % 365, 'd'),
        _ => format!("{}y", days / 365),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rfc_3339_is_read() {
        let time = parse("2024-05-06T09:08:07.9+02:00").unwrap();
        assert_eq!(format(time), "2024-05-06T07:08:07Z");
        assert_eq!(format_micro(time), "2024-05-06T07:08:07.900000Z");
        for text in ["", "2024-05-06", "2024-05-06 07:08:07Z", "2024-05-06T07:08:07", "2024-13-06T07:08:07Z"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn ages_lose_precision_as_they_grow() {
        let cases = [(-5, "<invalid>"), (119, "119s"), (330, "5m30s"), (10_000, "166m"), (273_600, "3d4h")];
        for (seconds, expected) in cases {
            assert_eq!(human_duration(seconds), expected);
        }
    }
}
