//! Checks the expressions of a policy against the types of the objects that they will see.

use std::collections::BTreeSet;

use keelson_expressions::{CompileError, Declaration, Environment};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

/// A kind with the type of its objects.
pub struct Kind {
    pub api_version: String,
    pub kind: String,
    pub declaration: Declaration,
}

/// The group, version and plural of each resource that the rules name in full.
pub fn named_resources(spec: &Value) -> BTreeSet<(&str, &str, &str)> {
    let mut named = BTreeSet::new();
    for rule in spec.items_at("matchConstraints.resourceRules") {
        let exact = |list| rule.strings_at(list).filter(|name: &&str| !name.contains(['*', '/'])).take(MAX_NAMES);
        for group in exact("apiGroups") {
            for version in exact("apiVersions") {
                named.extend(exact("resources").map(|plural| (group, version, plural)));
            }
        }
    }
    named
}

/// Of each list in a rule, whose product could otherwise be huge.
const MAX_NAMES: usize = 20;

/// The `expressionWarnings` of a policy. `base` has the variables that do not depend on the kind.
pub fn warnings(spec: &Value, base: &Environment, kinds: &[Kind]) -> Vec<Value> {
    let environments: Vec<_> = kinds.iter().map(|kind| environment(spec, base, &kind.declaration)).collect();
    let mut warnings = Vec::new();
    for (index, validation) in spec.items_at("validations").iter().enumerate() {
        for field in ["expression", "messageExpression"].into_iter().filter(|field| validation.has(field)) {
            let fault = |(Kind { api_version, kind, .. }, environment): (&Kind, &Environment)| {
                let Err(CompileError::Invalid(report)) = environment.compile(validation.str_at(field)) else {
                    return None;
                };
                let slash = if api_version.contains('/') { "" } else { "/" };
                Some(format!("{slash}{api_version}, Kind={kind}: {report}\n"))
            };
            let faults: Vec<_> = kinds.iter().zip(&environments).filter_map(fault).collect();
            if !faults.is_empty() {
                warnings.push(
                    json!({"fieldRef": format!("spec.validations[{index}].{field}"), "warning": faults.join("\n")}),
                );
            }
        }
    }
    warnings
}

fn environment(spec: &Value, base: &Environment, object: &Declaration) -> Environment {
    let typed = base.clone().variable("object", object.clone()).variable("oldObject", object.clone());
    spec.items_at("variables").iter().fold(typed, |environment, variable| {
        // As upstream, a variable that does not fit the kind is not reported, and may be anything.
        match environment.compile(variable.str_at("expression")).or_else(|_| environment.compile("dyn(0)")) {
            Ok(program) => environment.define(variable.str_at("name"), program),
            Err(_) => environment,
        }
    })
}
