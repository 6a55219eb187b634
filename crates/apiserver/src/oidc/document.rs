//! Decodes an `AuthenticationConfiguration` strictly: every key is known, and every value has its type.

use keelson_primitives::{FieldErrors, FieldPath, JsonExt};
use serde_json::Value;

use self::Shape::{Flag, List, Object, Text};

/// They have the same fields.
const VERSIONS: [&str; 3] =
    ["apiserver.config.k8s.io/v1", "apiserver.config.k8s.io/v1beta1", "apiserver.config.k8s.io/v1alpha1"];
const KIND: &str = "AuthenticationConfiguration";

enum Shape {
    Text,
    Flag,
    List(&'static Shape),
    Object(&'static [(&'static str, Shape)]),
}

const ISSUER: Shape = Object(&[
    ("url", Text),
    ("discoveryURL", Text),
    ("certificateAuthority", Text),
    ("audiences", List(&Text)),
    ("audienceMatchPolicy", Text),
    ("egressSelectorType", Text),
]);
const CLAIM_RULE: Shape = Object(&[("claim", Text), ("requiredValue", Text), ("expression", Text), ("message", Text)]);
const PREFIXED: Shape = Object(&[("claim", Text), ("prefix", Text), ("expression", Text)]);
const MAPPINGS: Shape = Object(&[
    ("username", PREFIXED),
    ("groups", PREFIXED),
    ("uid", Object(&[("claim", Text), ("expression", Text)])),
    ("extra", List(&Object(&[("key", Text), ("valueExpression", Text)]))),
]);
const JWT: Shape = Object(&[
    ("issuer", ISSUER),
    ("claimValidationRules", List(&CLAIM_RULE)),
    ("claimMappings", MAPPINGS),
    ("userValidationRules", List(&Object(&[("expression", Text), ("message", Text)]))),
]);
const ROOT: Shape = Object(&[
    ("apiVersion", Text),
    ("kind", Text),
    ("jwt", List(&JWT)),
    ("anonymous", Object(&[("enabled", Flag), ("conditions", List(&Object(&[("path", Text)])))])),
]);

pub fn decode(bytes: &[u8]) -> Result<Value, String> {
    let document = match keelson_schema::yaml::decode_all(bytes).map_err(|error| error.to_string())?.as_mut_slice() {
        [] => return Err("empty config data".into()),
        [document] if !document.value.is_object() => return Err(format!("it must be an {KIND} object")),
        [document] if document.duplicates.is_empty() => document.value.take(),
        [document] => return Err(format!("duplicate field {:?}", document.duplicates[0])),
        _ => return Err("there must be one YAML document".into()),
    };
    let mut errors = FieldErrors::new();
    for (key, supported) in [("apiVersion", &VERSIONS[..]), ("kind", &[KIND])] {
        if !supported.contains(&document.str_at(key)) {
            errors.not_supported(key, document.str_at(key), supported);
        }
    }
    if errors.is_empty() {
        check(&document, &ROOT, &FieldPath::new(""), &mut errors);
    }
    errors.into_result().map_err(|errors| describe(&errors))?;
    Ok(document)
}

pub fn describe(errors: &FieldErrors) -> String {
    errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

fn check(value: &Value, shape: &Shape, path: &FieldPath, errors: &mut FieldErrors) {
    match (shape, value) {
        (_, Value::Null) | (Text, Value::String(_)) | (Flag, Value::Bool(_)) => {}
        (List(shape), Value::Array(items)) => {
            items.iter().enumerate().for_each(|(index, item)| check(item, shape, &path.index(index), errors));
        }
        (Object(known), Value::Object(fields)) => {
            for (key, value) in fields {
                match known.iter().find(|(name, _)| name == key) {
                    Some((_, shape)) => check(value, shape, &path.field(key), errors),
                    None => errors.forbidden(path.field(key), "unknown field"),
                }
            }
        }
        (Text, _) => errors.invalid(path, value.clone(), "must be a string"),
        (Flag, _) => errors.invalid(path, value.clone(), "must be true or false"),
        (List(_), _) => errors.invalid(path, value.clone(), "must be a list"),
        (Object(_), _) => errors.invalid(path, value.clone(), "must be an object"),
    }
}
