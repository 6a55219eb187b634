//! Faults in an object, each at the path of the field that has it.

use std::fmt::{self, Display, Write};

use serde_json::Value;

/// The place of a field in an object, such as `spec.containers[0].resources.limits[cpu]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FieldPath(String);

impl FieldPath {
    /// A path from its text.
    pub fn new(path: impl Into<String>) -> Self {
        Self(path.into())
    }

    /// The path of a field of this object.
    pub fn field(&self, name: &str) -> Self {
        if self.0.is_empty() { Self::new(name) } else { Self(format!("{}.{name}", self.0)) }
    }

    /// The path of an item of this list.
    pub fn index(&self, index: usize) -> Self {
        Self(format!("{}[{index}]", self.0))
    }

    /// The path of an entry of this map.
    pub fn key(&self, key: &str) -> Self {
        Self(format!("{}[{key}]", self.0))
    }

    /// The path's text, which is empty for the root.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "<nil>" } else { &self.0 })
    }
}

impl From<&str> for FieldPath {
    fn from(path: &str) -> Self {
        Self::new(path)
    }
}

impl From<String> for FieldPath {
    fn from(path: String) -> Self {
        Self(path)
    }
}

impl From<&FieldPath> for FieldPath {
    fn from(path: &FieldPath) -> Self {
        path.clone()
    }
}

/// What is wrong with a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum FieldErrorKind {
    /// The value refers to something that does not exist.
    NotFound,
    /// The field must be set.
    Required,
    /// The value must be unique and is not.
    Duplicate,
    /// The value is malformed.
    Invalid,
    /// The value is not one of an enumeration.
    NotSupported,
    /// The value is well formed but not allowed here.
    Forbidden,
    /// The string is too long.
    TooLong,
    /// The list has too many items.
    TooMany,
    /// The value has the wrong JSON type.
    TypeInvalid,
    /// Checking the value failed.
    Internal,
}

impl FieldErrorKind {
    /// The `reason` of a cause in a `Status`.
    pub fn cause_type(self) -> &'static str {
        self.words().0
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::NotFound => ("FieldValueNotFound", "Not found"),
            Self::Required => ("FieldValueRequired", "Required value"),
            Self::Duplicate => ("FieldValueDuplicate", "Duplicate value"),
            Self::Invalid => ("FieldValueInvalid", "Invalid value"),
            Self::NotSupported => ("FieldValueNotSupported", "Unsupported value"),
            Self::Forbidden => ("FieldValueForbidden", "Forbidden"),
            Self::TooLong => ("FieldValueTooLong", "Too long"),
            Self::TooMany => ("FieldValueTooMany", "Too many"),
            Self::TypeInvalid => ("FieldValueTypeInvalid", "Invalid value"),
            Self::Internal => ("InternalError", "Internal error"),
        }
    }
}

/// One fault in an object.
#[derive(Clone, Debug, PartialEq)]
pub struct FieldError {
    /// Where the fault is.
    pub path: FieldPath,
    /// What sort of fault it is.
    pub kind: FieldErrorKind,
    /// The offending value, for the kinds of error that show one.
    pub value: Option<Value>,
    /// The rule that was broken; may be empty.
    pub detail: String,
}

impl FieldError {
    /// The message without the path, as a cause in a `Status` carries it.
    pub fn body(&self) -> String {
        let mut body = self.kind.words().1.to_owned();
        if let Some(value) = &self.value {
            let _ = write!(body, ": {value}");
        }
        if !self.detail.is_empty() {
            let _ = write!(body, ": {}", self.detail);
        }
        body
    }
}

impl Display for FieldError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.body())
    }
}

/// Every fault found in an object. Clients show these verbatim, so the wording follows the Kubernetes API.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FieldErrors(Vec<FieldError>);

impl FieldErrors {
    /// No faults yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a fault.
    pub fn push(&mut self, error: FieldError) {
        self.0.push(error);
    }

    fn add(&mut self, path: FieldPath, kind: FieldErrorKind, value: Option<Value>, detail: String) {
        self.push(FieldError { path, kind, value, detail });
    }

    /// The field must be set.
    pub fn required(&mut self, path: impl Into<FieldPath>, detail: impl Into<String>) {
        self.add(path.into(), FieldErrorKind::Required, None, detail.into());
    }

    /// The value is malformed.
    pub fn invalid(&mut self, path: impl Into<FieldPath>, value: impl Into<Value>, detail: impl Into<String>) {
        self.add(path.into(), FieldErrorKind::Invalid, Some(value.into()), detail.into());
    }

    /// The value is not allowed here.
    pub fn forbidden(&mut self, path: impl Into<FieldPath>, detail: impl Into<String>) {
        self.add(path.into(), FieldErrorKind::Forbidden, None, detail.into());
    }

    /// The value must be unique.
    pub fn duplicate(&mut self, path: impl Into<FieldPath>, value: impl Into<Value>) {
        self.add(path.into(), FieldErrorKind::Duplicate, Some(value.into()), String::new());
    }

    /// The value refers to nothing.
    pub fn not_found(&mut self, path: impl Into<FieldPath>, value: impl Into<Value>) {
        self.add(path.into(), FieldErrorKind::NotFound, Some(value.into()), String::new());
    }

    /// The value is not among `supported`.
    pub fn not_supported(&mut self, path: impl Into<FieldPath>, value: impl Into<Value>, supported: &[&str]) {
        let quoted: Vec<_> = supported.iter().map(|value| format!("{value:?}")).collect();
        let detail = if quoted.is_empty() { String::new() } else { format!("supported values: {}", quoted.join(", ")) };
        self.add(path.into(), FieldErrorKind::NotSupported, Some(value.into()), detail);
    }

    /// The value is longer than `max_bytes`.
    pub fn too_long(&mut self, path: impl Into<FieldPath>, max_bytes: usize) {
        let detail = format!("may not be more than {max_bytes} {}", if max_bytes == 1 { "byte" } else { "bytes" });
        self.add(path.into(), FieldErrorKind::TooLong, None, detail);
    }

    /// The list has `count` items, more than `max`.
    pub fn too_many(&mut self, path: impl Into<FieldPath>, count: usize, max: usize) {
        let detail = format!("must have at most {max} {}", if max == 1 { "item" } else { "items" });
        self.add(path.into(), FieldErrorKind::TooMany, Some(count.into()), detail);
    }

    /// `Ok` if there is no fault.
    pub fn into_result(self) -> Result<(), Self> {
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl std::ops::Deref for FieldErrors {
    type Target = [FieldError];

    fn deref(&self) -> &[FieldError] {
        &self.0
    }
}

impl Extend<FieldError> for FieldErrors {
    fn extend<I: IntoIterator<Item = FieldError>>(&mut self, errors: I) {
        self.0.extend(errors);
    }
}

impl IntoIterator for FieldErrors {
    type Item = FieldError;
    type IntoIter = std::vec::IntoIter<FieldError>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// One message, or several different ones in brackets.
impl Display for FieldErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut seen = std::collections::HashSet::new();
        let messages: Vec<_> = self.iter().map(FieldError::to_string).filter(|m| seen.insert(m.clone())).collect();
        match messages.as_slice() {
            [only] => f.write_str(only),
            all => write!(f, "[{}]", all.join(", ")),
        }
    }
}

impl std::error::Error for FieldErrors {}
