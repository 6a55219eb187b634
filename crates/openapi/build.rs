//! Extracts the descriptions of types and fields from `k8s-openapi`, which the binary then need not link.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::{env, fs, io};

use k8s_openapi::schemars::SchemaGenerator;

/// What decides the contents of a document, beside the descriptions and the resources served.
const INPUTS: [&str; 7] = [
    "../schema/catalog.tsv",
    "src/lib.rs",
    "src/models.rs",
    "src/paths.rs",
    "src/signposts.rs",
    "src/custom/mod.rs",
    "src/custom/schema.rs",
];

macro_rules! add_kinds {
    ($generator:ident; $($($module:ident)::+: $kinds:tt)*) => {$({
        use k8s_openapi::$($module)::+ as module;
        add_kinds!($generator, module, $kinds);
    })*};
    ($generator:ident, $module:ident, [$($kind:ident)*]) => {
        $($generator.subschema_for::<$module::$kind>();)*
    };
}

fn main() -> io::Result<()> {
    let mut generator = SchemaGenerator::default();
    // Each kind brings the types that it uses. A test fails if the catalog serves a kind that is missing here.
    add_kinds! { generator;
        api::admissionregistration::v1: [
            MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration
            ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration
        ]
        api::admissionregistration::v1alpha1: [MutatingAdmissionPolicy MutatingAdmissionPolicyBinding]
        api::admissionregistration::v1beta1: [MutatingAdmissionPolicy MutatingAdmissionPolicyBinding]
        api::apiserverinternal::v1alpha1: [StorageVersion]
        api::apps::v1: [ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet]
        api::authentication::v1: [SelfSubjectReview TokenRequest TokenReview]
        api::authorization::v1: [
            LocalSubjectAccessReview SelfSubjectAccessReview SelfSubjectRulesReview SubjectAccessReview
        ]
        api::autoscaling::v1: [HorizontalPodAutoscaler Scale]
        api::autoscaling::v2: [HorizontalPodAutoscaler]
        api::batch::v1: [CronJob Job]
        api::certificates::v1: [CertificateSigningRequest]
        api::certificates::v1alpha1: [ClusterTrustBundle]
        api::certificates::v1beta1: [ClusterTrustBundle PodCertificateRequest]
        api::coordination::v1: [Lease]
        api::coordination::v1alpha2: [LeaseCandidate]
        api::coordination::v1beta1: [LeaseCandidate]
        api::core::v1: [
            Binding ComponentStatus ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume
            PersistentVolumeClaim Pod PodTemplate ReplicationController ResourceQuota Secret Service ServiceAccount
        ]
        api::discovery::v1: [EndpointSlice]
        api::events::v1: [Event]
        api::flowcontrol::v1: [FlowSchema PriorityLevelConfiguration]
        api::networking::v1: [Ingress IngressClass IPAddress NetworkPolicy ServiceCIDR]
        api::networking::v1beta1: [IPAddress ServiceCIDR]
        api::node::v1: [RuntimeClass]
        api::policy::v1: [Eviction PodDisruptionBudget]
        api::rbac::v1: [ClusterRole ClusterRoleBinding Role RoleBinding]
        api::resource::v1: [DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice]
        api::resource::v1alpha3: [DeviceTaintRule ResourcePoolStatusRequest]
        api::resource::v1beta1: [DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice]
        api::resource::v1beta2: [DeviceClass DeviceTaintRule ResourceClaim ResourceClaimTemplate ResourceSlice]
        api::scheduling::v1: [PriorityClass]
        api::scheduling::v1alpha2: [PodGroup Workload]
        api::storage::v1: [CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment VolumeAttributesClass]
        api::storage::v1beta1: [VolumeAttributesClass]
        api::storagemigration::v1beta1: [StorageVersionMigration]
        apiextensions_apiserver::pkg::apis::apiextensions::v1: [CustomResourceDefinition]
        apimachinery::pkg::apis::meta::v1: [APIGroupList APIResourceList APIVersions DeleteOptions Patch Status]
        kube_aggregator::pkg::apis::apiregistration::v1: [APIService]
    }

    // Keys (`MODEL` or `MODEL.FIELD`) and texts alternate, each ended by a zero byte.
    let mut descriptions = String::new();
    for (model, schema) in generator.definitions() {
        let fields = schema["properties"].as_object().into_iter().flatten();
        let fields = fields.map(|(field, schema)| (format!("{model}.{field}"), schema));
        for (key, schema) in fields.chain([(model.clone(), schema)]) {
            if let Some(text) = schema["description"].as_str() {
                descriptions.extend([&key, "\0", text, "\0"]);
            }
        }
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("descriptions.zst"), zstd::bulk::compress(descriptions.as_bytes(), 9)?)?;

    let mut fingerprint = DefaultHasher::new();
    descriptions.hash(&mut fingerprint);
    for input in INPUTS {
        println!("cargo::rerun-if-changed={input}");
        fs::read(input)?.hash(&mut fingerprint);
    }
    println!("cargo::rustc-env=OPENAPI_FINGERPRINT={:x}", fingerprint.finish());
    Ok(())
}
