//! Makes the claims of generic ephemeral volumes. Their pod owns them, so they are collected with it.

use futures_util::future::BoxFuture;
use keelson_client::{Client, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::views::{ClaimView, PodView};
use keelson_reconcile::{
    Cache, Controller, Key, Meta, MetaCache, ObjectRef, OwnerReference, Pass, Recorder, View, WorkQueue, drive,
};
use serde_json::{Value, json};

use crate::Context;
use crate::writes::{unless_gone, unless_namespace_gone};

struct EphemeralVolumes {
    client: Client,
    recorder: Recorder,
    pods: Cache<PodView>,
    claims: Cache<ClaimView>,
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("ephemeral-volume-controller", "ephemeral_volume");
    let controller = EphemeralVolumes { client, recorder, pods: context.caches.get(), claims: context.caches.get() };
    let queue = WorkQueue::default();
    let changed = queue.clone();
    controller.pods.subscribe(move |old, new| {
        let created = new.filter(|new| old.is_none_or(|old| old.meta.uid != new.meta.uid));
        if let Some(pod) = created.filter(|pod| pod.claims().iter().any(|claim| claim.is_ephemeral)) {
            changed.add(pod.meta.key());
        }
    });
    let (changed, users) = (queue.clone(), controller.pods.by_claim());
    controller.claims.subscribe(move |old, new| {
        if let Some(gone) = old.filter(|old| new.is_none_or(|new| new.meta.uid != old.meta.uid)) {
            users.get(&[&gone.meta.namespace, &gone.meta.name]).iter().for_each(|pod| changed.add(pod.meta.key()));
        }
    });
    Box::pin(drive(controller, queue, context.stop.clone()))
}

impl Controller for EphemeralVolumes {
    type Key = Key;
    const NAME: &'static str = "ephemeral-volume";
    const QUEUE: &'static str = "ephemeral_volume";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.pods, &self.claims]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let pod = self.pods.get(&key.namespace, &key.name);
        let Some(pod) = pod.filter(|pod| !pod.meta.is_terminating()) else { return Ok(()) };
        let complain = |claim: &str, why: String| {
            let volume = claim.get(key.name.len() + 1..).unwrap_or(claim);
            self.recorder.warning(ObjectRef::of(&*pod), "FailedBinding", format!("ephemeral volume {volume}: {why}"));
        };
        let mut missing = Vec::new();
        for name in pod.claims().iter().filter(|claim| claim.is_ephemeral).map(|claim| claim.name.as_str()) {
            match self.claims.get(&key.namespace, name) {
                None => missing.push(name),
                Some(claim) if claim.meta.controller().is_some_and(|owner| owner.uid == pod.meta.uid) => {}
                Some(claim) => {
                    complain(
                        name,
                        format!("PVC {} was not created for pod {key} (pod is not owner)", claim.meta.key()),
                    );
                }
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        // The cache keeps no templates.
        let reply = unless_gone(self.client.api(&Resource::PODS, &key.namespace).get(&key.name).await)?;
        let whole: Value = reply.map(|reply| reply.json()).transpose()?.unwrap_or_default();
        if pod.meta.uid != whole.str_at("metadata.uid") || whole.has("metadata.deletionTimestamp") {
            return Ok(());
        }
        let api = self.client.api(&ClaimView::RESOURCE, &key.namespace);
        for claim in claims_of(&pod.meta, &whole).filter(|claim| missing.contains(&claim.name())) {
            let created = unless_namespace_gone(api.create(&claim).await).inspect_err(|error| {
                complain(claim.name(), format!("create PVC {}: {error}", claim.name()));
            })?;
            created.map(|reply| pass.wrote(&self.claims, &reply)).transpose()?;
        }
        Ok(())
    }
}

fn claims_of<'a>(pod: &'a Meta, whole: &'a Value) -> impl Iterator<Item = Value> + Send + 'a {
    whole.items_at("spec.volumes").iter().filter_map(move |volume| {
        let template = volume.opt_at("ephemeral.volumeClaimTemplate")?;
        let metadata = json!({
            "name": format!("{}-{}", pod.name, volume.str_at("name")),
            "labels": template.at("metadata.labels"),
            "annotations": template.at("metadata.annotations"),
            "ownerReferences": [OwnerReference::controller(&Resource::PODS, pod)],
        });
        Some(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": template["spec"]}))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ready_pod;

    #[test]
    fn a_claim_is_named_after_its_pod_and_owned_by_it() {
        let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"storageClassName": "fast"}});
        let volumes =
            json!([{"name": "x", "emptyDir": {}}, {"name": "data", "ephemeral": {"volumeClaimTemplate": template}}]);
        let claims: Vec<_> = claims_of(&ready_pod("web").meta, &json!({"spec": {"volumes": volumes}})).collect();
        let [claim] = &claims[..] else { panic!("{claims:?}") };
        assert_eq!((claim.name(), claim.str_at("metadata.labels.a")), ("web-data", "b"));
        assert_eq!(
            (&claim["spec"], &claim["metadata"]["ownerReferences"][0]["uid"]),
            (&template["spec"], &json!("web"))
        );
    }
}
