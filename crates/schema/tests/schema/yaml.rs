//! YAML as kubectl reads and writes it.

use keelson_schema::yaml;
use serde_json::{Value, json};

fn all(bytes: &[u8]) -> Value {
    yaml::decode_all(bytes).unwrap().into_iter().map(|document| document.value).collect()
}

#[test]
fn scalars_and_merges_read_as_in_go() {
    #[rustfmt::skip]
    let cases = [
        ("booleans",        "[yes, y, Off, yEs, 'no']",           json!([true, true, false, "yEs", "no"])),
        ("integers",        "[0644, 089, 0x1F, -0b11, 1_000, 0x]", json!([420, 89, 31, -3, 1000, "0x"])),
        ("floats",          "[1.0, 1e3, .5, ._5, 1e999, +inf]",   json!([1, 1000, 0.5, "._5", "1e999", "+inf"])),
        ("floats in JSON",  r#"{"a": [1.0, 1.5]}"#,               json!({"a": [1, 1.5]})),
        ("times stay text", "[2026-01-02, 12:30]",                json!(["2026-01-02", "12:30"])),
        ("tags",            "[!!str 1, !!int '1', !!binary aGk=, !own 1]", json!(["1", 1, "hi", "1"])),
        ("keys",            "{on: ~, 0x10: , 1.5: 3}",            json!({"true": null, "16": null, "1.5": 3})),
        ("a lone dash",     "[cat, -, \"é\", -]",                 json!(["cat", "-", "é", "-"])),
        ("a close comment", "a: \"b\"# c",                        json!({"a": "b"})),
        ("merges", "- &a {p: 1, q: 1}\n- &b {p: 2, r: 2}\n- {p: 3, <<: [*a, *b], q: 3}",
            json!([{"p": 1, "q": 1}, {"p": 2, "r": 2}, {"p": 1, "q": 3, "r": 2}])),
    ];
    for (rule, text, expected) in cases {
        let decoded = yaml::decode(text.as_bytes()).unwrap();
        assert_eq!((decoded.value, decoded.duplicates), (expected, vec![]), "{rule}");
    }
}

#[test]
fn files_read_however_they_were_saved() {
    let text = "\u{FEFF}---\r\n# nothing\r\n---\r\na: é\r\n---\r\n\r\n---\r\nb: |\r\n  x\r\n  y";
    let expected = json!([{"a": "é"}, {"b": "x\ny\n"}]);
    assert_eq!(all(text.as_bytes()), expected);
    assert_eq!(all(&text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), expected);
    assert_eq!(all(&text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>()), expected);
    assert_eq!(all(b"{\"a\": 1}\n{\"b\": 2}\n"), json!([{"a": 1}, {"b": 2}]));
    assert_eq!(all(b""), json!([]));
}

#[test]
fn duplicates_are_reported() {
    let decoded = yaml::decode(b"a:\n- {}\n- b: 1\n  b: 2\n").unwrap();
    assert_eq!((decoded.value, decoded.duplicates), (json!({"a": [{}, {"b": 2}]}), vec!["a[1].b".to_owned()]));
    assert_eq!(yaml::repeated_keys(b"a:\n- {}\n- b: 1\n  b: 2\n"), [(4, "b".to_owned())]);
}

#[test]
fn errors_give_the_line() {
    let levels = (1..10).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    let bomb = "a0: &a0 x\n".to_owned() + &levels.collect::<String>();
    let long_bomb = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(1_000));
    let cases: [(&[u8], &str); 8] = [
        (b"a: 1\n---\nb: c: d\n", "line 3: "),
        (b"a: 1\nb: \xff\n", "line 2: invalid UTF-8"),
        (b"a: 1\nb: .inf\n", "line 2: unsupported value"),
        (b"a: {{ name }}\n", "line 1: invalid map key"),
        (b"a: &a [*a]\n", "contains itself"),
        (b"<<: 1\n", "map merge requires"),
        (bomb.as_bytes(), "excessive aliasing"),
        (long_bomb.as_bytes(), "excessive aliasing"),
    ];
    for (bytes, expected) in cases {
        let error = yaml::decode_all(bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}

#[test]
fn output_is_laid_out_as_kubectl_prints_it() {
    let value = json!({"a": [{"b": 1, "c": []}, ["on", "0644", "k: v"]], "d": {"e": "x\ny\n", "f": null, "g": ""}});
    let expected =
        "a:\n- b: 1\n  c: []\n- - \"on\"\n  - \"0644\"\n  - 'k: v'\nd:\n  e: |\n    x\n    y\n  f: null\n  g: \"\"\n";
    assert_eq!(yaml::encode(&value), expected);
}
