//! The entries of `metadata.managedFields`: reading, ordering, capping and writing them.

use std::collections::HashMap;

use serde_json::Value;

use super::Context;
use super::fields::FieldSet;
use crate::tree::Members;

pub(super) const MANAGED_FIELDS: &str = "managedFields";
/// Beyond this many update entries, the oldest are merged under the name [`ANCIENT`].
const MAX_UPDATERS: usize = 10;
const ANCIENT: &str = "ancient-changes";

/// How a manager wrote. Appliers are listed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Operation {
    Apply,
    Update,
}

/// The fields that one manager has set in one way.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub manager: String,
    pub operation: Operation,
    pub api_version: String,
    pub subresource: String,
    /// RFC 3339 in UTC, which sorts as text, or empty.
    pub time: String,
    pub fields: FieldSet,
}

impl Entry {
    /// An entry for the writer of `context`, with no time yet.
    pub fn new(context: &Context<'_>, operation: Operation, fields: FieldSet) -> Self {
        Self {
            manager: if context.manager.is_empty() { "unknown" } else { context.manager }.to_owned(),
            operation,
            api_version: context.api_version.to_owned(),
            subresource: context.subresource.to_owned(),
            time: String::new(),
            fields,
        }
    }

    /// An applier keeps one entry whatever version it writes; an updater has one for each.
    pub fn identity(&self) -> (&str, Operation, &str, &str) {
        let api_version = if self.operation == Operation::Update { &*self.api_version } else { "" };
        (&self.manager, self.operation, api_version, &self.subresource)
    }

    fn decode(entry: Value, read_fields: fn(Value) -> Option<FieldSet>) -> Option<Self> {
        let Value::Object(mut entry) = entry else { return None };
        let fields = read_fields(entry.remove("fieldsV1").unwrap_or_default())?;
        let mut text = |name| if let Some(Value::String(text)) = entry.remove(name) { text } else { String::new() };
        let operation = match text("operation").as_str() {
            "Apply" => Operation::Apply,
            "Update" => Operation::Update,
            _ => return None,
        };
        let (manager, api_version) = (text("manager"), text("apiVersion"));
        let (subresource, time) = (text("subresource"), text("time"));
        let is_valid = text("fieldsType") == "FieldsV1" && !api_version.is_empty();
        is_valid.then_some(Self { manager, operation, api_version, subresource, time, fields })
    }

    fn encode(self) -> Value {
        let operation = if self.operation == Operation::Apply { "Apply" } else { "Update" };
        let texts = [
            ("apiVersion", self.api_version),
            ("fieldsType", "FieldsV1".to_owned()),
            ("manager", self.manager),
            ("operation", operation.to_owned()),
            ("subresource", self.subresource),
            ("time", self.time),
        ];
        let mut entry = Members::new();
        for (name, text) in texts.into_iter().filter(|(_, text)| !text.is_empty()) {
            entry.insert(name.to_owned(), text.into());
        }
        entry.insert("fieldsV1".to_owned(), self.fields.into_value());
        entry.into()
    }
}

/// All entries of an object, one for each identity.
#[derive(Default)]
pub(super) struct Entries(pub Vec<Entry>);

/// An object's `managedFields`, or null.
pub(super) fn managed_fields(object: &Value) -> &Value {
    &object["metadata"][MANAGED_FIELDS]
}

/// Removes an object's `managedFields` and returns them, or null.
pub(super) fn take_managed_fields(object: &mut Value) -> Value {
    let metadata = object.get_mut("metadata").and_then(Value::as_object_mut);
    metadata.and_then(|metadata| metadata.remove(MANAGED_FIELDS)).unwrap_or_default()
}

impl Entries {
    /// Takes entries that we stored, without looking into their sets.
    pub fn stored(entries: Value) -> Self {
        Self::decode(entries, |fields| Some(FieldSet::stored(fields))).unwrap_or_default()
    }

    /// Reads entries that a client wrote. Of two with one identity, the later counts.
    pub fn parse(entries: Value) -> Option<Self> {
        let mut entries = Self::decode(entries, |fields| FieldSet::parse(&fields))?;
        entries.0.reverse();
        entries.0.sort_by(|a, b| a.identity().cmp(&b.identity()));
        entries.0.dedup_by(|a, b| a.identity() == b.identity());
        Some(entries)
    }

    fn decode(entries: Value, read_fields: fn(Value) -> Option<FieldSet>) -> Option<Self> {
        let Value::Array(entries) = entries else { return None };
        entries.into_iter().map(|entry| Entry::decode(entry, read_fields)).collect::<Option<_>>().map(Self)
    }

    /// Removes and returns the entry with the identity of `like`.
    pub fn take(&mut self, like: &Entry) -> Option<Entry> {
        let at = self.0.iter().position(|entry| entry.identity() == like.identity())?;
        Some(self.0.remove(at))
    }

    /// Adds `entry`, which inherits the fields of any with its identity.
    pub fn absorb(&mut self, mut entry: Entry) {
        if let Some(mut earlier) = self.take(&entry) {
            earlier.fields.add(entry.fields);
            entry.fields = earlier.fields;
        }
        self.0.push(entry);
    }

    pub fn drop_empty(&mut self) {
        self.0.retain(|entry| !entry.fields.is_empty());
    }

    /// Merges the oldest updaters, version by version, until few enough are left.
    pub fn cap_updaters(&mut self) {
        let is_updater = |entry: &Entry| entry.operation == Operation::Update;
        let mut surplus = self.0.iter().filter(|entry| is_updater(entry)).count().saturating_sub(MAX_UPDATERS);
        if surplus == 0 {
            return;
        }
        let mut updaters: Vec<_> = self.0.extract_if(.., |entry| is_updater(entry)).collect();
        // An existing bucket goes first, so that it is the one that grows.
        updaters.sort_by(|a, b| {
            (a.manager != ANCIENT, &a.time, a.identity()).cmp(&(b.manager != ANCIENT, &b.time, b.identity()))
        });

        let mut oldest_of_version: HashMap<String, usize> = HashMap::new();
        for updater in updaters {
            let oldest = *oldest_of_version.entry(updater.api_version.clone()).or_insert(self.0.len());
            match self.0.get_mut(oldest).filter(|_| surplus > 0) {
                Some(bucket) => {
                    (bucket.manager, bucket.subresource, bucket.time) =
                        (ANCIENT.to_owned(), String::new(), updater.time);
                    bucket.fields.add(updater.fields);
                    surplus -= 1;
                }
                None => self.0.push(updater),
            }
        }
    }

    /// The value of `managedFields`, or null if there is nothing to say.
    pub fn into_value(mut self) -> Value {
        self.drop_empty();
        if self.0.is_empty() {
            return Value::Null;
        }
        self.0.sort_by(|a, b| {
            let [a, b] = [a, b]
                .map(|entry| (entry.operation, &entry.time, &entry.manager, &entry.api_version, &entry.subresource));
            a.cmp(&b)
        });
        self.0.into_iter().map(Entry::encode).collect()
    }

    /// Puts the entries into an object that has none.
    pub fn write_to(self, object: &mut Value) {
        let entries = self.into_value();
        let Some(object) = object.as_object_mut().filter(|_| !entries.is_null()) else { return };
        match object.get_mut("metadata") {
            Some(Value::Object(metadata)) => metadata.insert(MANAGED_FIELDS.to_owned(), entries),
            _ => object.insert("metadata".to_owned(), serde_json::json!({MANAGED_FIELDS: entries})),
        };
    }
}
