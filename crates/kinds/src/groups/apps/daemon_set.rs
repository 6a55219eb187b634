//! DaemonSet.

use keelson_primitives::{JsonExt, Selector};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::groups::core::pod;
use crate::validation::selector::{self, validate_label_selector};
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

pub const RESOURCE: Resource = Resource {
    short_names: &["ds"],
    categories: &["all"],
    subresources: &[Subresource::STATUS],
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::integer("Desired", "Nodes that should run the pod.", "status.desiredNumberScheduled"),
        Column::integer("Current", "Those of them that do.", "status.currentNumberScheduled"),
        Column::integer("Ready", "Nodes whose pod is ready.", "status.numberReady"),
        Column::integer("Up-to-date", "Nodes whose pod has the current template.", "status.updatedNumberScheduled"),
        Column::integer("Available", "Nodes whose pod has been ready for long enough.", "status.numberAvailable"),
        Column::text("Node Selector", "The labels of its nodes.", |set| {
            table::labels(set.at("spec.template.spec.nodeSelector"))
        }),
        Column::AGE,
        super::CONTAINERS,
        super::IMAGES,
        super::SELECTOR,
    ],
    ..Resource::new(super::V1, "DaemonSet", "daemonsets", &DaemonSet)
};

/// Counts the changes of the template. It was a field in an older version of the API.
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

const COUNTS: [&str; 8] = [
    "currentNumberScheduled",
    "numberMisscheduled",
    "desiredNumberScheduled",
    "numberReady",
    "observedGeneration",
    "updatedNumberScheduled",
    "numberAvailable",
    "numberUnavailable",
];

fn template_generation(set: &Value) -> Option<i64> {
    set.annotation(TEMPLATE_GENERATION)?.parse().ok()
}

fn set_template_generation(set: &mut Value, generation: i64) {
    set.ensure_object("metadata.annotations").insert(TEMPLATE_GENERATION.into(), generation.to_string().into());
}

struct DaemonSet;

impl Strategy for DaemonSet {
    fn default(&self, set: &mut Value) {
        if set.annotation(TEMPLATE_GENERATION).is_none() {
            set_template_generation(set, 0);
        }
        let spec = set.ensure("spec").or_set("revisionHistoryLimit", 10).within("template", pod::default_template);
        if spec.or_set("updateStrategy.type", "RollingUpdate").str_at("updateStrategy.type") == "RollingUpdate" {
            spec.ensure("updateStrategy.rollingUpdate").or_set("maxUnavailable", 1).or_set("maxSurge", 0);
        }
        // Another type ignores these limits, but upstream still stores both.
        spec.within("updateStrategy.rollingUpdate", |rolling| {
            _ = rolling.or_set("maxUnavailable", 0).or_set("maxSurge", 0)
        });
    }

    fn prepare_create(&self, set: &mut Value, context: Context) {
        pod::drop_gated_template_fields(set, &Value::Null, "spec.template", context);
        if let Some(generation) = template_generation(set) {
            set_template_generation(set, generation.max(1));
        }
    }

    fn prepare_update(&self, set: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(set, old, "spec.template", context);
        let changes = i64::from(set.at("spec.template") != old.at("spec.template"));
        set_template_generation(set, template_generation(old).unwrap_or(0).saturating_add(changes));
    }

    fn validate(&self, set: Field, context: Context) {
        let generation = set.field("metadata.annotations").key(TEMPLATE_GENERATION);
        generation.must(template_generation(&set).is_some(), "must be an integer");
        let spec = set.field("spec");
        let (selector, template) = (spec.optional("selector"), spec.field("template"));
        selector
            .check(validate_label_selector)
            .must(!selector::is_empty(selector), "empty selector is invalid for daemonset");
        if let Ok(parsed) = Selector::from_json(selector.value) {
            super::validate_selected(template, &parsed);
        }
        pod::validate_template(template, context);
        super::validate_runs_forever(template, "DaemonSet");
        spec.optional("minReadySeconds").non_negative();
        spec.optional("revisionHistoryLimit").non_negative();
        validate_strategy(spec.field("updateStrategy"));
    }

    fn validate_update(&self, set: Field, old: &Value, context: Context) {
        self.validate(set.keeps("spec.selector", old), context);
    }

    fn validate_subresource(&self, set: Field, old: &Value, _: Context) {
        for count in COUNTS {
            set.field("status").optional(count).non_negative();
        }
        super::validate_collisions(set, old);
    }

    fn warn(&self, set: Field, old: &Value) {
        pod::warn_of_template(set.field("spec").if_changed(old.at("spec")).field("template"));
    }
}

fn validate_strategy(strategy: Field) {
    if strategy.field("type").reported_at(strategy).one_of(&["RollingUpdate", "OnDelete"]).str() != "RollingUpdate" {
        return;
    }
    let [unavailable, surge] = ["rollingUpdate.maxUnavailable", "rollingUpdate.maxSurge"]
        .map(|path| strategy.field(path).count_or_percent().at_most_100_percent());
    match (super::amount(unavailable), super::amount(surge)) {
        (0, 0) => unavailable.missing("cannot be 0 when maxSurge is 0"),
        (0, _) | (_, 0) => {}
        _ => surge.invalid("may not be set when maxUnavailable is non-zero"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;
    use crate::testing::{check_creates, create, row, update, with};
    use serde_json::json;

    #[test]
    fn rules() {
        #[rustfmt::skip]
        check_creates(&RESOURCE, example(), &[
            ("/spec/selector",                                    json!(null), &["spec.template.metadata.labels Invalid"]),
            ("/spec/updateStrategy/type",                         json!("No"), &["spec.updateStrategy NotSupported"]),
            ("/spec/updateStrategy/rollingUpdate/maxSurge",       json!(1),    &["spec.updateStrategy.rollingUpdate.maxSurge Invalid"]),
            ("/spec/updateStrategy/rollingUpdate/maxUnavailable", json!(0),    &["spec.updateStrategy.rollingUpdate.maxUnavailable Required"]),
        ]);
        let unused = json!({"type": "OnDelete", "rollingUpdate": {"maxUnavailable": 2}});
        let stored = create(&RESOURCE, with(&example(), "/spec/updateStrategy", unused));
        assert_eq!(stored.i64_at("spec.updateStrategy.rollingUpdate.maxSurge"), Some(0));
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, example())), "a|0|0|0|0|0|<none>|5m|c|nginx|app=web");
    }

    #[test]
    fn only_a_new_template_raises_its_generation() {
        let stored = create(&RESOURCE, example());
        let after = |pointer, value| template_generation(&update(&RESOURCE, &stored, "", pointer, value));
        assert_eq!(after("/metadata/annotations", json!(null)), Some(1));
        assert_eq!(after("/spec/minReadySeconds", json!(5)), Some(1));
        assert_eq!(after("/spec/template/spec/containers/0/image", json!("other")), Some(2));
    }
}
