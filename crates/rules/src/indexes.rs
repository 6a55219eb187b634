//! Sets of completion indexes, written as `1,3-5,7`.

use std::fmt;
use std::ops::RangeInclusive;

/// Rising ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
            match ranges.last_mut() {
                Some(range) if range.end() + 1 == first => *range = *range.start()..=last,
                _ => ranges.push(first..=last),
            }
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

    /// How many indexes are in both sets.
    pub fn count_shared(&self, other: &Self) -> i64 {
        let shared = |range: &RangeInclusive<i64>| -> i64 {
            let rest = &other.0[other.0.partition_point(|theirs| theirs.end() < range.start())..];
            let overlapping = rest.iter().take_while(|theirs| theirs.start() <= range.end());
            overlapping.map(|theirs| theirs.end().min(range.end()) - theirs.start().max(range.start()) + 1).sum()
        };
        self.0.iter().map(shared).sum()
    }

    /// Whether the set has this index.
    pub fn contains(&self, index: i64) -> bool {
        self.first_absent(index) != index
    }

    /// The lowest index, from `from` on, that is not in the set.
    pub fn first_absent(&self, from: i64) -> i64 {
        let next = self.0.get(self.0.partition_point(|range| *range.end() < from));
        next.filter(|range| range.contains(&from)).map_or(from, |range| range.end() + 1)
    }

    /// Adds an index.
    pub fn insert(&mut self, index: i64) {
        let first = self.0.partition_point(|range| range.end() + 1 < index);
        let end = self.0.partition_point(|range| range.start() - 1 <= index);
        let touching = self.0[first..end].iter();
        let (low, high) =
            touching.fold((index, index), |(low, high), range| (low.min(*range.start()), high.max(*range.end())));
        self.0.splice(first..end, [low..=high]);
    }

    /// The set without the indexes from `limit` on.
    #[must_use]
    pub fn below(&self, limit: i64) -> Self {
        let kept = self.0.iter().filter(|range| *range.start() < limit);
        Self(kept.map(|range| *range.start()..=(limit - 1).min(*range.end())).collect())
    }
}

impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, range) in self.0.iter().enumerate() {
            write!(f, "{}{}", if position == 0 { "" } else { "," }, range.start())?;
            match range.end() - range.start() {
                0 => {}
                1 => write!(f, ",{}", range.end())?,
                _ => write!(f, "-{}", range.end())?,
            }
        }
        Ok(())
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

    #[test]
    fn sets_grow_and_shrink_in_their_shortest_form() {
        let mut set = Indexes::parse("0,1,5", 10).unwrap();
        for (index, expected) in [(1, "0,1,5"), (3, "0,1,3,5"), (4, "0,1,3-5"), (9, "0,1,3-5,9"), (2, "0-5,9")] {
            set.insert(index);
            assert_eq!(set.to_string(), expected);
        }
        assert_eq!((set.first_absent(2), set.first_absent(7), set.contains(9)), (6, 7, true));
        assert_eq!(set.count_shared(&Indexes::parse("1,4-9", 10).unwrap()), 4);
        assert_eq!([set.below(4).to_string(), set.below(0).to_string()], ["0-3", ""]);
    }
}
