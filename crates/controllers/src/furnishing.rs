//! The objects that every namespace has: the default ServiceAccount, and the ConfigMap with the cluster's CA.

use std::collections::BTreeMap;

use futures_util::future::BoxFuture;
use keelson_client::{Client, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Annotated, Cache, Controller, Key, Meta, MetaCache, Pass, View, WorkQueue, drive};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Context;
use crate::namespace::view::Namespace;
use crate::source::Sourced;
use crate::writes::unless_namespace_gone;

const DESCRIPTION: &str = "kubernetes.io/description";
const CA_DESCRIPTION: &str = "The certificates with which pods verify the API server at its address inside the \
    cluster. They are not promised to verify anything else.";

pub fn start_service_accounts(context: &Context) -> BoxFuture<'static, ()> {
    start(context, "service-account-controller", DefaultAccount)
}

pub fn start_root_ca(context: &Context) -> BoxFuture<'static, ()> {
    start(
        context,
        "root-ca-cert-publisher",
        RootCa(BTreeMap::from([("ca.crt".to_owned(), context.config.root_ca.clone())])),
    )
}

/// An object that each namespace must have.
trait Furniture: Send + Sync + 'static {
    type View: View;
    const NAME: &'static str;
    const CONTROLLER: &'static str;

    /// The object to write, given the one that is there; `None` if that will do.
    fn plan(&self, existing: Option<&Self::View>) -> Result<Option<Value>>;
}

struct DefaultAccount;

#[derive(Deserialize)]
struct ServiceAccount {
    metadata: Meta,
}

impl View for ServiceAccount {
    const RESOURCE: Resource = Resource::SERVICE_ACCOUNTS;
    const METADATA_ONLY: bool = true;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl Furniture for DefaultAccount {
    type View = ServiceAccount;
    const NAME: &'static str = "default";
    const CONTROLLER: &'static str = "the ServiceAccount controller";

    fn plan(&self, existing: Option<&ServiceAccount>) -> Result<Option<Value>> {
        Ok(existing.is_none().then(blank::<Self>))
    }
}

/// The ConfigMap's data.
struct RootCa(BTreeMap<String, String>);

#[derive(Deserialize)]
struct ConfigMap {
    metadata: Annotated<BTreeMap<String, String>>,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl View for ConfigMap {
    const RESOURCE: Resource = Resource::CONFIG_MAPS;

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

impl Furniture for RootCa {
    type View = Sourced<ConfigMap>;
    const NAME: &'static str = "kube-root-ca.crt";
    const CONTROLLER: &'static str = "the root CA publisher";

    fn plan(&self, existing: Option<&Self::View>) -> Result<Option<Value>> {
        let described =
            |map: &ConfigMap| map.metadata.annotations.get(DESCRIPTION).is_some_and(|text| !text.is_empty());
        let mut object = match existing {
            Some(map) if map.data == self.0 && described(map) => return Ok(None),
            Some(map) => map.for_update()?,
            None => blank::<Self>(),
        };
        object.set_at("data", json!(self.0));
        object.ensure_object("metadata.annotations").insert(DESCRIPTION.to_owned(), CA_DESCRIPTION.into());
        Ok(Some(object))
    }
}

fn blank<F: Furniture>() -> Value {
    json!({"apiVersion": F::View::RESOURCE.api_version, "kind": F::View::RESOURCE.kind, "metadata": {"name": F::NAME}})
}

struct Furnisher<F: Furniture> {
    furniture: F,
    client: Client,
    namespaces: Cache<Sourced<Namespace>>,
    objects: Cache<F::View>,
}

fn start<F: Furniture>(context: &Context, identity: &str, furniture: F) -> BoxFuture<'static, ()> {
    let (namespaces, objects) = (context.caches.get::<Sourced<Namespace>>(), context.caches.named::<F::View>(F::NAME));
    let queue = WorkQueue::default();
    let (created, changed) = (queue.clone(), queue.clone());
    namespaces.subscribe(move |_, new| new.iter().for_each(|new| created.add(Key::new(&new.meta().name, F::NAME))));
    objects.subscribe(move |old, _| old.iter().for_each(|old| changed.add(old.meta().key())));
    let controller = Furnisher { furniture, client: context.client(identity), namespaces, objects };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

impl<F: Furniture> Controller for Furnisher<F> {
    type Key = Key;
    const NAME: &'static str = F::CONTROLLER;

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.namespaces, &self.objects]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        if self.namespaces.get("", &key.namespace).is_none_or(|namespace| namespace.meta().is_terminating()) {
            return Ok(());
        }
        let existing = self.objects.get(&key.namespace, &key.name);
        let Some(object) = self.furniture.plan(existing.as_deref())? else { return Ok(()) };
        let api = self.client.api(&F::View::RESOURCE, &key.namespace);
        let request = if existing.is_some() { api.replace(&key.name, &object) } else { api.create(&object) };
        let Some(reply) = unless_namespace_gone(request.await)? else { return Ok(()) };
        pass.wrote(&self.objects, &reply).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ca_is_published_and_restored_without_losing_other_metadata() {
        let publisher = RootCa(BTreeMap::from([("ca.crt".to_owned(), "PEM".to_owned())]));
        let plan = |object: &Value| publisher.plan(Some(&serde_json::from_str(&object.to_string()).unwrap())).unwrap();
        let mut published = publisher.plan(None).unwrap().unwrap();
        published.set_at("metadata.labels.team", "a");
        assert_eq!(plan(&published), None);

        let edits =
            [("data", json!({"ca.crt": "forged"})), ("data.extra", json!("x")), ("metadata.annotations", json!({}))];
        for (path, value) in edits {
            let mut edited = published.clone();
            edited.set_at(path, value);
            assert_eq!(plan(&edited).as_ref(), Some(&published), "{path}");
        }
    }
}
