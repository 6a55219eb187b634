//! The Deployment controller: moves pods from old ReplicaSets to the one with the current template.

mod annotations;
mod plan;
mod progress;
mod sets;
#[cfg(test)]
mod tests;
mod view;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Api, Client, DeleteOptions, Patch, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::views::PodView;
use keelson_reconcile::{
    Cache, Controller, Key, MetaCache, ObjectRef, OwnerReference, Pass, Recorder, View, WorkQueue, drive,
};
use serde_json::{Value, json};

use self::annotations::REVISION;
use self::plan::{Change, Facts, Plan};
use self::view::{Deployment, Status};
use crate::Context;
use crate::ownership::Dependents;
use crate::replica_set::view::ReplicaSet;
use crate::source::Sourced;
use crate::template::HASH_LABEL;
use crate::writes::{unless_gone, unless_namespace_gone};

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("deployment-controller", "deployment-controller");
    let controller = Deployments {
        client,
        recorder,
        deployments: context.caches.get(),
        sets: Dependents::new(context.caches.get()),
        pods: Dependents::new(context.caches.get()),
        counts_terminating: context.config.feature_gates.enabled("DeploymentReplicaSetTerminatingReplicas"),
    };
    let queue = WorkQueue::default();
    controller.sets.wake(&controller.deployments, &queue, |_, _| true);
    controller.wake_when_pods_end(queue.clone());
    Box::pin(drive(controller, queue, context.stop.clone()))
}

struct Deployments {
    client: Client,
    recorder: Recorder,
    deployments: Cache<Sourced<Deployment>>,
    sets: Dependents<Sourced<ReplicaSet>>,
    pods: Dependents<PodView>,
    counts_terminating: bool,
}

impl Controller for Deployments {
    type Key = Key;
    const NAME: &'static str = "the Deployment controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.deployments, &self.sets.cache, &self.pods.cache]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(deployment) = self.deployments.get(&key.namespace, &key.name) else { return Ok(()) };
        let Some(sets) = self.sets.claim(&self.client, &*deployment, |_| true, pass).await? else { return Ok(()) };
        let sets: Vec<&ReplicaSet> = sets.iter().map(|set| &***set).collect();
        let mut plan = self.plan(&deployment, &sets);
        plan.again_after.into_iter().for_each(|delay| pass.again_after(delay));
        plan.status.terminating_replicas.take_if(|_| !self.counts_terminating);

        let api = self.client.api(&Resource::REPLICA_SETS, &key.namespace);
        if let Some((change, hash)) = &plan.create {
            self.create(&api, &deployment, change, hash, pass).await?;
        }
        for change in &plan.update {
            let patch = json!({
                "metadata": {"uid": change.meta.uid, "annotations": change.annotate},
                "spec": {"replicas": change.replicas, "minReadySeconds": change.min_ready_seconds},
            });
            pass.wrote(&self.sets.cache, &api.patch(&change.meta.name, Patch::Merge, &patch).await?)?;
            self.record_scaling(&deployment, change);
        }
        for set in &plan.delete {
            unless_gone(api.delete(&set.name, &DeleteOptions::with_uid(&set.uid)).await)?;
            pass.deleted(&self.sets.cache, set);
        }
        self.write_status(&deployment, &plan.status, plan.revision, pass).await
    }
}

impl Deployments {
    fn plan(&self, deployment: &Deployment, sets: &[&ReplicaSet]) -> Plan {
        let namespace = &deployment.meta().namespace;
        let is_taken = |name: &str| self.sets.cache.object(namespace, name).is_some();
        let has_pods = |set: &ReplicaSet| self.pods.of(namespace, &set.meta().uid).iter().any(|pod| !pod.is_finished());
        plan::plan(deployment, &Facts { sets, is_taken: &is_taken, has_pods: &has_pods, now: Timestamp::now() })
    }

    /// Recreate waits for the old pods to end, which their ReplicaSet's status need not show.
    fn wake_when_pods_end(&self, queue: WorkQueue<Key>) {
        let (deployments, sets) = (self.deployments.clone(), self.sets.cache.clone());
        let recreating_owner = move |pod: &PodView| {
            let set = sets.get(&pod.meta.namespace, &pod.meta.controller()?.name)?;
            let deployment = deployments.get(&pod.meta.namespace, &set.meta().controller()?.name)?;
            deployment.spec.recreates().then(|| deployment.meta().key())
        };
        self.pods.cache.subscribe(move |old, new| {
            let ended = old.filter(|old| new.is_none_or(|new| new.is_finished() || new.meta.owners != old.meta.owners));
            ended.and_then(|pod| recreating_owner(pod)).into_iter().for_each(|key| queue.add(key));
        });
    }

    async fn create(
        &self,
        api: &Api,
        deployment: &Sourced<Deployment>,
        change: &Change,
        hash: &str,
        pass: &mut Pass,
    ) -> Result<()> {
        match unless_namespace_gone(api.create(&new_set(deployment, change, hash)?).await) {
            Ok(None) => Ok(()),
            Ok(Some(reply)) => {
                self.record_scaling(deployment, change);
                pass.wrote(&self.sets.cache, &reply).map(drop)
            }
            // The retry finds that set in the cache, and either uses it or counts a collision.
            Err(error) if error.is_already_exists() => Err(error),
            Err(error) => {
                let message = format!("Failed to create new replica set {:?}: {error}", change.meta.name);
                self.recorder.warning(ObjectRef::of(deployment), progress::CREATE_ERROR, &message);
                let status = plan::not_created(deployment, message, Timestamp::now());
                self.write_status(deployment, &status, None, pass).await.and(Err(error))
            }
        }
    }

    fn record_scaling(&self, deployment: &Deployment, change: &Change) {
        let Change { meta, replicas_before, replicas, .. } = change;
        if replicas != replicas_before {
            let direction = if replicas > replicas_before { "up" } else { "down" };
            let message = format!("Scaled {direction} replica set {} from {replicas_before} to {replicas}", meta.name);
            self.recorder.normal(ObjectRef::of(deployment), "ScalingReplicaSet", message);
        }
    }

    async fn write_status(
        &self,
        deployment: &Sourced<Deployment>,
        status: &Status,
        revision: Option<i64>,
        pass: &mut Pass,
    ) -> Result<()> {
        let recorded = annotations::number(&deployment.metadata.annotations, REVISION);
        let revision = revision.filter(|revision| Some(*revision) != recorded);
        if *status == deployment.status && revision.is_none() {
            return Ok(());
        }
        let mut object = deployment.for_update()?;
        object.set_at("status", json!(status));
        // Through the status subresource, an annotation does not raise the generation.
        if let Some(revision) = revision {
            object.ensure_object("metadata.annotations").insert(REVISION.to_owned(), revision.to_string().into());
        }
        let meta = deployment.meta();
        let api = self.client.api(&Resource::DEPLOYMENTS, &meta.namespace).subresource("status");
        pass.wrote(&self.deployments, &api.replace(&meta.name, &object).await?).map(drop)
    }
}

fn new_set(deployment: &Sourced<Deployment>, change: &Change, hash: &str) -> Result<Value> {
    let mut spec = deployment.for_update()?["spec"].take();
    for labels in ["selector.matchLabels", "template.metadata.labels"] {
        spec.ensure_object(labels).insert(HASH_LABEL.to_owned(), hash.into());
    }
    Ok(json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": {
            "name": change.meta.name,
            "labels": spec.at("template.metadata.labels"),
            "annotations": change.annotate,
            "ownerReferences": [OwnerReference::controller(&Resource::DEPLOYMENTS, deployment.meta())],
        },
        "spec": {
            "replicas": change.replicas,
            "minReadySeconds": change.min_ready_seconds,
            "selector": spec["selector"],
            "template": spec["template"],
        },
    }))
}
