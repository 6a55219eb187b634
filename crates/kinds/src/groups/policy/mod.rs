//! The `policy` group: PodDisruptionBudget, and the evictions that it limits.

pub mod eviction;

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::validation::metadata::validate_conditions;
use crate::validation::selector::validate_label_selector;
use crate::{Column, Context, Field, Resource, Strategy, Subresource};

pub const RESOURCES: &[Resource] = &[Resource {
    short_names: &["pdb"],
    subresources: &[Subresource::STATUS],
    allow_unconditional_update: false,
    generation_tracks: &["spec"],
    name_format: names::path_segment,
    qualified_finalizers: false,
    columns: &[
        Column::NAME,
        Column::text("Min Available", "The pods that must stay.", |budget| limit(budget.at("spec.minAvailable"))),
        Column::text("Max Unavailable", "The pods that may go.", |budget| limit(budget.at("spec.maxUnavailable"))),
        Column::integer("Allowed Disruptions", "The pods that may be evicted now.", "status.disruptionsAllowed"),
        Column::AGE,
    ],
    ..Resource::new(("policy", "v1"), "PodDisruptionBudget", "poddisruptionbudgets", &Budget)
}];

fn limit(amount: &Value) -> String {
    match amount {
        Value::Null => "N/A".to_owned(),
        Value::String(percent) => percent.clone(),
        count => count.to_string(),
    }
}

struct Budget;

impl Strategy for Budget {
    fn validate(&self, budget: Field, _: Context) {
        let spec = budget.field("spec");
        let [min, max] =
            ["minAvailable", "maxUnavailable"].map(|name| spec.optional(name).count_or_percent().at_most_100_percent());
        spec.must(min.is_null() || max.is_null(), "minAvailable and maxUnavailable cannot be both set");
        spec.optional("selector").check(validate_label_selector);
        spec.optional("unhealthyPodEvictionPolicy").one_of(&["AlwaysAllow", "IfHealthyBudget"]);
    }

    fn validate_subresource(&self, budget: Field, _: &Value, _: Context) {
        let status = budget.field("status");
        status.optional("conditions").check(validate_conditions);
        for count in ["disruptionsAllowed", "currentHealthy", "desiredHealthy", "expectedPods"] {
            status.field(count).non_negative();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let budget = json!({"spec": {"minAvailable": "50%"}});
        #[rustfmt::skip]
        check_creates(&RESOURCES[0], budget.clone(), &[
            ("/spec/maxUnavailable", json!(0),      &["spec Invalid"]),
            ("/spec/minAvailable",   json!("101%"), &["spec.minAvailable Invalid"]),
        ]);
        assert_eq!(row(&RESOURCES[0], &create(&RESOURCES[0], budget)), "a|50%|N/A|0|5m");
    }
}
