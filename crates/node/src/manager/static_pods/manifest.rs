//! Turns a manifest into a pod, with the defaults and checks that the API server would have applied.

use aws_lc_rs::digest::{SHA256, digest};
use keelson_kinds::{Context, Permission, Request};
use keelson_primitives::{FeatureGates, JsonExt};
use keelson_schema::{Catalog, normalize, yaml};
use serde_json::{Value, json};

use crate::pod::Pod;

const UID_BYTES: usize = 16;

/// A static pod's uid is a hash of its manifest, without the dashes of the API's uids.
pub fn is_static_uid(uid: &str) -> bool {
    uid.len() == 2 * UID_BYTES && uid.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The pod that a manifest describes on the node named `node`.
pub fn decode(manifest: &[u8], node: &str, gates: &FeatureGates) -> Result<Pod, String> {
    let documents = yaml::decode_all(manifest).map_err(|error| error.to_string())?;
    let mut pod = match <[_; 1]>::try_from(documents) {
        Ok([only]) if only.value["apiVersion"] == "v1" && only.value["kind"] == "Pod" => only.value,
        _ => return Err("it must hold exactly one v1 Pod".to_owned()),
    };
    // Hashed before defaults, so that a release with a new default does not restart the pod.
    let hash = digest(&SHA256, format!("{node}\n{pod}").as_bytes());
    let uid: String = hash.as_ref()[..UID_BYTES].iter().map(|byte| format!("{byte:02x}")).collect();

    let kind = Catalog::builtin().kind("", "v1", "Pod").zip(keelson_kinds::find("", "v1", "pods"));
    let (schema, rules) = kind.expect("pods are built in");
    let report = normalize(schema, &mut pod).map_err(|error| error.to_string())?;
    if let Some(field) = report.unknown.first() {
        return Err(format!("unknown field {field:?}"));
    }
    if let Some(field) = api_reference(&pod["spec"]) {
        return Err(format!("static pods may not reference API objects, as {field} does"));
    }
    bind(&mut pod, node, &uid);
    rules.default(&mut pod);
    let context = Context { gates, subresource: "", request: &Operator };
    rules.validate_create(&pod, context).map_err(|status| status.to_string())?;
    Pod::try_from(pod).map(|pod| Pod { from_file: true, ..pod }).map_err(|error| error.to_string())
}

fn bind(pod: &mut Value, node: &str, uid: &str) {
    let namespace = Some(pod.namespace()).filter(|it| !it.is_empty()).unwrap_or("default");
    let (labels, annotations) = (pod.at("metadata.labels"), pod.at("metadata.annotations"));
    let name = format!("{}-{node}", pod.name());
    pod["metadata"] =
        json!({"name": name, "namespace": namespace, "uid": uid, "labels": labels, "annotations": annotations});
    pod.ensure_object("metadata").retain(|_, field| !field.is_null());
    let annotations = pod.ensure_object("metadata.annotations");
    annotations.insert("kubernetes.io/config.source".into(), "file".into());
    annotations.insert("kubernetes.io/config.hash".into(), uid.into());
    pod.remove_at("status");
    pod.set_at("spec.nodeName", node);
    // Evicting its mirror would achieve nothing.
    pod.ensure_array("spec.tolerations").push(json!({"operator": "Exists", "effect": "NoExecute"}));
}

/// A field that could only be honoured with the API server's help.
fn api_reference(spec: &Value) -> Option<&'static str> {
    let among = |items: &[Value], fields: &[&'static str]| {
        fields.iter().copied().find(|field| items.iter().any(|item| item.has(field)))
    };
    let in_container = |container: &Value| {
        among(container.items_at("envFrom"), &["configMapRef", "secretRef"])
            .or(among(container.items_at("env"), &["valueFrom.configMapKeyRef", "valueFrom.secretKeyRef"]))
    };
    let in_projection =
        |volume: &Value| among(volume.items_at("projected.sources"), &["configMap", "secret", "serviceAccountToken"]);
    let own = ["serviceAccountName", "serviceAccount", "imagePullSecrets", "resourceClaims"];
    among(std::slice::from_ref(spec), &own)
        .or(among(spec.items_at("volumes"), &["configMap", "secret", "persistentVolumeClaim", "ephemeral"]))
        .or(spec.items_at("volumes").iter().find_map(in_projection))
        .or(spec.items_at("initContainers").iter().chain(spec.items_at("containers")).find_map(in_container))
}

/// Whoever can write a manifest owns the machine.
struct Operator;

impl Request for Operator {
    fn namespace_label(&self, _: &str) -> Option<String> {
        None
    }

    fn node(&self) -> Option<&str> {
        None
    }

    fn authorize(&self, _: Permission) -> Result<(), String> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_container(container: &str) -> Result<Pod, String> {
        let manifest =
            format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: db}}\nspec: {{containers: [{container}]}}");
        decode(manifest.as_bytes(), "n1", &FeatureGates::default())
    }

    #[test]
    fn a_pod_is_named_for_its_node_and_identified_by_its_content() {
        let pod = with_container("{name: a, image: b, livenessProbe: {tcpSocket: {port: 1}}}").unwrap();
        assert_eq!((&*pod.metadata.key().to_string(), &*pod.spec.node_name), ("default/db-n1", "n1"));
        assert!(pod.is_static() && is_static_uid(&pod.metadata.uid) && pod.unsupported.is_empty());
        assert_eq!(pod.container(0).liveness_probe.as_ref().unwrap().period_seconds, 10);
        let uid = |container| with_container(container).unwrap().metadata.uid;
        assert_eq!(uid("{name: a, image: b}"), uid("{image: b,  name: a}"));
        assert_ne!(uid("{name: a, image: b}"), uid("{name: a, image: c}"));
    }

    #[test]
    fn a_bad_manifest_says_what_is_wrong() {
        let cases = [
            ("{name: a}", "spec.containers[0].image"),
            ("{name: a, image: b, comand: [c]}", "unknown field"),
            ("{name: a, image: b, envFrom: [{secretRef: {name: s}}]}", "as secretRef does"),
        ];
        for (container, phrase) in cases {
            let found = with_container(container).unwrap_err();
            assert!(found.contains(phrase), "{container}: {found}");
        }
        assert!(decode(b"[1]", "n1", &FeatureGates::default()).unwrap_err().contains("one v1 Pod"));
    }
}
