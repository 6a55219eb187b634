//! Which owner a claim needs for the garbage collector to carry out a set's retention policy.

use keelson_client::Resource;
use keelson_reconcile::{Meta, OwnerReference, View};

use super::view::{Retention, StatefulSet};

/// What to do about a claim's owners.
#[derive(Debug, Default, PartialEq)]
pub struct Ruling {
    /// The references that it should have, if it has others.
    pub owners: Option<Vec<OwnerReference>>,
    /// Whether another controller manages the claim, so that the policy cannot apply.
    pub conflict: bool,
}

/// The owner of the claims of an ordinal that is wanted.
pub fn lasting_owner(set: &StatefulSet) -> Option<OwnerReference> {
    (set.spec.retention.when_deleted == Retention::Delete)
        .then(|| OwnerReference::controller(&StatefulSet::RESOURCE, set.meta()))
}

/// Whether a scale-down left the claim to be collected with an earlier pod of this name.
pub fn is_doomed(set: &StatefulSet, claim: &Meta, pod_name: &str) -> bool {
    set.spec.retention.when_scaled == Retention::Delete
        && claim.owners.iter().any(|owner| owner.is(&Resource::PODS) && owner.name == pod_name)
}

/// Rules on a claim of `pod`, which is `surplus` if the set has been scaled below it.
pub fn rule(set: &StatefulSet, pod: &Meta, surplus: bool, claim: &Meta) -> Ruling {
    let predecessor = |owner: &OwnerReference| {
        let mut ours = [(StatefulSet::RESOURCE, set.meta()), (Resource::PODS, pod)].into_iter();
        ours.any(|(resource, meta)| owner.is(&resource) && owner.name == meta.name && owner.uid != meta.uid)
    };
    if claim.is_terminating() || claim.owners.iter().any(predecessor) {
        return Ruling::default();
    }
    let wanted = match set.spec.retention.when_scaled {
        Retention::Delete if surplus => Some(OwnerReference::controller(&Resource::PODS, pod)),
        _ => lasting_owner(set),
    };
    let others = claim.owners.iter().filter(|owner| owner.uid != set.meta().uid && owner.uid != pod.uid);
    let mut owners: Vec<_> = others.cloned().collect();
    let conflict = wanted.is_some() && owners.iter().any(|owner| owner.controller == Some(true));
    owners.extend(wanted.filter(|_| !conflict));
    let settled = owners.len() == claim.owners.len() && owners.iter().all(|owner| claim.owners.contains(owner));
    Ruling { owners: (!settled).then_some(owners), conflict }
}
