//! Checks the rules of a definition: they must compile, and be cheap enough on the largest object.

use keelson_expressions::Declaration;
use keelson_primitives::{FieldError, FieldErrorKind, FieldErrors, FieldPath};
use keelson_schema::ListType;
use serde_json::Value;

use super::{OLD_SELF, RULES, Rule, Rules};
use crate::node::Node;
use crate::place::Place;

/// The highest estimated cost of one rule over all the values that it applies to.
const RULE_COST_LIMIT: u64 = 10_000_000;
const SCHEMA_COST_LIMIT: u64 = 100_000_000;
/// How many of the dearest expressions are named when a schema costs too much.
const BLAMED: usize = 4;

/// Checks the rules of a structural schema, which is at `path` in its definition.
pub fn check_rules(schema: &Value, path: &FieldPath) -> FieldErrors {
    let mut checker = Checker::default();
    let scope = Scope { occurrences: Some(1), unkeyed_list: None };
    checker.visit(&Node::root(schema), &Place::Root(path.as_str()), scope);
    let Checker { mut errors, mut costs } = checker;
    let total = costs.iter().fold(0_u64, |total, (cost, _)| total.saturating_add(*cost));
    if total > SCHEMA_COST_LIMIT {
        costs.sort_by_key(|(cost, _)| std::cmp::Reverse(*cost));
        for (_, path) in costs.into_iter().take(BLAMED).filter(|(cost, _)| *cost >= SCHEMA_COST_LIMIT / 100) {
            errors.forbidden(
                path,
                "contributed to estimated rule cost total exceeding cost limit for entire OpenAPIv3 schema",
            );
        }
        let what = "x-kubernetes-validations estimated rule cost total for entire OpenAPIv3 schema";
        errors.forbidden(path, excess(what, total, SCHEMA_COST_LIMIT));
    }
    errors
}

/// What the nodes above mean for a node.
#[derive(Clone, Copy)]
struct Scope<'a> {
    /// How many values of one object can have this schema, if every list and map around it is bounded.
    occurrences: Option<u64>,
    /// The outermost list around it whose items have no predecessors.
    unkeyed_list: Option<&'a Place<'a>>,
}

#[derive(Default)]
struct Checker {
    errors: FieldErrors,
    costs: Vec<(u64, FieldPath)>,
}

impl Checker {
    fn visit(&mut self, node: &Node, place: &Place, scope: Scope) {
        if !node.holds.rules {
            return;
        }
        for (name, property) in &node.properties {
            self.visit(property, &Place::Key(&Place::Field(place, "properties"), name), scope);
        }
        let bound = node.constraints.max_elements(node.kind);
        let occurrences = scope.occurrences.zip(bound).map(|(outer, inner)| outer.saturating_mul(inner));
        if let Some(values) = node.additional.schema() {
            self.visit(values, &Place::Field(place, "additionalProperties"), Scope { occurrences, ..scope });
        }
        if let Some(items) = &node.items {
            let unkeyed_list = scope.unkeyed_list.or((node.list_type != ListType::Map).then_some(place));
            self.visit(items, &Place::Field(place, "items"), Scope { occurrences, unkeyed_list });
        }
        if let Some(rules) = &node.rules {
            self.check_all(rules, place.path().field(RULES), scope);
        }
    }

    fn check_all(&mut self, rules: &Rules, path: FieldPath, scope: Scope) {
        let Some(declaration) = &rules.declaration else {
            let detail = "failed to construct type information for x-kubernetes-validations rules: \
                          the schema has no type that CEL can use";
            let kind = FieldErrorKind::Internal;
            return self.errors.push(FieldError { path, kind, value: None, detail: detail.to_owned() });
        };
        for (index, rule) in rules.all.iter().enumerate().filter(|(_, rule)| !rule.is_blank()) {
            self.check(rule, declaration, &path.index(index), scope);
        }
    }

    fn check(&mut self, rule: &Rule, declaration: &Declaration, path: &FieldPath, scope: Scope) {
        let (source, compiled) = (rule.condition.source.as_str(), rule.program(declaration));
        match compiled {
            Err(fault) => self.errors.invalid(path.field("rule"), source, fault),
            Ok(program) => {
                let occurrences = scope.occurrences.unwrap_or_else(|| declaration.max_occurrences());
                self.charge(path, "rule", program.estimated_cost().max.saturating_mul(occurrences));
                match rule.message_expression.as_ref().zip(rule.message_program(declaration)) {
                    Some((_, Ok(message))) => self.charge(path, "messageExpression", message.estimated_cost().max),
                    Some((message, Err(fault))) => {
                        self.errors.invalid(path.field("messageExpression"), message.source.as_str(), fault);
                    }
                    None => {}
                }
            }
        }
        let is_transition = compiled.as_ref().is_ok_and(|program| program.uses(OLD_SELF));
        if let Some(list) = scope.unkeyed_list.filter(|_| is_transition) {
            let rule = "oldSelf cannot be used on the uncorrelatable portion of the schema within";
            self.errors.invalid(path.field("rule"), source, format!("{rule} {}", list.path()));
        }
        if let Some(value) = rule.optional_old_self.filter(|_| !is_transition) {
            self.errors.invalid(path.field("optionalOldSelf"), value, "may not be set if oldSelf is not used in rule");
        }
    }

    fn charge(&mut self, rule: &FieldPath, field: &str, cost: u64) {
        let path = rule.field(field);
        if cost > RULE_COST_LIMIT {
            self.errors.forbidden(&path, excess(&format!("estimated {field} cost"), cost, RULE_COST_LIMIT));
        }
        self.costs.push((cost, path));
    }
}

fn excess(what: &str, cost: u64, limit: u64) -> String {
    let factor = match cost as f64 / limit as f64 {
        factor if factor > 100.0 => "more than 100x".to_owned(),
        factor if factor < 1.5 => format!("{factor:.6}x"),
        factor => format!("{factor:.1}x"),
    };
    format!(
        "{what} exceeds budget by factor of {factor} (try simplifying the rule, or adding maxItems, maxProperties, \
         and maxLength where arrays, maps, and strings are declared)"
    )
}
