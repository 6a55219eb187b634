//! The objects that a pod or a volume names, which its node must be able to read.

use std::borrow::Cow;

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::Kind;

/// Marks the API's copy of a static pod.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

/// Whether a node made this pod up.
pub fn is_mirror(pod: &Value) -> bool {
    pod.annotation(MIRROR_ANNOTATION).is_some()
}

/// The objects in its own namespace that `pod` refers to. A name may repeat.
pub fn pod_references(pod: &Value) -> Vec<(Kind, Cow<'_, str>)> {
    let mut found = Vec::new();
    let mut add = |kind, holder, path| {
        let name = <Value as JsonExt>::str_at(holder, path);
        if !name.is_empty() {
            found.push((kind, Cow::Borrowed(name)));
        }
    };
    add(Kind::ServiceAccount, pod, "spec.serviceAccountName");
    for secret in pod.items_at("spec.imagePullSecrets") {
        add(Kind::Secret, secret, "name");
    }
    let lists = ["spec.initContainers", "spec.containers", "spec.ephemeralContainers"];
    for container in lists.iter().flat_map(|list| pod.items_at(list)) {
        for variable in container.items_at("env") {
            add(Kind::Secret, variable, "valueFrom.secretKeyRef.name");
            add(Kind::ConfigMap, variable, "valueFrom.configMapKeyRef.name");
        }
        for source in container.items_at("envFrom") {
            add(Kind::Secret, source, "secretRef.name");
            add(Kind::ConfigMap, source, "configMapRef.name");
        }
    }
    let volumes = pod.items_at("spec.volumes");
    for volume in volumes {
        for (_, source) in volume.entries_at("") {
            for path in ["secretName", "secretRef.name", "nodePublishSecretRef.name"] {
                add(Kind::Secret, source, path);
            }
        }
        add(Kind::ConfigMap, volume, "configMap.name");
        add(Kind::PersistentVolumeClaim, volume, "persistentVolumeClaim.claimName");
        for source in volume.items_at("projected.sources") {
            add(Kind::Secret, source, "secret.name");
            add(Kind::ConfigMap, source, "configMap.name");
        }
    }
    for claim in pod.items_at("spec.resourceClaims") {
        add(Kind::ResourceClaim, claim, "resourceClaimName");
    }
    // NodeRestriction keeps a node from writing these two.
    for generated in pod.items_at("status.resourceClaimStatuses") {
        add(Kind::ResourceClaim, generated, "resourceClaimName");
    }
    add(Kind::ResourceClaim, pod, "status.extendedResourceClaimStatus.resourceClaimName");

    for volume in volumes.iter().filter(|volume| volume.has("ephemeral")) {
        found.push((Kind::PersistentVolumeClaim, format!("{}-{}", pod.name(), volume.str_at("name")).into()));
    }
    found
}

/// The namespace and name of each Secret that a node needs to mount a PersistentVolume. Those that only a CSI
/// controller uses are left out.
pub fn volume_secrets(volume: &Value) -> Vec<(&str, &str)> {
    let claim_namespace = volume.str_at("spec.claimRef.namespace");
    let mut found = Vec::new();
    for (_, source) in volume.entries_at("spec") {
        let references = ["secretRef", "nodePublishSecretRef", "nodeStageSecretRef", "nodeExpandSecretRef"];
        let references = references.iter().map(|path| source.at(path));
        found.extend(references.map(|secret| (secret.str_at("namespace"), secret.str_at("name"))));
        found.push((source.str_at("secretNamespace"), source.str_at("secretName")));
    }
    found.retain(|(_, name)| !name.is_empty());
    found.into_iter().map(|(home, name)| (if home.is_empty() { claim_namespace } else { home }, name)).collect()
}
