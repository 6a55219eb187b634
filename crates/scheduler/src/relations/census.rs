//! Where the pods are, in cohorts that no selector can tell apart, so that counting them takes no look at each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_primitives::Labels;
use keelson_reconcile::views::PodView;
use keelson_rules::PodAffinity;

/// All that one pod's placement can depend on in another.
#[derive(PartialEq, Eq, Hash)]
pub struct Cohort {
    pub namespace: CompactString,
    pub labels: Labels,
    pub terminating: bool,
    pub affinity: Option<Arc<PodAffinity>>,
}

impl Cohort {
    pub fn of(pod: &PodView) -> Self {
        Self {
            namespace: pod.meta.namespace.clone(),
            labels: pod.meta.labels.clone(),
            terminating: pod.meta.is_terminating(),
            affinity: pod.needs.pod_affinity.clone(),
        }
    }
}

/// A number of pods for each slot.
pub type Whereabouts = BTreeMap<usize, i64>;

/// By namespace, and by whether the pods have affinity terms.
#[derive(Default)]
pub struct Census(HashMap<(CompactString, bool), HashMap<Cohort, Whereabouts>>);

impl Census {
    pub fn count(&mut self, pod: &PodView, slot: usize, change: i64) {
        let key = (pod.meta.namespace.clone(), pod.needs.pod_affinity.is_some());
        let cohorts = self.0.entry(key.clone()).or_default();
        let whereabouts = cohorts.entry(Cohort::of(pod)).or_default();
        let count = whereabouts.entry(slot).or_default();
        *count += change;
        if *count == 0 {
            whereabouts.remove(&slot);
        }
        if whereabouts.is_empty() {
            cohorts.remove(&Cohort::of(pod));
        }
        if cohorts.is_empty() {
            self.0.remove(&key);
        }
    }

    /// The cohorts in the namespaces that `wanted` picks, and all that have affinity terms.
    pub fn cohorts(&self, wanted: impl Fn(&str) -> bool) -> Vec<(&Cohort, &Whereabouts)> {
        let picked = self.0.iter().filter(|((namespace, has_terms), _)| *has_terms || wanted(namespace));
        picked.flat_map(|(_, cohorts)| cohorts).collect()
    }
}
