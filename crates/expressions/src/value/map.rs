//! Maps and objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value as Json;

use super::{Text, Value, json};
use crate::declaration::Declaration;
use crate::{Error, work};

type Members = serde_json::Map<String, Json>;

#[derive(Clone, Debug)]
pub struct Map<'a>(Entries<'a>);

#[derive(Clone, Debug)]
enum Entries<'a> {
    /// With the declaration of the map or object itself.
    Json(&'a Members, &'a Declaration),
    Built(Arc<MapBuilder<'a>>),
}

/// A key, in a form in which equal numbers are the same.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    Bool(bool),
    Number(i128),
    String(Text<'a>),
}

impl<'a> Key<'a> {
    fn of(value: &Value<'a>) -> Option<Key<'a>> {
        match value {
            Value::Bool(value) => Some(Key::Bool(*value)),
            Value::Int(number) => Some(Key::Number((*number).into())),
            Value::Uint(number) => Some(Key::Number((*number).into())),
            Value::Double(number) if number.fract() == 0.0 => Some(Key::Number(*number as i128)),
            Value::String(text) => Some(Key::String(text.clone())),
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct MapBuilder<'a> {
    entries: BTreeMap<Key<'a>, (Value<'a>, Value<'a>)>,
    object_name: Option<&'a str>,
    depth: usize,
}

impl<'a> MapBuilder<'a> {
    /// Returns whether the key is new.
    pub fn insert(&mut self, key: Value<'a>, value: Value<'a>) -> Result<bool, Error> {
        work::spend(4 * work::STORE + key.as_str().map_or(0, str::len) / work::SCAN_BYTES)?;
        let sorted = Key::of(&key).ok_or_else(|| Error::new(format!("unsupported key type: {}", key.type_name())))?;
        self.depth = self.depth.max(value.depth());
        Ok(self.entries.insert(sorted, (key, value)).is_none())
    }

    /// With a name, the result is an object of that type.
    pub fn finish(self, object_name: Option<&'a str>) -> Value<'a> {
        Value::Map(Map(Entries::Built(Arc::new(MapBuilder { object_name, depth: self.depth + 1, ..self }))))
    }
}

impl<'a> Map<'a> {
    pub(super) fn json(members: &'a Members, declaration: &'a Declaration) -> Map<'a> {
        Map(Entries::Json(members, declaration))
    }

    pub fn len(&self) -> usize {
        match &self.0 {
            Entries::Json(members, _) => members.len(),
            Entries::Built(built) => built.entries.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_object(&self) -> bool {
        match &self.0 {
            Entries::Json(_, declaration) => declaration.fields().is_some(),
            Entries::Built(built) => built.object_name.is_some(),
        }
    }

    pub fn get(&self, key: &Value<'_>) -> Result<Option<Value<'a>>, Error> {
        if let Some(name) = key.as_str() {
            work::spend(name.len() / work::SCAN_BYTES)?;
            return self.field(name);
        }
        let Entries::Built(built) = &self.0 else { return Ok(None) };
        let key = match Key::of(key) {
            Some(Key::Bool(value)) => Key::Bool(value),
            Some(Key::Number(number)) => Key::Number(number),
            _ => return Ok(None),
        };
        Ok(built.entries.get(&key).map(|(_, value)| value.clone()))
    }

    /// The value under a string key. An object's fields go by their escaped names, and a null one is absent.
    pub fn field(&self, name: &str) -> Result<Option<Value<'a>>, Error> {
        let found = match &self.0 {
            Entries::Json(members, declaration) => match declaration.fields() {
                Some(object) => object.field(name).and_then(|field| {
                    let member = members.get(&*field.property).filter(|member| !member.is_null())?;
                    Some((member, &field.declaration))
                }),
                None => members.get(name).map(|member| (member, declaration.element())),
            },
            Entries::Built(built) => {
                // A borrowed key would tie the result to the lifetime of `name`.
                let key = Key::String(Text::Shared(name.into()));
                return Ok(built.entries.get(&key).map(|(_, value)| value.clone()));
            }
        };
        found.map(|(member, declaration)| Value::from_json(member, declaration)).transpose()
    }

    /// The entries in the order of their keys. Of an object, only the fields that an expression can name.
    pub fn iter(&self) -> impl Iterator<Item = Result<(Value<'a>, Value<'a>), Error>> {
        let (json, built) = match &self.0 {
            Entries::Json(members, declaration) => (Some((*members, *declaration)), None),
            Entries::Built(built) => (None, Some(built)),
        };
        let json = json.into_iter().flat_map(|(members, declaration)| {
            members.iter().filter_map(move |(property, member)| {
                if let Err(error) = work::spend(work::VISIT) {
                    return Some(Err(error));
                }
                let (name, declaration) = match declaration.fields() {
                    Some(_) if member.is_null() => return None,
                    Some(object) => object.property(property).map(|(name, field)| (name, &field.declaration))?,
                    None => (property.as_str(), declaration.element()),
                };
                Some(Value::from_json(member, declaration).map(|value| (name.into(), value)))
            })
        });
        json.chain(built.into_iter().flat_map(|built| built.entries.values().cloned().map(Ok)))
    }

    pub(super) fn source(&self) -> Option<&'a Members> {
        if let Entries::Json(members, _) = self.0 { Some(members) } else { None }
    }

    pub(super) fn depth(&self) -> usize {
        if let Entries::Built(built) = &self.0 { built.depth } else { 0 }
    }

    pub(super) fn type_name(&self) -> &'a str {
        match &self.0 {
            // Upstream, too, gives an object from JSON the run-time type `map`.
            Entries::Json(..) => "map",
            Entries::Built(built) => built.object_name.unwrap_or("map"),
        }
    }

    pub(super) fn equals(&self, other: &Map<'_>) -> Result<bool, Error> {
        if self.len() != other.len() {
            return Ok(false);
        }
        if let (Entries::Json(ours, declaration), Some(theirs)) = (&self.0, other.source()) {
            return members_equal(ours, theirs, declaration);
        }
        // The side that an expression built has no hidden members, so it is the one to walk.
        let (walked, probed): (&Map<'_>, &Map<'_>) =
            if self.source().is_none() { (self, other) } else { (other, self) };
        for entry in walked.iter() {
            let (key, value) = entry?;
            let Some(found) = probed.get(&key)? else { return Ok(false) };
            let (left, right) = if self.source().is_none() { (&value, &found) } else { (&found, &value) };
            if !left.try_equals(right)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Members that the schema does not declare take part too, as plain JSON.
fn members_equal(ours: &Members, theirs: &Members, declaration: &Declaration) -> Result<bool, Error> {
    for (property, ours) in ours {
        work::spend(work::VISIT + property.len() / work::SCAN_BYTES)?;
        let Some(theirs) = theirs.get(property) else { return Ok(false) };
        let field = declaration.fields().and_then(|object| object.property(property));
        let declaration = field.map_or(declaration.element(), |(_, field)| &field.declaration);
        if !json::equal(ours, theirs, declaration)? {
            return Ok(false);
        }
    }
    Ok(true)
}
