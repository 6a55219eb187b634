//! The fields that say which requests a webhook or policy applies to.

use keelson_primitives::{JsonExt, names};
use serde_json::{Value, json};

use super::Phase;
use crate::Field;
use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::validation::environments::{Compiler, Purpose};
use crate::validation::expression::require_expression;
use crate::validation::selector::validate_label_selector;

const MAX_CONDITIONS: usize = 64;
const RULE_LISTS: [&str; 3] = ["rules", "resourceRules", "excludeResourceRules"];

/// Defaults a webhook or a `MatchResources`.
pub fn default_matching(holder: &mut Value) {
    holder
        .or_set("matchPolicy", "Equivalent")
        .or_set("namespaceSelector", json!({}))
        .or_set("objectSelector", json!({}));
    for list in RULE_LISTS {
        holder.each(list, |rule| _ = rule.or_set("scope", "*"));
    }
}

/// Checks the rules and selectors of a webhook or a `MatchResources`.
pub fn validate_matching(holder: Field) {
    holder.field("matchPolicy").one_of(&["Equivalent", "Exact"]);
    holder.field("namespaceSelector").check(validate_label_selector);
    holder.field("objectSelector").check(validate_label_selector);
    RULE_LISTS.into_iter().flat_map(|list| holder.each(list)).for_each(validate_rule);
}

/// Checks the `MatchResources` of a policy or a binding. A deletion has no object to mutate.
pub fn validate_match_resources(resources: Field, phase: Phase) {
    validate_matching(resources);
    let rules = resources.optional("resourceRules").when(phase == Phase::Mutating);
    for operation in rules.items().flat_map(|rule| rule.each("operations")) {
        operation.reported_at(rules.field("operations")).one_of(&["*", "CONNECT", "CREATE", "UPDATE"]);
    }
}

/// Checks a list of `MatchCondition`.
pub fn validate_match_conditions(conditions: Field, compiler: &Compiler) {
    conditions.max_items(MAX_CONDITIONS);
    let mut names = Seen::new();
    for condition in conditions.items() {
        require_expression(condition.field("expression"), "", compiler, Purpose::MatchCondition);
        condition.required("name").qualified_name().unique(&mut names);
    }
}

fn validate_rule(rule: Field) {
    let mut seen = Seen::new();
    for name in rule.each("resourceNames") {
        name.format(names::path_segment).unique(&mut seen);
    }
    for (name, what) in [("operations", "operations"), ("apiGroups", "API groups"), ("apiVersions", "API versions")] {
        let list = rule.required(name);
        let is_mixed = list.len() > 1 && list.strings_at("").any(|item| item == "*");
        list.when(is_mixed).invalid(&format!("if '*' is present, must not specify other {what}"));
    }
    rule.each("operations").for_each(|verb| _ = verb.one_of(&["*", "CONNECT", "CREATE", "DELETE", "UPDATE"]));
    rule.each("apiVersions").for_each(|version| _ = version.require(""));
    rule.required("resources").check(validate_resources);
    rule.field("scope").one_of(&["*", "Cluster", "Namespaced"]);
}

/// Refuses what a wildcard already covers. As upstream, it sees only wildcards that come first.
fn validate_resources(resources: Field) {
    let mut earlier = Seen::new();
    for item in resources.items() {
        let Some((resource, subresource)) = item.require("").str().split_once('/') else { continue };
        for wildcard in [(resource, "*"), ("*", subresource)].into_iter().filter(|pair| earlier.contains(*pair)) {
            item.invalid(&format!("if '{}/{}' is present, must not specify {}", wildcard.0, wildcard.1, item.str()));
        }
        earlier.insert((resource, subresource));
    }
    let has_others = resources.len() > 1 && earlier.contains(("*", "*"));
    resources.must(!has_others, "if '*/*' is present, must not specify other resources");
    let mut plain = resources.strings_at("").filter(|name| !name.is_empty() && !name.contains('/'));
    let is_covered = plain.any(|name| name == "*") && plain.last().is_some_and(|name| name != "*");
    resources.must(!is_covered, "if '*' is present, must not specify other resources without subresources");
}
