//! Tables of rules for JSON, merge and strategic merge patches.

use super::*;
use crate::{json_patch, strategic_patch};

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

type Case<'a> = (&'a str, &'a str, Result<&'a str, u16>);

/// Each case patches `original`, and expects a result or a status code.
fn run(original: &str, patch_with: impl Fn(&mut Value, Value) -> Result<(), Status>, cases: &[Case]) {
    for (rule, patch, expected) in cases {
        let mut object = parse(original);
        let outcome = patch_with(&mut object, parse(patch)).map(|()| object).map_err(|status| status.code);
        assert_eq!(outcome, expected.map(parse), "{rule}");
    }
}

fn strategic_for(kind: &str) -> impl Fn(&mut Value, Value) -> Result<(), Status> {
    let ty = Catalog::builtin().named_types().find(|ty| ty.name() == kind).unwrap();
    move |object, patch| strategic_patch(ty, object, patch)
}

#[test]
fn json_patch_rules() {
    #[rustfmt::skip]
    run(r#"{"a":[1,2]}"#, json_patch, &[
        ("add inserts",              r#"[{"op":"add","path":"/a/1","value":9}]"#,     Ok(r#"{"a":[1,9,2]}"#)),
        ("dash appends",             r#"[{"op":"add","path":"/a/-","value":9}]"#,     Ok(r#"{"a":[1,2,9]}"#)),
        ("negative index",           r#"[{"op":"remove","path":"/a/-2"}]"#,           Ok(r#"{"a":[2]}"#)),
        ("escapes",                  r#"[{"op":"add","path":"/~1~01","value":0}]"#,   Ok(r#"{"a":[1,2],"/~1":0}"#)),
        ("replace adds a member",    r#"[{"op":"replace","path":"/b","value":0}]"#,   Ok(r#"{"a":[1,2],"b":0}"#)),
        ("replace the root",         r#"[{"op":"replace","path":"","value":{}}]"#,    Ok("{}")),
        ("move",                     r#"[{"op":"move","from":"/a/0","path":"/b"}]"#,  Ok(r#"{"a":[2],"b":1}"#)),
        ("copy",                     r#"[{"op":"copy","from":"/a/0","path":"/b"}]"#,  Ok(r#"{"a":[1,2],"b":1}"#)),
        ("missing tests as null",    r#"[{"op":"test","path":"/b","value":null}]"#,   Ok(r#"{"a":[1,2]}"#)),
        ("numbers test by value",    r#"[{"op":"test","path":"/a","value":[1.0,2]}]"#, Ok(r#"{"a":[1,2]}"#)),
        ("failed test",              r#"[{"op":"test","path":"/a/0","value":2}]"#,    Err(422)),
        ("remove what is missing",   r#"[{"op":"remove","path":"/b"}]"#,              Err(422)),
        ("add below what is missing", r#"[{"op":"add","path":"/b/c","value":0}]"#,    Err(422)),
        ("index out of range",       r#"[{"op":"replace","path":"/a/2","value":0}]"#, Err(422)),
        ("move into itself",         r#"[{"op":"move","from":"/a","path":"/a/0"}]"#,  Err(422)),
        ("unknown operation",        r#"[{"op":"swap","path":"/a"}]"#,                Err(422)),
        ("no path",                  r#"[{"op":"add"}]"#,                             Err(422)),
        ("not a list",               "{}",                                            Err(400)),
        ("not a list of objects",    "[1]",                                           Err(400)),
    ]);
}

#[test]
fn json_patch_limits() {
    let repeat = |operations: &[Value], times: usize| {
        let patch = operations.iter().cycle().take(operations.len() * times).cloned().collect();
        json_patch(&mut json!({"a": ["text"]}), patch).map_err(|status| (status.code, status.message))
    };
    let test = [json!({"op": "test", "path": "/a/0", "value": "text"})];
    assert_eq!(repeat(&test, 10_000), Ok(()));
    assert_eq!(repeat(&test, 10_001).unwrap_err().0, 413);

    let double = [json!({"op": "copy", "from": "/a", "path": "/a/-"})];
    assert!(repeat(&double, 100).unwrap_err().1.contains("copies more than 3 MiB"));
    let wrap = [
        json!({"op": "add", "path": "/b", "value": []}),
        json!({"op": "move", "from": "/a", "path": "/b/0"}),
        json!({"op": "move", "from": "/b", "path": "/a"}),
    ];
    assert!(repeat(&wrap, 2000).unwrap_err().1.contains("1000 levels"));
}

#[test]
fn merge_patch_rules() {
    #[rustfmt::skip]
    run(r#"{"a":{"b":1},"l":[1]}"#, merge_patch, &[
        ("objects merge",          r#"{"a":{"c":2}}"#,            Ok(r#"{"a":{"b":1,"c":2},"l":[1]}"#)),
        ("null deletes",           r#"{"a":{"b":null},"l":null}"#, Ok(r#"{"a":{}}"#)),
        ("lists are replaced",     r#"{"l":[null,{"x":null}]}"#,  Ok(r#"{"a":{"b":1},"l":[null,{}]}"#)),
        ("new content loses nulls", r#"{"l":{"x":null}}"#,        Ok(r#"{"a":{"b":1},"l":{}}"#)),
        ("not an object",          "[]",                          Err(400)),
    ]);
}

#[test]
fn strategic_rules_for_objects() {
    #[rustfmt::skip]
    run(r#"{"data":{"a":"1"}}"#, strategic_for("ConfigMap"), &[
        ("maps merge",            r#"{"data":{"b":"2"}}"#,                     Ok(r#"{"data":{"a":"1","b":"2"}}"#)),
        ("null deletes",          r#"{"data":{"a":null}}"#,                    Ok(r#"{"data":{}}"#)),
        ("replace",               r#"{"data":{"$patch":"replace","b":"2"}}"#,  Ok(r#"{"data":{"b":"2"}}"#)),
        ("delete empties",        r#"{"data":{"$patch":"delete"}}"#,           Ok(r#"{"data":{}}"#)),
        ("directive on nothing",  r#"{"metadata":{"$patch":"delete"}}"#,       Ok(r#"{"data":{"a":"1"}}"#)),
        ("retainKeys clears",     r#"{"data":{"$retainKeys":["b"],"b":"2"}}"#, Ok(r#"{"data":{"b":"2"}}"#)),
        ("retainKeys must cover", r#"{"data":{"$retainKeys":["a"],"b":"2"}}"#, Err(400)),
        ("unknown directive",     r#"{"data":{"$patch":"bad"}}"#,              Err(400)),
        ("not an object",         "[]",                                        Err(400)),
    ]);
    let replaced = r#"{"selector":{"matchLabels":{"b":"2"}}}"#;
    let budget = strategic_for("PodDisruptionBudgetSpec");
    run(r#"{"selector":{"matchLabels":{"a":"1"}}}"#, budget, &[("the replace strategy", replaced, Ok(replaced))]);
}

#[test]
fn strategic_rules_for_lists() {
    #[rustfmt::skip]
    run(r#"{"env":[{"name":"a"},{"name":"b"}]}"#, strategic_for("Container"), &[
        ("items merge by key",  r#"{"env":[{"name":"b","value":"1"}]}"#,       Ok(r#"{"env":[{"name":"a"},{"name":"b","value":"1"}]}"#)),
        ("new items go first",  r#"{"env":[{"name":"c"}]}"#,                   Ok(r#"{"env":[{"name":"c"},{"name":"a"},{"name":"b"}]}"#)),
        ("the patch orders",    r#"{"env":[{"name":"b"},{"name":"a"}]}"#,      Ok(r#"{"env":[{"name":"b"},{"name":"a"}]}"#)),
        ("delete",              r#"{"env":[{"name":"a","$patch":"delete"}]}"#, Ok(r#"{"env":[{"name":"b"}]}"#)),
        ("replace",             r#"{"env":[{"$patch":"replace"},{"name":"c"}]}"#, Ok(r#"{"env":[{"name":"c"}]}"#)),
        ("order alone",         r#"{"$setElementOrder/env":[{"name":"b"},{"name":"a"}]}"#, Ok(r#"{"env":[{"name":"b"},{"name":"a"}]}"#)),
        ("unlisted items stay", r#"{"$setElementOrder/env":[{"name":"b"},{"name":"c"}],"env":[{"name":"c"}]}"#, Ok(r#"{"env":[{"name":"a"},{"name":"b"},{"name":"c"}]}"#)),
        ("order must cover",    r#"{"$setElementOrder/env":[{"name":"a"}],"env":[{"name":"c"}]}"#, Err(400)),
        ("key is required",     r#"{"env":[{"value":"1"}]}"#,                  Err(400)),
        ("items are objects",   r#"{"env":["a"]}"#,                            Err(400)),
        ("no lists of lists",   r#"{"env":[[]]}"#,                             Err(422)),
    ]);
    #[rustfmt::skip]
    run(r#"{"finalizers":["a","b"]}"#, strategic_for("ObjectMeta"), &[
        ("scalars unite",  r#"{"finalizers":["b","c"]}"#,                      Ok(r#"{"finalizers":["a","b","c"]}"#)),
        ("scalars delete", r#"{"$deleteFromPrimitiveList/finalizers":["a"]}"#, Ok(r#"{"finalizers":["b"]}"#)),
    ]);
    let replaced = r#"{"args":["b"]}"#;
    run(r#"{"args":["a"]}"#, strategic_for("Container"), &[("other lists are replaced", replaced, Ok(replaced))]);
}
