//! What authorizers are told about a request: as an [`Access`], and as the spec of a SubjectAccessReview.

use keelson_auth::{Access, UserInfo};
use keelson_primitives::{FieldSelector, Operator, Selector, names};
use serde_json::{Value, json};

use crate::wire::query::Query;
use crate::wire::target::{Target, Verb};

/// What a request for a resource needs. `selected_name` is room for a name that comes from its field selector.
pub fn request_access<'a>(
    target: &Target<'a>,
    verb: Verb,
    query: &'a Query<'_>,
    selected_name: &'a mut String,
) -> Access<'a> {
    let mut access = target.access(verb.as_str());
    if !matches!(verb, Verb::List | Verb::Watch | Verb::DeleteCollection) {
        return access;
    }
    let fields = query.text("fieldSelector");
    // As upstream, the old `/watch/` paths show no selectors.
    if !target.watch_prefix {
        (access.field_selector, access.label_selector) = (fields, query.text("labelSelector"));
    }
    if verb != Verb::DeleteCollection
        && target.name.is_empty()
        && let Ok(fields) = FieldSelector::parse(fields)
        && let Some(name) = fields.exact("metadata.name").filter(|name| names::path_segment(name).is_empty())
    {
        // A role that is limited to some names covers a list or watch of one of them.
        name.clone_into(selected_name);
        access.name = selected_name;
    }
    access
}

/// Empty fields are spelled out, so that a match condition can read any of them.
pub fn review_spec(user: &UserInfo, access: &Access<'_>) -> Value {
    let Access { verb, group, version, resource, subresource, namespace, name, path, .. } = *access;
    let mut spec = json!({"user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra});
    if resource.is_empty() {
        spec["nonResourceAttributes"] = json!({"verb": verb, "path": path});
        return spec;
    }
    let mut attributes = json!({
        "verb": verb, "group": group, "version": version, "resource": resource, "subresource": subresource,
        "namespace": namespace, "name": name,
    });
    let selectors =
        [("fieldSelector", fields(access.field_selector)), ("labelSelector", labels(access.label_selector))];
    for (key, requirements) in selectors.into_iter().filter(|(_, requirements)| !requirements.is_empty()) {
        attributes[key] = json!({"requirements": requirements});
    }
    spec["resourceAttributes"] = attributes;
    spec
}

/// A selector only narrows a request, so it is safe to leave out what cannot be read or said.
fn fields(selector: &str) -> Vec<Value> {
    let terms = FieldSelector::parse(selector).unwrap_or_default().requirements.into_iter();
    terms
        .map(|it| json!({"key": it.field, "operator": if it.negated { "NotIn" } else { "In" }, "values": [it.value]}))
        .collect()
}

fn labels(selector: &str) -> Vec<Value> {
    let Ok(selector) = Selector::parse(selector) else { return Vec::new() };
    let terms = selector.requirements().iter().filter_map(|term| {
        let operator = match term.operator {
            Operator::Equals | Operator::In => "In",
            Operator::NotEquals | Operator::NotIn => "NotIn",
            Operator::Exists => "Exists",
            Operator::DoesNotExist => "DoesNotExist",
            Operator::GreaterThan | Operator::LessThan => return None,
        };
        let values: Vec<_> = term.values.iter().map(|value| value.as_str()).collect();
        Some(json!({"key": term.key.as_str(), "operator": operator, "values": values}))
    });
    terms.collect()
}
