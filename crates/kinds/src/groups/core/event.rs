//! Event, in the core group's shape.

use keelson_primitives::time::Timestamp;
use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::{Column, Context, Field, Propagation, Resource, SelectableField, Strategy, table};

pub const RESOURCE: Resource = Resource {
    short_names: &["ev"],
    default_propagation: Propagation::Unsupported,
    allow_create_on_update: true,
    name_format: names::path_segment,
    qualified_finalizers: false,
    selectable_fields: &[
        SelectableField::at(&["involvedObject.kind"]),
        SelectableField::at(&["involvedObject.namespace"]),
        SelectableField::at(&["involvedObject.name"]),
        SelectableField::at(&["involvedObject.uid"]),
        SelectableField::at(&["involvedObject.apiVersion"]),
        SelectableField::at(&["involvedObject.resourceVersion"]),
        SelectableField::at(&["involvedObject.fieldPath"]),
        SelectableField::at(&["reason"]),
        SelectableField::at(&["reportingComponent"]),
        SelectableField::at(&["source.component", "reportingComponent"]).named("source"),
        SelectableField::at(&["type"]),
    ],
    columns: &[
        Column::timed("Last Seen", "The time since it last happened.", |event, now| {
            first_age(event, &["series.lastObservedTime", "lastTimestamp", "firstTimestamp", "eventTime"], now)
        }),
        Column::string("Type", "Normal or Warning.", "type"),
        Column::string("Reason", "What happened, in a word.", "reason"),
        Column::text("Object", "The object that it happened to.", |event| {
            let kind = event.str_at("involvedObject.kind").to_lowercase();
            match event.str_at("involvedObject.name") {
                "" => kind,
                name => format!("{kind}/{name}"),
            }
        }),
        Column::string("Subobject", "The part of that object.", "involvedObject.fieldPath").wide(),
        Column::text("Source", "The component that reported it.", |event| {
            let component = table::or(event.str_at("source.component"), event.str_at("reportingComponent"));
            match table::or(event.str_at("source.host"), event.str_at("reportingInstance")).as_str() {
                "" => component,
                instance => format!("{component}, {instance}"),
            }
        })
        .wide(),
        Column::text("Message", "What happened.", |event| event.str_at("message").trim().to_owned()),
        Column::timed("First Seen", "The time since it first happened.", |event, now| {
            first_age(event, &["firstTimestamp", "eventTime"], now)
        })
        .wide(),
        Column::count("Count", "How often it happened.", |event| {
            event.opt_at("series").map_or(event.i64_at("count").unwrap_or(1), |series| series.int_at("count"))
        })
        .typed("string")
        .wide(),
        Column::NAME.wide(),
    ],
    ..Resource::new(super::V1, "Event", "events", &Event)
};

fn first_age(event: &Value, paths: &[&str], now: Timestamp) -> String {
    table::age(paths.iter().find_map(|path| event.opt_at(path)).unwrap_or(&Value::Null), now)
}

struct Event;

impl Strategy for Event {
    fn validate(&self, event: Field, _: Context) {
        validate(event, "reportingComponent");
    }
}

/// The rules for both shapes. `reporter_name` is what the request's shape calls `reportingComponent`.
pub fn validate(event: Field, reporter_name: &'static str) {
    let about = event.field("involvedObject.namespace");
    let new_style = event.has("eventTime");
    let matches = match (about.str(), event.namespace()) {
        ("", namespace) => namespace == "default" || (new_style && namespace == "kube-system"),
        (involved, namespace) => new_style || involved == namespace,
    };
    about.must(matches, "does not match event.namespace");
    if new_style {
        let reporter = event.field("reportingComponent").renamed(reporter_name);
        reporter.require("");
        reporter.qualified_name();
        for name in ["reportingInstance", "action", "reason"] {
            event.required(name).must(event.str_at(name).len() <= 128, "can have at most 128 characters");
        }
        event.field("message").must(event.str_at("message").len() <= 1024, "can have at most 1024 characters");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let event = json!({
            "involvedObject": {"kind": "Pod", "name": "p"}, "reason": "Pulled", "action": "Pull", "message": "done\n",
            "reportingComponent": "kubelet", "firstTimestamp": "2026-01-01T00:04:00Z",
        });
        #[rustfmt::skip]
        check_creates(&RESOURCE, event.clone(), &[
            ("/involvedObject/namespace", json!("other"),                       &["involvedObject.namespace Invalid"]),
            ("/eventTime",                json!("2026-01-01T00:00:00.000000Z"), &["reportingInstance Required"]),
        ]);
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, event)), "60s||Pulled|pod/p||kubelet|done|60s|1|a");
    }
}
