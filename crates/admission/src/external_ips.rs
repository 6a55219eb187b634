//! Refuses new `externalIPs`, with which a Service can take over any address's traffic (CVE-2020-8554).

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use crate::{Operation, Plugin, Request};

const FIELD: &str = "spec.externalIPs";

pub struct DenyServiceExternalIps;

#[async_trait]
impl Plugin for DenyServiceExternalIps {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, "services") || request.is(Operation::Update, "services")
    }

    async fn validate(&self, request: &Request<'_>, service: &Value) -> Result<(), Status> {
        let held = request.old.map_or(&[][..], |old| old.items_at(FIELD));
        if service.items_at(FIELD).iter().all(|address| held.contains(address)) {
            return Ok(());
        }
        Err(request.forbid(service, "Use of external IPs is denied by admission control"))
    }
}
