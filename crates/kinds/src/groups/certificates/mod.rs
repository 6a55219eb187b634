//! The `certificates.k8s.io` group: CertificateSigningRequest.

mod pem;

use keelson_primitives::{JsonExt, names, time};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::{Column, Context, Field, Resource, SelectableField, Strategy, Subresource, table};

const CONDITIONS: &str = "status.conditions";
const CERTIFICATE: &str = "status.certificate";
/// The conditions that only `approval` may set.
const DECISIONS: [&str; 2] = ["Approved", "Denied"];
/// The conditions that are true for good once they are there.
const FINAL: [&str; 3] = ["Approved", "Denied", "Failed"];
/// A domain, a slash, and room for a namespace, a dot and a name.
const SIGNER_MAX_BYTES: usize = 2 * names::SUBDOMAIN_MAX + names::LABEL_MAX + 2;

#[rustfmt::skip]
const USAGES: &[&str] = &[
    "any", "cert sign", "client auth", "code signing", "content commitment", "crl sign", "data encipherment",
    "decipher only", "digital signature", "email protection", "encipher only", "ipsec end system", "ipsec tunnel",
    "ipsec user", "key agreement", "key encipherment", "microsoft sgc", "netscape sgc", "ocsp signing", "s/mime",
    "server auth", "signing", "timestamping",
];

pub const RESOURCES: &[Resource] = &[Resource {
    namespaced: false,
    short_names: &["csr"],
    subresources: &[Subresource::view("approval"), Subresource::STATUS],
    name_format: names::path_segment,
    selectable_fields: &[SelectableField::at(&["spec.signerName"])],
    columns: &[
        Column::NAME,
        Column::AGE,
        Column::string_or("SignerName", "Who is asked to sign.", "spec.signerName", "<none>"),
        Column::string("Requestor", "Who asked.", "spec.username"),
        Column::text("RequestedDuration", "How long the certificate should last.", |request| {
            request.i64_at("spec.expirationSeconds").map_or("<none>".to_owned(), time::human_duration)
        }),
        Column::text("Condition", "How far it has come.", |request| {
            let has = |kind: &&str| !table::condition(request, kind).is_null();
            let decision = ["Denied", "Approved"].into_iter().find(has).or(Some("Pending"));
            let stages = [decision, Some("Failed").filter(has), request.has(CERTIFICATE).then_some("Issued")];
            table::join(stages.into_iter().flatten(), ",")
        }),
    ],
    ..Resource::new(("certificates.k8s.io", "v1"), "CertificateSigningRequest", "certificatesigningrequests", &Request)
}];

struct Request;

impl Strategy for Request {
    fn prepare_update(&self, request: &mut Value, old: &Value, context: Context) {
        request.copy_from(old, "spec");
        match context.subresource {
            "approval" => request.copy_from(old, CERTIFICATE),
            "status" => {
                for condition in request.items_at_mut(CONDITIONS) {
                    let decided = table::condition(old, condition.str_at("type"));
                    if DECISIONS.contains(&decided.str_at("type")) {
                        *condition = decided.clone();
                    }
                }
            }
            _ => return,
        }
        request.items_at_mut(CONDITIONS).iter_mut().for_each(|condition| fill_in_times(condition, old));
    }

    fn validate(&self, request: Field, _: Context) {
        let spec = request.field("spec");
        if let Err(fault) = pem::check_request(spec.str_at("request")) {
            spec.field("request").invalid(&fault);
        }
        let mut usages = Seen::new();
        spec.required("usages").items().for_each(|usage| _ = usage.one_of(USAGES).unique(&mut usages));
        spec.required("signerName").check(validate_signer);
        let seconds = spec.optional("expirationSeconds");
        seconds.must(seconds.int() >= 600, "may not specify a duration less than 600 seconds (10 minutes)");
    }

    /// Only metadata can differ from what was checked before.
    fn validate_update(&self, _: Field, _: &Value, _: Context) {}

    fn validate_subresource(&self, request: Field, old: &Value, context: Context) {
        let conditions = request.field(CONDITIONS).check(validate_conditions);
        for kind in FINAL {
            let count =
                |request: &Value| request.items_at(CONDITIONS).iter().filter(|it| it.str_at("type") == kind).count();
            if count(&request) < count(old) {
                conditions.forbidden(&format!("updates may not remove a condition of type {kind:?}"));
            } else if count(&request) > count(old) && DECISIONS.contains(&kind) && context.subresource != "approval" {
                conditions.forbidden(&format!("updates may not add a condition of type {kind:?}"));
            }
        }
        let certificate = request.field(CERTIFICATE).if_changed(old.at(CERTIFICATE));
        certificate.when(old.has(CERTIFICATE)).forbidden("updates may not modify existing certificate content");
        certificate.unless_empty().check(|certificate| {
            if let Err(fault) = pem::check_certificates(certificate.str()) {
                certificate.invalid_value("<certificate data>", &fault);
            }
        });
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        Some(match subresource {
            "approval" => &["spec", CERTIFICATE],
            "status" => &["spec", CONDITIONS],
            _ => &["spec", "status"],
        })
    }
}

fn fill_in_times(condition: &mut Value, old: &Value) {
    let before = table::condition(old, condition.str_at("type"));
    if !condition.has("lastTransitionTime") && before.at("status") == condition.at("status") {
        condition.copy_from(before, "lastTransitionTime");
    }
    condition.or_set("lastUpdateTime", time::now()).or_set("lastTransitionTime", time::now());
}

fn validate_signer(signer: Field) {
    if signer.str() == "kubernetes.io/legacy-unknown" {
        return signer.invalid("the legacy signerName is not allowed via this API version");
    }
    let Some((domain, path)) = signer.str().split_once('/').filter(|(_, path)| !path.contains('/')) else {
        return signer.invalid("must be a fully qualified domain and path of the form 'example.com/signer-name'");
    };
    signer.max_bytes(SIGNER_MAX_BYTES).when(domain.len() > names::SUBDOMAIN_MAX).too_long(names::SUBDOMAIN_MAX);
    signer.must(domain.contains('.'), "should be a domain with at least two segments separated by dots");
    if let Some(label) = domain.split('.').find(|label| !names::is_dns_label(label)) {
        signer.text_format(label, names::dns_label);
    }
    if let Some(part) = path.split('.').find(|part| !names::is_dns_subdomain(part)) {
        signer.text_format(part, names::dns_subdomain);
    }
}

fn validate_conditions(conditions: Field) {
    let mut types = Seen::new();
    for condition in conditions.items() {
        let kind = condition.field("type").unique(&mut types).require("").str();
        condition.required("status").one_of(if FINAL.contains(&kind) {
            &["True"]
        } else {
            &["False", "True", "Unknown"]
        });
    }
    let conflict = DECISIONS.iter().all(|decision| types.contains(decision));
    conditions.must(!conflict, "Approved and Denied conditions are mutually exclusive");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update};
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use rcgen::{CertificateParams, KeyPair, PKCS_ECDSA_P384_SHA384, PKCS_ECDSA_P521_SHA512, PKCS_ED25519};
    use serde_json::json;

    const RESOURCE: &Resource = &RESOURCES[0];

    fn document(label: &str, der: &[u8]) -> Value {
        STANDARD
            .encode(format!("note\n-----BEGIN {label}-----\r\n{}\n-----END {label}-----", STANDARD.encode(der)))
            .into()
    }

    fn signed_by(key: &KeyPair) -> Vec<u8> {
        CertificateParams::default().serialize_request(key).unwrap().der().to_vec()
    }

    fn example() -> Value {
        let request = document("CERTIFICATE REQUEST", &signed_by(&KeyPair::generate().unwrap()));
        json!({"spec": {"request": request, "signerName": "example.com/signer", "usages": ["client auth"]}})
    }

    #[test]
    fn a_request_must_be_signed_by_its_key() {
        for algorithm in [&PKCS_ECDSA_P384_SHA384, &PKCS_ECDSA_P521_SHA512, &PKCS_ED25519] {
            let der = signed_by(&KeyPair::generate_for(algorithm).unwrap());
            let mut altered = der.clone();
            altered[der.len() - 1] ^= 1;
            #[rustfmt::skip]
            check_creates(RESOURCE, example(), &[
                ("/spec/request", document("CERTIFICATE REQUEST", &der),       &[]),
                ("/spec/request", document("CERTIFICATE REQUEST", &altered),   &["spec.request Invalid"]),
                ("/spec/request", document("CERTIFICATE REQUEST", &der[..40]), &["spec.request Invalid"]),
                ("/spec/request", document("CERTIFICATE", &der),               &["spec.request Invalid"]),
            ]);
        }
        #[rustfmt::skip]
        check_creates(RESOURCE, example(), &[
            ("/spec/signerName", json!("example/signer"), &["spec.signerName Invalid"]),
            ("/spec/usages",     json!(["any", "any"]),   &["spec.usages[1] Duplicate"]),
        ]);
    }

    #[test]
    fn approving_and_issuing_are_kept_apart() {
        let pending = create(RESOURCE, example());
        let approved = json!([{"type": "Approved", "status": "True"}]);
        let certificate = CertificateParams::default().self_signed(&KeyPair::generate().unwrap()).unwrap();
        let certificate = document("CERTIFICATE", certificate.der());
        #[rustfmt::skip]
        check_updates(RESOURCE, &pending, "status", &[
            ("/status/conditions",  approved.clone(),             &["status.conditions Forbidden"]),
            ("/status/certificate", document("CERTIFICATE", b""), &["status.certificate Invalid"]),
        ]);
        assert_eq!(update(RESOURCE, &pending, "approval", "/status/certificate", certificate.clone()), pending);
        assert_eq!(update(RESOURCE, &pending, "", "/spec/username", json!("root")), pending);

        let approved = update(RESOURCE, &pending, "approval", "/status/conditions", approved);
        assert!(approved.at(CONDITIONS)[0].has("lastTransitionTime"));
        #[rustfmt::skip]
        check_updates(RESOURCE, &approved, "approval", &[
            ("/status/conditions",   json!([]),                                   &["status.conditions Forbidden"]),
            ("/status/conditions/1", json!({"type": "Denied", "status": "True"}), &["status.conditions Invalid"]),
        ]);
        let issued = update(RESOURCE, &approved, "status", "/status/certificate", certificate);
        check_updates(
            RESOURCE,
            &issued,
            "status",
            &[("/status/certificate", json!(null), &["status.certificate Forbidden"])],
        );
        assert_eq!(row(RESOURCE, &issued), "a|5m|example.com/signer||<none>|Approved,Issued");
    }
}
