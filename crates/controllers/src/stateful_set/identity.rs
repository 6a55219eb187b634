//! What an ordinal gives a pod: its name, labels, host name and claims.
//!
//! An ordinal cannot run twice because it has one name, which the server gives to one pod at a time.

use keelson_client::Result;
use keelson_primitives::JsonExt;
use keelson_reconcile::{Meta, OwnerReference, View};
use serde_json::{Value, json};

use super::view::StatefulSet;
use crate::history::{REVISION_LABEL, Revision};

const NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";
const INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";

/// Splits a pod's or claim's name from its ordinal. `db-01` has none, or it would pass for `db-1`.
pub fn split(name: &str) -> Option<(&str, i64)> {
    let (stem, digits) = name.rsplit_once('-')?;
    let ordinal: u32 = digits.parse().ok().filter(|_| digits == "0" || !digits.starts_with(['0', '+']))?;
    Some((stem, ordinal.into()))
}

impl StatefulSet {
    /// The ordinal of a pod that is named as one of this set.
    pub fn ordinal_of(&self, pod: &Meta) -> Option<i64> {
        split(&pod.name).filter(|(stem, _)| *stem == self.meta().name).map(|(_, ordinal)| ordinal)
    }

    pub fn pod_name(&self, ordinal: i64) -> String {
        format!("{}-{ordinal}", self.meta().name)
    }

    /// The names of an ordinal's claims, in the order of their templates.
    pub fn claim_names(&self, ordinal: i64) -> impl Iterator<Item = String> {
        let templates = self.spec.volume_claim_templates.iter();
        templates.map(move |template| format!("{}-{}", template.metadata.name, self.pod_name(ordinal)))
    }

    /// The labels that tell an ordinal's pod from the others.
    pub fn identity_labels(&self, ordinal: i64) -> [(&'static str, String); 2] {
        [(NAME_LABEL, self.pod_name(ordinal)), (INDEX_LABEL, ordinal.to_string())]
    }

    /// The pod of an ordinal at a revision.
    pub fn pod(&self, ordinal: i64, revision: &Revision) -> Result<Value> {
        let template = revision.template.as_ref().unwrap_or(&self.spec.template);
        let mut pod = template.pod(&OwnerReference::controller(&Self::RESOURCE, self.meta()))?;
        pod.set_at("metadata.name", self.pod_name(ordinal));
        pod.set_at("spec.hostname", self.pod_name(ordinal));
        pod.set_at("spec.subdomain", self.spec.service_name.as_str());
        let labels =
            self.identity_labels(ordinal).into_iter().chain([(REVISION_LABEL, revision.meta.name.to_string())]);
        pod.ensure_object("metadata.labels").extend(labels.map(|(key, value)| (key.to_owned(), value.into())));

        let names = || self.spec.volume_claim_templates.iter().map(|template| &template.metadata.name);
        let claimed = names().zip(self.claim_names(ordinal));
        let claimed = claimed.map(|(name, claim)| json!({"name": name, "persistentVolumeClaim": {"claimName": claim}}));
        let volumes = pod.ensure_array("spec.volumes");
        volumes.retain(|volume| names().all(|name| name != volume.str_at("name")));
        volumes.splice(..0, claimed);
        Ok(pod)
    }
}

/// The claim `name`, made from the template at `position` in the JSON of a `set`.
pub fn claim(set: &Value, position: usize, name: &str, owner: Option<OwnerReference>) -> Value {
    let mut claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}});
    let template = set.items_at("spec.volumeClaimTemplates").get(position).unwrap_or(&Value::Null);
    for path in ["metadata.labels", "metadata.annotations", "metadata.finalizers", "metadata.ownerReferences", "spec"] {
        claim.copy_from(template, path);
    }
    let selected = set.entries_at("spec.selector.matchLabels").map(|(key, value)| (key.to_owned(), value.clone()));
    claim.ensure_object("metadata.labels").extend(selected);
    let owners = claim.ensure_array("metadata.ownerReferences");
    if !owners.iter().any(|owner| owner.bool_at("controller")) {
        owners.extend(owner.map(|owner| json!(owner)));
    }
    claim
}
