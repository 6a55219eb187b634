//! Keeps claims, volumes, their attributes classes and pod groups from being deleted while in use, by a finalizer.

mod guards;
mod pod_group;
mod view;

use futures_util::future::BoxFuture;
use keelson_client::{Client, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Cache, Controller, Key, Meta, MetaCache, Pass, View, WorkQueue, drive};
use serde_json::Value;

use crate::Context;
use crate::writes::unless_gone;
pub use guards::{AttributesClassGuard, ClaimGuard, VolumeGuard};
pub use pod_group::start_for_pod_groups;

/// Knows what uses the objects of one resource.
pub trait Guard: Send + Sync + 'static {
    type View: View;
    const FINALIZER: &'static str;
    /// The controller's ServiceAccount, and its name in logs.
    const ACCOUNT: &'static str;

    /// Arranges for an object to be queued when one of its users lets go.
    fn new(context: &Context, queue: &WorkQueue<Key>) -> Self;

    /// The caches that `is_used` reads.
    fn caches(&self) -> Vec<&MetaCache> {
        Vec::new()
    }

    fn is_used(&self, object: &Self::View, client: &Client) -> impl Future<Output = Result<bool>> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    /// For an object that is older than the admission plugin, or whose finalizer someone removed.
    Protect,
    ReleaseIfUnused,
}

fn plan(object: &Meta, finalizer: &str) -> Option<Step> {
    match (object.is_terminating(), object.has_finalizer(finalizer)) {
        (false, false) => Some(Step::Protect),
        (true, true) => Some(Step::ReleaseIfUnused),
        _ => None,
    }
}

struct Protector<G: Guard> {
    guard: G,
    client: Client,
    objects: Cache<G::View>,
}

pub fn start<G: Guard>(context: &Context) -> BoxFuture<'static, ()> {
    let (objects, queue) = (context.caches.get::<G::View>(), WorkQueue::default());
    let changed = queue.clone();
    objects.subscribe(move |_, new| {
        new.iter().filter(|new| plan(new.meta(), G::FINALIZER).is_some()).for_each(|new| changed.add(new.meta().key()));
    });
    let controller = Protector { guard: G::new(context, &queue), client: context.client(G::ACCOUNT), objects };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

impl<G: Guard> Controller for Protector<G> {
    type Key = Key;
    const NAME: &'static str = G::ACCOUNT;

    fn caches(&self) -> Vec<&MetaCache> {
        let mut caches = self.guard.caches();
        caches.push(&self.objects);
        caches
    }

    async fn reconcile(&self, key: &Key, _: &mut Pass) -> Result<()> {
        let Some(object) = self.objects.get(&key.namespace, &key.name) else { return Ok(()) };
        let Some(step) = plan(object.meta(), G::FINALIZER) else { return Ok(()) };
        if step == Step::ReleaseIfUnused && self.guard.is_used(&object, &self.client).await? {
            return Ok(());
        }
        // Upstream's roles allow no patch. The cached version makes the update fail if the plan is stale.
        let resource = G::View::RESOURCE;
        let api = self.client.api(&resource, &key.namespace);
        let Some(reply) = unless_gone(api.get(&key.name).await)? else { return Ok(()) };
        let mut whole: Value = reply.json()?;
        whole.set_at("metadata.resourceVersion", object.meta().resource_version.to_string());
        let finalizers = whole.ensure_array("metadata.finalizers");
        match step {
            Step::Protect => finalizers.push(G::FINALIZER.into()),
            Step::ReleaseIfUnused => finalizers.retain(|finalizer| finalizer != G::FINALIZER),
        }
        unless_gone(api.replace(&key.name, &whole).await).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn living_objects_are_protected_and_dying_ones_released() {
        #[rustfmt::skip]
        let cases = [
            (None,        "other", Some(Step::Protect)),
            (None,        "ours",  None),
            (Some(at(1)), "ours",  Some(Step::ReleaseIfUnused)),
            (Some(at(1)), "other", None),
        ];
        for (deletion, finalizer, expected) in cases {
            let object = Meta { deletion, finalizers: [finalizer.into()].into(), ..Meta::default() };
            assert_eq!(plan(&object, "ours"), expected, "{deletion:?} {finalizer}");
        }
    }
}
