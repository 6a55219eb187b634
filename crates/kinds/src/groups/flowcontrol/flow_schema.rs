//! FlowSchema.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{CATCH_ALL, EXEMPT};
use crate::validation::metadata;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

const LAST_PRECEDENCE: i64 = 10_000;
const VERBS: &[&str] = &["create", "delete", "deletecollection", "get", "list", "patch", "proxy", "update", "watch"];
/// Each kind of subject, and the field that describes it.
const SUBJECTS: [(&str, &str); 3] = [("Group", "group"), ("ServiceAccount", "serviceAccount"), ("User", "user")];

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    subresources: &[Subresource::STATUS],
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::string("PriorityLevel", "The level of its requests.", "spec.priorityLevelConfiguration.name"),
        Column::integer("MatchingPrecedence", "The lowest that matches wins.", "spec.matchingPrecedence")
            .typed("string"),
        Column::string_or("DistinguisherMethod", "What tells flows apart.", "spec.distinguisherMethod.type", "<none>"),
        Column::AGE,
        Column::text("MissingPL", "Whether its level does not exist.", |schema| {
            table::or(table::condition(schema, "Dangling").str_at("status"), "?")
        }),
    ],
    ..Resource::new(super::V1, "FlowSchema", "flowschemas", &FlowSchema)
};

/// The spec that a mandatory schema must have.
pub fn fixed_spec(name: &str) -> Option<Value> {
    let (mut spec, groups): (_, &[&str]) = match name {
        EXEMPT => (json!({"matchingPrecedence": 1}), &["system:masters"]),
        CATCH_ALL => (
            json!({"matchingPrecedence": LAST_PRECEDENCE, "distinguisherMethod": {"type": "ByUser"}}),
            &["system:unauthenticated", "system:authenticated"],
        ),
        _ => return None,
    };
    let all = ["*"];
    let rule = json!({
        "subjects": groups.iter().map(|group| json!({"kind": "Group", "group": {"name": group}})).collect::<Value>(),
        "resourceRules": [{"verbs": all, "apiGroups": all, "resources": all, "namespaces": all, "clusterScope": true}],
        "nonResourceRules": [{"verbs": all, "nonResourceURLs": all}],
    });
    spec.set_at("priorityLevelConfiguration.name", name);
    spec.set_at("rules", vec![rule]);
    Some(spec)
}

struct FlowSchema;

impl Strategy for FlowSchema {
    fn default(&self, schema: &mut Value) {
        if schema.int_at("spec.matchingPrecedence") == 0 {
            schema.set_at("spec.matchingPrecedence", 1000);
        }
    }

    fn prepare_update(&self, schema: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            metadata::keep_for_status(schema, old);
        }
    }

    fn validate(&self, schema: Field, _: Context) {
        let (spec, name) = (schema.field("spec"), schema.value.name());
        let precedence = spec.field("matchingPrecedence");
        precedence
            .must(precedence.int() > 0, "must be a positive value")
            .must(precedence.int() <= LAST_PRECEDENCE, "must not be greater than 10000")
            .must(
                precedence.int() != 1 || name == EXEMPT,
                "only the schema named 'exempt' may have matchingPrecedence 1",
            );
        spec.optional("distinguisherMethod").field("type").one_of(&["ByNamespace", "ByUser"]);
        spec.field("priorityLevelConfiguration.name").require("must reference a priority level").dns_subdomain();
        spec.each("rules").for_each(validate_rule);
        if fixed_spec(name).is_some_and(|fixed| fixed != *spec) {
            spec.invalid(&format!("spec of '{name}' must equal the fixed value"));
        }
    }

    fn validate_subresource(&self, schema: Field, _: &Value, _: Context) {
        super::validate_conditions(schema);
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["metadata", "spec"])
    }
}

fn validate_rule(rule: Field) {
    rule.field("subjects").require("subjects must contain at least one value").items().for_each(validate_subject);
    if !rule.has("resourceRules") && !rule.has("nonResourceRules") {
        rule.missing("at least one of resourceRules and nonResourceRules has to be non-empty");
    }
    for resources in rule.each("resourceRules") {
        validate_verbs(resources);
        listed(resources.field("apiGroups").require("resource rules must supply at least one api group"), "api groups");
        listed(resources.field("resources").require("resource rules must supply at least one resource"), "resources");
        let namespaces = resources.field("namespaces");
        namespaces
            .when(!resources.bool_at("clusterScope"))
            .require("resource rules that are not cluster scoped must supply at least one namespace");
        listed(namespaces, "namespaces").items().for_each(|namespace| _ = namespace.dns_label());
    }
    for paths in rule.each("nonResourceRules") {
        validate_verbs(paths);
        let urls = paths.field("nonResourceURLs").require("nonResourceURLs must contain at least one value");
        for url in listed(urls, "non-resource URLs").items() {
            url_fault(url.str()).inspect(|fault| url.invalid(fault));
        }
    }
}

/// A wildcard must stand alone. Returns the list, muted if it has one.
fn listed<'a>(list: Field<'a>, what: &str) -> Field<'a> {
    let has_wildcard = list.strings_at("").any(|item| item == "*");
    if has_wildcard && list.len() > 1 {
        list.invalid(&format!("if '*' is present, must not specify other {what}"));
    }
    list.when(!has_wildcard)
}

fn validate_verbs(rule: Field) {
    let verbs = listed(rule.field("verbs").require("verbs must contain at least one value"), "verbs");
    verbs.items().for_each(|verb| _ = verb.reported_at(verbs).one_of(VERBS));
}

fn url_fault(url: &str) -> Option<&'static str> {
    let faults = [
        (url.is_empty(), "must not be empty"),
        (!url.starts_with('/'), "must start with slash"),
        (url.contains(' '), "must not contain white-space"),
        (url.contains("//"), "must not contain double slash"),
        (url.strip_suffix("/*").unwrap_or(url).contains('*'), "wildcard can only do suffix matching"),
    ];
    faults.into_iter().find_map(|(applies, fault)| applies.then_some(fault))
}

fn validate_subject(subject: Field) {
    if !subject.field("kind").passes(|kind| _ = kind.one_of(&SUBJECTS.map(|(kind, _)| kind))) {
        return;
    }
    for (kind, name) in SUBJECTS {
        if kind != subject.str_at("kind") {
            subject.optional(name).forbidden(&format!("{name} is forbidden when subject kind is not '{kind}'"));
            continue;
        }
        let identity = subject.field(name).require_set(&format!("{name} is required when subject kind is '{kind}'"));
        let name = identity.required("name");
        if kind == "ServiceAccount" {
            name.when(name.str() != "*").dns_subdomain();
            identity.field("namespace").require("must specify namespace for service account").dns_label();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_creates;

    #[test]
    fn rules() {
        let schema = json!({"spec": fixed_spec(CATCH_ALL)});
        #[rustfmt::skip]
        check_creates(&RESOURCE, schema, &[
            ("/spec/matchingPrecedence",              json!(1),            &["spec.matchingPrecedence Invalid"]),
            ("/spec/rules/0/subjects/0/kind",         json!("User"),       &["spec.rules[0].subjects[0].group Forbidden", "spec.rules[0].subjects[0].user Required"]),
            ("/spec/rules/0/resourceRules/0/verbs",   json!(["*", "get"]), &["spec.rules[0].resourceRules[0].verbs Invalid"]),
            ("/spec/rules/0/resourceRules/0/verbs",   json!(["eat"]),      &["spec.rules[0].resourceRules[0].verbs NotSupported"]),
            ("/spec/rules/0/nonResourceRules/0/nonResourceURLs", json!(["/a/*", "/a*"]), &["spec.rules[0].nonResourceRules[0].nonResourceURLs[1] Invalid"]),
        ]);
    }
}
