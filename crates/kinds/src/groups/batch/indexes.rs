//! Sets of completion indexes, written as `1,3-5,7`.

use std::ops::RangeInclusive;

/// Rising ranges that do not overlap.
#[derive(Default)]
pub struct Indexes(Vec<RangeInclusive<i64>>);

impl Indexes {
    /// Reads a set whose indexes must all be below `completions`.
    pub fn parse(text: &str, completions: i64) -> Result<Self, String> {
        let mut ranges: Vec<RangeInclusive<i64>> = Vec::new();
        let index = |digits: &str| match digits.parse::<u32>().map(i64::from) {
            Ok(index) if index < completions => Ok(index),
            Ok(_) => Err(format!("too large index: {digits:?}")),
            Err(_) => Err(format!("cannot convert string to integer for index: {digits:?}")),
        };
        let rising = |before: i64, after: i64| {
            if before < after {
                Ok(())
            } else {
                Err(format!("non-increasing order, previous: {before}, current: {after}"))
            }
        };
        for part in text.split(',').filter(|_| !text.is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (index(first)?, index(last)?);
            if part.contains('-') {
                rising(first, last)?;
            }
            rising(ranges.last().map_or(-1, |range| *range.end()), first)?;
            ranges.push(first..=last);
        }
        Ok(Self(ranges))
    }

    /// How many indexes there are.
    pub fn count(&self) -> i64 {
        self.0.iter().map(|range| range.end() - range.start() + 1).sum()
    }

    /// The lowest index that is in both sets.
    pub fn first_shared(&self, other: &Self) -> Option<i64> {
        self.0.iter().find_map(|range| {
            let next = other.0.get(other.0.partition_point(|theirs| theirs.end() < range.start()))?;
            (next.start() <= range.end()).then_some(*next.start().max(range.start()))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_are_rising_and_bounded() {
        let parse = |text| Indexes::parse(text, 10);
        assert_eq!([parse("").unwrap().count(), parse("1,3-5,9").unwrap().count()], [0, 5]);
        for text in ["10", "2,2", "3-3", "1-2-3", "1,", "-1", "a"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert_eq!(parse("0,4-8").unwrap().first_shared(&parse("1-3,6").unwrap()), Some(6));
        assert_eq!(parse("0,4-5").unwrap().first_shared(&parse("1-3,6").unwrap()), None);
    }
}
