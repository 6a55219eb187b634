//! CEL, and the schemas of custom resources.

use keelson_custom::{MetadataCheck, Schema, Write, check_defaults, check_rules};
use keelson_expressions::{Bindings, Budget, Declaration, Environment, Type};
use keelson_primitives::{FieldErrors, JsonExt};
use keelson_schema::json;

use crate::codecs::pod;
use crate::{Target, texts};

pub const EXPRESSION: Target = Target {
    name: "cel",
    seeds: || {
        texts(&[
            "self.spec.containers.all(i, c, c.name.matches('^[a-z]{1,9}$') && i < 2)",
            "quantity('1.5Gi').add(1).isInteger() || cidr('10.0.0.0/8').containsIP('10.0.0.1')",
            "'%s %.2f'.format([self.?kind.orValue('a').substring(1), 1.5]).split(' ').sort()",
            "timestamp('2026-01-02T03:04:05Z') + duration('1h') > timestamp(0) ? {1: 2u}[1] : 3u / 0u",
        ])
    },
    check: keeps_its_type,
};

pub const SCHEMA: Target = Target {
    name: "custom-schema",
    seeds: || {
        texts(&[
            r#"{"schema":{"properties":{"a":{"type":"integer","multipleOf":2,"maximum":9,"default":4},
"b":{"type":"string","format":"email","pattern":"a+","anyOf":[{"enum":["a"]}]}}},"object":{"a":null,"b":"a@b","c":1.0}}"#,
            r#"{"schema":{"properties":{"l":{"type":"array","x-kubernetes-list-type":"map",
"x-kubernetes-list-map-keys":["k"],"items":{"type":"object","properties":{"k":{"type":"integer"}},
"x-kubernetes-validations":[{"rule":"self==oldSelf","fieldPath":".k"}]}}}},"object":{"l":[{"k":1},{"k":2}]}}"#,
            r#"{"schema":{"additionalProperties":{"x-kubernetes-embedded-resource":true}},
"object":{"e":{"apiVersion":"v1","kind":"K","metadata":{"name":"a","z":[1]}}}}"#,
        ])
    },
    check: prunes_once,
};

fn keeps_its_type(input: &[u8]) {
    let environment = Environment::new().variable("self", Declaration::dynamic()).with_bind().with_constructors();
    let Ok(program) = environment.compile(&String::from_utf8_lossy(input)) else { return };
    let (object, mut budget) = (pod(), Budget::default());
    let outcome = program.evaluate(&Bindings::new().json("self", &object), &mut budget);
    // A dynamic operand can smuggle a value of any type into the result.
    let is_static = !program.uses("self") && !program.source().contains("dyn");
    if let Ok(value) = outcome {
        assert!(!is_static || *program.result_type() != Type::Bool || value.as_bool().is_some(), "{value:?}");
        let _ = value.to_json();
    }
}

/// The schema need not be structural: nothing may panic on one that is not.
fn prunes_once(input: &[u8]) {
    let Ok(document) = json::decode(input) else { return };
    let (source, mut object) = (document.value.at("schema"), document.value.at("object").clone());
    let check_metadata: MetadataCheck = |_| FieldErrors::new();
    check_rules(source, &"schema".into());
    check_defaults(source, &"schema".into(), check_metadata);
    let schema = Schema::new(source.clone());
    schema.ty();
    if schema.normalize(&mut object).is_ok() {
        assert_eq!(schema.normalize(&mut object).map(|report| report.unknown), Ok(Vec::new()));
    }
    schema.read(&mut object);
    for old in [None, Some(&object)] {
        schema.validate(
            &object,
            &Write { old, status_only: false, scale: None, check_metadata },
            &mut FieldErrors::new(),
        );
    }
}
