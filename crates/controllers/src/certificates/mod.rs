//! Certificate signing requests: approving those of nodes, signing those that are approved, and deleting old ones.

pub mod approver;
pub mod cleaner;
mod policy;
pub mod signing;

use jiff::Timestamp;
use keelson_client::{Client, Reply, Resource, Result};
use keelson_primitives::{JsonExt, time};
use keelson_reconcile::{Cache, Key, Meta, View, WorkQueue};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::policy::BuiltinSigner;
pub use self::signing::Signing;
use crate::Context;
use crate::condition::Conditions;
use crate::source::Sourced;

const ACCOUNT: &str = "certificate-controller";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    request: String,
    signer_name: String,
    expiration_seconds: Option<u64>,
    usages: Vec<String>,
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Conditions,
    certificate: String,
}

impl View for Request {
    const RESOURCE: Resource =
        Resource::cluster("certificates.k8s.io/v1", "certificatesigningrequests", "CertificateSigningRequest");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl Request {
    fn has(&self, condition: &str) -> bool {
        self.status.conditions.get(condition).is_some()
    }

    fn is_issued(&self) -> bool {
        !self.status.certificate.is_empty()
    }
}

type Requests = Cache<Sourced<Request>>;

/// The cache, and a queue of the requests that `matters` picks.
fn follow(context: &Context, matters: fn(&Request) -> bool) -> (Requests, WorkQueue<Key>) {
    let (requests, queue) = (context.caches.get::<Sourced<Request>>(), WorkQueue::default());
    let waiting = queue.clone();
    requests.subscribe(move |_, new| {
        if let Some(request) = new.filter(|request| matters(request)) {
            waiting.add(request.metadata.key());
        }
    });
    (requests, queue)
}

fn add_condition(object: &mut Value, kind: &str, reason: &str, message: &str) {
    let now = time::format(Timestamp::now());
    let condition =
        json!({"type": kind, "status": "True", "reason": reason, "message": message, "lastUpdateTime": now});
    object.ensure_array("status.conditions").push(condition);
}

async fn replace(client: &Client, subresource: &'static str, object: &Value) -> Result<Reply> {
    client.api(&Request::RESOURCE, "").subresource(subresource).replace(object.name(), object).await
}
