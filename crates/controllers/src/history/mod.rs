//! The history of a StatefulSet's or DaemonSet's pod template, kept as ControllerRevisions.

mod plan;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use keelson_client::{Client, DeleteOptions, Patch, Result};
use keelson_reconcile::{Cache, Key, Pass, View, WorkQueue};
use serde_json::json;

pub use self::plan::History;
use self::plan::Write;
pub use self::view::Revision;
use crate::Context;
use crate::ownership::{Dependents, Owner};
use crate::template::Template;
use crate::writes::{unless_gone, unless_namespace_gone};

/// The label that tells which revision a pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";

/// A workload that keeps a history.
pub trait Versioned: Owner {
    /// The label under which its revisions carry their hash.
    const HASH_LABEL: &'static str;

    /// `spec.template`.
    fn template(&self) -> &Template;
    /// What a new revision copies, for `kubectl rollout history` to show the cause of the change.
    fn annotations(&self) -> &BTreeMap<String, String>;
    /// `status.collisionCount`.
    fn collisions(&self) -> i32;
}

/// Reads and writes the histories of one kind of workload.
pub struct Histories {
    client: Client,
    pub revisions: Dependents<Revision>,
}

impl Histories {
    /// Also queues a set when it or its history changes.
    pub fn new<S: Versioned>(context: &Context, client: Client, sets: &Cache<S>, queue: &WorkQueue<Key>) -> Self {
        let revisions = Dependents::new(context.caches.get::<Revision>());
        revisions.wake(sets, queue, |old, new| old.number != new.number);
        Self { client, revisions }
    }

    /// Makes the set's template its latest revision. `None` means that the pass should end here.
    pub async fn record<S: Versioned>(&self, set: &S, pass: &mut Pass) -> Result<Option<History>> {
        let Some(owned) = self.revisions.claim(&self.client, set, |_| true, pass).await? else { return Ok(None) };
        let (cache, namespace) = (&self.revisions.cache, &set.meta().namespace);
        let (history, write) = plan::plan(set, owned, &|name| cache.get(namespace, name));
        let (api, latest) = (self.client.api(&Revision::RESOURCE, namespace), &history.latest);
        let reply = match write {
            None => return Ok(Some(history)),
            Some(Write::Create) => unless_namespace_gone(api.create(&latest.to_json(set.annotations())?).await)?,
            // A replacement would have to repeat the data byte for byte.
            Some(Write::Renumber) => {
                let patch = json!({"metadata": {"uid": latest.meta.uid}, "revision": latest.number});
                Some(api.patch(&latest.meta.name, Patch::Merge, &patch).await?)
            }
        };
        reply.map(|reply| pass.wrote(cache, &reply).map(|_| history)).transpose()
    }

    /// Deletes revisions.
    pub async fn delete(&self, revisions: Vec<Arc<Revision>>, pass: &mut Pass) -> Result<()> {
        for revision in revisions {
            let meta = &revision.meta;
            let api = self.client.api(&Revision::RESOURCE, &meta.namespace);
            unless_gone(api.delete(&meta.name, &DeleteOptions::with_uid(&meta.uid)).await)?;
            pass.deleted(&self.revisions.cache, meta);
        }
        Ok(())
    }
}
