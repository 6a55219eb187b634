//! The `coordination.k8s.io` group: Lease.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCES: &[Resource] = &[LEASES];

const LEASES: Resource = Resource {
    allow_create_on_update: true,
    allow_unconditional_update: false,
    qualified_finalizers: false,
    columns: &[Column::NAME, Column::string("Holder", "Who holds the lease.", "spec.holderIdentity"), Column::AGE],
    ..Resource::new(("coordination.k8s.io", "v1"), "Lease", "leases", &Lease)
};

struct Lease;

impl Strategy for Lease {
    fn prepare_create(&self, lease: &mut Value, context: Context) {
        self.prepare_update(lease, &Value::Null, context);
    }

    fn prepare_update(&self, lease: &mut Value, old: &Value, context: Context) {
        for path in ["spec.strategy", "spec.preferredHolder"] {
            context.drop_gated("CoordinatedLeaderElection", path, lease, old);
        }
    }

    fn validate(&self, lease: Field, _: Context) {
        let spec = lease.field("spec");
        spec.optional("leaseDurationSeconds").positive();
        spec.optional("leaseTransitions").non_negative();
        let strategy = spec.optional("strategy");
        if strategy.str().contains('/') {
            strategy.qualified_name();
        } else {
            strategy.one_of(&["OldestEmulationVersion"]);
        }
        let holder = spec.optional("preferredHolder").unless_empty();
        holder.when(!spec.has("strategy")).forbidden("may only be specified if `strategy` is defined");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_creates;
    use serde_json::json;

    #[test]
    fn rules() {
        #[rustfmt::skip]
        check_creates(&LEASES, json!({}), &[
            ("/spec/leaseDurationSeconds", json!(0),       &["spec.leaseDurationSeconds Invalid"]),
            ("/spec/leaseTransitions",     json!(-1),      &["spec.leaseTransitions Invalid"]),
            ("/spec/strategy",             json!("gated"), &[]),
        ]);
    }
}
