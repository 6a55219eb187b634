//! The rules for a pod's volumes, and for the sources that Kubernetes itself provides.

use keelson_primitives::{JsonExt, names};

use super::containers::PULL_POLICIES;
use super::environment::{FIELDS_FOR_FILES, validate_field_reference, validate_resource_reference};
use super::volume_drivers;
use crate::Field;
use crate::groups::core::claim_spec;
use crate::validation::metadata::{validate_annotations, validate_labels};
use crate::validation::selector::validate_label_selector;
use crate::validation::{Ratchet, Seen};

/// Every source. Of several in one volume, the first here counts and the others are refused.
#[rustfmt::skip]
const SOURCES: &[&str] = &[
    "emptyDir", "hostPath", "gitRepo", "gcePersistentDisk", "awsElasticBlockStore", "secret", "nfs", "iscsi",
    "glusterfs", "flocker", "persistentVolumeClaim", "rbd", "cinder", "cephfs", "quobyte", "downwardAPI", "fc",
    "flexVolume", "configMap", "azureFile", "vsphereVolume", "photonPersistentDisk", "portworxVolume", "azureDisk",
    "storageos", "projected", "scaleIO", "csi", "ephemeral", "image",
];

/// Checks `spec.volumes`, and returns the names of the valid ones. `pod_name` is `None` for a template.
pub fn validate<'a>(spec: Field<'a>, pod_name: Option<&str>) -> Seen<&'a str> {
    let ephemeral: Seen<_> = spec.each("volumes").filter(|v| v.has("ephemeral")).map(|v| v.str_at("name")).collect();
    let mut valid = Seen::new();
    for volume in spec.each("volumes") {
        let name = volume.field("name");
        let passes = volume.passes(|volume| {
            validate_source(volume, pod_name);
            name.require("").dns_label().when(valid.contains(name.str())).duplicate();
        });
        if passes {
            valid.insert(name.str());
        }
        let claim = volume.optional("persistentVolumeClaim.claimName");
        let generated = pod_name.and_then(|pod| claim.str().strip_prefix(pod)?.strip_prefix('-'));
        claim.must(
            !generated.is_some_and(|name| ephemeral.contains(name)),
            "must not reference a PVC that gets created for an ephemeral volume",
        );
    }
    valid
}

fn validate_source(volume: Field, pod_name: Option<&str>) {
    let Some((kind, source)) = volume.union(SOURCES, "volume type") else {
        return volume.missing("must specify a volume type");
    };
    match kind {
        "emptyDir" => {
            let limit = source.optional("sizeLimit");
            limit.when(limit.quantity().is_negative()).forbidden("SizeLimit field must be a valid resource quantity");
        }
        "secret" | "configMap" => {
            source.required(if kind == "secret" { "secretName" } else { "name" });
            validate_mode(source.optional("defaultMode"));
            source.each("items").for_each(validate_key_file);
        }
        "downwardAPI" => {
            validate_mode(source.optional("defaultMode"));
            downward_files(source).for_each(validate_downward_file);
        }
        "projected" => validate_projected(source),
        "persistentVolumeClaim" => _ = source.required("claimName"),
        "ephemeral" => {
            source.field("volumeClaimTemplate").require_set("").check(validate_claim_template);
            let name = volume.field("name").unless_empty();
            if let Some(pod) = pod_name.filter(|pod| !pod.is_empty()) {
                let claim = format!("{pod}-{}", name.str());
                names::dns_subdomain(&claim)
                    .iter()
                    .for_each(|fault| name.invalid(&format!("PVC name {claim:?}: {fault}")));
            }
        }
        "image" => {
            source.when(pod_name.is_some()).required("reference");
            source.field("pullPolicy").one_of(PULL_POLICIES);
        }
        _ => volume_drivers::validate(kind, source, volume),
    }
}

fn validate_claim_template(template: Field) {
    let metadata = template.field("metadata");
    for (name, _) in metadata.value.entries_at("") {
        match name {
            "labels" => validate_labels(metadata.member(name)),
            "annotations" => validate_annotations(metadata.member(name)),
            _ => metadata.member(name).forbidden("cannot be set"),
        }
    }
    claim_spec::validate(template.field("spec"));
}

fn validate_mode(mode: Field) {
    mode.must((0..=0o777).contains(&mode.int()), "must be a number between 0 and 0777 (octal), both inclusive");
}

/// Names that begin with two dots are the node's, which uses them to replace files atomically.
fn validate_file_path(path: Field) {
    let reserved = path.str().starts_with("..") && !path.str().starts_with("../");
    path.require("").descending_path().must(!reserved, "must not start with '..'");
}

fn validate_key_file(file: Field) {
    file.required("key");
    validate_file_path(file.field("path"));
    validate_mode(file.optional("mode"));
}

/// Upstream reports the faults of each file on the source itself.
fn downward_files(source: Field<'_>) -> impl Iterator<Item = Field<'_>> {
    source.each("items").map(move |file| file.reported_at(source))
}

fn validate_downward_file(file: Field) {
    validate_file_path(file.field("path"));
    validate_mode(file.optional("mode"));
    match (file.child("fieldRef"), file.child("resourceFieldRef")) {
        (Some(field), resource) => {
            validate_field_reference(field, FIELDS_FOR_FILES);
            file.must(resource.is_none(), "fieldRef and resourceFieldRef can not be specified simultaneously");
        }
        (None, Some(resource)) => validate_resource_reference(resource, true),
        (None, None) => file.missing("one of fieldRef and resourceFieldRef is required"),
    }
}

fn validate_projected<'a>(projected: Field<'a>) {
    validate_mode(projected.optional("defaultMode"));
    let mut paths = Seen::new();
    let mut claim_path = |path: &'a str| {
        projected.when(!path.is_empty() && !paths.insert(path)).invalid_value(path, "conflicting duplicate paths");
    };
    for projection in projected.each("sources") {
        projection.when(projection.len() > 1).forbidden("may not specify more than 1 volume type per source");
        for source in ["secret", "configMap"].into_iter().filter_map(|name| projection.child(name)) {
            source.required("name");
            source.each("items").for_each(|file| claim_path(file.check(validate_key_file).str_at("path")));
        }
        downward_files(projection.optional("downwardAPI"))
            .for_each(|file| claim_path(file.check(validate_downward_file).str_at("path")));
        if let Some(token) = projection.child("serviceAccountToken") {
            let seconds = token.field("expirationSeconds");
            seconds.must(seconds.int() >= 600, "may not specify a duration less than 10 minutes");
            seconds.must(seconds.int() <= 1 << 32, "may not specify a duration larger than 2^32 seconds");
            validate_file_path(token.reported_at(projected).required("path").ratcheted(Ratchet::TokenPath));
        }
        if let Some(bundle) = projection.child("clusterTrustBundle") {
            claim_path(bundle.check(validate_trust_bundle).str_at("path"));
        }
        if let Some(certificate) = projection.child("podCertificate") {
            certificate.required("signerName");
            certificate.field("keyType").one_of(&[
                "RSA3072",
                "RSA4096",
                "ECDSAP256",
                "ECDSAP384",
                "ECDSAP521",
                "ED25519",
            ]);
            certificate.optional("maxExpirationSeconds").range(3600..=91 * 86_400);
            let files =
                ["credentialBundlePath", "keyPath", "certificateChainPath"].map(|name| certificate.optional(name));
            files.iter().for_each(|file| claim_path(file.check(validate_file_path).str()));
            certificate
                .when(!files.iter().any(|file| file.is_live()))
                .missing("specify at least one of credentialBundlePath, keyPath, and certificateChainPath");
        }
    }
}

fn validate_trust_bundle(bundle: Field) {
    validate_file_path(bundle.field("path"));
    let selector = bundle.optional("labelSelector");
    match (bundle.child("name"), bundle.child("signerName")) {
        (Some(name), None) => {
            name.require("must be a valid object name");
            selector.invalid("labelSelector must be unset if name is specified");
        }
        (None, Some(signer)) => {
            signer.require("must be a valid signer name");
            selector.check(validate_label_selector);
        }
        (Some(_), Some(_)) => bundle.invalid("only one of name and signerName may be used"),
        (None, None) => bundle.missing("either name or signerName must be specified"),
    }
}
