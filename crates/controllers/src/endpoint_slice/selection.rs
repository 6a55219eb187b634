//! Which pods a Service selects, and which Services a pod's change concerns.

use std::sync::Arc;

use keelson_reconcile::views::{PodView, ServiceType, ServiceView};
use keelson_reconcile::{Cache, Caches, Index, Key, WorkQueue};

use super::endpoints::is_addressable;

/// The Services and pods of a cluster.
#[derive(Clone)]
pub struct Selection {
    pub services: Cache<ServiceView>,
    pub pods: Cache<PodView>,
    pods_by_label: Index<PodView>,
    services_by_selector: Index<ServiceView>,
}

impl Selection {
    /// Adds a Service to `queue` whenever it changes, or the endpoint of one of its pods does.
    pub fn start(caches: &Caches, queue: &WorkQueue<Key>) -> Self {
        let (services, pods) = (caches.get::<ServiceView>(), caches.get::<PodView>());
        // A pod that a Service selects has every one of its labels, so any one of them finds the Service.
        let services_by_selector = services.index("first label of the selector", |service, emit| {
            if let Some((label, value)) = service.spec.selector.as_ref().and_then(|selector| selector.iter().next()) {
                emit(&[&service.meta.namespace, label, value]);
            }
        });
        let selection = Self { pods_by_label: pods.by_label(), services_by_selector, services, pods };

        let on_service = queue.clone();
        selection.services.subscribe(move |_, new| new.iter().for_each(|service| on_service.add(service.meta.key())));
        let (selecting, on_pod) = (selection.clone(), queue.clone());
        selection.pods.subscribe(move |old, new| {
            if old.zip(new).is_none_or(|(old, new)| published_state(old) != published_state(new)) {
                old.into_iter().chain(new).for_each(|pod| selecting.wake_services_of(pod, &on_pod));
            }
        });
        selection
    }

    /// `None` if the Service's endpoints are someone else's to manage.
    pub fn pods_of(&self, service: &ServiceView) -> Option<Vec<Arc<PodView>>> {
        let selector = service.spec.selector.as_ref().filter(|_| service.spec.r#type != ServiceType::ExternalName)?;
        let keys = selector.iter().map(|(label, value)| [service.meta.namespace.as_str(), label, value]);
        let mut pods = self.pods_by_label.get(&keys.min_by_key(|key| self.pods_by_label.estimate(key))?);
        pods.retain(|pod| selector.is_subset_of(&pod.meta.labels));
        Some(pods)
    }

    /// Queues the Services of which a pod is an endpoint.
    pub fn wake_services_of(&self, pod: &PodView, queue: &WorkQueue<Key>) {
        for (label, value) in pod.meta.labels.iter().filter(|_| is_addressable(pod)) {
            for service in self.services_by_selector.get(&[&pod.meta.namespace, label, value]) {
                if service.spec.selector.as_ref().is_some_and(|selector| selector.is_subset_of(&pod.meta.labels)) {
                    queue.add(service.meta.key());
                }
            }
        }
    }
}

/// The parts of a pod that can change, and on which its endpoint depends.
fn published_state(pod: &PodView) -> impl PartialEq {
    (&pod.meta.labels, &pod.addresses, &pod.node_name, pod.is_ready(), pod.is_finished(), pod.meta.is_terminating())
}
