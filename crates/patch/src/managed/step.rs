//! One step of a field path as `FieldsV1` spells it: `f:name`, `k:{"key":…}`, `v:value` or `i:index`.

use serde_json::Value;

use crate::tree::escape_like_go;

/// The step to a member of an object.
pub(super) fn member(name: &str) -> String {
    ["f:", name].concat()
}

/// The name of the member that `step` leads to, if it leads to one.
pub(super) fn member_name(step: &str) -> Option<&str> {
    step.strip_prefix("f:")
}

/// The step to the item of a set.
pub(super) fn value(item: &Value) -> String {
    escape_like_go(format!("v:{item}"))
}

/// The step to the item of a list that has these keys, which are sorted by name.
pub(super) fn keyed<'a>(keys: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
    let mut text = Vec::with_capacity(48);
    text.extend_from_slice(b"k:{");
    for (at, (name, value)) in keys.enumerate() {
        if at > 0 {
            text.push(b',');
        }
        serde_json::to_writer(&mut text, name).expect("a string always encodes");
        text.push(b':');
        serde_json::to_writer(&mut text, value).expect("a JSON tree always encodes");
    }
    text.push(b'}');
    escape_like_go(String::from_utf8(text).expect("JSON is UTF-8"))
}

/// Why a step that a client wrote cannot be kept.
pub(super) enum Unusable {
    Malformed,
    /// A later version of the format may add such steps, so they are passed over.
    UnknownKind,
}

/// Our spelling of a step that a client wrote, so that steps can be compared as text.
pub(super) fn canonical(step: &str) -> Result<String, Unusable> {
    let parse = |text| serde_json::from_str::<Value>(text).map_err(|_| Unusable::Malformed);
    match step.split_once(':').ok_or(Unusable::Malformed)? {
        ("f", _) => Ok(step.to_owned()),
        ("v", text) => Ok(value(&parse(text)?)),
        ("k", text) => {
            let keys = parse(text)?;
            Ok(keyed(keys.as_object().ok_or(Unusable::Malformed)?.iter().map(|(name, value)| (name.as_str(), value))))
        }
        ("i", text) => text.parse::<i64>().map(|index| format!("i:{index}")).map_err(|_| Unusable::Malformed),
        (kind, _) if kind.len() == 1 => Err(Unusable::UnknownKind),
        _ => Err(Unusable::Malformed),
    }
}

/// A step as messages show it: `.name`, `[port=80,protocol="TCP"]`, `[="value"]` or `[3]`.
pub(super) fn describe(step: &str) -> String {
    let (kind, text) = step.split_once(':').unwrap_or(("f", step));
    match (kind, serde_json::from_str::<Value>(text)) {
        ("k", Ok(Value::Object(keys))) => {
            let keys: Vec<_> = keys.iter().map(|(name, value)| format!("{name}={value}")).collect();
            format!("[{}]", keys.join(","))
        }
        ("v", Ok(value)) => format!("[={value}]"),
        ("i", _) => format!("[{text}]"),
        _ => format!(".{text}"),
    }
}
