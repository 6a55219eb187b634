//! The resources that the node has granted a pod, which lag behind its spec while a resize waits for room.

use std::collections::BTreeMap;

use keelson_primitives::JsonExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Pod, Role};

/// Each value is a `resources` field as written. It is stored, so fields are only added.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    pub pod: Value,
    pub containers: BTreeMap<String, Value>,
}

impl Pod {
    pub fn allocation(&self) -> Allocation {
        let sized = self.containers().filter(|(role, _)| *role != Role::Ephemeral);
        Allocation {
            pod: self.spec.resources.clone(),
            containers: sized.map(|(_, container)| (container.name.clone(), container.resources.clone())).collect(),
        }
    }

    /// This pod with other resources. What `allocation` does not name stays.
    pub fn with_allocation(&self, allocation: &Allocation) -> serde_json::Result<Self> {
        let mut written: Value = serde_json::from_str(&self.json)?;
        written.set_at("spec.resources", allocation.pod.clone());
        for list in ["spec.initContainers", "spec.containers"] {
            for container in written.items_at_mut(list) {
                if let Some(resources) = allocation.containers.get(container.str_at("name")) {
                    container["resources"] = resources.clone();
                }
            }
        }
        Ok(Self { status: self.status.clone(), json: self.json.clone(), ..Self::try_from(written)? })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_pod_needs_follows_its_allocation() {
        let asking =
            |cpu| Pod::example(json!({"containers": [{"name": "a", "resources": {"requests": {"cpu": cpu}}}]}));
        let held = asking("3").with_allocation(&asking("1").allocation()).unwrap();
        assert_eq!((held.needs.requests.milli_cpu, held.allocation()), (1000, asking("1").allocation()));
    }
}
