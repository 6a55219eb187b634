//! CSIDriver.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::{Column, Context, Field, Resource, Strategy, table};

const WAITS_FOR_DRIVER: &str = "spec.preventPodSchedulingIfMissing";

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    returns_deleted_object: true,
    allow_unconditional_update: false,
    columns: &[
        Column::NAME,
        Column::boolean("AttachRequired", "Whether volumes are attached first.", "spec.attachRequired"),
        Column::boolean("PodInfoOnMount", "Whether it is told about the pod.", "spec.podInfoOnMount"),
        Column::boolean("StorageCapacity", "Whether it publishes its capacity.", "spec.storageCapacity"),
        Column::text("TokenRequests", "The audiences of the tokens that it gets.", |driver| {
            let requests = driver.at("spec.tokenRequests").as_array();
            requests.map_or("<unset>".to_owned(), |all| table::join(all.iter().map(|it| it.str_at("audience")), ","))
        }),
        Column::boolean("RequiresRepublish", "Whether mounts are refreshed.", "spec.requiresRepublish"),
        Column::text("Modes", "The kinds of volume that it serves.", |driver| {
            table::join(driver.strings_at("spec.volumeLifecycleModes"), ",")
        }),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "CSIDriver", "csidrivers", &CsiDriver)
};

struct CsiDriver;

impl Strategy for CsiDriver {
    fn default(&self, driver: &mut Value) {
        let spec = driver.ensure("spec").or_set("attachRequired", true);
        spec.or_set("fsGroupPolicy", "ReadWriteOnceWithFSType").or_set("volumeLifecycleModes", json!(["Persistent"]));
        for name in ["podInfoOnMount", "storageCapacity", "requiresRepublish", "seLinuxMount"] {
            spec.or_set(name, false);
        }
    }

    fn prepare_create(&self, driver: &mut Value, context: Context) {
        apply_gates(driver, &Value::Null, context);
    }

    fn prepare_update(&self, driver: &mut Value, old: &Value, context: Context) {
        apply_gates(driver, old, context);
        // A new driver has no generation, so its first change makes that 1.
        if driver.at("spec") != old.at("spec") {
            driver.set_at("metadata.generation", old.int_at("metadata.generation").saturating_add(1));
        }
    }

    fn validate(&self, driver: Field, _: Context) {
        let spec = driver.field("spec");
        spec.field("fsGroupPolicy").one_of(&["File", "None", "ReadWriteOnceWithFSType"]);
        let modes = spec.field("volumeLifecycleModes");
        modes.items().for_each(|mode| _ = mode.reported_at(modes).one_of(&["Persistent", "Ephemeral"]));
        let mut audiences = Seen::new();
        for request in spec.each("tokenRequests") {
            let is_new = request.passes(|_| _ = request.field("audience").unique(&mut audiences));
            let seconds = request.optional("expirationSeconds").when(is_new);
            seconds.must(seconds.int() >= 600, "may not specify a duration less than 10 minutes");
            seconds.must(seconds.int() <= 1 << 32, "may not specify a duration larger than 2^32 seconds");
        }
        let period = spec.optional("nodeAllocatableUpdatePeriodSeconds");
        period.must(period.int() >= 10, "must be greater than or equal to 10 seconds");
        spec.optional("serviceAccountTokenInSecrets")
            .must(spec.has("tokenRequests"), "serviceAccountTokenInSecrets is set but no tokenRequests are specified");
    }

    fn validate_update(&self, driver: Field, old: &Value, context: Context) {
        self.validate(driver.keeps("spec.volumeLifecycleModes", old), context);
        driver.field("spec.attachRequired").renamed("spec.attachedRequired").immutable(old.at("spec.attachRequired"));
    }

    fn warn(&self, driver: Field, old: &Value) {
        let spec = driver.field("spec").if_changed(old.at("spec"));
        if spec.is_live() && spec.has("tokenRequests") && !spec.has("serviceAccountTokenInSecrets") {
            driver.warn(
                "spec.serviceAccountTokenInSecrets is unset; if the driver supports it, set it to true so that tokens \
                 cannot be logged as volume attributes",
            );
        }
    }
}

fn apply_gates(driver: &mut Value, old: &Value, context: Context) {
    context.drop_gated("CSIServiceAccountTokenSecrets", "spec.serviceAccountTokenInSecrets", driver, old);
    context.drop_gated("MutableCSINodeAllocatableCount", "spec.nodeAllocatableUpdatePeriodSeconds", driver, old);
    context.drop_gated("VolumeLimitScaling", WAITS_FOR_DRIVER, driver, old);
    if context.gates.enabled("VolumeLimitScaling") {
        driver.or_set(WAITS_FOR_DRIVER, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_updates, create, row, update, warnings};

    #[test]
    fn rules() {
        let stored = create(&RESOURCE, json!({"spec": {"preventPodSchedulingIfMissing": true}}));
        assert!(!stored.has(WAITS_FOR_DRIVER));
        assert!(warnings(&RESOURCE, json!({"spec": {"tokenRequests": [{}]}}))[0].contains("is unset"));
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/attachRequired", json!(false),                      &["spec.attachedRequired Invalid"]),
            ("/spec/tokenRequests",  json!([{}, {}]),                   &["spec.tokenRequests[1].audience Duplicate"]),
            ("/spec/tokenRequests",  json!([{"expirationSeconds": 9}]), &["spec.tokenRequests[0].expirationSeconds Invalid"]),
            ("/spec/serviceAccountTokenInSecrets", json!(true),         &["spec.serviceAccountTokenInSecrets Invalid"]),
        ]);
        assert_eq!(
            update(&RESOURCE, &stored, "", "/spec/podInfoOnMount", json!(true)).int_at("metadata.generation"),
            1
        );
        assert_eq!(row(&RESOURCE, &stored), "a|true|false|false|<unset>|false|Persistent|5m");
    }
}
