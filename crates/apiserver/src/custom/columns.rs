//! The table of a custom resource, from its `additionalPrinterColumns`.

use keelson_primitives::JsonExt;
use keelson_primitives::time::{self, Timestamp};
use serde_json::{Value, json};

use super::json_path::JsonPath;

/// The columns that follow the name.
pub struct Columns(Vec<Column>);

struct Column {
    definition: Value,
    path: JsonPath,
}

impl Columns {
    /// As upstream, the table ends before a column whose path cannot be parsed.
    pub(super) fn new(declared: &[Value]) -> Self {
        let about = "The time since the object was created.";
        let age =
            [json!({"name": "Age", "type": "date", "description": about, "jsonPath": ".metadata.creationTimestamp"})];
        Self((if declared.is_empty() { &age } else { declared }).iter().map_while(Column::new).collect())
    }

    /// The `columnDefinitions` of a Table.
    pub fn definitions(&self) -> Value {
        let about = "The name of the object.";
        let name = json!({"name": "Name", "type": "string", "format": "name", "description": about, "priority": 0});
        std::iter::once(name).chain(self.0.iter().map(|column| column.definition.clone())).collect()
    }

    /// The row for an object, without `object`.
    pub fn row(&self, object: &Value, now: Timestamp) -> Value {
        let cells = self.0.iter().map(|column| column.cell(object, now).unwrap_or_default());
        json!({"cells": std::iter::once(object.name().into()).chain(cells).collect::<Vec<Value>>()})
    }
}

impl Column {
    fn new(declared: &Value) -> Option<Self> {
        let path = declared.str_at("jsonPath");
        let description = match declared.str_at("description") {
            "" => format!("Custom resource definition column (in JSONPath format): {path}"),
            given => given.to_owned(),
        };
        let definition = json!({
            "name": declared.str_at("name"), "type": declared.str_at("type"), "format": declared.str_at("format"),
            "description": description, "priority": declared.int_at("priority"),
        });
        Some(Self { definition, path: JsonPath::parse(path)? })
    }

    /// The first value at the path, if it fits the column's type.
    fn cell(&self, object: &Value, now: Timestamp) -> Option<Value> {
        match (self.definition.str_at("type"), self.path.first(object)?) {
            (_, Value::Null) => None,
            ("string", found @ Value::String(_)) | ("boolean", found @ Value::Bool(_)) => Some(found.clone()),
            ("string", found) => Some(found.to_string().into()),
            ("integer", Value::Number(number)) => Some(number.as_i64().or(Some(number.as_f64()? as i64)).into()),
            ("number", found @ Value::Number(_)) => Some(found.clone()),
            ("date", Value::String(text)) => Some(match time::parse(text) {
                Some(then) => time::human_duration(now.duration_since(then).as_secs()).into(),
                None if text.is_empty() => "<unknown>".into(),
                None => "<invalid>".into(),
            }),
            _ => None,
        }
    }
}
