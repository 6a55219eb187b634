//! The language as a caller sees it: values, refusals, costs and limits.

use keelson_expressions::{Bindings, Budget, Declaration, Environment, Error, Type, escape};
use serde_json::{Value as Json, json};

fn environment() -> Environment {
    let text = |max: u64| json!({"type": "string", "maxLength": max});
    let schema = json!({"type": "object", "properties": {
        "name": text(100),
        "absent": text(10),
        "namespace": text(20),
        "max-surge": {"x-kubernetes-int-or-string": true},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "cleared": {"type": "string", "nullable": true},
        "period": {"type": "string", "format": "duration"},
        "day": {"type": "string", "format": "date"},
        "data": {"type": "string", "format": "byte"},
        "words": {"type": "array", "maxItems": 20, "items": text(50)},
        "set": {"type": "array", "items": text(10), "x-kubernetes-list-type": "set"},
        "labels": {"type": "object", "maxProperties": 9, "additionalProperties": text(30)},
        "untyped": {"x-kubernetes-preserve-unknown-fields": true},
        "embedded": {"type": "object", "x-kubernetes-embedded-resource": true},
        "ports": {"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"],
            "items": {"type": "object", "properties": {"name": text(40), "port": {"type": "integer"}}}},
    }});
    let declaration = Declaration::from_schema(&schema, false).unwrap();
    Environment::new()
        .variable("self", declaration.clone())
        .variable("oldSelf", Declaration::optional(declaration))
        .with_constructors()
}

/// The result and its cost.
fn run(environment: &Environment, source: &str) -> (Result<Json, Error>, u64) {
    let object = json!({
        "name": "abc", "namespace": "n", "max-surge": "5%", "count": 1, "ratio": 2, "cleared": null, "period": "2d",
        "day": "2021-01-01", "data": "aGk=", "words": ["bb", "a"], "set": ["a", "b"], "labels": {"a": "b"},
        "embedded": {"kind": "Pod"}, "ports": [{"name": "b", "port": 1}, {"name": "a", "port": 2}],
    });
    let program = environment.compile(source).unwrap_or_else(|error| panic!("{error}"));
    let mut budget = Budget::default();
    let bindings = Bindings::new().json("self", &object);
    (program.evaluate(&bindings, &mut budget).and_then(|value| value.to_json()), budget.spent())
}

#[test]
fn these_hold() {
    let environment = environment();
    for source in [
        "self.namespace == self.__namespace__ && type(self.max__dash__surge) == string",
        "type(self.embedded) == map",
        "self.ratio == 2.0 && self.count < 1.5 && dyn(1) == 1u",
        "self.day + self.period == timestamp('2021-01-03T00:00:00Z') && self.data == b'hi'",
        "!has(self.cleared) && !has(self.absent) && has(self.labels.a) && self.embedded.kind == 'Pod'",
        "self.set == ['b', 'a'] && self.words != ['a', 'bb'] && (self.set + ['c', 'a']).size() == 3",
        "self.ports == self.ports.sortBy(p, p.name) && (self.ports + self.ports).size() == 2",
        "(self.count / 0 > 0 || true) && !(self.absent == '' && false)",
        "self.words.exists(w, self.labels[w] == 'b') && !self.words.all(w, self.labels[w] == 'c')",
        "self.words.exists_one(i, w, i == 1 && w == 'a') && self.words.filter(w, w != 'a') == ['bb']",
        "self.labels.transformMap(k, v, k + v) == {'a': 'ab'}",
        "self.words.transformMapEntry(i, w, i > 0, {w: i}) == {'a': 1}",
        "self.?name.optMap(n, n.size()).orValue(0) == 3 && !self.?ports[5].name.hasValue()",
        "[?self.?name, ?self.?absent] == ['abc'] && !oldSelf.hasValue()",
    ] {
        assert_eq!(run(&environment, source).0, Ok(json!(true)), "{source}");
    }
}

#[test]
fn failures_name_their_cause() {
    for (source, message) in [
        ("self.count + 9223372036854775807", "integer overflow"),
        ("self.count % 0", "modulus by zero"),
        ("self.absent == '' || false", "no such key: absent"),
        ("self.words[2]", "index out of bounds: 2"),
        ("self.max__dash__surge + 1", "no such overload"),
        ("self.words.transformMapEntry(i, w, {'a': i})", "insert failed: key a already exists"),
    ] {
        assert_eq!(run(&environment(), source).0, Err(Error::new(message)), "{source}");
    }
}

#[test]
fn ill_typed_expressions_are_refused() {
    let refusal = |source| environment().compile(source).unwrap_err().to_string();
    assert_eq!(refusal("self.untyped"), "ERROR: <input>:1:5: undefined field 'untyped'\n | self.untyped\n | ....^");
    for (source, message) in [
        ("self.count == 1.0", "found no matching overload for '_==_' applied to '(int, double)'"),
        ("[1, 'a']", "expected type 'int' but found 'string'"),
        ("self.name.matches('(')", "invalid matches argument"),
        ("nope", "undeclared reference to 'nope'"),
        ("has(self)", "invalid argument to has() macro"),
        ("JSONPatch{op: 1}", "expected type of field 'op' is 'string'"),
        ("1 +", "Syntax error"),
    ] {
        assert!(refusal(source).contains(message), "{}", refusal(source));
    }
}

#[test]
fn costs_are_estimated_and_metered() {
    for (source, estimated, metered) in [
        ("self.name == 'abc'", 3, 3),
        ("has(self.name)", 1, 1),
        ("self.words.all(w, w.size() > 0)", 123, 15),
        ("self.name in ['a', 'abc']", 14, 2),
    ] {
        assert_eq!(environment().compile(source).unwrap().estimated_cost().max, estimated, "{source}");
        assert_eq!(run(&environment(), source).1, metered, "{source}");
    }
}

#[test]
fn a_definition_runs_once_and_only_if_used() {
    let base = environment();
    let define = |environment: Environment, name, source| environment.define(name, base.compile(source).unwrap());
    let environment = define(define(base.clone(), "sized", "self.words.all(w, w.size() > 0)"), "broken", "self.absent");
    assert_eq!(run(&environment, "variables.sized && variables.sized"), (Ok(json!(true)), 15 + 2 + 2));
    let message = "composited variable \"broken\" fails to evaluate: no such key: absent";
    assert_eq!(run(&environment, "variables.broken").0, Err(Error::new(message)));
}

#[test]
fn names_can_be_bound_only_where_that_is_allowed() {
    let source = "cel.bind(a, 2, cel.bind(b, a + 1, [a, b].map(c, c * b)))";
    assert_eq!(run(&environment().with_bind(), source).0, Ok(json!([6, 9])));
    assert!(environment().compile(source).is_err());
}

#[test]
fn mutations_become_json() {
    let source = "[JSONPatch{op: 'add', path: '/a', value: Object.spec{ports: [self.ports[0]], ?gone: self.?absent}}]";
    let expected = json!([{"op": "add", "path": "/a", "value": {"ports": [{"name": "b", "port": 1}]}}]);
    assert_eq!(run(&environment(), source).0, Ok(expected));
}

#[test]
fn catalog_types_are_declared_even_when_recursive() {
    let catalog = keelson_schema::Catalog::builtin();
    let kind = catalog.kind("apiextensions.k8s.io", "v1", "CustomResourceDefinition").unwrap();
    let environment = Environment::new().variable("object", Declaration::from_catalog(kind));
    let program = environment.compile("object.spec.versions.map(v, v.served)").unwrap();
    assert_eq!(program.result_type(), &Type::list(Type::Bool));
    assert!(program.selects("object", "spec") && !program.selects("object", "status"));
    assert_eq!(escape("a__b.c/d").as_deref(), Some("a__underscores__b__dot__c__slash__d"));
}

#[test]
fn deep_expressions_are_refused() {
    for (open, close) in [("(", ")"), ("[", "]"), ("size(", ")"), ("", "+1"), ("", ".a"), ("true?1:", ""), ("", "[0]")]
    {
        let source = format!("{}1{}", open.repeat(300), close.repeat(300));
        assert!(environment().compile(&source).is_err(), "{open}{close}");
    }
    assert!(environment().compile(&format!("[1]{}", ".map(x, {x: x})".repeat(40))).is_err());
    assert_eq!(run(&environment(), &format!("self.count{}", "+1".repeat(200))).0, Ok(json!(201)));
}

#[test]
fn runaway_evaluation_stops_and_is_not_absorbed() {
    for source in [
        "lists.range(1000).all(a, lists.range(1000).all(b, true)) || true".to_owned(),
        format!("[[1]]{}.size() > 0 || true", ".map(x, x + x)".repeat(40)),
        format!("[dyn('ab')]{}.size() > 0 || true", ".map(x, x + x)".repeat(40)),
    ] {
        assert_eq!(run(&environment(), &source).0, Err(Error::CostLimit), "{source}");
    }
    let program = environment().compile("[1, 2, 3].all(n, n > 0)").unwrap();
    assert_eq!(program.evaluate(&Bindings::new(), &mut Budget::new(5)).unwrap_err(), Error::OutOfBudget);
}
