//! The order of a group's versions.

use std::cmp::Reverse;

/// A key that sorts the preferred version first: stable, beta and alpha, each by falling number, and then all other
/// names alphabetically.
pub fn version_priority(name: &str) -> impl Ord + use<> {
    (Reverse(rank(name)), name.to_owned())
}

fn rank(name: &str) -> Option<(u8, u64, u64)> {
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    let name = name.strip_prefix('v')?;
    for (stability, word) in [(0, "alpha"), (1, "beta")] {
        if let Some((major, minor)) = name.split_once(word) {
            return Some((stability, number(major)?, number(minor)?));
        }
    }
    Some((2, number(name)?, 0))
}

#[cfg(test)]
mod tests {
    #[test]
    fn stability_counts_before_number() {
        let sorted = ["v10", "v2", "v1", "v11beta2", "v10beta3", "v3beta1", "v12alpha1", "v11alpha2", "foo1", "v1beta"];
        let mut names = sorted;
        names.reverse();
        names.sort_by_key(|name| super::version_priority(name));
        assert_eq!(names, sorted);
    }
}
