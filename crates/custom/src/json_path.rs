//! Follows a simple JSON path, such as `.spec.labels['a.b']`, through a schema.

use keelson_primitives::{FieldPath, JsonExt};
use serde_json::Value;

/// The schema of the field that `path` names, and the path as errors spell it.
pub fn resolve_path<'a>(
    mut schema: &'a Value,
    mut path: &str,
    allow_brackets: bool,
) -> Result<(&'a Value, FieldPath), &'static str> {
    let mut spelled = FieldPath::default();
    while !path.is_empty() {
        let name;
        (name, path) = match path.split_at_checked(1) {
            Some((".", "")) => return Err("unexpected end of JSON path"),
            Some((".", rest)) => {
                let (name, rest) = rest.split_at(rest.find(['.', '[', ']']).unwrap_or(rest.len()));
                (name.to_owned(), rest)
            }
            Some(("[", rest)) if allow_brackets => quoted(rest).ok_or("expected a single quoted string in brackets")?,
            Some(("[", _)) => return Err("array notation is not allowed"),
            _ => return Err("expected [ or ."),
        };
        let found;
        (found, spelled) = match schema.opt_at("properties") {
            Some(properties) => (properties.get(&name), spelled.field(&name)),
            None => (schema.opt_at("additionalProperties"), spelled.key(&name)),
        };
        schema = found.ok_or("does not refer to a valid field")?;
    }
    Ok((schema, spelled))
}

/// Reads `'name']`, and returns the name and what follows.
fn quoted(text: &str) -> Option<(String, &str)> {
    let mut rest = text.strip_prefix('\'')?.chars();
    let mut name = String::new();
    loop {
        name.push(match rest.next()? {
            '\'' => return Some((name, rest.as_str().strip_prefix(']')?)),
            '\\' => char::from(b"\\'\x07\x08\x0c\n\r\t\x0b"["\\'abfnrtv".find(rest.next()?)?]),
            plain => plain,
        });
    }
}
