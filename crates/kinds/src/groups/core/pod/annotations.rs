//! The annotations of a pod that the server gives a meaning to. Most were replaced by fields.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{all_containers, scheduling};
use crate::validation::Ratchet;
use crate::{Context, Field};

const MIRROR: &str = "kubernetes.io/config.mirror";
const TOLERATIONS: &str = "scheduler.alpha.kubernetes.io/tolerations";
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
pub const SECCOMP_OF_POD: &str = "seccomp.security.alpha.kubernetes.io/pod";
pub const SECCOMP_OF_CONTAINER: &str = "container.seccomp.security.alpha.kubernetes.io/";
pub const APP_ARMOR_OF_CONTAINER: &str = "container.apparmor.security.beta.kubernetes.io/";

/// Whether the pod only reflects one that a node runs from a file of its own.
pub fn is_mirror(pod: &Value) -> bool {
    pod.annotation(MIRROR).is_some()
}

/// Checks the annotations of a pod or template.
pub fn validate(annotations: Field, spec: Field, context: Context) {
    annotations.embedded(TOLERATIONS, |tolerations| {
        tolerations.items().for_each(|toleration| scheduling::validate_toleration(toleration, context.gates));
    });
    for (key, entry) in annotations.entries() {
        let value = entry.str();
        if key == MIRROR {
            entry.must(spec.has("nodeName"), "must set spec.nodeName if mirror pod annotation is set");
        } else if key == DELETION_COST {
            let plain = value == "0" || !value.starts_with(['+', '0']);
            entry
                .ratcheted(Ratchet::DeletionCost)
                .must(plain && value.parse::<i32>().is_ok(), "must be a 32bit integer");
        } else if key == SECCOMP_OF_POD || key.starts_with(SECCOMP_OF_CONTAINER) {
            let entry = annotations.member(key);
            match value.strip_prefix("localhost/") {
                Some(path) => _ = entry.holding(&path.into()).descending_path(),
                None => {
                    _ = entry
                        .must(profile(value).is_some() || value == "docker/default", "must be a valid seccomp profile")
                }
            }
        } else if let Some(name) = key.strip_prefix(APP_ARMOR_OF_CONTAINER) {
            entry.must(all_containers(spec).any(|container| container.str_at("name") == name), "container not found");
            entry.must(value.is_empty() || profile(value).is_some(), "invalid AppArmor profile name");
        }
    }
}

/// The seccomp or AppArmor profile that an annotation's value stands for.
fn profile(value: &str) -> Option<Value> {
    match value {
        "runtime/default" => Some(json!({"type": "RuntimeDefault"})),
        "unconfined" => Some(json!({"type": "Unconfined"})),
        _ => Some(json!({"type": "Localhost", "localhostProfile": value.strip_prefix("localhost/")?})),
    }
}

fn of_container<'a>(pod: &'a Value, prefix: &str, container: &str) -> Option<&'a str> {
    pod.entries_at("metadata.annotations").find(|(key, _)| key.strip_prefix(prefix) == Some(container))?.1.as_str()
}

/// The usable AppArmor profile that an annotation gives to a container.
pub fn app_armor_profile(pod: &Value, container: &str) -> Option<Value> {
    let value = of_container(pod, APP_ARMOR_OF_CONTAINER, container)?;
    profile(value)
        .filter(|_| value.strip_prefix("localhost/").is_none_or(|name| !name.is_empty() && name.trim() == name))
}

/// Checks that where both an annotation and a field name a profile, it is the same.
pub fn validate_agreement_with_fields(pod: Field) {
    let compare = |field: Field, annotation: Option<&str>, what: &str| {
        let Some(annotation) =
            annotation.filter(|_| matches!(field.str_at("type"), "Unconfined" | "RuntimeDefault" | "Localhost"))
        else {
            return;
        };
        let named =
            profile(if annotation == "docker/default" { "runtime/default" } else { annotation }).unwrap_or_default();
        if named.at("type") != field.at("type") {
            field.field("type").forbidden(&format!("{what} type in annotation and field must match"));
        } else if field.str_at("type") == "Localhost" && named.at("localhostProfile") != field.at("localhostProfile") {
            field.field("localhostProfile").forbidden(&format!("{what} profile in annotation and field must match"));
        }
    };
    let spec = pod.field("spec").when(pod.has("metadata.annotations"));
    compare(spec.field("securityContext.seccompProfile"), pod.annotation(SECCOMP_OF_POD), "seccomp");
    for container in all_containers(spec) {
        let annotation = |prefix| of_container(pod.value, prefix, container.str_at("name"));
        compare(container.field("securityContext.seccompProfile"), annotation(SECCOMP_OF_CONTAINER), "seccomp");
        let own = container.field("securityContext.appArmorProfile");
        let effective = if own.is_null() { own.holding(spec.value.at("securityContext.appArmorProfile")) } else { own };
        compare(effective.when(spec.str_at("os.name") != "windows"), annotation(APP_ARMOR_OF_CONTAINER), "apparmor");
    }
}

/// Checks that the annotations which a node acts on when it starts a pod have not changed.
pub fn validate_update(pod: Field, old: &Value) {
    let (annotations, old) = (pod.field("metadata.annotations"), old.at("metadata.annotations"));
    for (key, _) in
        old.entries_at("").chain(annotations.value.entries_at("")).filter(|(key, _)| old[*key] != annotations[*key])
    {
        let change = if old.get(key).is_some() { "remove or update" } else { "add" };
        if key == MIRROR {
            annotations.key(key).forbidden(&format!("may not {change} mirror pod annotation"));
        } else if key.starts_with(APP_ARMOR_OF_CONTAINER) {
            annotations.key(key).forbidden(&format!("may not {change} AppArmor annotations"));
        }
    }
}
