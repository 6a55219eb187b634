//! Embedded JSON that counts as text.
//!
//! Upstream holds a revision's data and a driver's parameters as the bytes that the client sent. The same value with
//! other spacing or key order is therefore a change: it raises a generation, and an immutable field refuses it. A tree
//! cannot tell spellings apart, so they are carried beside it and put back into the stored JSON.

use std::borrow::Cow;
use std::collections::BTreeMap;

use keelson_store::Draft;
use serde_json::Value;
use serde_json::value::RawValue;

/// The text of each verbatim value that is not spelled as we would encode it, by JSON pointer.
#[derive(Default)]
pub struct Spellings(BTreeMap<String, String>);

impl Spellings {
    /// The spellings in `json` at `paths`, which are dotted and pass through lists.
    pub fn of(json: &[u8], paths: &[&str]) -> Self {
        let unusual = locate(json, paths).into_iter().filter_map(|(pointer, text)| {
            let (text, usual) = (without_go_escapes(text), parse(text)?.to_string());
            // A watch event is one line.
            (text != usual).then(|| (pointer, text.replace(['\n', '\r'], " ")))
        });
        Self(unusual.collect())
    }

    /// `old` as the rules should see it: a value that is now spelled differently no longer equals its successor.
    pub fn against<'a>(&self, before: &Self, old: &'a Value) -> Cow<'a, Value> {
        let mut old = Cow::Borrowed(old);
        for pointer in self.0.keys().chain(before.0.keys()).filter(|key| self.0.get(*key) != before.0.get(*key)) {
            if let Some(value) = old.to_mut().pointer_mut(pointer) {
                *value = value.to_string().into();
            }
        }
        old
    }

    /// Writes the spellings into `draft`, wherever it still holds the value that was spelled.
    pub fn restore(&self, mut draft: Draft, paths: &[&str]) -> Draft {
        if self.0.is_empty() {
            return draft;
        }
        let json = draft.json();
        let mut edits: Vec<_> = (locate(json, paths).into_iter())
            .filter_map(|(pointer, encoded)| {
                let text = self.0.get(&pointer).filter(|text| parse(text) == parse(encoded))?;
                let start = encoded.as_ptr().addr() - json.as_ptr().addr();
                Some((start..start + encoded.len(), text))
            })
            .collect();
        edits.sort_by_key(|(range, _)| range.start);
        for (range, text) in edits.into_iter().rev() {
            draft.respell(range, text);
        }
        draft
    }
}

fn parse(text: &str) -> Option<Value> {
    keelson_schema::json::parse(text.as_bytes()).ok()
}

/// Go's encoder escapes these where others do not, so neither form says anything about the client's intent.
fn without_go_escapes(text: &str) -> String {
    let plain = |part: &str| part.replace(r"\u003c", "<").replace(r"\u003e", ">").replace(r"\u0026", "&");
    text.split(r"\\").map(plain).collect::<Vec<_>>().join(r"\\")
}

/// The pointer and text of each value at `paths`.
fn locate<'a>(json: &'a [u8], paths: &[&str]) -> Vec<(String, &'a str)> {
    let mut found = Vec::new();
    for path in paths {
        descend(str::from_utf8(json).unwrap_or_default(), path, String::new(), &mut found);
    }
    found
}

fn descend<'a>(text: &'a str, path: &str, pointer: String, found: &mut Vec<(String, &'a str)>) {
    let (key, rest) = path.split_once('.').unwrap_or((path, ""));
    if path.is_empty() {
        found.push((pointer, text));
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        for (index, item) in items.into_iter().enumerate() {
            descend(item.get(), path, format!("{pointer}/{index}"), found);
        }
    } else if let Ok(members) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text)
        && let Some(member) = members.get(key)
    {
        descend(member.get(), rest, format!("{pointer}/{key}"), found);
    }
}
