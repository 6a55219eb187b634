//! Lists, with the equality and concatenation that `x-kubernetes-list-type` asks for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Write;
use std::sync::Arc;

use serde_json::Value as Json;

use super::Value;
use crate::declaration::{Declaration, Identity};
use crate::{Error, work};

#[derive(Clone, Debug)]
pub struct List<'a>(Items<'a>);

#[derive(Clone, Debug)]
enum Items<'a> {
    /// With the declaration of the list itself.
    Json(&'a [Json], &'a Declaration),
    Built(Arc<Built<'a>>),
}

#[derive(Debug)]
struct Built<'a> {
    items: Vec<Value<'a>>,
    identity: &'a Identity,
    depth: usize,
}

impl<'a> From<Vec<Value<'a>>> for List<'a> {
    fn from(items: Vec<Value<'a>>) -> List<'a> {
        List::built(items, &Identity::Position)
    }
}

impl<'a> List<'a> {
    pub(super) fn json(items: &'a [Json], declaration: &'a Declaration) -> List<'a> {
        List(Items::Json(items, declaration))
    }

    fn built(items: Vec<Value<'a>>, identity: &'a Identity) -> List<'a> {
        let depth = 1 + items.iter().map(Value::depth).max().unwrap_or(0);
        List(Items::Built(Arc::new(Built { items, identity, depth })))
    }

    pub fn len(&self) -> usize {
        match &self.0 {
            Items::Json(items, _) => items.len(),
            Items::Built(built) => built.items.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fails past the end, and for an item that does not fit its schema.
    pub fn get(&self, index: usize) -> Result<Value<'a>, Error> {
        work::spend(1)?;
        let item = match &self.0 {
            Items::Json(items, list) => items.get(index).map(|item| Value::from_json(item, list.element())),
            Items::Built(built) => built.items.get(index).cloned().map(Ok),
        };
        item.unwrap_or_else(|| Err(Error::new(format!("index out of bounds: {index}"))))
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<Value<'a>, Error>> {
        (0..self.len()).map(|index| self.get(index))
    }

    pub fn to_vec(&self) -> Result<Vec<Value<'a>>, Error> {
        work::spend(self.len() * work::STORE)?;
        self.iter().collect()
    }

    pub(super) fn source(&self) -> Option<&'a [Json]> {
        if let Items::Json(items, _) = self.0 { Some(items) } else { None }
    }

    pub(super) fn depth(&self) -> usize {
        if let Items::Built(built) = &self.0 { built.depth } else { 0 }
    }

    fn identity(&self) -> &'a Identity {
        match &self.0 {
            Items::Json(_, declaration) => declaration.identity(),
            Items::Built(built) => built.identity,
        }
    }

    /// The left list decides whether order matters.
    pub(super) fn equals(&self, other: &List<'_>) -> Result<bool, Error> {
        if self.len() != other.len() {
            return Ok(false);
        }
        let identity = self.identity();
        let positions = if *identity == Identity::Position { None } else { Some(self.positions()?) };
        for (index, item) in other.iter().enumerate() {
            let item = item?;
            let index = match &positions {
                Some(positions) => positions.get(&key(&item, identity)?).copied(),
                None => Some(index),
            };
            match index {
                Some(index) if self.get(index)?.try_equals(&item)? => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// For a set or a map, an item that is already there is replaced in its place.
    pub(crate) fn concatenate(&self, other: &List<'a>) -> Result<List<'a>, Error> {
        let identity = self.identity();
        let mut items = self.to_vec()?;
        if *identity == Identity::Position {
            items.append(&mut other.to_vec()?);
            return Ok(List::built(items, identity));
        }
        let mut positions = self.positions()?;
        for item in other.to_vec()? {
            match positions.entry(key(&item, identity)?) {
                Entry::Occupied(position) => items[*position.get()] = item,
                Entry::Vacant(position) => {
                    position.insert(items.len());
                    items.push(item);
                }
            }
        }
        Ok(List::built(items, identity))
    }

    fn positions(&self) -> Result<HashMap<String, usize>, Error> {
        self.iter().enumerate().map(|(index, item)| Ok((key(&item?, self.identity())?, index))).collect()
    }
}

/// A text that two items share if they are the same member of a set or a map.
fn key(item: &Value<'_>, identity: &Identity) -> Result<String, Error> {
    let (Identity::Keys(names), Value::Map(object)) = (identity, item) else {
        return Ok(item.to_json()?.to_string());
    };
    let mut key = String::new();
    for name in names {
        let _ = write!(key, "{},", object.field(name)?.unwrap_or(Value::Null).to_json()?);
    }
    Ok(key)
}
