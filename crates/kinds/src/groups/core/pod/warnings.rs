//! What is allowed in a pod but probably a mistake.

use keelson_primitives::{JsonExt, names};

use super::annotations::{APP_ARMOR_OF_CONTAINER, SECCOMP_OF_CONTAINER, SECCOMP_OF_POD, app_armor_profile};
use super::scheduling::{PREFERRED, REQUIRED};
use super::{all_containers, overlaps};
use crate::Field;
use crate::validation::Seen;

/// Labels of nodes, and what replaced them.
const DEPRECATED_NODE_LABELS: &[(&str, &str)] = &[
    ("beta.kubernetes.io/arch", "deprecated since v1.14; use \"kubernetes.io/arch\" instead"),
    ("beta.kubernetes.io/os", "deprecated since v1.14; use \"kubernetes.io/os\" instead"),
    ("beta.kubernetes.io/instance-type", "deprecated since v1.17; use \"node.kubernetes.io/instance-type\" instead"),
    (
        "failure-domain.beta.kubernetes.io/region",
        "deprecated since v1.17; use \"topology.kubernetes.io/region\" instead",
    ),
    ("failure-domain.beta.kubernetes.io/zone", "deprecated since v1.17; use \"topology.kubernetes.io/zone\" instead"),
    ("node-role.kubernetes.io/master", "use \"node-role.kubernetes.io/control-plane\" instead"),
];

const DEPRECATED_ANNOTATIONS: &[(&str, &str)] = &[
    (
        "scheduler.alpha.kubernetes.io/critical-pod",
        "non-functional in v1.16+; use the \"priorityClassName\" field instead",
    ),
    ("security.alpha.kubernetes.io/sysctls", "non-functional in v1.11+; use the \"sysctls\" field instead"),
    ("security.alpha.kubernetes.io/unsafe-sysctls", "non-functional in v1.11+; use the \"sysctls\" field instead"),
];

const DEPRECATED_VOLUMES: &[(&str, &str)] = &[
    ("cephfs", "deprecated in v1.28, non-functional in v1.31+"),
    ("flocker", "deprecated in v1.22, non-functional in v1.25+"),
    ("gitRepo", "deprecated in v1.11, and disabled by default in v1.33+"),
    ("glusterfs", "deprecated in v1.25, non-functional in v1.26+"),
    ("photonPersistentDisk", "deprecated in v1.11, non-functional in v1.16+"),
    ("quobyte", "deprecated in v1.22, non-functional in v1.25+"),
    ("rbd", "deprecated in v1.28, non-functional in v1.31+"),
    ("scaleIO", "deprecated in v1.16, non-functional in v1.22+"),
    ("storageos", "deprecated in v1.22, non-functional in v1.25+"),
];

fn look_up(table: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    table.iter().find(|(known, _)| *known == key).map(|(_, advice)| *advice)
}

/// Warns about a new pod.
pub fn warn_of_pod(pod: Field) {
    let faults = names::dns_label(pod.name());
    if !faults.is_empty() {
        let advice =
            "this is used in the Pod's hostname, which can result in surprising behavior; a DNS label is recommended";
        pod.field("metadata.name").warn(&format!("{advice}: [{}]", faults.join(" ")));
    }
    warn_of_template(pod);
}

/// Warns about a pod template, unless the cursor is muted.
pub fn warn_of_template(template: Field) {
    if !template.is_live() {
        return;
    }
    let spec = template.field("spec");
    warn_of_placement(spec);
    all_containers(spec).for_each(warn_of_container);
    spec.each("volumes").for_each(warn_of_volume);
    for (list, key) in [("hostAliases", "ip"), ("imagePullSecrets", "name")] {
        let mut seen = Seen::new();
        for value in spec.each(list).map(|item| item.field(key)) {
            if value.is_empty() {
                value.warn(&format!("invalid empty {key} \"\""));
            } else if !seen.insert(value.str()) {
                value.warn(&format!("duplicate {key} {:?}", value.str()));
            }
        }
    }
    let grace = spec.field("terminationGracePeriodSeconds");
    grace.when(grace.int() < 0).warn("must be >= 0; negative values are invalid and will be treated as 1");
    overlaps::warn_of_ports(spec);
    warn_of_fractional_bytes(spec.optional("overhead"));
    let aliases = spec.each("hostAliases").map(|alias| alias.field("ip"));
    spec.each("dnsConfig.nameservers").chain(aliases).for_each(Field::warn_of_ip);
    warn_of_annotations(template, spec);
}

fn warn_of_annotations(template: Field, spec: Field) {
    const SECCOMP: &str = "securityContext.seccompProfile";
    const APP_ARMOR: &str = "securityContext.appArmorProfile";
    let container = |name| all_containers(spec).find(|container| container.str_at("name") == name);
    for (key, annotation) in template.optional("metadata.annotations").entries() {
        let with_seccomp =
            if key == SECCOMP_OF_POD { Some(spec) } else { key.strip_prefix(SECCOMP_OF_CONTAINER).and_then(container) };
        if with_seccomp.is_some_and(|holder| !holder.has(SECCOMP)) {
            annotation.warn("non-functional in v1.27+; use the \"seccompProfile\" field instead");
        } else if let Some(container) = key.strip_prefix(APP_ARMOR_OF_CONTAINER).and_then(container) {
            // In a pod the container's field says nothing, as it has just been filled in from the annotation.
            let has_field = container.has(APP_ARMOR) && !template.has("status");
            let profile = app_armor_profile(&template, container.str_at("name"));
            let repeats_pod = profile.is_some_and(|profile| profile == *spec.at(APP_ARMOR));
            annotation
                .when(!has_field && !repeats_pod)
                .warn("deprecated since v1.30; use the \"appArmorProfile\" field instead");
        } else if let Some(advice) = look_up(DEPRECATED_ANNOTATIONS, key) {
            annotation.warn(advice);
        }
    }
}

/// Warns if the string is the former name of a node label.
pub fn warn_of_node_label(key: Field) {
    look_up(DEPRECATED_NODE_LABELS, key.str()).inspect(|advice| key.warn(&format!("{} is {advice}", key.str())));
}

fn warn_of_placement(spec: Field) {
    for (key, entry) in spec.optional("nodeSelector").entries() {
        look_up(DEPRECATED_NODE_LABELS, key).inspect(|advice| entry.warn(advice));
    }
    let affinity = spec.optional("affinity.nodeAffinity");
    let preferred = affinity.each(PREFERRED).map(|term| term.field("preference"));
    let terms = affinity.optional(REQUIRED).each("nodeSelectorTerms").chain(preferred.clone());
    for value in preferred.flat_map(|term| term.each("matchExpressions")).flat_map(|one| one.each("values")) {
        names::label_value(value.str())
            .iter()
            .for_each(|fault| value.warn(&format!("{} is invalid, {fault}", value.str())));
    }
    let keys = terms.flat_map(|term| term.each("matchExpressions")).map(|expression| expression.field("key"));
    for key in keys.chain(spec.each("topologySpreadConstraints").map(|constraint| constraint.field("topologyKey"))) {
        warn_of_node_label(key);
    }
    let pod_terms = ["affinity.podAffinity", "affinity.podAntiAffinity"].into_iter().flat_map(|path| {
        let affinity = spec.optional(path);
        affinity.each(REQUIRED).chain(affinity.each(PREFERRED).map(|term| term.field("podAffinityTerm")))
    });
    for selector in pod_terms.chain(spec.each("topologySpreadConstraints")).map(|term| term.field("labelSelector")) {
        selector.when(selector.is_null()).warn("a null labelSelector results in matching no pod");
    }
}

fn warn_of_volume(volume: Field) {
    for (kind, _) in volume.value.entries_at("") {
        let shown = if kind == "storageos" { "storageOS" } else { kind };
        look_up(DEPRECATED_VOLUMES, kind).inspect(|advice| volume.member(shown).warn(advice));
    }
    let claim = volume.optional("ephemeral.volumeClaimTemplate.spec.resources");
    warn_of_fractional_bytes(claim.optional("requests"));
    warn_of_fractional_bytes(claim.optional("limits"));
    overlaps::warn_of_files(volume);
}

fn warn_of_fractional_bytes(amounts: Field) {
    for (name, amount) in amounts.entries() {
        if matches!(name, "memory" | "ephemeral-storage" | "storage") && !amount.quantity().is_integer() {
            amount.warn(&format!("fractional byte value {:?} is invalid, must be an integer", amount.str()));
        }
    }
}

fn warn_of_container(container: Field) {
    warn_of_fractional_bytes(container.optional("resources.limits"));
    warn_of_fractional_bytes(container.optional("resources.requests"));
    let mut names = Seen::new();
    for variable in container.each("env").filter(|variable| !names.insert(variable.str_at("name"))) {
        // Extending the earlier value, as in `PATH=$(PATH):/bin`, is deliberate.
        let name = variable.str_at("name");
        let (value, reference) = (variable.str_at("value"), format!("$({name})"));
        if value == reference || !value.contains(&reference) {
            variable.warn(&format!("hides previous definition of {name:?}, which may be dropped when using apply"));
        }
    }
}
