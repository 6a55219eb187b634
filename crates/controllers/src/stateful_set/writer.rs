//! Sends a StatefulSet's writes to its pods and claims, and records their events.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use keelson_client::{Api, DeleteOptions, Patch, Reply, Resource, Result};
use keelson_primitives::{JsonExt, Labels};
use keelson_reconcile::views::{ClaimView, PodPhase, PodView};
use keelson_reconcile::{ObjectRef, Pass, View};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Set, StatefulSets, identity, retention};
use crate::history::Revision;
use crate::writes::{send_all, slow_start, unless_gone, unless_namespace_gone};

/// The writes of one pass over one set.
pub struct Writer<'a> {
    controller: &'a StatefulSets,
    set: &'a Set,
    pass: Mutex<&'a mut Pass>,
}

impl<'a> Writer<'a> {
    pub fn new(controller: &'a StatefulSets, set: &'a Set, pass: &'a mut Pass) -> Self {
        Self { controller, set, pass: Mutex::new(pass) }
    }

    /// Mends the set's `pods`, creates the `missing` and deletes the `unwanted`.
    pub async fn carry_out(
        &self,
        pods: &BTreeMap<i64, Arc<PodView>>,
        missing: &[(i64, &Revision)],
        unwanted: &[Arc<PodView>],
    ) -> Result<()> {
        let mut mended = Ok(());
        for (ordinal, pod) in pods {
            mended = mended.and(self.mend(*ordinal, pod).await);
        }
        let created = slow_start(missing.len(), |at| self.create(missing[at].0, missing[at].1)).await;
        // A pod must own its claims before it goes, or a scale-down would leave them behind.
        mended?;
        let deleted = self.delete(unwanted).await;
        created.into_iter().fold(deleted, Result::and)
    }

    fn api(&self, resource: &Resource) -> Api {
        self.controller.client.api(resource, &self.set.meta().namespace)
    }

    fn claim(&self, name: &str) -> Option<Arc<ClaimView>> {
        self.controller.claims.get(&self.set.meta().namespace, name)
    }

    async fn create(&self, ordinal: i64, revision: &Revision) -> Result<()> {
        let (name, pods) = (self.set.pod_name(ordinal), &self.controller.pods.cache);
        let mut claims = self.set.claim_names(ordinal).filter_map(|claim| self.claim(&claim));
        let leaving = claims.find(|it| it.meta.is_terminating() || retention::is_doomed(self.set, &it.meta, &name));
        // Either deletion wakes the set.
        if let Some(claim) = leaving {
            if claim.meta.is_terminating() {
                self.record("Create", &name, Some(format!("pvc {} is being deleted", claim.meta.name)));
            }
            return Ok(());
        }
        if pods.get(&self.set.meta().namespace, &name).is_some() {
            return Ok(());
        }
        self.create_claims(ordinal).await?;
        let outcome = unless_namespace_gone(self.api(&Resource::PODS).create(&self.set.pod(ordinal, revision)?).await);
        self.note("Create", &name, outcome)?.map_or(Ok(()), |reply| self.pass.lock().wrote(pods, &reply).map(drop))
    }

    async fn create_claims(&self, ordinal: i64) -> Result<()> {
        let missing: Vec<_> =
            self.set.claim_names(ordinal).enumerate().filter(|it| self.claim(&it.1).is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let (source, api) = (self.set.for_update()?, self.api(&ClaimView::RESOURCE));
        let requests = missing.iter().map(|(position, name)| {
            api.create(&identity::claim(&source, *position, name, retention::lasting_owner(self.set)))
        });
        let outcomes = join_all(requests.collect::<Vec<_>>()).await;
        let place = format!("Pod {} in StatefulSet {}", self.set.pod_name(ordinal), self.set.meta().name);
        let (recorder, mut result) = (&self.controller.recorder, Ok(()));
        for ((_, name), outcome) in missing.iter().zip(outcomes) {
            match unless_namespace_gone(outcome) {
                Ok(None) => {}
                Ok(Some(reply)) => {
                    self.pass.lock().wrote(&self.controller.claims, &reply)?;
                    let message = format!("create Claim {name} {place} success");
                    recorder.normal(ObjectRef::of(self.set), "SuccessfulCreate", message);
                }
                // The cache is behind, and that claim may be one that is leaving.
                Err(error) if error.is_already_exists() => result = result.and(Err(error)),
                Err(error) => {
                    let message = format!("create Claim {name} for {place} failed error: {error}");
                    recorder.warning(ObjectRef::of(self.set), "FailedCreate", message);
                    result = result.and(Err(error));
                }
            }
        }
        result
    }

    /// Restores a pod's identity labels, the claims that it waits for, and the owners of its claims.
    async fn mend(&self, ordinal: i64, pod: &PodView) -> Result<()> {
        let surplus = !self.set.ordinals().contains(&ordinal);
        for claim in self.set.claim_names(ordinal).filter_map(|name| self.claim(&name)) {
            self.apply_retention(pod, surplus, &claim).await?;
        }
        if surplus || !pod.is_active() {
            return Ok(());
        }
        let labels: Labels = self.set.identity_labels(ordinal).into_iter().collect();
        if !labels.is_subset_of(&pod.meta.labels) {
            let patch = json!({"metadata": {"uid": pod.meta.uid, "labels": labels}});
            let outcome = unless_gone(self.api(&Resource::PODS).patch(&pod.meta.name, Patch::Merge, &patch).await);
            if let Some(reply) = self.note("Update", &pod.meta.name, outcome)? {
                self.pass.lock().wrote(&self.controller.pods.cache, &reply)?;
            }
        }
        if pod.phase == PodPhase::Pending { self.create_claims(ordinal).await } else { Ok(()) }
    }

    async fn apply_retention(&self, pod: &PodView, surplus: bool, claim: &ClaimView) -> Result<()> {
        let (name, ruling) = (&claim.meta.name, retention::rule(self.set, &pod.meta, surplus, &claim.meta));
        if ruling.conflict {
            let message =
                format!("PersistentVolumeClaim {name} has another controller, so the retention policy is ignored");
            self.controller.recorder.warning(ObjectRef::of(self.set), "ConflictingController", message);
        }
        let Some(owners) = ruling.owners else { return Ok(()) };
        // This controller's role may replace claims, but not patch them.
        let api = self.api(&ClaimView::RESOURCE);
        let Some(live) = unless_gone(api.get(name).await)? else { return Ok(()) };
        let mut object: Value = live.json()?;
        object.set_at("metadata.resourceVersion", claim.meta.resource_version.to_string());
        object.set_at("metadata.ownerReferences", json!(owners));
        let reply = api.replace(name, &object).await?;
        self.pass.lock().wrote(&self.controller.claims, &reply).map(drop)
    }

    async fn delete(&self, pods: &[Arc<PodView>]) -> Result<()> {
        let api = self.api(&Resource::PODS);
        let requests = pods.iter().map(|pod| api.delete(&pod.meta.name, &DeleteOptions::with_uid(&pod.meta.uid)));
        let mut result = Ok(());
        for (pod, outcome) in pods.iter().zip(send_all(requests.collect()).await) {
            let outcome = self.note("Delete", &pod.meta.name, unless_gone(outcome));
            result = result.and(outcome.map(|_| self.pass.lock().deleted(&self.controller.pods.cache, &pod.meta)));
        }
        result
    }

    /// Records the outcome of a write to a pod, unless it only lost a race.
    fn note(&self, verb: &str, pod: &str, outcome: Result<Option<Reply>>) -> Result<Option<Reply>> {
        match &outcome {
            Ok(None) => {}
            Ok(Some(_)) => self.record(verb, pod, None),
            Err(error) if error.is_already_exists() || error.is_conflict() => {}
            Err(error) => self.record(verb, pod, Some(error.to_string())),
        }
        outcome
    }

    fn record(&self, verb: &str, pod: &str, failure: Option<String>) {
        let (recorder, set) = (&self.controller.recorder, ObjectRef::of(self.set));
        let deed = format!("{} Pod {pod} in StatefulSet {}", verb.to_lowercase(), self.set.meta().name);
        match failure {
            None => recorder.normal(set, &format!("Successful{verb}"), format!("{deed} successful")),
            Some(error) => recorder.warning(set, &format!("Failed{verb}"), format!("{deed} failed error: {error}")),
        }
    }
}
