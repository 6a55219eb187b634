//! Fills in defaults, and checks that a schema's defaults are values that it would accept and keep whole.

use keelson_expressions::Budget;
use keelson_primitives::{FieldErrors, FieldPath, JsonExt};
use serde_json::{Value, json};

use crate::node::{META_FIELDS, Node};
use crate::place::{Faults, Place};
use crate::resources::{self, MetadataCheck};
use crate::{prune, rules, values};

/// Gives each absent member, and each null that is not allowed, its default. Says whether there was any.
pub(crate) fn apply(node: &Node, value: &mut Value) -> bool {
    if !node.holds.defaults {
        return false;
    }
    let mut changed = false;
    if let Some(default) = node.default.as_ref().filter(|_| value.is_null() && !node.nullable) {
        (*value, changed) = (default.clone(), true);
    }
    match (value, &node.items) {
        (Value::Object(members), _) => {
            for (name, property) in &node.properties {
                if let Some(default) = property.default.as_ref().filter(|_| !members.contains_key(name)) {
                    members.insert(name.clone(), default.clone());
                    changed = true;
                }
            }
            for (name, member) in members {
                changed |= node.member(name).is_some_and(|inner| apply(inner, member));
            }
        }
        (Value::Array(items), Some(inner)) => items.iter_mut().for_each(|item| changed |= apply(inner, item)),
        _ => {}
    }
    changed
}

/// Checks the defaults of a structural schema, which is at `path` in its definition.
pub fn check_defaults(schema: &Value, path: &FieldPath, check_metadata: MetadataCheck) -> FieldErrors {
    let mut checker = Checker { check_metadata, budget: Budget::default(), faults: Faults::default() };
    checker.visit(&Node::root(schema), &Place::Root(path.as_str()), true, &[]);
    let mut errors = FieldErrors::new();
    errors.extend(checker.faults.0);
    errors
}

/// One step from a resource towards a value in it: a property, or any item of a list.
type Step<'a> = Option<&'a str>;

struct Checker {
    check_metadata: MetadataCheck,
    budget: Budget,
    faults: Faults,
}

impl Checker {
    /// `in_meta` leads from the nearest resource to this node, if that is in its type or metadata.
    fn visit<'a>(&mut self, node: &'a Node, place: &Place, is_resource: bool, in_meta: &[Step<'a>]) {
        if !node.holds.defaults {
            return;
        }
        let in_meta = if is_resource { &[] } else { in_meta };
        if let Some(default) = &node.default {
            let place = Place::Field(place, "default");
            let mut faults = match in_meta {
                [] => self.check_form(node, default, &place, is_resource),
                steps => self.check_in_metadata(default, &place, steps),
            };
            if faults.is_empty() {
                faults = self.check_value(node, default, &place);
            }
            self.faults.extend(faults.0);
        }
        let properties = Place::Field(place, "properties");
        let named = node.properties.iter().map(|(name, it)| (it, Place::Key(&properties, name), Some(name.as_str())));
        let items = node.items.as_deref().map(|items| (items, Place::Field(place, "items"), None));
        for (child, place, step) in items.into_iter().chain(named) {
            let is_meta = !in_meta.is_empty() || (is_resource && step.is_some_and(|name| META_FIELDS.contains(&name)));
            let steps = if is_meta { [in_meta, &[step]].concat() } else { Vec::new() };
            self.visit(child, &place, child.is_embedded, &steps);
        }
    }

    /// Returns the faults of embedded resources, which end the checks of this default. Unknown fields do not.
    fn check_form(&mut self, node: &Node, default: &Value, place: &Place, is_resource: bool) -> Faults {
        if !prune::unknown_members(node, &mut default.clone(), is_resource).is_empty() {
            self.faults.invalid(place, default, "must not have unknown fields");
        }
        let mut faults = Faults::default();
        if is_resource && !node.is_embedded {
            resources::validate_one(default, place, self.check_metadata, &mut faults);
        }
        resources::validate(node, default, place, self.check_metadata, &mut faults);
        faults
    }

    /// Checks a default for part of a resource's type or metadata by putting it into an otherwise valid resource.
    fn check_in_metadata(&self, default: &Value, place: &Place, steps: &[Step]) -> Faults {
        let wrap = |inner: Value, step: &Step| match *step {
            Some(name) => json!({name: inner}),
            None => json!([inner]),
        };
        let mut resource = json!({"apiVersion": "v1", "kind": "Resource"});
        if let Value::Object(part) = steps.iter().rev().fold(default.clone(), wrap) {
            resource.ensure_object("").extend(part);
        }
        let (mut inner, mut faults) = (Faults::default(), Faults::default());
        resources::validate_one(&resource, &Place::ROOT, self.check_metadata, &mut inner);
        if !inner.is_empty() {
            let causes: Vec<_> = inner.0.iter().map(ToString::to_string).collect();
            faults.invalid(place, default, &format!("must result in valid metadata: {}", causes.join(", ")));
        }
        faults
    }

    /// A default must pass the rules both when it stays as it is and when it is first set.
    fn check_value(&mut self, node: &Node, default: &Value, place: &Place) -> Faults {
        let mut faults = values::validate(node, default, None, place);
        for old in [Some(default), None] {
            if faults.is_empty() {
                faults = rules::evaluate_strictly(node, default, old, place, &mut self.budget);
            }
        }
        faults
    }
}
