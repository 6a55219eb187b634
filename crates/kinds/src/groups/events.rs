//! The `events.k8s.io` group: the core group's Events under other field names, with stricter rules.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::core::event;
use crate::defaults::conform;
use crate::{Context, Field, Resource, SelectableField, Strategy};

const V1: (&str, &str) = ("events.k8s.io", "v1");

pub const RESOURCES: &[Resource] = &[Resource {
    group: V1.0,
    stored_as: Some("v1"),
    name_format: names::dns_subdomain,
    qualified_finalizers: true,
    selectable_fields: &[
        SelectableField::at(&["involvedObject.kind"]).named("regarding.kind"),
        SelectableField::at(&["involvedObject.namespace"]).named("regarding.namespace"),
        SelectableField::at(&["involvedObject.name"]).named("regarding.name"),
        SelectableField::at(&["involvedObject.uid"]).named("regarding.uid"),
        SelectableField::at(&["involvedObject.apiVersion"]).named("regarding.apiVersion"),
        SelectableField::at(&["involvedObject.resourceVersion"]).named("regarding.resourceVersion"),
        SelectableField::at(&["involvedObject.fieldPath"]).named("regarding.fieldPath"),
        SelectableField::at(&["reason"]),
        SelectableField::at(&["reportingComponent"]).named("reportingController"),
        SelectableField::at(&["type"]),
    ],
    strategy: &Event,
    ..event::RESOURCE
}];

/// A field's name here, and in the core group.
const RENAMED: [(&str, &str); 7] = [
    ("regarding", "involvedObject"),
    ("note", "message"),
    ("reportingController", "reportingComponent"),
    ("deprecatedSource", "source"),
    ("deprecatedFirstTimestamp", "firstTimestamp"),
    ("deprecatedLastTimestamp", "lastTimestamp"),
    ("deprecatedCount", "count"),
];
const DEPRECATED: [&str; 4] = ["source", "firstTimestamp", "lastTimestamp", "count"];
const IMMUTABLE: [&str; 8] =
    ["involvedObject", "reason", "message", "type", "eventTime", "action", "related", "reportingInstance"];

fn rename(event: &mut Value, names: [(&str, &str); 7], version: (&str, &str)) {
    for (from, to) in names {
        if let Some(value) = event.remove_at(from) {
            event.set_at(to, value);
        }
    }
    conform(version, "Event", event);
}

struct Event;

impl Event {
    /// Upstream reports most faults under the core group's names.
    fn in_core_shape(&self, event: &Value) -> Value {
        let mut event = event.clone();
        self.to_storage(&mut event);
        event
    }
}

impl Strategy for Event {
    fn validate(&self, event: Field, _: Context) {
        let core = self.in_core_shape(&event);
        let event = event.holding(&core);
        event::validate(event, "reportingController");
        event.optional("series").check(validate_series);
        event.required("eventTime");
        let level = event.field("type");
        level.must(matches!(level.str(), "Normal" | "Warning"), &format!("has invalid value: {}", level.str()));
        for name in DEPRECATED {
            event.field(name).unless_empty().invalid("needs to be unset");
        }
    }

    fn validate_update(&self, event: Field, old: &Value, _: Context) {
        event.keeps("reportingController", old);
        let (core, old) = (self.in_core_shape(&event), self.in_core_shape(old));
        let event = event.holding(&core);
        event::validate(event, "reportingController");
        event.optional("series").if_changed(old.at("series")).check(validate_series);
        for name in IMMUTABLE.into_iter().chain(DEPRECATED) {
            event.keeps(name, &old);
        }
    }

    fn to_storage(&self, event: &mut Value) {
        rename(event, RENAMED, ("", "v1"));
    }

    fn to_served(&self, event: &mut Value) {
        rename(event, RENAMED.map(|(here, core)| (core, here)), V1);
    }
}

fn validate_series(series: Field) {
    series.field("count").must(series.int_at("count") >= 2, "should be at least 2");
    series.required("lastObservedTime");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create};
    use serde_json::json;

    #[test]
    fn rules() {
        let time = "2026-01-01T00:00:00.000000Z";
        let event = json!({
            "eventTime": time, "regarding": {"kind": "Pod"}, "reason": "Pulled", "action": "Pull", "note": "done",
            "reportingController": "kubelet", "reportingInstance": "n", "type": "Normal",
        });
        #[rustfmt::skip]
        check_creates(&RESOURCES[0], event.clone(), &[
            ("/eventTime",           json!(null),         &["eventTime Required"]),
            ("/deprecatedCount",     json!(1),            &["count Invalid"]),
            ("/reportingController", json!("a b"),        &["reportingController Invalid"]),
            ("/series",              json!({"count": 1}), &["series.count Invalid", "series.lastObservedTime Required"]),
        ]);
        let stored = create(&RESOURCES[0], event);
        #[rustfmt::skip]
        check_updates(&RESOURCES[0], &stored, "", &[
            ("/note",   json!("other"),                                &["message Invalid"]),
            ("/series", json!({"count": 2, "lastObservedTime": time}), &[]),
        ]);
        let mut converted = Event.in_core_shape(&stored);
        assert_eq!(converted.str_at("involvedObject.kind"), "Pod");
        Event.to_served(&mut converted);
        assert_eq!(converted, stored);
    }
}
