//! Marks ServiceCIDRs ready, and keeps a deleted one until no Service's address depends on it.

mod plan;

use std::net::IpAddr;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Client, Patch, Resource, Result};
use keelson_reconcile::{Cache, Controller, Key, Meta, MetaCache, Pass, View, WorkQueue, drive};
use serde::Deserialize;
use serde_json::json;

use crate::Context;
use crate::writes::unless_gone;
use plan::{FINALIZER, ServiceCidr, Step, plan};

#[derive(Deserialize)]
struct Address {
    metadata: Meta,
}

impl View for Address {
    const RESOURCE: Resource = Resource::cluster("networking.k8s.io/v1", "ipaddresses", "IPAddress");
    const METADATA_ONLY: bool = true;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl Address {
    /// The address, if it was allocated to a Service.
    fn of_service(&self) -> Option<IpAddr> {
        let manager = self.metadata.labels.get("ipaddress.kubernetes.io/managed-by");
        self.metadata.name.parse().ok().filter(|_| manager == Some("ipallocator.k8s.io"))
    }
}

struct ServiceCidrs {
    client: Client,
    ranges: Cache<ServiceCidr>,
    addresses: Cache<Address>,
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (ranges, addresses) = (context.caches.get::<ServiceCidr>(), context.caches.get::<Address>());
    let queue = WorkQueue::default();
    // Any address or range that comes or goes may decide whether a deleted range is still needed.
    let queue_terminating = {
        let (ranges, queue) = (ranges.clone(), queue.clone());
        move || {
            let terminating = ranges.all().into_iter().filter(|range| range.meta().is_terminating());
            terminating.for_each(|range| queue.add(range.meta().key()));
        }
    };
    let (changed, on_address) = (queue.clone(), queue_terminating.clone());
    addresses.subscribe(move |_, _| on_address());
    ranges.subscribe(move |_, new| {
        new.iter().for_each(|new| changed.add(new.meta().key()));
        queue_terminating();
    });
    let controller = ServiceCidrs { client: context.client(ServiceCidrs::NAME), ranges, addresses };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

impl Controller for ServiceCidrs {
    type Key = Key;
    const NAME: &'static str = "service-cidrs-controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.ranges, &self.addresses]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(range) = self.ranges.get("", &key.name) else { return Ok(()) };
        let allocated = || self.addresses.all().iter().filter_map(|address| address.of_service()).collect();
        let step = plan(&range, self.ranges.all().iter().map(|other| &**other), allocated, Timestamp::now());
        let api = self.client.api(&ServiceCidr::RESOURCE, "");
        let (api, mut patch) = match step {
            None => return Ok(()),
            Some(Step::Wait(delay)) => {
                pass.again_after(delay);
                return Ok(());
            }
            Some(Step::Protect) => (api, json!({"metadata": {"finalizers": [FINALIZER]}})),
            Some(Step::Release) => (api, json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}})),
            Some(Step::Report(ready)) => (api.subresource("status"), json!({"status": {"conditions": [ready]}})),
        };
        // The write fails if the plan is stale.
        patch["metadata"]["resourceVersion"] = range.meta().resource_version.to_string().into();
        unless_gone(api.patch(&key.name, Patch::Strategic, &patch).await).map(drop)
    }
}
