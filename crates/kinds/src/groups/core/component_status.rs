//! ComponentStatus, which is never stored: the API server makes it up for each read.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    short_names: &["cs"],
    verbs: &["get", "list"],
    deprecation: Some("v1 ComponentStatus is deprecated in v1.19+"),
    columns: &[
        Column::NAME,
        Column::text("Status", "Whether the component works.", |component| {
            (if health(component, "status") == "True" { "Healthy" } else { "Unhealthy" }).to_owned()
        }),
        Column::text("Message", "What is known about it.", |component| health(component, "message")),
        Column::text("Error", "What kept it from being checked.", |component| health(component, "error")),
    ],
    ..Resource::new(super::V1, "ComponentStatus", "componentstatuses", &ComponentStatus)
};

fn health(component: &Value, field: &str) -> String {
    component.at("conditions")[0].str_at(field).to_owned()
}

struct ComponentStatus;

impl Strategy for ComponentStatus {
    fn validate(&self, component: Field, _: Context) {
        component.forbidden("the status of a component cannot be written");
    }
}
