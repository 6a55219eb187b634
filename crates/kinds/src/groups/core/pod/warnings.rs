//! What is allowed in a pod but probably a mistake.

use keelson_primitives::{JsonExt, names};

use super::all_containers;
use super::annotations::{APP_ARMOR_OF_CONTAINER, SECCOMP_OF_CONTAINER, SECCOMP_OF_POD};
use super::scheduling::{PREFERRED, REQUIRED};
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
    for (key, annotation) in template.optional("metadata.annotations").entries() {
        let has_field = |prefix, field| {
            let named = |container: &Field| key.strip_prefix(prefix) == Some(container.str_at("name"));
            spec.has(field) || all_containers(spec).filter(named).any(|container| container.has(field))
        };
        if (key == SECCOMP_OF_POD || key.starts_with(SECCOMP_OF_CONTAINER))
            && !has_field(SECCOMP_OF_CONTAINER, "securityContext.seccompProfile")
        {
            annotation.warn("non-functional in v1.27+; use the \"seccompProfile\" field instead");
        } else if key.starts_with(APP_ARMOR_OF_CONTAINER) && !spec.has("securityContext.appArmorProfile") {
            annotation.warn("deprecated since v1.30; use the \"appArmorProfile\" field instead");
        } else if key == "scheduler.alpha.kubernetes.io/critical-pod" {
            annotation.warn("non-functional in v1.16+; use the \"priorityClassName\" field instead");
        }
    }
}

fn warn_of_placement(spec: Field) {
    for (key, entry) in spec.optional("nodeSelector").entries() {
        look_up(DEPRECATED_NODE_LABELS, key).inspect(|advice| entry.warn(advice));
    }
    let affinity = spec.optional("affinity.nodeAffinity");
    let preferred = affinity.each(PREFERRED).map(|term| term.field("preference"));
    let terms = affinity.optional(REQUIRED).each("nodeSelectorTerms").chain(preferred);
    let keys = terms.flat_map(|term| term.each("matchExpressions")).map(|expression| expression.field("key"));
    for key in keys.chain(spec.each("topologySpreadConstraints").map(|constraint| constraint.field("topologyKey"))) {
        look_up(DEPRECATED_NODE_LABELS, key.str()).inspect(|advice| key.warn(&format!("{} is {advice}", key.str())));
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
    for (kind, source) in volume.value.entries_at("") {
        look_up(DEPRECATED_VOLUMES, kind).inspect(|advice| volume.member(kind).warn(advice));
        let mut paths = Seen::new();
        for path in source.items_at("items").iter().map(|file| file.str_at("path")).filter(|path| !paths.insert(*path))
        {
            volume.member(kind).warn(&format!("overlapping paths: {path:?} with {path:?}"));
        }
    }
    volume.each("projected.sources").for_each(|source| source.when(source.is_empty()).warn("has no sources provided"));
}

fn warn_of_container(container: Field) {
    for list in ["resources.limits", "resources.requests"] {
        for (name, amount) in container.optional(list).entries() {
            if matches!(name, "memory" | "ephemeral-storage") && !amount.quantity().is_integer() {
                amount.warn(&format!("fractional byte value {:?} is invalid, must be an integer", amount.str()));
            }
        }
    }
    let mut names = Seen::new();
    for variable in container.each("env").filter(|variable| !names.insert(variable.str_at("name"))) {
        // Extending the earlier value, as in `PATH=$(PATH):/bin`, is deliberate.
        let name = variable.str_at("name");
        if !variable.str_at("value").contains(&format!("$({name})")) {
            variable.warn(&format!("hides previous definition of {name:?}, which may be dropped when using apply"));
        }
    }
}
