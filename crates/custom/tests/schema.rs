//! What a schema does to objects, and what is refused in a schema.

use keelson_custom::{ScalePaths, Schema, Write, check_defaults, check_rules};
use keelson_primitives::{FieldErrors, JsonExt};
use keelson_schema::{ListType, Shape};
use serde_json::Value;

fn yaml(text: &str) -> Value {
    let text = text.replace("x-", "x-kubernetes-").replace("preserve", "preserve-unknown-fields");
    keelson_schema::yaml::decode(text.as_bytes()).unwrap().value
}

/// A resource whose only field, `f`, has this schema.
fn around(field: &str) -> Value {
    yaml(&format!("{{type: object, properties: {{f: {field}}}}}"))
}

fn object(field: &str) -> Value {
    yaml(&format!("{{f: {field}}}"))
}

fn check_metadata(metadata: &Value) -> FieldErrors {
    let mut errors = FieldErrors::new();
    if metadata.str_at("name").contains('/') {
        errors.invalid("name", metadata.str_at("name"), "may not contain '/'");
    }
    errors
}

const CREATE: Write = Write { old: None, status_only: false, scale: None, check_metadata };

fn causes(errors: &FieldErrors) -> String {
    errors.iter().map(|error| format!("{} {:?}", error.path, error.kind)).collect::<Vec<_>>().join(", ")
}

fn validate(schema: &str, object: &Value, write: &Write) -> (FieldErrors, Vec<String>) {
    let mut errors = FieldErrors::new();
    let warnings = Schema::new(around(schema)).validate(object, write, &mut errors);
    (errors, warnings)
}

const KEYED: &str = "type: array, x-list-type: map, x-list-map-keys: [k]";
const EMBEDDED: &str = "{type: object, x-embedded-resource: true, x-preserve: true}";

#[test]
fn a_body_is_pruned_and_defaulted() {
    let nullable = "{type: object, properties: {a: {type: string}, b: {type: string, nullable: true, default: d}}}";
    #[rustfmt::skip]
    let cases = [
        ("{type: object, properties: {a: {type: integer}}}", "{a: 1.0, z: 1}", "{a: 1}", "f.z"),
        ("{type: object, x-preserve: true, properties: {a: {type: object}}}", "{a: {z: 1}, z: {v: null}}", "{a: {}, z: {v: null}}", "f.a.z"),
        ("{type: array, x-preserve: true, items: {type: object}}", "[{z: 1}]", "[{z: 1}]", ""),
        ("{type: object, additionalProperties: true}", "{a: [{z: 1}], b: 1}", "{a: [{}], b: 1}", "f.a[0].z"),
        (nullable, "{a: null, b: null}", "{b: null}", ""),
        (nullable, "{}", "{b: d}", ""),
        ("{type: array, items: {type: object, default: {}, properties: {a: {default: 1}}}}", "[null]", "[{a: 1}]", ""),
        (EMBEDDED, "{kind: K, metadata: {name: a, labels: {}, z: 1}}", "{kind: K, metadata: {name: a}}", "f.metadata.z"),
    ];
    for (schema, sent, kept, unknown) in cases {
        let (schema, mut value) = (Schema::new(around(schema)), object(sent));
        assert_eq!(schema.normalize(&mut value).unwrap().unknown.join(" "), unknown, "{sent}");
        schema.apply_defaults(&mut value);
        assert_eq!(value, object(kept), "{sent}");
        assert!(!schema.read(&mut value), "{sent}");
    }
}

#[test]
fn an_applied_null_is_left_for_validation() {
    let (schema, mut value) = (Schema::new(around("{type: string}")), yaml("{f: null, z: 1}"));
    schema.normalize_applied(&mut value).unwrap();
    assert_eq!(value, object("null"));
}

#[test]
fn malformed_embedded_metadata_is_refused_in_a_body_and_dropped_from_storage() {
    let (schema, mut value) = (Schema::new(around(EMBEDDED)), object("{kind: K, metadata: {name: a, labels: 1}}"));
    assert!(schema.normalize(&mut value.clone()).unwrap_err().to_string().contains("f.metadata"));
    assert!(schema.read(&mut value));
    assert_eq!(value, object("{kind: K, metadata: {name: a}}"));
}

#[test]
fn each_keyword_has_its_path_and_cause() {
    let keyed = format!("{{{KEYED}, items: {{type: object}}}}");
    #[rustfmt::skip]
    let cases = [
        ("{type: integer}",                                  "1.5",          "f TypeInvalid"),
        ("{type: number, multipleOf: 0.5}",                  "1.25",         "f Invalid"),
        ("{type: integer}",                                  "9223372036854775807", ""),
        ("{type: number, multipleOf: 0.1}",                  "0.3",          ""),
        ("{type: integer, maximum: 2, exclusiveMaximum: true}", "2",         "f Invalid"),
        ("{x-int-or-string: true}",                          "true",         "f TypeInvalid"),
        ("{type: string, maxLength: 1, pattern: ^b}",        "aa",           "f TooLong"),
        ("{type: string, maxLength: 1, pattern: '^\\w'}",    "é",            "f Invalid"),
        ("{type: string, format: date}",                     "soon",         "f TypeInvalid"),
        ("{type: string, nullable: true, enum: [a]}",        "null",         "f NotSupported"),
        ("{type: array, maxItems: 0, items: {type: string}}", "[null]",      "f[0] TypeInvalid, f TooMany"),
        ("{type: object, additionalProperties: {minimum: 1}}", "{a: 0}",     "f.a Invalid"),
        ("{oneOf: [{required: [a]}, {required: [b]}]}",      "{}",           "<nil> Invalid, f.a Required"),
        ("{oneOf: [{required: [a]}, {required: [b]}]}",      "{a: 1, b: 1}", "<nil> Invalid"),
        ("{anyOf: [{minLength: 9}, {format: ipv4}]}",        "a",            "<nil> Invalid, f TypeInvalid"),
        ("{allOf: [{minimum: 2}], not: {enum: [1]}}",        "1",            "f Invalid, <nil> Invalid, <nil> Invalid"),
        ("{type: array, x-list-type: set}",                  "[1, 1, 1]",    "f[1] Duplicate"),
        (&keyed,                                             "[{k: a}, {k: b}, {k: a, v: 1}]", "f[2] Duplicate"),
        (EMBEDDED, "{kind: a_, metadata: {name: a/}}", "f.apiVersion Required, f.kind Invalid, f.metadata.name Invalid"),
    ];
    for (schema, value, expected) in cases {
        assert_eq!(causes(&validate(schema, &object(value), &CREATE).0), expected, "{schema} on {value}");
    }
}

#[test]
fn a_false_rule_says_why() {
    #[rustfmt::skip]
    let cases = [
        ("rule: self.a > 1",                                        "f: Invalid value: failed rule: self.a > 1"),
        ("rule: 'false', message: m, reason: FieldValueForbidden",  "f: Forbidden: m"),
        ("rule: 'false', messageExpression: string(self.a), fieldPath: .a", "f.[a]: Invalid value: 1"),
        ("rule: 'false', messageExpression: string(self.b), message: m", "f: Invalid value: m"),
        ("rule: oldSelf.hasValue(), optionalOldSelf: true, message: m", "f: Invalid value: m"),
        ("rule: self.b > 1, message: m", "f: Invalid value: \"object\": no such key: b evaluating rule: m"),
        ("rule: self != oldSelf && false",                          "[]"),
    ];
    for (rule, expected) in cases {
        let schema = format!("{{type: object, additionalProperties: {{type: integer}}, x-validations: [{{{rule}}}]}}");
        assert_eq!(validate(&schema, &object("{a: 1}"), &CREATE).0.to_string(), expected);
    }
}

#[test]
fn rules_do_not_run_on_a_malformed_object_nor_past_the_cost_limit() {
    let rules = "[{rule: 'self.all(a, self.all(b, a == b))'}, {rule: 'false'}]";
    let schema = format!("{{type: array, items: {{type: integer}}, x-validations: {rules}}}");
    assert_eq!(causes(&validate(&schema, &object("[a]"), &CREATE).0), "f[0] TypeInvalid, <nil> Invalid");
    let (errors, _) = validate(&schema, &serde_json::json!({"f": vec![0; 500]}), &CREATE);
    assert!(errors.len() == 1 && errors[0].detail.contains("call cost exceeds limit"), "{errors}");
}

#[test]
fn an_update_is_forgiven_only_what_it_leaves_alone() {
    let rule = |rule: &str| format!("{{type: integer, x-validations: [{{rule: {rule}}}]}}");
    let (small, growing) = (rule("self < 1"), rule("self > oldSelf"));
    let fields = format!("{{k: {{type: string}}, v: {{type: integer, maximum: 0}}, r: {small}, t: {growing}}}");
    let keyed = format!("{{{KEYED}, items: {{type: object, properties: {fields}}}}}");
    let atomic = format!("{{type: array, items: {small}}}");
    #[rustfmt::skip]
    let cases = [
        (&*keyed,  "[{k: a, v: 1, r: 1}]", "[{k: b}, {k: a, v: 1, r: 1}]", "", 1),
        (&*keyed,  "[{k: a, v: 1, r: 1}]", "[{k: b, v: 1, r: 1, t: 0}]",   "f[0].v Invalid, f[0].r Invalid", 0),
        (&*keyed,  "[{k: a, t: 1}]",       "[{k: a, t: 1}]",               "f[0].t Invalid", 0),
        (&*atomic, "[1, 0]",               "[1, 0]",                       "", 1),
        (&*atomic, "[1, 0]",               "[1]",                          "f[0] Invalid", 0),
        ("{type: array, x-list-type: set}", "[1, 1]", "[2, 2]",            "", 0),
    ];
    for (schema, old, new, expected, warned) in cases {
        let (errors, warnings) = validate(schema, &object(new), &Write { old: Some(&object(old)), ..CREATE });
        assert_eq!((causes(&errors).as_str(), warnings.len()), (expected, warned), "{old} to {new}");
    }
}

#[test]
fn a_status_write_is_judged_by_its_status() {
    let scale = ScalePaths { spec_replicas: ".f.r", status_replicas: ".status.r", label_selector: ".status.l" };
    let value = yaml("{f: {r: -1}, status: {r: 2147483648, l: 1}}");
    let found = |status_only| {
        causes(&validate("{type: string}", &value, &Write { status_only, scale: Some(scale), ..CREATE }).0)
    };
    assert_eq!(found(true), ".status.r Invalid, .status.l Invalid");
    assert_eq!(found(false), "f TypeInvalid, .f.r Invalid, .status.r Invalid, .status.l Invalid");
}

#[test]
fn the_type_tells_apply_how_to_merge() {
    let schema =
        Schema::new(around(&format!("{{{KEYED}, items: {{type: object, properties: {{k: {{default: a}}}}}}}}")));
    assert_eq!(schema.ty().field("metadata").unwrap().ty().name(), "ObjectMeta");
    let list = schema.ty().field("f").unwrap().ty();
    assert_eq!((list.list_type(), list.list_keys().collect()), (ListType::Map, vec!["k"]));
    let Shape::List(item) = list.shape() else { panic!("{list:?}") };
    assert_eq!(item.field("k").unwrap().default(), Some("a".into()));
}

#[test]
fn a_definition_needs_sound_rules_and_defaults() {
    let quadratic = "items: {type: integer}, x-validations: [{rule: 'self.all(a, self.all(b, a == b))'}]";
    #[rustfmt::skip]
    let cases = [
        ("type: integer, x-validations: [{rule: self}]", "rules[0].rule Invalid"),
        ("type: integer, x-validations: [{rule: 'true', messageExpression: self}]", "rules[0].messageExpression Invalid"),
        ("type: integer, x-validations: [{rule: 'true', optionalOldSelf: true}]", "rules[0].optionalOldSelf Invalid"),
        ("type: array, items: {type: integer, x-validations: [{rule: self == oldSelf}]}", "items.rules[0].rule Invalid"),
        (&format!("type: array, maxItems: 100, {quadratic}"), ""),
        (&format!("type: array, maxItems: 2000, {quadratic}"), "rules[0].rule Forbidden"),
        (&format!("type: array, {quadratic}"), "rules[0].rule Forbidden, rules[0].rule Forbidden, s Forbidden"),
        ("type: integer, default: a", "default TypeInvalid"),
        ("type: whole, default: 1", "default TypeInvalid"),
        ("type: object, default: {z: 1}", "default Invalid"),
        ("type: integer, default: 1, x-validations: [{rule: self > 1}]", "default Invalid"),
        ("type: object, x-embedded-resource: true, default: {kind: K}", "default.apiVersion Required"),
        ("type: object, x-embedded-resource: true, properties: {kind: {default: a_}}", "properties[kind].default Invalid"),
    ];
    for (field, expected) in cases {
        let (schema, path) = (around(&format!("{{{field}}}")), "s".into());
        let mut errors = check_rules(&schema, &path);
        errors.extend(check_defaults(&schema, &path, check_metadata));
        let found = causes(&errors).replace("s.properties[f].", "").replace("x-kubernetes-validations", "rules");
        assert_eq!(found, expected, "{field}");
    }
}

#[test]
fn the_deepest_schema_fits_the_stack() {
    let run = || {
        let (mut schema, mut value) =
            (yaml("{type: integer, default: 1, x-validations: [{rule: 'false'}]}"), Value::Null);
        for _ in 0..keelson_schema::MAX_DEPTH - 10 {
            let mut outer = yaml("{type: array, maxItems: 1}");
            outer["items"] = schema;
            (schema, value) = (outer, Value::Array(vec![value]));
        }
        let (mut root, mut object) = (around("{}"), object("1"));
        (root["properties"]["f"], object["f"]) = (schema, value);
        assert_eq!(causes(&check_rules(&root, &"s".into())), "");
        let (schema, mut errors) = (Schema::new(root), FieldErrors::new());
        assert!(schema.read(&mut object) && schema.ty().field("f").is_some());
        schema.validate(&object, &CREATE, &mut errors);
        assert_eq!(errors.len(), 1);
    };
    std::thread::Builder::new().stack_size(keelson_schema::STACK_BYTES).spawn(run).unwrap().join().unwrap();
}
