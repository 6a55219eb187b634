//! The EndpointSlice mirroring controller: gives the hand-written Endpoints of a Service without a selector their slices.

use futures_util::future::BoxFuture;
use keelson_client::{Api, Client, DeleteOptions, ListOptions, Reply, Result};
use keelson_reconcile::views::{EndpointSliceView, ServiceView};
use keelson_reconcile::{Cache, Controller, Index, Key, MetaCache, ObjectRef, Pass, Recorder, View, WorkQueue, drive};
use serde_json::json;

use super::reflection::{self, CAPACITY, MANAGER, Mirror};
use super::view::EndpointsView;
use crate::Context;
use crate::endpoint_slice::MANAGED_BY_LABEL;
use crate::writes::{unless_gone, unless_namespace_gone};

struct Mirroring {
    client: Client,
    recorder: Recorder,
    services: Cache<ServiceView>,
    endpoints: Cache<EndpointsView>,
    mirrors: Cache<Mirror>,
    mirrors_by_source: Index<Mirror>,
}

fn source_name(mirror: &Mirror) -> Option<&str> {
    mirror.meta().labels.get(EndpointSliceView::SERVICE_NAME_LABEL)
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) =
        context.identity("endpointslicemirroring-controller", "endpoint-slice-mirroring-controller");
    let own = ListOptions { label_selector: format!("{MANAGED_BY_LABEL}={MANAGER}"), ..ListOptions::default() };
    let mirrors = Cache::<Mirror>::start(&client, "", own, context.stop.clone());
    let mirrors_by_source = mirrors.index("source", |mirror, emit| {
        source_name(mirror).into_iter().for_each(|name| emit(&[&mirror.meta().namespace, name]));
    });
    let (services, endpoints) = (context.caches.get::<ServiceView>(), context.caches.get::<EndpointsView>());

    let queue = WorkQueue::default();
    for cache in [&*services, &*endpoints] {
        let queue = queue.clone();
        cache.subscribe_objects(move |old, new| old.or(new).iter().for_each(|it| queue.add(it.metadata().key())));
    }
    let on_mirror = queue.clone();
    mirrors.subscribe(move |old, new| {
        for mirror in old.into_iter().chain(new) {
            source_name(mirror).into_iter().for_each(|name| on_mirror.add(Key::new(&mirror.meta().namespace, name)));
        }
    });
    let controller = Mirroring { client, recorder, services, endpoints, mirrors, mirrors_by_source };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

impl Controller for Mirroring {
    type Key = Key;
    const NAME: &'static str = "the EndpointSlice mirroring controller";
    const QUEUE: &'static str = "endpoint_slice_mirroring";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.services, &self.endpoints, &self.mirrors]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let service = self.services.get(&key.namespace, &key.name);
        let source = self.endpoints.get(&key.namespace, &key.name);
        let source = source.filter(|source| service.is_some_and(|service| reflection::is_mirrored(source, &service)));
        let wanted = source.as_deref().map(reflection::reflect).unwrap_or_default();
        let existing = self.mirrors_by_source.get(&[&key.namespace, &key.name]);
        let plan = reflection::plan(wanted.slices, existing.iter().map(|slice| &**slice).collect());

        let warn = |reason: &str, message: String| {
            source.iter().for_each(|source| self.recorder.warning(ObjectRef::of(&**source), reason, &message));
        };
        for ip in &wanted.invalid {
            warn("InvalidIPAddress", format!("Skipped the invalid IP address {ip} when mirroring to EndpointSlices"));
        }
        if wanted.excess > 0 && !plan.write.is_empty() {
            let message =
                format!("Skipped {} addresses, as at most {CAPACITY} of a subset are mirrored", wanted.excess);
            warn("TooManyAddressesToMirror", message);
        }
        let api = self.client.api(&Mirror::RESOURCE, &key.namespace);
        for (slice, replaced) in &plan.write {
            let reply = unless_namespace_gone(write(&api, &key.name, slice, *replaced).await).inspect_err(|error| {
                warn("FailedToUpdateEndpointSlices", format!("Error updating EndpointSlices for {key}: {error}"));
            })?;
            reply.map(|reply| pass.wrote(&self.mirrors, &reply)).transpose()?;
        }
        for slice in plan.delete.into_iter().map(View::meta) {
            unless_gone(api.delete(&slice.name, &DeleteOptions::with_uid(&slice.uid)).await)?;
            pass.deleted(&self.mirrors, slice);
        }
        Ok(())
    }
}

async fn write(api: &Api, source: &str, slice: &Mirror, replaced: Option<&Mirror>) -> Result<Reply> {
    let mut object = json!({
        "apiVersion": Mirror::RESOURCE.api_version,
        "kind": Mirror::RESOURCE.kind,
        "metadata": {
            "generateName": format!("{source}-"),
            "labels": slice.meta().labels,
            "annotations": slice.metadata.annotations,
            "ownerReferences": *slice.meta().owners,
        },
        "addressType": slice.address_type,
        "ports": slice.ports,
        "endpoints": slice.endpoints,
    });
    let Some(old) = replaced.map(View::meta) else { return api.create(&object).await };
    object["metadata"]["name"] = json!(old.name);
    object["metadata"]["resourceVersion"] = old.resource_version.to_string().into();
    object["metadata"]["finalizers"] = json!(old.finalizers);
    api.replace(&old.name, &object).await
}
