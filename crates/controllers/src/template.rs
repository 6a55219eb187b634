//! A workload's pod template, held as text so that fields unknown to this version are copied too.

use keelson_client::Result;
use keelson_primitives::{JsonExt, Labels, names};
use keelson_reconcile::OwnerReference;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

/// The label by which a Deployment tells the pods of its ReplicaSets apart.
pub const HASH_LABEL: &str = "pod-template-hash";

/// A pod template.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    /// The labels that pods get.
    pub labels: Labels,
    /// JSON with sorted keys and without the hash label, so that equal templates have equal text.
    canonical: Box<str>,
}

impl Template {
    /// Whether both describe the same pods, apart from the hash label.
    pub fn same_as(&self, other: &Self) -> bool {
        self.canonical == other.canonical
    }

    /// A short name for the template. `collisions` moves it off a name that is taken.
    ///
    /// Changing this would only change the names of future ReplicaSets, as existing ones are matched by template.
    pub fn hash(&self, collisions: Option<i32>) -> String {
        const FNV_OFFSET: u32 = 0x811c_9dc5;
        const FNV_PRIME: u32 = 0x0100_0193;
        let bytes = self.canonical.bytes().chain(collisions.into_iter().flat_map(i32::to_le_bytes));
        let hash = bytes.fold(FNV_OFFSET, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(FNV_PRIME));
        names::safe_encode(&hash.to_string())
    }

    /// The template as a tree.
    pub fn to_json(&self) -> Result<Value> {
        let mut template: Value = serde_json::from_str(&self.canonical)?;
        template.set_at("metadata.labels", self.labels.to_json());
        Ok(template)
    }

    /// A pod of this template, to be named after its controller.
    pub fn pod(&self, controller: &OwnerReference) -> Result<Value> {
        let mut template = self.to_json()?;
        let mut pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"generateName": format!("{}-", controller.name), "ownerReferences": [controller]},
        });
        for path in ["metadata.labels", "metadata.annotations", "metadata.finalizers", "spec"] {
            if let Some(value) = template.remove_at(path) {
                pod.set_at(path, value);
            }
        }
        Ok(pod)
    }
}

impl<'de> Deserialize<'de> for Template {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut template = Value::deserialize(deserializer)?;
        let labels = Labels::from_json(template.at("metadata.labels"));
        template.ensure_object("metadata.labels").remove(HASH_LABEL);
        // Servers before v1.34 write this as null.
        template.remove_at("metadata.creationTimestamp");
        Ok(Self { labels, canonical: template.to_string().into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(labels: Value, image: &str) -> Template {
        let metadata = json!({"name": "ignored", "labels": labels, "finalizers": ["a/b"]});
        Template::deserialize(json!({"metadata": metadata, "spec": {"image": image, "fromTheFuture": 1}})).unwrap()
    }

    #[test]
    fn identity_ignores_only_the_hash_label() {
        let plain = template(json!({"app": "web"}), "v1");
        assert!(plain.same_as(&template(json!({"app": "web", HASH_LABEL: "x"}), "v1")));
        assert!(!plain.same_as(&template(json!({"app": "web", "tier": "x"}), "v1")));
        assert_ne!(plain.hash(None), template(json!({"app": "web"}), "v2").hash(None));
        assert_ne!(plain.hash(None), plain.hash(Some(1)));
    }

    #[test]
    fn a_pod_gets_the_whole_spec_but_not_the_name() {
        let owner = OwnerReference { name: "web-x".into(), ..OwnerReference::default() };
        let pod = template(json!({HASH_LABEL: "x"}), "v1").pod(&owner).unwrap();
        assert_eq!(pod["spec"], json!({"image": "v1", "fromTheFuture": 1}));
        assert_eq!((pod.name(), pod.str_at("metadata.generateName"), pod.label(HASH_LABEL)), ("", "web-x-", Some("x")));
        assert_eq!(pod["metadata"]["finalizers"], json!(["a/b"]));
    }
}
