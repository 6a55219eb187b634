//! What a sweep of a terminating namespace found, and the conditions that report it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_client::Resource;
use keelson_reconcile::Meta;

use crate::condition::{Condition, Conditions, Truth};

#[derive(Default)]
pub struct Findings {
    /// Why groups could not be discovered.
    pub undiscovered: Vec<String>,
    /// Why resources could not be emptied.
    pub failures: Vec<String>,
    /// How many objects remain, by resource.
    remaining: BTreeMap<String, usize>,
    /// How many of them each finalizer holds.
    finalizers: BTreeMap<String, usize>,
}

impl Findings {
    pub fn add_remaining(&mut self, resource: &Resource, objects: &[Meta]) {
        for object in objects {
            *self.remaining.entry(format!("{}.{}", resource.plural, resource.group())).or_default() += 1;
            for finalizer in &object.finalizers {
                *self.finalizers.entry(finalizer.to_string()).or_default() += 1;
            }
        }
    }

    /// The first thing that went wrong.
    pub fn fault(&self) -> Option<&String> {
        self.failures.iter().chain(&self.undiscovered).next()
    }

    /// Whether every resource is known to be empty.
    pub fn is_empty(&self) -> bool {
        self.remaining.is_empty() && self.fault().is_none()
    }

    /// Sets the five conditions of a terminating namespace. Each is true while it holds the deletion up.
    pub fn report(&self, conditions: &mut Conditions, now: Timestamp) {
        let counted = |counts: &BTreeMap<String, usize>, verb: &str| -> Vec<String> {
            counts.iter().map(|(name, count)| format!("{name} {verb} {count} resource instances")).collect()
        };
        let mut set = |kind, (good_reason, good_message), bad_reason, heading: &str, faults: &[String]| {
            conditions.set(match faults {
                [] => Condition::new(kind, Truth::False, good_reason, good_message, now),
                _ => Condition::new(kind, Truth::True, bad_reason, format!("{heading}: {}", faults.join(", ")), now),
            });
        };
        set(
            "NamespaceDeletionDiscoveryFailure",
            ("ResourcesDiscovered", "All resources successfully discovered"),
            "DiscoveryFailed",
            &format!(
                "Discovery failed for some groups, {} failing: unable to retrieve the complete list of server APIs",
                self.undiscovered.len()
            ),
            &self.undiscovered,
        );
        // Group versions are never parsed here, but clients expect to find the condition.
        set(
            "NamespaceDeletionGroupVersionParsingFailure",
            ("ParsedGroupVersions", "All legacy kube types successfully parsed"),
            "",
            "",
            &[],
        );
        set(
            "NamespaceDeletionContentFailure",
            ("ContentDeleted", "All content successfully deleted, may be waiting on finalization"),
            "ContentDeletionFailed",
            &format!("Failed to delete all resource types, {} remaining", self.failures.len()),
            &self.failures,
        );
        set(
            "NamespaceContentRemaining",
            ("ContentRemoved", "All content successfully removed"),
            "SomeResourcesRemain",
            "Some resources are remaining",
            &counted(&self.remaining, "has"),
        );
        set(
            "NamespaceFinalizersRemaining",
            ("ContentHasNoFinalizers", "All content-preserving finalizers finished"),
            "SomeFinalizersRemain",
            "Some content in the namespace has finalizers remaining",
            &counted(&self.finalizers, "in"),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn names_what_remains_and_what_holds_it() {
        let mut findings = Findings::default();
        let held = Meta { finalizers: ["example.com/hold".into()].into(), ..Meta::default() };
        findings.add_remaining(&Resource::PODS, &[held.clone(), Meta::default()]);
        findings.add_remaining(&Resource::DEPLOYMENTS, &[held]);
        let mut conditions = Conditions::default();
        findings.report(&mut conditions, at(0));
        assert!(!findings.is_empty());
        assert_eq!(
            conditions.get("NamespaceContentRemaining").unwrap().message,
            "Some resources are remaining: deployments.apps has 1 resource instances, pods. has 2 resource instances"
        );
        assert!(
            conditions
                .get("NamespaceFinalizersRemaining")
                .unwrap()
                .message
                .ends_with("example.com/hold in 2 resource instances")
        );

        let before = conditions.clone();
        findings.report(&mut conditions, at(9));
        assert_eq!(conditions, before, "the same findings are not written again");
        Findings::default().report(&mut conditions, at(9));
        assert_eq!(conditions.reason("NamespaceContentRemaining"), "ContentRemoved");
    }

    #[test]
    fn a_group_that_does_not_answer_may_still_have_content() {
        let findings =
            Findings { undiscovered: vec!["metrics.k8s.io/v1beta1: down".to_owned()], ..Findings::default() };
        let mut conditions = Conditions::default();
        findings.report(&mut conditions, at(0));
        assert!(!findings.is_empty());
        assert_eq!(conditions.reason("NamespaceDeletionDiscoveryFailure"), "DiscoveryFailed");
    }
}
