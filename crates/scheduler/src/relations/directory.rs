//! What placement reads of other objects: the labels of namespaces, and the selectors of Services and workloads.

use std::collections::HashMap;

use compact_str::CompactString;
use keelson_primitives::{Labels, Selector};
use keelson_reconcile::views::PodView;
use keelson_rules::PodTerm;

use super::Cohort;

#[derive(Default)]
pub struct Directory {
    pub namespaces: HashMap<CompactString, Labels>,
    /// By namespace and name.
    services: HashMap<CompactString, HashMap<CompactString, Labels>>,
    /// Of ReplicaSets, ReplicationControllers and StatefulSets, by uid.
    pub owners: HashMap<CompactString, Selector>,
    no_labels: Labels,
}

impl Directory {
    pub fn set_service(&mut self, namespace: &str, name: &str, selector: Option<&Labels>) {
        let services = self.services.entry(namespace.into()).or_default();
        match selector {
            Some(selector) => services.insert(name.into(), selector.clone()),
            None => services.remove(name),
        };
        if services.is_empty() {
            self.services.remove(namespace);
        }
    }

    /// Selects the pods that share all of this pod's Services and its owner, if it has any.
    pub fn siblings_of(&self, pod: &PodView) -> Option<Selector> {
        let services = self.services.get(&pod.meta.namespace).into_iter().flat_map(HashMap::values);
        let services = services.filter(|selector| selector.is_subset_of(&pod.meta.labels)).map(Selector::from_map);
        let owner = pod.meta.controller().and_then(|owner| self.owners.get(&owner.uid)).cloned();
        let requirements = services.chain(owner).flat_map(|selector| selector.requirements().to_vec());
        Some(Selector::new(requirements.collect())).filter(|selector| !selector.is_empty())
    }

    /// Whether a term of `author` looks at the pods of `namespace`.
    pub fn reaches(&self, author: &Cohort, term: &PodTerm, namespace: &str) -> bool {
        term.reaches(&author.namespace, namespace, self.namespaces.get(namespace).unwrap_or(&self.no_labels))
    }

    /// Whether a term of `author` selects `other`.
    pub fn selects(&self, author: &Cohort, term: &PodTerm, other: &Cohort) -> bool {
        term.selects(&other.labels) && self.reaches(author, term, &other.namespace)
    }
}
