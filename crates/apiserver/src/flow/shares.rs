//! How the server's seats are divided among priority levels, and what they lend each other.

use serde::Deserialize;

/// What a PriorityLevelConfiguration asks for.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    pub nominal_concurrency_shares: u32,
    pub lendable_percent: u32,
    pub borrowing_limit_percent: Option<u32>,
}

/// A level's own seats, and how far lending and borrowing can move its limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub lower: u32,
    pub nominal: u32,
    pub upper: u32,
}

impl Claim {
    pub fn bounds(&self, all_shares: u64, all_seats: u32) -> Bounds {
        let narrow = |seats: u64| u32::try_from(seats).unwrap_or(u32::MAX);
        let nominal = (u64::from(all_seats) * u64::from(self.nominal_concurrency_shares)).div_ceil(all_shares.max(1));
        let part = |percent: u32| (nominal * u64::from(percent) + 50) / 100;
        Bounds {
            lower: narrow(nominal.saturating_sub(part(self.lendable_percent))),
            nominal: narrow(nominal),
            upper: narrow(nominal + self.borrowing_limit_percent.map_or(all_seats.into(), part)),
        }
    }
}

/// The limit of each level, given how many seats it wants. Seats that a level may lend and does not want go in equal
/// parts to those that want more than their own, and any that are left stay with their owners.
pub fn limits(levels: &[(Bounds, u32)]) -> Vec<u32> {
    let mut limits: Vec<_> =
        levels.iter().map(|(bounds, wanted)| (*wanted).clamp(bounds.lower, bounds.nominal)).collect();
    let offers: Vec<_> = levels.iter().zip(&limits).map(|((bounds, _), kept)| bounds.nominal - kept).collect();
    let wishes = levels.iter().map(|(bounds, wanted)| (*wanted).min(bounds.upper).saturating_sub(bounds.nominal));
    let offered: u64 = offers.iter().copied().map(u64::from).sum();
    let left = share_out(offered, wishes, &mut limits);
    share_out(left, offers.into_iter(), &mut limits);
    limits
}

/// Adds equal parts of `seats` to `limits`, but to none more than its wish. Returns what is left.
fn share_out(mut seats: u64, wishes: impl Iterator<Item = u32>, limits: &mut [u32]) -> u64 {
    let mut wishes: Vec<_> = wishes.zip(limits).collect();
    wishes.sort_by_key(|(wish, _)| *wish);
    for (others, (wish, limit)) in (1..=wishes.len() as u64).rev().zip(wishes) {
        let part = u64::from(wish).min(seats / others);
        *limit += part as u32;
        seats -= part;
    }
    seats
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(shares: u32, lendable_percent: u32, borrowing_limit_percent: Option<u32>) -> Claim {
        Claim { nominal_concurrency_shares: shares, lendable_percent, borrowing_limit_percent }
    }

    #[test]
    fn bounds_round_as_the_api_documents() {
        assert_eq!(claim(20, 50, None).bounds(245, 600), Bounds { lower: 24, nominal: 49, upper: 649 });
        assert_eq!(claim(30, 33, Some(10)).bounds(245, 600), Bounds { lower: 50, nominal: 74, upper: 81 });
        assert_eq!(claim(0, 0, Some(0)).bounds(0, 600), Bounds::default());
    }

    #[test]
    fn idle_seats_are_lent() {
        let bounds = [claim(1, 50, None), claim(1, 0, None), claim(1, 0, Some(10))].map(|it| it.bounds(3, 300));
        #[rustfmt::skip]
        let cases = [
            ("nobody wants more",          [0, 0, 0],       [100, 100, 100]),
            ("only what is wanted",        [0, 120, 0],     [80, 120, 100]),
            ("only what is lendable",      [0, 999, 0],     [50, 150, 100]),
            ("up to the borrowing limit",  [0, 999, 999],   [50, 140, 110]),
            ("in equal parts",             [90, 999, 999],  [90, 105, 105]),
            ("the owner comes first",      [999, 999, 999], [100, 100, 100]),
        ];
        for (rule, wanted, expected) in cases {
            assert_eq!(limits(&Vec::from_iter(bounds.into_iter().zip(wanted))), expected, "{rule}");
        }
    }

    #[test]
    fn no_seat_is_made_or_lost() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut level = |_| {
                let claim = claim(random.u32(..50), random.u32(..=100), random.bool().then(|| random.u32(..300)));
                (claim.bounds(200, 600), random.u32(..400))
            };
            let levels: Vec<_> = (0..8).map(&mut level).collect();
            let limits = limits(&levels);
            assert_eq!(limits.iter().sum::<u32>(), levels.iter().map(|it| it.0.nominal).sum::<u32>(), "seed {seed}");
            for ((bounds, wanted), limit) in levels.into_iter().zip(limits) {
                assert!((bounds.lower.max(wanted.min(bounds.nominal))..=bounds.upper).contains(&limit), "seed {seed}");
            }
        }
    }
}
