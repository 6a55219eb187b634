//! Decides which unused images to delete.

use std::time::Duration;

use super::Settings;

/// An image that nothing uses and that the node can pull again.
#[derive(Debug)]
pub struct Unused {
    pub id: String,
    pub size_bytes: u64,
    pub idle: Duration,
}

/// The file system that holds images.
#[derive(Debug, Clone, Copy)]
pub struct Disk {
    pub capacity_bytes: u64,
    pub available_bytes: u64,
}

/// How much must go for use to fall to the low threshold; nothing until it has reached the high one.
pub fn excess_bytes(settings: &Settings, disk: Disk) -> u64 {
    let used = disk.capacity_bytes.saturating_sub(disk.available_bytes);
    let share = |percent: u8| (u128::from(disk.capacity_bytes) * u128::from(percent) / 100) as u64;
    let is_due = settings.gc_high_threshold_percent < 100 && used >= share(settings.gc_high_threshold_percent);
    if is_due { used.saturating_sub(share(settings.gc_low_threshold_percent)) } else { 0 }
}

/// The images to delete, longest idle first: those past the maximum age, and more until `wanted_bytes` are free.
pub fn plan(settings: &Settings, mut unused: Vec<Unused>, wanted_bytes: u64) -> Vec<Unused> {
    unused.sort_by(|a, b| (b.idle, &a.id).cmp(&(a.idle, &b.id)));
    let mut freed = 0u64;
    unused.retain(|image| {
        let is_too_old = !settings.maximum_gc_age.is_zero() && image.idle > settings.maximum_gc_age;
        let goes = image.idle >= settings.minimum_gc_age && (is_too_old || freed < wanted_bytes);
        freed = freed.saturating_add(if goes { image.size_bytes } else { 0 });
        goes
    });
    unused
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collection_starts_at_the_high_threshold_and_aims_at_the_low() {
        for (high, available_bytes, expected) in [(85, 160, 0), (85, 150, 50), (85, 0, 200), (100, 0, 0)] {
            let settings = Settings { gc_high_threshold_percent: high, ..Settings::default() };
            assert_eq!(excess_bytes(&settings, Disk { capacity_bytes: 1000, available_bytes }), expected);
        }
    }

    #[test]
    fn the_longest_idle_go_first() {
        #[rustfmt::skip]
        let cases = [
            ("there is room",              0,  0,        ""),
            ("one is enough",              0,  10,       "old"),
            ("one is not enough",          0,  11,       "old middle"),
            ("a new image is never taken", 0,  u64::MAX, "old middle"),
            ("age needs no shortage",      30, 0,        "old"),
            ("the aged count as freed",    30, 10,       "old"),
        ];
        for (rule, maximum_minutes, wanted_bytes, expected) in cases {
            let settings = Settings { maximum_gc_age: Duration::from_mins(maximum_minutes), ..Settings::default() };
            let unused = [("middle", 10), ("new", 1), ("old", 60)].map(|(id, minutes)| Unused {
                id: id.into(),
                size_bytes: 10,
                idle: Duration::from_mins(minutes),
            });
            let ids: Vec<_> = plan(&settings, unused.into(), wanted_bytes).into_iter().map(|image| image.id).collect();
            assert_eq!(ids.join(" "), expected, "{rule}");
        }
    }
}
