//! Who may approve, sign and revoke certificates, and what nobody may ask for.

use async_trait::async_trait;
use keelson_auth::{Access, MASTERS_GROUP};
use keelson_pki::{CertificateRequest, REVOCATIONS_NAME, REVOCATIONS_NAMESPACE};
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use crate::{Operation, Plugin, Request};

const REQUESTS: &str = "certificatesigningrequests.certificates.k8s.io";
const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client";

async fn may(request: &Request<'_>, verb: &str, signer: &str) -> bool {
    let access = Access {
        verb,
        group: "certificates.k8s.io",
        version: "*",
        resource: "signers",
        name: signer,
        ..Access::default()
    };
    request.origin.authorize(&access).await.is_ok()
}

/// Needs `verb` on the stored request's signer, or on all the signers of its domain.
async fn check_signer(request: &Request<'_>, object: &Value, verb: &str) -> Result<(), Status> {
    let signer = request.old.unwrap_or(object).str_at("spec.signerName");
    let domain = signer.split('/').next().unwrap_or_default();
    if may(request, verb, signer).await || may(request, verb, &format!("{domain}/*")).await {
        return Ok(());
    }
    Err(request.forbid(object, format!("user not permitted to {verb} requests with signerName {signer:?}")))
}

fn updates(request: &Request<'_>, subresource: &str) -> bool {
    request.operation == Operation::Update && request.resource == REQUESTS && request.subresource == subresource
}

/// Approving or denying a request needs `approve` on its signer.
pub struct CertificateApproval;

#[async_trait]
impl Plugin for CertificateApproval {
    fn handles(&self, request: &Request<'_>) -> bool {
        updates(request, "approval")
    }

    async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        check_signer(request, object, "approve").await
    }
}

/// Issuing a certificate or failing a request needs `sign` on its signer.
pub struct CertificateSigning;

#[async_trait]
impl Plugin for CertificateSigning {
    fn handles(&self, request: &Request<'_>) -> bool {
        updates(request, "status")
    }

    async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        let is_kept = |path| request.old.is_some_and(|old| old.at(path) == object.at(path));
        if is_kept("status.certificate") && is_kept("status.conditions") {
            return Ok(());
        }
        check_signer(request, object, "sign").await
    }
}

/// No request may ask for a client certificate that bypasses authorization.
pub struct CertificateSubjectRestriction;

#[async_trait]
impl Plugin for CertificateSubjectRestriction {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, REQUESTS)
    }

    async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        if object.str_at("spec.signerName") != CLIENT_SIGNER {
            return Ok(());
        }
        let asked = CertificateRequest::from_base64(object.str_at("spec.request"))
            .map_err(|error| request.forbid(object, format!("failed to parse CSR: {error}")))?;
        if asked.organizations().any(|group| group == MASTERS_GROUP) {
            let why = format!("use of {CLIENT_SIGNER} signer with {MASTERS_GROUP} group is not allowed");
            return Err(request.forbid(object, why));
        }
        Ok(())
    }
}

/// Changing the list of revoked certificates needs `revoke` on all signers, beyond the right to write ConfigMaps.
pub struct CertificateRevocation;

#[async_trait]
impl Plugin for CertificateRevocation {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.resource == "configmaps" && request.namespace == REVOCATIONS_NAMESPACE
    }

    async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        let names = [request.name, request.old.unwrap_or(object).name()];
        if !names.contains(&REVOCATIONS_NAME) || may(request, "revoke", "").await {
            return Ok(());
        }
        Err(request.forbid(object, "changing it needs the verb \"revoke\" on signers.certificates.k8s.io"))
    }
}
