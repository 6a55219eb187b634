//! The annotations in which a Deployment records its history on its ReplicaSets. `kubectl rollout` reads them.

use std::collections::BTreeMap;

use super::view::Deployment;

pub type Annotations = BTreeMap<String, String>;

pub const REVISION: &str = "deployment.kubernetes.io/revision";
pub const REVISION_HISTORY: &str = "deployment.kubernetes.io/revision-history";
/// The Deployment's replicas when the set was last sized. A difference shows that it has been scaled since.
pub const DESIRED_REPLICAS: &str = "deployment.kubernetes.io/desired-replicas";
/// The Deployment's replicas and surge when the set was last sized, from which its share is worked out.
pub const MAX_REPLICAS: &str = "deployment.kubernetes.io/max-replicas";

const NOT_INHERITED: [&str; 6] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "deprecated.deployment.rollback.to",
    REVISION,
    REVISION_HISTORY,
    DESIRED_REPLICAS,
    MAX_REPLICAS,
];
const LONGEST_HISTORY: usize = 2000;

/// The value of a numeric annotation.
pub fn number(annotations: &Annotations, key: &str) -> Option<i64> {
    annotations.get(key)?.parse().ok()
}

/// The changes that mark a set as the Deployment's current one, and its revision.
///
/// A set that is rolled back to takes the next revision, and remembers the ones that it had.
pub fn mark_current(deployment: &Deployment, existing: &Annotations, latest_other: i64) -> (Annotations, i64) {
    let inherited = deployment.metadata.annotations.iter().filter(|(key, _)| !NOT_INHERITED.contains(&key.as_str()));
    let changed = inherited.filter(|(key, value)| existing.get(*key) != Some(*value));
    let mut changes: Annotations = changed.map(|(key, value)| (key.clone(), value.clone())).collect();

    let previous = number(existing, REVISION);
    if let Some(revision) = previous.filter(|previous| *previous > latest_other) {
        return (changes, revision);
    }
    let revision = latest_other.saturating_add(1);
    if previous == Some(revision) {
        return (changes, revision);
    }
    changes.insert(REVISION.to_owned(), revision.to_string());
    if let Some(previous) = previous {
        let earlier = existing.get(REVISION_HISTORY).filter(|earlier| !earlier.is_empty());
        let history = earlier.map_or_else(|| previous.to_string(), |earlier| format!("{earlier},{previous}"));
        let mut kept = history.as_str();
        while let Some((_, rest)) = kept.split_once(',').filter(|_| kept.len() > LONGEST_HISTORY) {
            kept = rest;
        }
        changes.insert(REVISION_HISTORY.to_owned(), kept.to_owned());
    }
    (changes, revision)
}
