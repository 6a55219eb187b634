//! What has been decided for unbound claims but does not yet show in the API, and the writes that make it so.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use compact_str::CompactString;
use keelson_client::{Client, Patch};
use keelson_primitives::Labels;
use keelson_reconcile::views::{ClaimView, NodeView, VolumeView};
use keelson_reconcile::{Key, View};
use serde_json::json;
use tokio::sync::watch;

use super::inventory::Inventory;
use crate::plugin::PreBind;

/// Where an unbound claim gets its volume.
#[derive(Clone)]
pub enum Supply {
    Existing(Arc<VolumeView>),
    /// One is provisioned for this node.
    Provisioned(CompactString),
}

type Outcome = Result<Arc<VolumeView>, &'static str>;

/// The pods that share a claim share its promise, which lasts while any of them is reserved.
struct Promise {
    claim: Arc<ClaimView>,
    supply: Supply,
    outcome: watch::Sender<Option<Outcome>>,
}

impl Promise {
    /// `None` while the binder or a provisioner has yet to act.
    fn outcome(&self, inventory: &Inventory) -> Option<Outcome> {
        let promised = &self.claim.meta;
        let claim = inventory.claims.get(&promised.namespace, &promised.name);
        let Some(claim) = claim.filter(|claim| claim.meta.uid == promised.uid && !claim.meta.is_terminating()) else {
            return Some(Err("it was deleted"));
        };
        if claim.is_bound() {
            return inventory.volume(&claim.volume_name).cloned().map(Ok);
        }
        // Our write is conditional on the version that we planned on. A later version without it means it cannot land.
        match &self.supply {
            Supply::Provisioned(node) => {
                let is_declined =
                    claim.meta.resource_version > promised.resource_version && claim.selected_node != node;
                is_declined.then_some(Err("its selected node was reset"))
            }
            Supply::Existing(chosen) => {
                let holds = |volume: &Arc<VolumeView>| {
                    volume.meta.resource_version == chosen.meta.resource_version || claim.is_named_by(volume)
                };
                (!inventory.volume(&chosen.meta.name).is_some_and(holds)).then_some(Err("its chosen volume changed"))
            }
        }
    }
}

#[derive(Default)]
pub struct Promises {
    by_pod: HashMap<CompactString, Vec<Arc<Promise>>>,
    by_claim: HashMap<Key, Weak<Promise>>,
    by_volume: HashMap<CompactString, Weak<Promise>>,
}

impl Promises {
    fn standing(promise: Option<&Weak<Promise>>) -> Option<Arc<Promise>> {
        promise?.upgrade().filter(|promise| promise.outcome.borrow().is_none())
    }

    pub fn supply_of(&self, claim: &ClaimView) -> Option<Supply> {
        Self::standing(self.by_claim.get(&claim.meta.key())).map(|promise| promise.supply.clone())
    }

    pub fn is_taken(&self, volume: &VolumeView) -> bool {
        Self::standing(self.by_volume.get(&volume.meta.name)).is_some()
    }

    pub fn make(
        &mut self,
        pod: &str,
        node: &NodeView,
        choices: Vec<(Arc<ClaimView>, Supply)>,
        timeout: Duration,
    ) -> Binding {
        let mut claims = Vec::new();
        for (claim, supply) in choices {
            let promise = Self::standing(self.by_claim.get(&claim.meta.key()))
                .unwrap_or_else(|| Arc::new(Promise { claim, supply, outcome: watch::Sender::new(None) }));
            self.by_claim.insert(promise.claim.meta.key(), Arc::downgrade(&promise));
            if let Supply::Existing(volume) = &promise.supply {
                self.by_volume.insert(volume.meta.name.clone(), Arc::downgrade(&promise));
            }
            claims.push((promise.claim.clone(), promise.supply.clone(), promise.outcome.subscribe()));
            self.by_pod.entry(pod.into()).or_default().push(promise);
        }
        Binding { claims, node: node.meta.name.clone(), labels: node.meta.labels.clone(), timeout }
    }

    /// Drops the pod's promises.
    pub fn release(&mut self, pod: &str) {
        for ended in self.by_pod.remove(pod).into_iter().flatten().filter_map(Arc::into_inner) {
            // A newer promise may have taken its place.
            let is_dead = |promise: Option<&Weak<Promise>>| promise.is_some_and(|promise| promise.strong_count() == 0);
            if is_dead(self.by_claim.get(&ended.claim.meta.key())) {
                self.by_claim.remove(&ended.claim.meta.key());
            }
            if let Supply::Existing(volume) = &ended.supply
                && is_dead(self.by_volume.get(&volume.meta.name))
            {
                self.by_volume.remove(&volume.meta.name);
            }
        }
    }

    /// Tells those who wait for this claim, or for this volume, if their wait is over.
    pub fn review(&self, claim: Option<&Key>, volume: &str, inventory: &Inventory) {
        let concerned = [claim.and_then(|claim| self.by_claim.get(claim)), self.by_volume.get(volume)];
        for promise in concerned.into_iter().filter_map(Self::standing) {
            promise.outcome.send_replace(promise.outcome(inventory));
        }
    }
}

type Awaited = (Arc<ClaimView>, Supply, watch::Receiver<Option<Outcome>>);

/// Binds a pod's claims before the pod itself is bound.
pub struct Binding {
    claims: Vec<Awaited>,
    node: CompactString,
    labels: Labels,
    timeout: Duration,
}

impl Binding {
    async fn write(client: &Client, claim: &ClaimView, supply: &Supply) -> keelson_client::Result<()> {
        let (resource, meta, mut patch) = match supply {
            Supply::Existing(volume) if volume.claim.is_none() => {
                let metadata = json!({"annotations": {VolumeView::BOUND_BY_CONTROLLER: "yes"}});
                let spec = json!({"claimRef": VolumeView::reference_to(claim)});
                (VolumeView::RESOURCE, &volume.meta, json!({"metadata": metadata, "spec": spec}))
            }
            Supply::Provisioned(node) if claim.selected_node.is_empty() => (
                ClaimView::RESOURCE,
                &claim.meta,
                json!({"metadata": {"annotations": {ClaimView::SELECTED_NODE: node}}}),
            ),
            _ => return Ok(()),
        };
        patch["metadata"]["resourceVersion"] = meta.resource_version.to_string().into();
        match client.api(&resource, &meta.namespace).patch(&meta.name, Patch::Merge, &patch).await {
            // A pod that shares the claim may have made the same write. The outcome will tell.
            Err(error) if error.is_conflict() => Ok(()),
            written => written.map(drop),
        }
    }

    async fn bind(&self, client: &Client) -> Result<(), String> {
        for (claim, supply, _) in &self.claims {
            Self::write(client, claim, supply).await.map_err(|error| error.to_string())?;
        }
        for (claim, _, outcome) in &self.claims {
            let outcome = outcome.clone().wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
            let volume = outcome.unwrap_or(Err("the pod no longer waits for it"));
            let volume = volume.map_err(|why| format!("PVC {:?} was not bound: {why}", claim.meta.name))?;
            if !volume.is_reachable_from(&self.node, &self.labels) {
                return Err(format!("pv {:?} node affinity doesn't match node {:?}", volume.meta.name, self.node));
            }
        }
        Ok(())
    }
}

impl PreBind for Binding {
    fn run<'a>(&'a self, client: &'a Client) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + 'a>> {
        Box::pin(async move {
            let outcome = tokio::time::timeout(self.timeout, self.bind(client)).await;
            let outcome = outcome.unwrap_or_else(|_| Err("context deadline exceeded".into()));
            outcome.map_err(|why| format!("running PreBind plugin \"VolumeBinding\": binding volumes: {why}"))
        })
    }
}
