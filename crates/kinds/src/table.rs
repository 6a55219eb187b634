//! The columns that `kubectl get` shows, and helpers for their cells.

use keelson_primitives::time::{self, Timestamp};
use keelson_primitives::{JsonExt, Labels, Selector};
use serde_json::{Value, json};

use crate::Resource;

/// One column of a resource's table.
#[derive(Clone, Copy)]
pub struct Column {
    name: &'static str,
    description: &'static str,
    cell_type: &'static str,
    format: &'static str,
    priority: u8,
    cell: Cell,
}

#[derive(Clone, Copy)]
enum Cell {
    StringAt(&'static str, &'static str),
    IntegerAt(&'static str),
    BooleanAt(&'static str),
    Json(fn(&Value) -> Value),
    Text(fn(&Value) -> String),
    Integer(fn(&Value) -> i64),
    Timed(fn(&Value, Timestamp) -> String),
}

impl Column {
    /// The object's name.
    pub const NAME: Self = Self { format: "name", ..Self::string("Name", "The name of the object.", "metadata.name") };
    /// The time since the object was created.
    pub const AGE: Self = Self::timed("Age", "The time since the object was created.", |object, now| {
        age(object.at("metadata.creationTimestamp"), now)
    });
    /// When the object was created.
    pub const CREATED_AT: Self =
        Self::string("Created At", "When the object was created.", "metadata.creationTimestamp").typed("date");

    const fn new(name: &'static str, description: &'static str, cell: Cell) -> Self {
        Self { name, description, cell_type: "string", format: "", priority: 0, cell }
    }

    /// The string at a path.
    pub const fn string(name: &'static str, description: &'static str, path: &'static str) -> Self {
        Self::string_or(name, description, path, "")
    }

    /// The string at a path, or a placeholder such as `<none>`.
    pub const fn string_or(name: &'static str, about: &'static str, path: &'static str, or: &'static str) -> Self {
        Self::new(name, about, Cell::StringAt(path, or))
    }

    /// The integer at a path.
    pub const fn integer(name: &'static str, description: &'static str, path: &'static str) -> Self {
        Self::new(name, description, Cell::IntegerAt(path)).typed("integer")
    }

    /// The boolean at a path.
    pub const fn boolean(name: &'static str, description: &'static str, path: &'static str) -> Self {
        Self::new(name, description, Cell::BooleanAt(path)).typed("boolean")
    }

    /// A computed string.
    pub const fn text(name: &'static str, description: &'static str, cell: fn(&Value) -> String) -> Self {
        Self::new(name, description, Cell::Text(cell))
    }

    /// A computed cell whose type varies, such as a number or `<none>`.
    pub const fn json(name: &'static str, description: &'static str, cell: fn(&Value) -> Value) -> Self {
        Self::new(name, description, Cell::Json(cell))
    }

    /// A computed integer.
    pub const fn count(name: &'static str, description: &'static str, cell: fn(&Value) -> i64) -> Self {
        Self::new(name, description, Cell::Integer(cell)).typed("integer")
    }

    /// A computed string that depends on the time.
    pub const fn timed(name: &'static str, description: &'static str, cell: fn(&Value, Timestamp) -> String) -> Self {
        Self::new(name, description, Cell::Timed(cell))
    }

    /// Declares that the cells are names.
    pub const fn naming(self) -> Self {
        Self { format: "name", ..self }
    }

    /// Shows the column only with `-o wide`.
    pub const fn wide(self) -> Self {
        Self { priority: 1, ..self }
    }

    /// Declares another type. Upstream declares some columns of numbers as `string`.
    pub const fn typed(self, cell_type: &'static str) -> Self {
        Self { cell_type, ..self }
    }

    fn cell(&self, object: &Value, now: Timestamp) -> Value {
        match self.cell {
            Cell::StringAt(path, placeholder) => or(object.str_at(path), placeholder).into(),
            Cell::IntegerAt(path) => object.int_at(path).into(),
            Cell::BooleanAt(path) => object.bool_at(path).into(),
            Cell::Json(cell) => cell(object),
            Cell::Text(cell) => cell(object).into(),
            Cell::Integer(cell) => cell(object).into(),
            Cell::Timed(cell) => cell(object, now).into(),
        }
    }
}

impl Resource {
    /// The `columnDefinitions` of a Table.
    pub fn column_definitions(&self) -> Value {
        let definition = |c: &Column| json!({"name": c.name, "type": c.cell_type, "format": c.format, "description": c.description, "priority": c.priority});
        self.columns.iter().map(definition).collect()
    }

    /// The row of a Table for an object as it is stored: its `cells` and `conditions`, without `object`.
    pub fn table_row(&self, object: &Value, now: Timestamp) -> Value {
        let mut row = json!({});
        row.set_at("cells", self.columns.iter().map(|column| column.cell(object, now)).collect::<Value>());
        if let Some(conditions) = self.strategy.row_conditions(object) {
            row.set_at("conditions", conditions);
        }
        row
    }
}

/// The time since a timestamp, or `<unknown>`.
pub fn age(timestamp: &Value, now: Timestamp) -> String {
    match timestamp.as_str().and_then(time::parse) {
        Some(then) => time::human_duration(now.duration_since(then).as_secs()),
        None => "<unknown>".to_owned(),
    }
}

/// The text, or a placeholder if it is empty.
pub fn or(text: impl Into<String>, placeholder: &str) -> String {
    Some(text.into()).filter(|text| !text.is_empty()).unwrap_or_else(|| placeholder.to_owned())
}

/// Items with a separator between them.
pub fn join<T: AsRef<str>>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let items: Vec<T> = items.into_iter().collect();
    items.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(separator)
}

/// The first three items and a count of the rest, or `<unset>` for none.
pub fn first_few<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown = join(items.by_ref().take(3), ",");
    match items.count() {
        0 => or(shown, "<unset>"),
        more => format!("{shown} + {more} more..."),
    }
}

/// A map of labels as `a=b,c=d`, or `<none>`.
pub fn labels(map: &Value) -> String {
    or(Labels::from_json(map).to_string(), "<none>")
}

/// A `metav1.LabelSelector` as text, or `<none>`.
pub fn selector(selector: &Value) -> String {
    Selector::from_json(selector).map_or_else(|_| "<error>".to_owned(), |selector| or(selector.to_string(), "<none>"))
}

/// One field of every container of a pod spec, such as `name` or `image`.
pub fn containers(pod_spec: &Value, field: &str) -> String {
    join(pod_spec.items_at("containers").iter().map(|container| container.str_at(field)), ",")
}

/// The condition of this type in an object's status, or `null`.
pub fn condition<'a>(object: &'a Value, condition_type: &str) -> &'a Value {
    let mut conditions = object.items_at("status.conditions").iter();
    conditions.find(|condition| condition.str_at("type") == condition_type).unwrap_or(&Value::Null)
}

/// Whether the condition of this type in an object's status holds.
pub fn is_true(object: &Value, condition_type: &str) -> bool {
    condition(object, condition_type).str_at("status") == "True"
}
