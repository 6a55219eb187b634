//! Checks a value against the OpenAPI keywords of a structural schema.

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{INT_OR_STRING, formats, pattern};
use crate::Field;
use crate::validation::Walk;

/// The schema of an object's field, by name or as one of its additional properties; `null` if it has none.
pub fn property<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema.at("properties").get(name).unwrap_or_else(|| schema.at("additionalProperties"))
}

pub fn validate(value: Field, schema: &Value) {
    validate_type(value, schema);
    if let Some(allowed) =
        schema.at("enum").as_array().filter(|allowed| !allowed.iter().any(|it| is_same(it, value.value)))
    {
        let names: Vec<_> = allowed.iter().map(|it| it.as_str().map_or_else(|| it.to_string(), Into::into)).collect();
        value.not_supported(&names.iter().map(String::as_str).collect::<Vec<_>>());
    }
    match value.value {
        Value::Null => return,
        Value::Bool(_) => {}
        Value::Number(number) => validate_number(value, number.as_f64().unwrap_or_default(), schema),
        Value::String(text) => validate_string(value, text, schema),
        Value::Array(_) => {
            validate_size(value, schema, ["minItems", "maxItems"], "items");
            value.items().for_each(|item| validate(item, schema.at("items")));
        }
        Value::Object(_) => validate_object(value, schema),
    }
    validate_clauses(value, schema);
}

fn is_same(left: &Value, right: &Value) -> bool {
    left == right || (left.is_number() && left.as_f64() == right.as_f64())
}

fn validate_type(value: Field, schema: &Value) {
    let found = match value.value {
        Value::Null if schema.bool_at("nullable") => return,
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    };
    let wanted = if schema.bool_at(INT_OR_STRING) { "integer,string" } else { schema.str_at("type") };
    let fits = wanted.is_empty() || wanted.contains(found) || (wanted, found) == ("number", "integer");
    value.when(!fits).wrong_type(&format!("in body must be of type {wanted}: {found:?}"));
}

fn validate_number(value: Field, number: f64, schema: &Value) {
    for (bound, exclusive, sign, side) in
        [("minimum", "exclusiveMinimum", 1.0, "greater"), ("maximum", "exclusiveMaximum", -1.0, "less")]
    {
        let Some(limit) = schema.at(bound).as_f64() else { continue };
        let margin = (number - limit) * sign;
        if schema.bool_at(exclusive) {
            value.must(margin > 0.0, &format!("in body should be {side} than {limit}"));
        } else {
            value.must(margin >= 0.0, &format!("in body should be {side} than or equal to {limit}"));
        }
    }
    if let Some(factor) = schema.at("multipleOf").as_f64() {
        // Decimal fractions are not exact in binary.
        let times = number / factor;
        value.must(
            factor > 0.0 && (times - times.round()).abs() < 1e-9,
            &format!("in body should be a multiple of {factor}"),
        );
    }
    let fits = schema.str_at("format") != "int32" || (f64::from(i32::MIN)..=f64::from(i32::MAX)).contains(&number);
    value.must(fits, "in body must be of type integer with format int32");
}

fn validate_string(value: Field, text: &str, schema: &Value) {
    let (length, wanted) = (text.chars().count() as i64, schema.str_at("pattern"));
    if let Some(max) = schema.i64_at("maxLength").filter(|max| length > *max) {
        value.too_long(usize::try_from(max).unwrap_or_default());
    } else if length < schema.int_at("minLength") {
        value.invalid(&format!("in body should be at least {} chars long", schema.int_at("minLength")));
    } else if !wanted.is_empty() && !pattern::matches(wanted, text) {
        value.invalid(&format!("in body should match '{wanted}'"));
    }
    let format = schema.str_at("format");
    value.when(!formats::accepts(format, text)).wrong_type(&format!("in body must be of type {format}: {text:?}"));
}

fn validate_size(value: Field, schema: &Value, [min, max]: [&str; 2], what: &str) {
    let (size, min) = (value.len() as i64, schema.int_at(min));
    value.must(size >= min, &format!("in body should have at least {min} {what}"));
    if let Some(max) = schema.i64_at(max).filter(|max| size > *max) {
        value.too_many(usize::try_from(max).unwrap_or_default());
    }
}

fn validate_object(object: Field, schema: &Value) {
    validate_size(object, schema, ["minProperties", "maxProperties"], "properties");
    for name in schema.strings_at("required").filter(|name| object.get(name).is_none()) {
        object.member(name).missing("");
    }
    for (name, _) in object.value.entries_at("") {
        match property(schema, name) {
            Value::Bool(false) => object.invalid_value(name, "in body is a forbidden property"),
            inner => validate(object.member(name), inner),
        }
    }
}

fn validate_clauses(value: Field, schema: &Value) {
    let faults = |clause: &Value| Walk::errors(value.value, |value| validate(value, clause)).len();
    let mut all = true;
    for clause in schema.items_at("allOf") {
        all &= value.passes(|value| validate(value, clause));
    }
    value.must(all, "must validate all the schemas (allOf)");
    for (keyword, most, rule) in [
        ("anyOf", usize::MAX, "must validate at least one schema (anyOf)"),
        ("oneOf", 1, "must validate one and only one schema (oneOf)"),
    ] {
        let passed = schema.items_at(keyword).iter().filter(|clause| faults(clause) == 0).count();
        value.when(schema.has(keyword)).must((1..=most).contains(&passed), rule);
    }
    value.must(schema.opt_at("not").is_none_or(|clause| faults(clause) > 0), "must not validate the schema (not)");
}
