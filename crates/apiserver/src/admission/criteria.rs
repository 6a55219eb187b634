//! Which requests a webhook, a policy or a binding is for: rules and selectors.

use keelson_admission::Operation;
use keelson_primitives::{JsonExt, Selector, SelectorError, Status};
use serde_json::Value;

use super::{Attributes, Version};

/// What rules look at.
#[derive(Clone, Copy)]
struct Facts<'a> {
    operation: &'a str,
    group: &'a str,
    version: &'a str,
    resource: &'a str,
    subresource: &'a str,
    name: &'a str,
    is_namespaced: bool,
}

struct Rule {
    operations: Vec<String>,
    groups: Vec<String>,
    versions: Vec<String>,
    resources: Vec<String>,
    /// Empty for any.
    names: Vec<String>,
    /// `None` for either scope.
    is_namespaced: Option<bool>,
}

impl Rule {
    fn new(rule: &Value) -> Self {
        let [operations, groups, versions, resources, names] =
            ["operations", "apiGroups", "apiVersions", "resources", "resourceNames"]
                .map(|field| rule.strings_at(field).map(str::to_owned).collect());
        let is_namespaced = match rule.str_at("scope") {
            "Namespaced" => Some(true),
            "Cluster" => Some(false),
            _ => None,
        };
        Self { operations, groups, versions, resources, names, is_namespaced }
    }

    fn matches(&self, facts: Facts<'_>) -> bool {
        let fits = |pattern: &str, actual| pattern == "*" || pattern == actual;
        let any = |patterns: &[String], actual| patterns.iter().any(|pattern| fits(pattern, actual));
        let is_the_resource = |pattern: &String| {
            let (resource, subresource) = pattern.split_once('/').unwrap_or((pattern, ""));
            fits(resource, facts.resource) && fits(subresource, facts.subresource)
        };
        self.resources.iter().any(is_the_resource)
            && any(&self.operations, facts.operation)
            && any(&self.groups, facts.group)
            && any(&self.versions, facts.version)
            && self.is_namespaced.is_none_or(|wanted| wanted == facts.is_namespaced)
            && (self.names.is_empty() || self.names.iter().any(|name| name == facts.name))
    }
}

/// The rules and selectors of a webhook, or a `MatchResources`.
pub struct Criteria {
    /// `None` for any resource.
    rules: Option<Vec<Rule>>,
    exclusions: Vec<Rule>,
    is_exact: bool,
    namespaces: Result<Selector, SelectorError>,
    objects: Result<Selector, SelectorError>,
}

impl Criteria {
    /// Without rules, a webhook matches nothing and a `MatchResources` any resource.
    pub fn new(source: &Value) -> Self {
        let rules = |field| source.items_at(field).iter().map(Rule::new).collect::<Vec<_>>();
        let selector = |field| source.opt_at(field).map_or(Ok(Selector::everything()), Selector::from_json);
        Self {
            rules: match source.has("clientConfig") {
                true => Some(rules("rules")),
                false => Some(rules("resourceRules")).filter(|rules| !rules.is_empty()),
            },
            exclusions: rules("excludeResourceRules"),
            is_exact: source.str_at("matchPolicy") == "Exact",
            namespaces: selector("namespaceSelector"),
            objects: selector("objectSelector"),
        }
    }

    /// The version in which the request is wanted, if it is. A selector's error counts only if all else matches.
    pub fn select(&self, attributes: &Attributes<'_>, object: &Value) -> Result<Option<Version>, Status> {
        let version = match &self.rules {
            Some(rules) => self.first_match(rules, attributes),
            None => Some(Version { served: attributes.call.served.clone() }),
        };
        if version.is_none() || self.first_match(&self.exclusions, attributes).is_some() {
            return Ok(None);
        }
        match (self.selects_namespace(attributes, object), self.selects_object(attributes, object)) {
            (Ok(false), _) | (_, Ok(false)) => Ok(None),
            (namespace, object) => namespace.and(object).map(|_| version),
        }
    }

    /// The request's own version if any rule names it, or else the first equivalent of the earliest rule.
    fn first_match(&self, rules: &[Rule], attributes: &Attributes<'_>) -> Option<Version> {
        let (call, target) = (attributes.call, &attributes.call.target);
        let facts = Facts {
            operation: attributes.operation(),
            group: target.group,
            version: target.version,
            resource: target.resource,
            subresource: target.subresource,
            name: attributes.name(),
            is_namespaced: !target.namespace.is_empty(),
        };
        if rules.iter().any(|rule| rule.matches(facts)) {
            return Some(Version { served: call.served.clone() });
        }
        if self.is_exact || rules.is_empty() {
            return None;
        }
        let versions = call.server.registry.versions_of(call.served);
        let served = rules.iter().find_map(|rule| {
            versions.iter().find(|other| {
                let resource = &other.resource;
                rule.matches(Facts { group: &resource.group, version: &resource.version, ..facts })
                    && (facts.subresource.is_empty() || resource.subresource(facts.subresource).is_some())
            })
        });
        served.map(|served| Version { served: served.clone() })
    }

    fn selects_namespace(&self, attributes: &Attributes<'_>, object: &Value) -> Result<bool, Status> {
        let (request, name) = (attributes.request, attributes.namespace());
        if name.is_empty() && !attributes.is_namespace() {
            return Ok(true);
        }
        let selector = self.namespaces.as_ref().map_err(Status::internal)?;
        if selector.is_empty() {
            return Ok(true);
        }
        if attributes.is_namespace() && request.subresource.is_empty() && request.operation != Operation::Delete {
            return Ok(selector.matches(object.at("metadata.labels")));
        }
        let namespace = attributes.call.server.registry.builtin("namespaces").collection.get("", name);
        Ok(selector.matches(namespace.ok_or_else(|| Status::not_found("namespaces", name))?.labels()))
    }

    /// Either the new or the old object may match. What has no metadata, such as the options of an exec, never does.
    fn selects_object(&self, attributes: &Attributes<'_>, object: &Value) -> Result<bool, Status> {
        let selector = self.objects.as_ref().map_err(Status::internal)?;
        let is_selected = |object: &Value| !object.is_null() && selector.matches(object.at("metadata.labels"));
        let has_metadata = attributes.request.operation != Operation::Connect;
        Ok(selector.is_empty()
            || (has_metadata && (is_selected(object) || attributes.request.old.is_some_and(is_selected))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rule_matches_by_every_part() {
        let (operation, group, version, resource) = ("UPDATE", "", "v1", "pods");
        let whole = Facts { operation, group, version, resource, subresource: "", name: "a", is_namespaced: true };
        #[rustfmt::skip]
        let cases = [
            ("resources",     json!(["pods"]),        [true, false]),
            ("resources",     json!(["*"]),           [true, false]),
            ("resources",     json!(["*/*"]),         [true, true]),
            ("resources",     json!(["pods/*"]),      [true, true]),
            ("resources",     json!(["*/status"]),    [false, true]),
            ("resources",     json!(["nodes/*"]),     [false, false]),
            ("operations",    json!(["CREATE"]),      [false, false]),
            ("apiGroups",     json!(["apps"]),        [false, false]),
            ("apiVersions",   json!(["v2", "v1"]),    [true, true]),
            ("scope",         json!("Cluster"),       [false, false]),
            ("scope",         json!("Namespaced"),    [true, true]),
            ("resourceNames", json!(["*", "b"]),      [false, false]),
        ];
        for (field, value, expected) in cases {
            let mut rule = json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]});
            rule[field] = value;
            let matched = [whole, Facts { subresource: "status", ..whole }].map(|it| Rule::new(&rule).matches(it));
            assert_eq!(matched, expected, "{rule}");
        }
    }
}
