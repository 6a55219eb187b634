//! Finds how many replicas the controllers of some pods want.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use keelson_client::{Client, Error, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::views::PodView;
use keelson_reconcile::{MetaCache, OwnerReference, Pass};
use serde_json::Value;

use crate::kind_lookup;
use crate::writes::unless_gone;

/// The built-in kinds that have a scale. A change to one wakes the budgets of its namespace.
pub const WATCHED: [Resource; 4] = [
    Resource::REPLICA_SETS,
    Resource::DEPLOYMENTS,
    Resource::namespaced("apps/v1", "statefulsets", "StatefulSet"),
    Resource::namespaced("v1", "replicationcontrollers", "ReplicationController"),
];
/// The controller's role may read the scale of any other kind, but not watch it.
const UNWATCHED_RECHECK: Duration = Duration::from_secs(30);

/// Why the replicas are not known.
pub enum Unknown {
    /// Asking again will not help until something changes.
    Lasting(String),
    Request(Error),
}

impl From<Error> for Unknown {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

/// Asks the server, as a count from a lagging cache could allow too much.
pub struct Scales {
    pub client: Client,
    pub replica_sets: MetaCache,
}

impl Scales {
    /// The sum over the pods' controllers. The ReplicaSets of one Deployment count as that Deployment.
    pub async fn total(&self, pods: &[Arc<PodView>], pass: &mut Pass) -> Result<i32, Unknown> {
        let mut controllers = BTreeMap::new();
        for pod in pods {
            if let Some(controller) = pod.meta.controller() {
                controllers.entry(&controller.uid).or_insert((controller, &pod.meta));
            }
        }
        let mut scales = BTreeMap::<CompactString, i32>::new();
        'controllers: for (controller, pod) in controllers.into_values() {
            for owner in self.deployment_of(&pod.namespace, controller).iter().chain([controller]) {
                if scales.contains_key(&owner.uid) {
                    continue 'controllers;
                }
                if let Some(replicas) = self.replicas(&pod.namespace, owner, pass).await? {
                    scales.insert(owner.uid.clone(), replicas);
                    continue 'controllers;
                }
            }
            return Err(Unknown::Lasting(format!("found no controllers for pod {:?}", pod.name)));
        }
        Ok(scales.into_values().fold(0, i32::saturating_add))
    }

    fn deployment_of(&self, namespace: &str, owner: &OwnerReference) -> Option<OwnerReference> {
        let set = self.replica_sets.object(namespace, &owner.name).filter(|set| set.metadata().uid == owner.uid)?;
        set.metadata().controller().filter(|controller| controller.is(&Resource::DEPLOYMENTS)).cloned()
    }

    /// `None` if the owner is gone.
    async fn replicas(&self, namespace: &str, owner: &OwnerReference, pass: &mut Pass) -> Result<Option<i32>, Unknown> {
        let resource = match WATCHED.into_iter().find(|resource| owner.is(resource)) {
            Some(resource) => resource,
            None => {
                pass.again_after(UNWATCHED_RECHECK);
                self.discover(owner).await?
            }
        };
        let reply = self.client.api(&resource, namespace).subresource("scale").get(&owner.name).await;
        let scale: Option<Value> = unless_gone(reply)?.map(|reply| reply.json()).transpose()?;
        let scale = scale.filter(|scale| scale.str_at("metadata.uid") == owner.uid);
        Ok(scale.map(|scale| scale.int_at("spec.replicas").try_into().unwrap_or(i32::MAX)))
    }

    async fn discover(&self, owner: &OwnerReference) -> Result<Resource, Unknown> {
        let OwnerReference { api_version, kind, .. } = owner;
        kind_lookup::scalable(&self.client, api_version, kind).await?.map_err(Unknown::Lasting)
    }
}
