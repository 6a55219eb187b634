//! DeviceClass.

use serde_json::Value;

use super::{MAX_ITEMS, gated};
use crate::groups::core::resource_list::is_extended;
use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    generation_tracks: &["spec"],
    columns: &[Column::NAME, Column::AGE],
    verbatim_paths: &["spec.config.opaque.parameters"],
    ..super::resource("DeviceClass", "deviceclasses", &DeviceClass)
};

struct DeviceClass;

impl Strategy for DeviceClass {
    fn prepare_create(&self, class: &mut Value, context: Context) {
        self.prepare_update(class, &Value::Null, context);
    }

    fn prepare_update(&self, class: &mut Value, old: &Value, context: Context) {
        gated::drop_disabled(gated::CLASS, class, old, context);
    }

    fn validate(&self, class: Field, _: Context) {
        let spec = class.field("spec");
        super::validate_selectors(spec);
        spec.optional("config").max_items(MAX_ITEMS).items().for_each(super::validate_configuration);
        let name = spec.optional("extendedResourceName");
        name.must(is_extended(name.str()), "must be a valid extended resource name");
    }
}
