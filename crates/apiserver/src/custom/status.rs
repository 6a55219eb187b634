//! Decides the status of a CustomResourceDefinition: the names that it is granted, and its conditions.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

pub const ACCEPTED_NAMES: &str = "status.acceptedNames";
const CONDITIONS: &str = "status.conditions";
const FINALIZERS: &str = "metadata.finalizers";
const CLEANUP: &str = "customresourcecleanup.apiextensions.k8s.io";
const APPROVAL: &str = "api-approved.kubernetes.io";

/// What the status depends on besides the definition itself.
pub struct Facts<'a> {
    /// The accepted names of the group's other definitions.
    pub taken: Vec<&'a Value>,
    /// Whether objects are stored that must go before the definition does.
    pub has_instances: bool,
    pub tracks_generation: bool,
    pub now: &'a str,
}

/// Gives `definition` the status that it should have, and releases it if it is deleted and nothing of it is left.
pub fn update(definition: &mut Value, facts: &Facts<'_>) {
    let conflict = accept_names(definition, &facts.taken);
    let (approval, is_established) = (approval(definition), holds(definition, "Established"));
    let is_deleted = awaits_cleanup(definition);
    let mut set =
        |kind, holds, reason, message: &str| set_condition(definition, kind, holds, reason, message, facts.now);
    if let Some((holds, reason, message)) = approval {
        set("KubernetesAPIApprovalPolicyConformant", holds, reason, &message);
    }
    match &conflict {
        None => set("NamesAccepted", true, "NoConflicts", "no conflicts found"),
        Some((reason, message)) => set("NamesAccepted", false, reason, message),
    }
    // One that is served stays so, under its earlier names.
    if is_established || conflict.is_none() {
        set("Established", true, "InitialNamesAccepted", "the initial names have been accepted");
    } else {
        set("Established", false, "NotAccepted", "not all names are accepted");
    }
    if is_deleted && facts.has_instances {
        set("Terminating", true, "InstanceDeletionInProgress", "CustomResource deletion is in progress");
    } else if is_deleted {
        set("Terminating", false, "InstanceDeletionCompleted", "removed all instances");
        definition.ensure_array(FINALIZERS).retain(|name| name != CLEANUP);
        if definition.items_at(FINALIZERS).is_empty() {
            definition.remove_at(FINALIZERS);
        }
    }
    if facts.tracks_generation {
        let generation = definition.int_at("metadata.generation");
        definition.set_at("status.observedGeneration", generation);
        definition.ensure_array(CONDITIONS).iter_mut().for_each(|it| it.set_at("observedGeneration", generation));
    }
}

/// Holds a definition back, from the first request to delete it, until its objects are gone.
pub fn begin_deletion(definition: &mut Value, now: &str) {
    definition.set_at("metadata.deletionTimestamp", now);
    if !awaits_cleanup(definition) {
        definition.ensure_array(FINALIZERS).push(CLEANUP.into());
    }
    let message = "CustomResourceDefinition marked for deletion; CustomResource deletion will begin soon";
    set_condition(definition, "Terminating", true, "InstanceDeletionPending", message, now);
}

pub fn awaits_cleanup(definition: &Value) -> bool {
    definition.has("metadata.deletionTimestamp") && definition.strings_at(FINALIZERS).any(|name| name == CLEANUP)
}

pub fn holds(definition: &Value, kind: &str) -> bool {
    definition.items_at(CONDITIONS).iter().any(|it| it.str_at("type") == kind && it.str_at("status") == "True")
}

fn set_condition(definition: &mut Value, kind: &str, holds: bool, reason: &str, message: &str, now: &str) {
    let status = if holds { "True" } else { "False" };
    let mut new =
        json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": now});
    let conditions = definition.ensure_array(CONDITIONS);
    let Some(old) = conditions.iter_mut().find(|old| old.str_at("type") == kind) else { return conditions.push(new) };
    if old.str_at("status") == status && old.has("lastTransitionTime") {
        new.copy_from(old, "lastTransitionTime");
    }
    *old = new;
}

/// Grants each name that is free or already held. Returns the reason and message for the last one that is neither.
fn accept_names(definition: &mut Value, taken: &[&Value]) -> Option<(&'static str, String)> {
    const RESOURCES: &[&str] = &["plural", "singular", "shortNames"];
    const KINDS: &[&str] = &["kind", "listKind"];
    let wanted = definition.at("spec.names").clone();
    let (accepted, mut conflict) = (definition.ensure(ACCEPTED_NAMES), None);
    for (key, rivals, reason) in [
        ("plural", RESOURCES, "PluralConflict"),
        ("singular", RESOURCES, "SingularConflict"),
        ("shortNames", RESOURCES, "ShortNamesConflict"),
        ("kind", KINDS, "KindConflict"),
        ("listKind", KINDS, "ListKindConflict"),
    ] {
        let has = |names: &Value, key, name| words(names.at(key)).any(|word| word == name);
        let is_taken = |name| taken.iter().any(|names| rivals.iter().any(|key| has(names, *key, name)));
        let refused = words(wanted.at(key)).filter(|name| !has(accepted, key, *name) && is_taken(*name));
        let faults: Vec<_> = refused.map(|name| format!("{name:?} is already in use")).collect();
        match &faults[..] {
            [] => accepted.copy_from(&wanted, key),
            [only] => conflict = Some((reason, only.clone())),
            several => conflict = Some((reason, format!("[{}]", several.join(", ")))),
        }
    }
    accepted.copy_from(&wanted, "categories");
    conflict
}

/// A name, or each of a list of names.
fn words(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().into_iter().flatten().chain([value]).filter_map(Value::as_str)
}

/// Whether a definition in a group of the Kubernetes project links to its review.
fn approval(definition: &Value) -> Option<(bool, &'static str, String)> {
    let group = format!(".{}", definition.str_at("spec.group"));
    if !group.ends_with(".k8s.io") && !group.ends_with(".kubernetes.io") {
        return None;
    }
    let rule = format!("protected groups must have approval annotation {APPROVAL:?}");
    Some(match definition.annotation(APPROVAL).unwrap_or_default() {
        "" => (false, "MissingAnnotation", rule),
        text if text.starts_with("unapproved") => (false, "UnapprovedAnnotation", format!("not approved: {text:?}")),
        link if link.contains("://") => (true, "ApprovedAnnotation", format!("approved in {link}")),
        _ => (false, "InvalidAnnotation", format!("{rule} with either a URL or a reason starting with \"unapproved\"")),
    })
}
