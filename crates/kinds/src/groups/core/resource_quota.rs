//! ResourceQuota.

use std::collections::BTreeSet;

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::resource_list::{self, COUNTED, HUGE_PAGES};
use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

/// Scopes that a pod is either in or not, so that a selector can only test for them.
const PLAIN_SCOPES: [&str; 5] =
    ["BestEffort", "NotBestEffort", "Terminating", "NotTerminating", "CrossNamespacePodAffinity"];

pub const RESOURCE: Resource = Resource {
    short_names: &["quota"],
    subresources: &[Subresource::STATUS],
    returns_deleted_object: true,
    columns: &[
        Column::NAME,
        Column::text("Request", "Usage of the requests and counts that are allowed.", |quota| usage(quota, false)),
        Column::text("Limit", "Usage of the limits that are allowed.", |quota| usage(quota, true)),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "ResourceQuota", "resourcequotas", &ResourceQuota)
};

fn usage(quota: &Value, of_limits: bool) -> String {
    let shown = quota.entries_at("status.hard").filter(|(name, _)| name.starts_with("limits.") == of_limits);
    let used = |name: &str| quota.at("status.used")[name].as_str().unwrap_or("0");
    table::join(shown.map(|(name, hard)| format!("{name}: {}/{}", used(name), hard.str_at(""))), ", ")
}

struct ResourceQuota;

impl Strategy for ResourceQuota {
    fn default(&self, quota: &mut Value) {
        quota.round_resources("spec.hard").round_resources("status.hard").round_resources("status.used");
    }

    fn validate(&self, quota: Field, _: Context) {
        let hard = quota.field("spec.hard").check(validate_amounts);
        let scopes = quota.field("spec.scopes");
        validate_scopes(scopes, scopes, &scopes.strings_at("").collect(), &hard);

        let expressions = quota.field("spec.scopeSelector.matchExpressions");
        let selected = expressions.items().map(|expression| expression.str_at("scopeName")).collect();
        validate_scopes(expressions, expressions.field("scopeName"), &selected, &hard);
        // Upstream leaves the index out of these paths.
        expressions.items().for_each(|expression| validate_expression(expression.reported_at(expressions)));
    }

    fn validate_update(&self, quota: Field, old: &Value, context: Context) {
        self.validate(quota, context);
        let (scopes, old_scopes) = (quota.field("spec.scopes"), old.strings_at("spec.scopes"));
        scopes.must(scopes.strings_at("").collect::<BTreeSet<_>>() == old_scopes.collect(), "field is immutable");
    }

    fn validate_subresource(&self, quota: Field, _: &Value, _: Context) {
        validate_amounts(quota.field("status.hard"));
        validate_amounts(quota.field("status.used"));
    }

    fn warn(&self, quota: Field, _: &Value) {
        let hard = |name: String| Some((resource_list::amount(&quota, "spec.hard", &name)?, name));
        for resource in ["cpu", "memory", "ephemeral-storage"] {
            let requested = hard(format!("requests.{resource}")).or_else(|| hard(resource.to_owned()));
            if let Some(((request, request_name), (limit, limit_name))) =
                requested.zip(hard(format!("limits.{resource}")))
                && request > limit
            {
                quota.warn(&format!(
                    "ResourceQuota {request_name} ({request}) should be less than {limit_name} ({limit})"
                ));
            }
        }
    }
}

/// The resource that `requests.NAME` or `limits.NAME` is about.
fn underlying(name: &str) -> &str {
    name.strip_prefix("requests.").or(name.strip_prefix("limits.")).unwrap_or(name)
}

fn is_standard(name: &str) -> bool {
    matches!(underlying(name), "cpu" | "memory" | "ephemeral-storage")
        || name == "requests.storage"
        || COUNTED.contains(&name)
        || name.strip_prefix("requests.").unwrap_or(name).starts_with(HUGE_PAGES)
}

/// Checks that the entry's name has a domain, or is one that quotas know.
pub fn validate_resource_name(name: &str, entry: Field) {
    entry.text_format(name, names::qualified_name);
    if !name.contains('/') && !is_standard(name) {
        entry.invalid_value(name, "must be a standard resource type or fully qualified");
        entry.invalid_value(name, "must be a standard resource for quota");
    }
}

fn validate_amounts(list: Field) {
    for (name, amount) in list.entries() {
        validate_resource_name(name, amount);
        resource_list::validate_amount(name, amount);
    }
}

/// Unknown scopes are reported at `names`, and other faults at `list`.
fn validate_scopes(list: Field, names: Field, scopes: &BTreeSet<&str>, hard: &Value) {
    for &scope in scopes {
        let tracks: fn(&str) -> bool = match scope {
            "BestEffort" => |name| name == "pods",
            "VolumeAttributesClass" => |name| matches!(name, "persistentvolumeclaims" | "requests.storage"),
            _ if scope == "PriorityClass" || PLAIN_SCOPES.contains(&scope) => {
                |name| name == "pods" || matches!(underlying(name), "cpu" | "memory")
            }
            _ => {
                names.invalid_value(scope, "unsupported scope");
                continue;
            }
        };
        let fits = hard.entries_at("").all(|(name, _)| tracks(name) || !is_standard(name));
        list.must(fits, "unsupported scope applied to resource");
        let opposite = scope.strip_prefix("Not");
        list.must(!opposite.is_some_and(|opposite| scopes.contains(opposite)), "conflicting scopes");
    }
}

fn validate_expression(expression: Field) {
    let (operator, values) = (expression.field("operator"), expression.field("values"));
    let is_plain = PLAIN_SCOPES.contains(&expression.str_at("scopeName"));
    operator.must(!is_plain || operator.str() == "Exists", "must be 'Exists' when the scope has no values");
    match operator.str() {
        "In" | "NotIn" => {
            values.require("must be at least one value when `operator` is 'In' or 'NotIn' for scope selector");
        }
        "Exists" | "DoesNotExist" => {
            values
                .unless_empty()
                .invalid("must be no value when `operator` is 'Exist' or 'DoesNotExist' for scope selector");
        }
        _ => operator.invalid("not a valid selector operator"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update, warnings};
    use serde_json::json;

    #[test]
    fn rules() {
        let quota = json!({"spec": {"hard": {"pods": "2", "cpu": "2", "limits.cpu": "1"}}});
        let selector = json!({"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In"}]});
        #[rustfmt::skip]
        check_creates(&RESOURCE, quota.clone(), &[
            ("/spec/hard/pods",        json!("1500m"),        &["spec.hard[pods] Invalid"]),
            ("/spec/hard/bananas",     json!("1"),            &["spec.hard[bananas] Invalid"]),
            ("/spec/hard/count~1jobs", json!("1"),            &[]),
            ("/spec/scopes",           json!(["BestEffort"]), &["spec.scopes Invalid"]),
            ("/spec/scopes",           json!(["Terminating", "NotTerminating"]), &["spec.scopes Invalid"]),
            ("/spec/scopeSelector",    selector,              &["spec.scopeSelector.matchExpressions.values Required"]),
        ]);
        assert_eq!(warnings(&RESOURCE, quota.clone()), ["ResourceQuota cpu (2) should be less than limits.cpu (1)"]);
        let stored = create(&RESOURCE, quota);
        check_updates(&RESOURCE, &stored, "", &[("/spec/scopes", json!(["Terminating"]), &["spec.scopes Invalid"])]);
        let status = json!({"hard": stored.at("spec.hard"), "used": {"pods": "1"}});
        let counted = update(&RESOURCE, &stored, "status", "/status", status);
        assert_eq!(row(&RESOURCE, &counted), "a|cpu: 0/2, pods: 1/2|limits.cpu: 0/1|5m");
    }
}
