//! What it means for a claim, a volume and a volume attributes class to be in use.

use keelson_client::{Client, ListOptions, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::views::{ClaimView, PodView, VolumePhase, VolumeView};
use keelson_reconcile::{Cache, Key, Meta, MetaCache, View, WorkQueue};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Guard;
use super::view::AttributesClass;
use crate::Context;

pub struct ClaimGuard(Cache<PodView>);

impl Guard for ClaimGuard {
    type View = ClaimView;
    const FINALIZER: &'static str = "kubernetes.io/pvc-protection";
    const ACCOUNT: &'static str = "pvc-protection-controller";

    fn new(context: &Context, queue: &WorkQueue<Key>) -> Self {
        let terminating = context.caches.get::<ClaimView>().index("terminating", |claim, emit| {
            if claim.meta().is_terminating() {
                emit(&[&claim.meta().namespace]);
            }
        });
        let (pods, queue) = (context.caches.get::<PodView>(), queue.clone());
        pods.subscribe(move |old, new| {
            let Some(pod) = old.filter(|old| !old.claims().is_empty()) else { return };
            if new.is_none_or(|new| new.meta.deletion != pod.meta.deletion || new.meta.uid != pod.meta.uid) {
                terminating.get(&[&pod.meta.namespace]).iter().for_each(|claim| queue.add(claim.meta().key()));
            }
        });
        Self(pods)
    }

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.0]
    }

    // A cache may not yet show a pod that has just been placed, so the server is asked.
    async fn is_used(&self, claim: &ClaimView, client: &Client) -> Result<bool> {
        /// The pods are parsed one at a time, as a namespace may hold thousands.
        #[derive(Deserialize)]
        struct Pods {
            items: Vec<Box<RawValue>>,
        }
        let claim = claim.meta();
        let pods: Pods = client.api(&Resource::PODS, &claim.namespace).list(&ListOptions::default()).await?.json()?;
        for pod in pods
            .items
            .iter()
            .filter(|pod| ["persistentVolumeClaim", "ephemeral"].iter().any(|it| pod.get().contains(it)))
        {
            if holds(&serde_json::from_str(pod.get())?, claim) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// A pod without a node holds nothing, since none is placed once its claim is being deleted.
fn holds(pod: &Value, claim: &Meta) -> bool {
    // Otherwise the pod and the claim that it owns could wait for each other.
    let has_stopped = pod.i64_at("metadata.deletionGracePeriodSeconds") == Some(0);
    let owns = !has_stopped && claim.controller().is_some_and(|owner| owner.uid == pod.str_at("metadata.uid"));
    let is_claim = |volume: &Value| {
        claim.name == volume.str_at("persistentVolumeClaim.claimName")
            || (owns && volume.has("ephemeral") && claim.name == format!("{}-{}", pod.name(), volume.str_at("name")))
    };
    pod.has("spec.nodeName") && pod.items_at("spec.volumes").iter().any(is_claim)
}

pub struct VolumeGuard;

impl Guard for VolumeGuard {
    type View = VolumeView;
    const FINALIZER: &'static str = "kubernetes.io/pv-protection";
    const ACCOUNT: &'static str = "pv-protection-controller";

    fn new(_: &Context, _: &WorkQueue<Key>) -> Self {
        Self
    }

    async fn is_used(&self, volume: &VolumeView, _: &Client) -> Result<bool> {
        Ok(volume.phase == VolumePhase::Bound)
    }
}

pub struct AttributesClassGuard {
    claims: Cache<ClaimView>,
    volumes: Cache<VolumeView>,
}

impl Guard for AttributesClassGuard {
    type View = AttributesClass;
    const FINALIZER: &'static str = "kubernetes.io/vac-protection";
    const ACCOUNT: &'static str = "volumeattributesclass-protection-controller";

    fn new(context: &Context, queue: &WorkQueue<Key>) -> Self {
        let guard = Self { claims: context.caches.get(), volumes: context.caches.get() };
        let queue = queue.clone();
        let changed = move |names: &[&str]| {
            names.iter().filter(|name| !name.is_empty()).for_each(|name| queue.add(Key::new("", name)));
        };
        let claim_changed = changed.clone();
        guard.claims.subscribe(move |old, _| old.iter().for_each(|old| claim_changed(&old.attributes_classes())));
        guard.volumes.subscribe(move |old, _| old.iter().for_each(|old| changed(&[&old.attributes_class])));
        guard
    }

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.claims, &self.volumes]
    }

    async fn is_used(&self, class: &AttributesClass, _: &Client) -> Result<bool> {
        let name = class.meta().name.as_str();
        Ok(self.claims.all().iter().any(|claim| claim.attributes_classes().contains(&name))
            || self.volumes.all().iter().any(|volume| volume.attributes_class == name))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_is_held_by_placed_pods_that_mount_it() {
        let claim = json!({"name": "web-data", "ownerReferences": [{"uid": "u", "controller": true}]});
        let claim: Meta = serde_json::from_str(&claim.to_string()).unwrap();
        let named = |name| json!({"persistentVolumeClaim": {"claimName": name}});
        let own = json!({"name": "data", "ephemeral": {}});
        #[rustfmt::skip]
        let cases = [
            ("mounted",            Some("n"), "x", None,    named("web-data"), true),
            ("not placed",         None,      "x", None,    named("web-data"), false),
            ("another claim",      Some("n"), "x", None,    named("other"),    false),
            ("its own",            Some("n"), "u", None,    own.clone(),       true),
            ("a namesake's",       Some("n"), "x", None,    own.clone(),       false),
            ("its own, once over", Some("n"), "u", Some(0), own,               false),
        ];
        for (rule, node, uid, grace, volume, expected) in cases {
            let metadata = json!({"name": "web", "uid": uid, "deletionGracePeriodSeconds": grace});
            let pod = json!({"metadata": metadata, "spec": {"nodeName": node, "volumes": [volume]}});
            assert_eq!(holds(&pod, &claim), expected, "{rule}");
        }
    }
}
