//! Decides what becomes of an object, given the state of its owners and dependents.

use keelson_client::Propagation;
use keelson_reconcile::{Meta, OwnerReference};

/// Holds a deleted object until its dependents no longer refer to it.
pub const ORPHAN: &str = "orphan";
/// Holds a deleted object until its blocking dependents are gone.
pub const FOREGROUND: &str = "foregroundDeletion";

/// What is known of an owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It exists, or nothing shows that it does not.
    Present,
    /// It is being deleted in the foreground, and waits for its dependents.
    Waiting,
    Absent,
}

impl Standing {
    pub fn of(owner: &Meta) -> Self {
        if is_finalizing(owner, FOREGROUND) { Self::Waiting } else { Self::Present }
    }
}

#[derive(Debug, PartialEq)]
pub enum Action {
    SetOwners(Vec<OwnerReference>),
    Delete(Propagation),
}

/// Whether the object is being deleted, and this finalizer holds it.
pub fn is_finalizing(object: &Meta, finalizer: &str) -> bool {
    object.is_terminating() && object.has_finalizer(finalizer)
}

/// Decides on an object that is not being deleted. `standings` are those of its owners, in order.
pub fn plan(object: &Meta, standings: &[Standing], dependents: impl FnOnce() -> Vec<Meta>) -> Option<Action> {
    if standings.iter().all(|standing| *standing == Standing::Present) {
        return None;
    }
    if standings.contains(&Standing::Present) {
        let present = object.owners.iter().zip(standings).filter(|(_, standing)| **standing == Standing::Present);
        return Some(Action::SetOwners(present.map(|(owner, _)| owner.clone()).collect()));
    }
    let dependents = if standings.contains(&Standing::Waiting) { dependents() } else { Vec::new() };
    // A dependent that is waiting too may be the start of a cycle, in which each would wait for the next.
    if dependents.iter().any(|dependent| is_finalizing(dependent, FOREGROUND))
        && object.owners.iter().any(OwnerReference::blocks_owner)
    {
        let unblocked = |owner: &OwnerReference| OwnerReference {
            block_owner_deletion: owner.block_owner_deletion.map(|_| false),
            ..owner.clone()
        };
        return Some(Action::SetOwners(object.owners.iter().map(unblocked).collect()));
    }
    Some(Action::Delete(if !dependents.is_empty() || object.has_finalizer(FOREGROUND) {
        Propagation::Foreground
    } else if object.has_finalizer(ORPHAN) {
        Propagation::Orphan
    } else {
        Propagation::Background
    }))
}

/// Whether `dependent` holds up the foreground deletion of the owner with this uid. Nothing holds up its own.
pub fn blocks(dependent: &Meta, uid: &str) -> bool {
    dependent.uid != uid && dependent.owners.iter().any(|owner| owner.uid == uid && owner.blocks_owner())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    fn owner(uid: &str, blocking: bool) -> OwnerReference {
        OwnerReference { uid: uid.into(), block_owner_deletion: Some(blocking), ..OwnerReference::default() }
    }

    fn object(owners: usize, finalizer: Option<&str>) -> Meta {
        let owners = ["a", "b"].into_iter().take(owners).map(|uid| owner(uid, true)).collect();
        Meta { owners, finalizers: finalizer.into_iter().map(Into::into).collect(), ..Meta::default() }
    }

    #[test]
    fn an_object_goes_with_its_last_owner() {
        use Action::{Delete, SetOwners};
        use Propagation::{Background, Foreground, Orphan};
        use Standing::{Absent, Present, Waiting};
        let child = || vec![Meta::default()];
        let waiting_child = vec![Meta { deletion: Some(at(0)), ..object(0, Some(FOREGROUND)) }];
        #[rustfmt::skip]
        let cases = [
            ("no owners",                 vec![],                 None,         vec![],        None),
            ("a live owner",              vec![Present],          None,         vec![],        None),
            ("all owners gone",           vec![Absent, Absent],   None,         child(),       Some(Delete(Background))),
            ("one owner left",            vec![Absent, Present],  None,         vec![],        Some(SetOwners(vec![owner("b", true)]))),
            ("a waiting owner is let go", vec![Present, Waiting], None,         vec![],        Some(SetOwners(vec![owner("a", true)]))),
            ("a leaf need not wait",      vec![Waiting],          None,         vec![],        Some(Delete(Background))),
            ("foreground cascades",       vec![Waiting],          None,         child(),       Some(Delete(Foreground))),
            ("a cycle is broken",         vec![Waiting],          None,         waiting_child, Some(SetOwners(vec![owner("a", false)]))),
            ("its own policy counts",     vec![Absent],           Some(ORPHAN), child(),       Some(Delete(Orphan))),
        ];
        for (rule, standings, finalizer, dependents, expected) in cases {
            assert_eq!(plan(&object(standings.len(), finalizer), &standings, || dependents), expected, "{rule}");
        }
    }

    #[test]
    fn only_a_blocking_reference_from_another_object_blocks() {
        let dependent =
            |uid: &str, owners: &[OwnerReference]| Meta { uid: uid.into(), owners: owners.into(), ..Meta::default() };
        assert!(blocks(&dependent("x", &[owner("a", true)]), "a"));
        assert!(!blocks(&dependent("x", &[owner("a", false), owner("b", true)]), "a"));
        assert!(!blocks(&dependent("a", &[owner("a", true)]), "a"));
    }
}
