//! Follows the namespaces, Services and workloads whose labels and selectors bear on where pods go.

use std::sync::Arc;

use keelson_client::Resource;
use keelson_primitives::{Labels, Selector};
use keelson_reconcile::views::ServiceView;
use keelson_reconcile::{Caches, Meta, View};
use serde::Deserialize;

use crate::driver::Feed;
use crate::planner::Planner;
use crate::plugin::Plugin;

#[derive(Deserialize)]
struct Namespace {
    metadata: Meta,
}

#[derive(Deserialize)]
struct Workload<S> {
    metadata: Meta,
    spec: Spec<S>,
}

#[derive(Deserialize)]
struct Spec<S> {
    selector: Option<S>,
}

#[derive(Deserialize)]
struct ReplicaSet(Workload<Selector>);

#[derive(Deserialize)]
struct StatefulSet(Workload<Selector>);

#[derive(Deserialize)]
struct ReplicationController(Workload<Labels>);

impl View for Namespace {
    const RESOURCE: Resource = Resource::NAMESPACES;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl View for ReplicaSet {
    const RESOURCE: Resource = Resource::REPLICA_SETS;

    fn meta(&self) -> &Meta {
        &self.0.metadata
    }
}

impl View for StatefulSet {
    const RESOURCE: Resource = Resource::namespaced("apps/v1", "statefulsets", "StatefulSet");

    fn meta(&self) -> &Meta {
        &self.0.metadata
    }
}

impl View for ReplicationController {
    const RESOURCE: Resource = Resource::namespaced("v1", "replicationcontrollers", "ReplicationController");

    fn meta(&self) -> &Meta {
        &self.0.metadata
    }
}

pub fn plug_in(feed: &mut Feed, caches: &Caches) {
    feed.follow(caches.get::<Namespace>(), namespace_changed);
    feed.follow(caches.get::<ServiceView>(), service_changed);
    feed.follow(caches.get::<ReplicaSet>(), |planner, old, new| {
        owner_changed(planner, old, new, |owner| owner.0.spec.selector.clone());
    });
    feed.follow(caches.get::<StatefulSet>(), |planner, old, new| {
        owner_changed(planner, old, new, |owner| owner.0.spec.selector.clone());
    });
    feed.follow(caches.get::<ReplicationController>(), |planner, old, new| {
        owner_changed(planner, old, new, |owner| owner.0.spec.selector.as_ref().map(Selector::from_map));
    });
}

fn namespace_changed(planner: &mut Planner, old: Option<&Arc<Namespace>>, new: Option<&Arc<Namespace>>) {
    let (before, after) = (old.map(|it| &it.metadata.labels), new.map(|it| &it.metadata.labels));
    if let Some(namespace) = new.or(old).filter(|_| before != after) {
        planner.set_namespace(&namespace.metadata.name, after);
    }
}

fn service_changed(planner: &mut Planner, old: Option<&Arc<ServiceView>>, new: Option<&Arc<ServiceView>>) {
    let (before, after) = (old.and_then(|it| it.spec.selector.as_ref()), new.and_then(|it| it.spec.selector.as_ref()));
    if let Some(service) = new.or(old).filter(|_| before != after) {
        planner.set_service(&service.meta, after);
    }
}

fn owner_changed<T: View>(
    planner: &mut Planner,
    old: Option<&Arc<T>>,
    new: Option<&Arc<T>>,
    selector: fn(&T) -> Option<Selector>,
) {
    if let Some(old) = old.filter(|old| new.is_none_or(|new| new.meta().uid != old.meta().uid)) {
        planner.set_owner(old.meta(), None);
    }
    if let Some(new) = new {
        planner.set_owner(new.meta(), selector(new));
    }
}

impl Planner {
    pub fn set_namespace(&mut self, name: &str, labels: Option<&Labels>) {
        let namespaces = &mut self.cluster.edit_directory(|_| true).namespaces;
        match labels {
            Some(labels) => namespaces.insert(name.into(), labels.clone()),
            None => namespaces.remove(name),
        };
        self.wake(|_, rejected_by| rejected_by.contains(Plugin::InterPodAffinity));
    }

    pub fn set_service(&mut self, service: &Meta, selector: Option<&Labels>) {
        let directory = self.cluster.edit_directory(|shape| shape.namespace == service.namespace);
        directory.set_service(&service.namespace, &service.name, selector);
        self.wake_default_spreads(&service.namespace);
    }

    pub fn set_owner(&mut self, owner: &Meta, selector: Option<Selector>) {
        if self.cluster.directory().owners.get(&owner.uid) == selector.as_ref() {
            return;
        }
        let owners = &mut self.cluster.edit_directory(|shape| shape.owner.as_ref() == Some(&owner.uid)).owners;
        match selector {
            Some(selector) => owners.insert(owner.uid.clone(), selector),
            None => owners.remove(&owner.uid),
        };
        self.wake_default_spreads(&owner.namespace);
    }

    fn wake_default_spreads(&mut self, namespace: &str) {
        self.wake(|pod, rejected_by| {
            rejected_by.contains(Plugin::PodTopologySpread)
                && pod.needs.spread.is_empty()
                && pod.meta.namespace == namespace
        });
    }
}
