//! ResourceClaim and ResourceClaimTemplate.

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{claim_status, gated, request};
use crate::defaults::Defaults;
use crate::validation::metadata::{keep_for_status, validate_annotations, validate_labels};
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

const ADMIN_LABEL: &str = "resource.kubernetes.io/admin-access";

pub const CLAIM: Resource = Resource {
    subresources: &[Subresource::STATUS],
    columns: &[Column::NAME, Column::text("State", "A summary of the claim's status.", state), Column::AGE],
    verbatim_paths: &["spec.devices.config.opaque.parameters"],
    ..super::resource("ResourceClaim", "resourceclaims", &Claim)
};

pub const TEMPLATE: Resource = Resource {
    columns: &[Column::NAME, Column::AGE],
    verbatim_paths: &["spec.spec.devices.config.opaque.parameters"],
    ..super::resource("ResourceClaimTemplate", "resourceclaimtemplates", &Template)
};

fn state(claim: &Value) -> String {
    let deleted = claim.has("metadata.deletionTimestamp").then_some("deleted");
    let allocated = claim.has("status.allocation").then_some("allocated");
    let reserved = allocated.and(claim.has("status.reservedFor").then_some("reserved"));
    table::or(table::join([deleted, allocated, reserved].into_iter().flatten(), ","), "pending")
}

struct Claim;

impl Strategy for Claim {
    fn default(&self, claim: &mut Value) {
        claim.each("spec.devices.requests", request::default_request);
        claim.each(claim_status::RESULTS, request::default_tolerations);
    }

    fn prepare_create(&self, claim: &mut Value, context: Context) {
        gated::drop_disabled(gated::CLAIM, claim, &Value::Null, context);
    }

    fn prepare_update(&self, claim: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            keep_for_status(claim, old);
        }
        gated::drop_disabled(gated::CLAIM, claim, old, context);
        claim_status::forget_released_devices(claim, old);
    }

    fn validate(&self, claim: Field, context: Context) {
        request::validate_devices(claim.field("spec.devices"), context);
        authorize_admin_access(claim.each("spec.devices.requests"), context);
    }

    fn validate_update(&self, claim: Field, old: &Value, context: Context) {
        request::validate_devices(claim.keeps("spec", old).field("spec.devices"), context);
    }

    fn validate_subresource(&self, claim: Field, old: &Value, context: Context) {
        claim_status::validate(claim, old);
        if context.gates.enabled("DRAResourceClaimGranularStatusAuthorization") {
            claim_status::authorize(claim, old, context.request);
        }
        let was_granted = old.items_at(claim_status::RESULTS).iter().any(|result| result.bool_at("adminAccess"));
        authorize_admin_access(claim.when(!was_granted).each(claim_status::RESULTS), context);
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["spec", "metadata"])
    }
}

struct Template;

impl Strategy for Template {
    fn default(&self, template: &mut Value) {
        Claim.default(template.ensure("spec"));
    }

    fn prepare_create(&self, template: &mut Value, context: Context) {
        self.prepare_update(template, &Value::Null, context);
    }

    fn prepare_update(&self, template: &mut Value, old: &Value, context: Context) {
        gated::drop_disabled(gated::CLAIM, template.ensure("spec"), old.at("spec"), context);
    }

    fn validate(&self, template: Field, context: Context) {
        validate_template(template.field("spec"), context);
        // Upstream reports this at the path that it has in a claim.
        let requests = template.optional("spec.spec.devices.requests").rooted_at("spec.devices.requests");
        authorize_admin_access(requests.items(), context);
    }

    fn validate_update(&self, template: Field, old: &Value, context: Context) {
        validate_template(template.keeps("spec", old).field("spec"), context);
    }
}

fn validate_template(spec: Field, context: Context) {
    let meta = spec.field("metadata");
    for (name, value) in meta.value.entries_at("").filter(|(_, value)| !value.is_null()) {
        match name {
            "labels" => validate_labels(meta.member(name)),
            "annotations" => validate_annotations(meta.member(name)),
            _ => meta.member(name).holding(value).forbidden("cannot be set"),
        }
    }
    request::validate_devices(spec.field("spec.devices"), context);
}

/// Access to devices that others are using is only for namespaces that an administrator has labelled.
fn authorize_admin_access<'a>(mut uses: impl Iterator<Item = Field<'a>>, context: Context) {
    let Some(first) = uses.find(|it| it.bool_at("adminAccess") || it.bool_at("exactly.adminAccess")) else { return };
    if context.request.namespace_label(ADMIN_LABEL).as_deref() != Some("true") {
        let rule =
            format!("admin access to devices requires the `{ADMIN_LABEL}: true` label on the containing namespace");
        first.field("adminAccess").forbidden(&rule);
    }
}
