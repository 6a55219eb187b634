//! Approves a request for a node's client certificate, if its requester has the right to one.

use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Client, Resource, Result};
use keelson_pki::CertificateRequest;
use keelson_primitives::JsonExt;
use keelson_reconcile::{Controller, Key, MetaCache, Pass, drive};
use serde_json::{Value, json};

use super::policy::Asked;
use super::{ACCOUNT, BuiltinSigner, Request, Requests, add_condition, follow, replace};
use crate::Context;

const REVIEWS: Resource = Resource::cluster("authorization.k8s.io/v1", "subjectaccessreviews", "SubjectAccessReview");
/// Each is the subresource that the requester must be able to create, and what the approval then says.
const RENEWAL: (&str, &str) =
    ("selfnodeclient", "Auto approving self kubelet client certificate after SubjectAccessReview.");
const ANY_NODE: (&str, &str) = ("nodeclient", "Auto approving kubelet client certificate after SubjectAccessReview.");
const SHORTEST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(1000);

pub(crate) fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (requests, queue) = follow(context, awaits_approval);
    Box::pin(drive(Approver { client: context.client(ACCOUNT), requests }, queue, context.stop.clone()))
}

fn awaits_approval(request: &Request) -> bool {
    BuiltinSigner::named(&request.spec.signer_name) == Some(BuiltinSigner::KubeletClient)
        && !(request.has("Approved") || request.has("Denied") || request.is_issued())
}

/// The rights of which any one gets `request` approved.
fn sufficient_rights(request: &Request) -> &'static [(&'static str, &'static str)] {
    let Ok(parsed) = CertificateRequest::from_base64(&request.spec.request) else { return &[] };
    match BuiltinSigner::KubeletClient.check(&Asked::new(&parsed, &request.spec.usages)) {
        Ok(_) if parsed.common_name() == request.spec.username => &[RENEWAL, ANY_NODE],
        Ok(_) => &[ANY_NODE],
        Err(_) => &[],
    }
}

struct Approver {
    client: Client,
    requests: Requests,
}

impl Approver {
    async fn may(&self, requester: &Value, subresource: &str) -> Result<bool> {
        let mut spec = json!({"user": requester["username"], "resourceAttributes": {
            "verb": "create", "group": "certificates.k8s.io", "version": "*",
            "resource": "certificatesigningrequests", "subresource": subresource,
        }});
        ["uid", "groups", "extra"].into_iter().for_each(|field| spec.copy_from(requester, field));
        let review = json!({"apiVersion": REVIEWS.api_version, "kind": REVIEWS.kind, "spec": spec});
        Ok(self.client.api(&REVIEWS, "").create(&review).await?.json::<Value>()?.bool_at("status.allowed"))
    }
}

impl Controller for Approver {
    type Key = Key;
    const NAME: &'static str = "the certificate approver";
    const QUEUE: &'static str = "certificate_csrapproving";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.requests]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(request) = self.requests.get("", &key.name).filter(|it| awaits_approval(it)) else { return Ok(()) };
        let (rights, mut object) = (sufficient_rights(&request), request.for_update()?);
        for (subresource, message) in rights {
            if self.may(&object["spec"], subresource).await? {
                add_condition(&mut object, "Approved", "AutoApproved", message);
                pass.wrote(&self.requests, &replace(&self.client, "approval", &object).await?)?;
                return Ok(());
            }
        }
        // The right may be granted later, by an authorizer whose changes cannot be watched.
        if !rights.is_empty() {
            let age = Timestamp::now().duration_since(request.metadata.created).unsigned_abs();
            pass.again_after((age / 2).clamp(SHORTEST_RETRY, LONGEST_RETRY));
        }
        Ok(())
    }
}
