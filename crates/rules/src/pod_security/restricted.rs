//! The checks that the restricted level adds, which make a pod give up what it does not need.

use std::collections::BTreeSet;

use keelson_primitives::JsonExt;

use super::pod::{Pod, named, note_unless, quoted, uses};
use super::{Violation, baseline};

#[rustfmt::skip]
const VOLUME_TYPES: [&str; 9] = [
    "configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image", "persistentVolumeClaim", "projected", "secret",
];

pub fn privilege_escalation(pod: &Pod<'_>) -> Option<Violation> {
    let culprits = pod.containers_where(|context| context.at("allowPrivilegeEscalation") != false);
    culprits
        .blame("allowPrivilegeEscalation != false", "must set securityContext.allowPrivilegeEscalation=false")
        .filter(|_| !pod.is_excused_as_windows())
}

pub fn capabilities(pod: &Pod<'_>) -> Option<Violation> {
    const REASON: &str = "unrestricted capabilities";
    let keeping = pod.containers_where(|context| !context.strings_at("capabilities.drop").any(|name| name == "ALL"));
    let kept = keeping.blame(REASON, r#"must set securityContext.capabilities.drop=["ALL"]"#);
    let added = baseline::added_capabilities(pod, &["NET_BIND_SERVICE"], REASON);
    let details: Vec<_> = kept.into_iter().chain(added).map(|violation| violation.detail).collect();
    (!details.is_empty() && !pod.is_excused_as_windows())
        .then(|| Violation { reason: REASON, detail: details.join("; ") })
}

pub fn proc_mount(pod: &Pod<'_>) -> Option<Violation> {
    let mut types = BTreeSet::new();
    let culprits = pod.containers_where(|context| {
        context.at("procMount").as_str().is_some_and(|given| note_unless(&["Default"], given, &mut types))
    });
    culprits.blame("procMount", format_args!("must not set securityContext.procMount to {}", quoted(&types)))
}

pub fn volumes(pod: &Pod<'_>) -> Option<Violation> {
    let (mut names, mut types) = (Vec::new(), BTreeSet::new());
    for volume in pod.spec.items_at("volumes") {
        let source = volume.entries_at("").find(|(key, source)| *key != "name" && !source.is_null());
        if note_unless(&VOLUME_TYPES, source.map_or("unknown", |(key, _)| key), &mut types) {
            names.push(volume.str_at("name"));
        }
    }
    (!names.is_empty()).then(|| Violation {
        reason: "restricted volume types",
        detail: [&named("volume", &names), uses(names.len()), &named("restricted volume type", &types)].join(" "),
    })
}

pub fn run_as_non_root(pod: &Pod<'_>) -> Option<Violation> {
    const REASON: &str = "runAsNonRoot != true";
    let refusing = pod.contexts_where(|context| context.at("runAsNonRoot") == false);
    refusing
        .blame(REASON, "must not set securityContext.runAsNonRoot=false")
        .or_else(|| unset(pod, "runAsNonRoot", REASON, "securityContext.runAsNonRoot=true"))
        .filter(|_| !pod.is_excused_by_user_namespace())
}

pub fn run_as_user(pod: &Pod<'_>) -> Option<Violation> {
    let culprits = pod.contexts_where(|context| context.i64_at("runAsUser") == Some(0));
    culprits.blame("runAsUser=0", "must not set runAsUser=0").filter(|_| !pod.is_excused_by_user_namespace())
}

pub fn seccomp(pod: &Pod<'_>) -> Option<Violation> {
    const WANTED: &str = r#"securityContext.seccompProfile.type to "RuntimeDefault" or "Localhost""#;
    baseline::seccomp(pod)
        .or_else(|| unset(pod, "seccompProfile", "seccompProfile", WANTED))
        .filter(|_| !pod.is_excused_as_windows())
}

/// Blames the containers for which neither they nor the pod set `field`.
fn unset(pod: &Pod<'_>, field: &str, reason: &'static str, wanted: &str) -> Option<Violation> {
    let culprits = pod.containers_without(field).phrase()?;
    Some(Violation { reason, detail: format!("pod or {culprits} must set {wanted}") })
}
