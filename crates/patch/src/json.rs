//! JSON patch (RFC 6902), with the leniencies that clients of Kubernetes rely on.
//!
//! `replace` may name a member that is not there, which then is added: webhooks do so for omitted fields. A missing
//! member reads as null for `test` and `copy`. A negative index counts from the end.

use std::fmt;

use keelson_primitives::Status;
use serde_json::Value;

use crate::tree::{Members, kind_of, same};

const MAX_OPERATIONS: usize = 10_000;
/// Without a limit, each `copy` could double the document.
const MAX_COPIED_BYTES: usize = 3 << 20;
const MAX_DEPTH: usize = 1000;

/// Applies a JSON patch: 400 if it is not a list of objects, 413 if it is too long, and 422 if an operation fails.
/// After an error `object` is half patched.
pub fn json_patch(object: &mut Value, patch: Value) -> Result<(), Status> {
    try_json_patch(object, patch).map_err(|error| match error {
        JsonPatchError::Malformed(why) => Status::bad_request(why),
        JsonPatchError::TooLong(why) => Status::too_large(why),
        JsonPatchError::TestFailed(why) | JsonPatchError::Inapplicable(why) => {
            let lead = "the server rejected our request due to an error in our request";
            Status::from_code(422, format!("{lead}: {why}")).about("", "")
        }
    })
}

/// Why a JSON patch was not applied, with a description.
#[derive(Debug)]
pub enum JsonPatchError {
    /// It is not a list of objects.
    Malformed(String),
    /// It has too many operations.
    TooLong(String),
    /// A `test` found another value.
    TestFailed(String),
    /// An operation could not be performed.
    Inapplicable(String),
}

impl fmt::Display for JsonPatchError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Malformed(why) | Self::TooLong(why) | Self::TestFailed(why) | Self::Inapplicable(why)) = self;
        formatter.write_str(why)
    }
}

/// As [`json_patch`], for a patch that is not the body of a request.
pub fn try_json_patch(object: &mut Value, patch: Value) -> Result<(), JsonPatchError> {
    let undecodable = |found: &Value| {
        JsonPatchError::Malformed(format!("error decoding patch: expected an array of objects, got {}", kind_of(found)))
    };
    let operations = match patch {
        Value::Array(operations) => operations,
        Value::Null => return Ok(()),
        other => return Err(undecodable(&other)),
    };
    if operations.len() > MAX_OPERATIONS {
        let count = operations.len();
        return Err(JsonPatchError::TooLong(format!(
            "The allowed maximum operations in a JSON patch is {MAX_OPERATIONS}, got {count}"
        )));
    }
    if let Some(other) = operations.iter().find(|operation| !operation.is_object()) {
        return Err(undecodable(other));
    }

    let mut patcher = Patcher { document: object, copied_bytes: 0 };
    for (at, mut operation) in operations.into_iter().enumerate() {
        let value = operation["value"].take();
        patcher.perform(&operation, value).map_err(|why| {
            let (op, path) = (&operation["op"], &operation["path"]);
            let kind = if why == TEST_FAILED { JsonPatchError::TestFailed } else { JsonPatchError::Inapplicable };
            kind(format!("operation {at} ({op} at {path}): {why}"))
        })?;
    }
    Ok(())
}

type Outcome<T = ()> = Result<T, &'static str>;

const MISSING: &str = "the document has no such path";
const TEST_FAILED: &str = "the test failed";

struct Patcher<'a> {
    document: &'a mut Value,
    copied_bytes: usize,
}

impl Patcher<'_> {
    fn perform(&mut self, operation: &Value, value: Value) -> Outcome {
        let path = operation["path"].as_str().ok_or("\"path\" must be a string")?;
        let from = || operation["from"].as_str().ok_or("\"from\" must be a string");
        match operation["op"].as_str().unwrap_or_default() {
            "add" => {
                check_depth(path, &value)?;
                self.slot(path)?.insert(value)
            }
            "replace" => {
                check_depth(path, &value)?;
                self.replace(path, value)
            }
            "remove" => self.slot(path)?.remove().map(drop),
            "test" => same(self.read(path)?, &value).then_some(()).ok_or(TEST_FAILED),
            "copy" => {
                let copy = self.read(from()?)?.clone();
                self.charge(path, &copy)?;
                self.slot(path)?.insert(copy)
            }
            "move" => {
                let moved = self.slot(from()?)?.remove()?;
                if levels(path) > levels(from()?) {
                    self.charge(path, &moved)?;
                }
                self.slot(path)?.insert(moved)
            }
            _ => Err("\"op\" must be add, remove, replace, move, copy or test"),
        }
    }

    /// Accounts for existing content that is put at `path`, which takes time in proportion to its size.
    fn charge(&mut self, path: &str, value: &Value) -> Outcome {
        self.copied_bytes += check_depth(path, value)?;
        if self.copied_bytes > MAX_COPIED_BYTES { Err("the patch copies more than 3 MiB") } else { Ok(()) }
    }

    fn read(&mut self, path: &str) -> Outcome<&Value> {
        if path.is_empty() {
            return Ok(self.document);
        }
        match self.slot(path)? {
            Slot::Member(members, name) => Ok(members.get(&name).unwrap_or(&Value::Null)),
            item => Ok(item.into_existing()?),
        }
    }

    fn replace(&mut self, path: &str, value: Value) -> Outcome {
        let target = match path {
            "" => &mut *self.document,
            _ => match self.slot(path)? {
                Slot::Member(members, name) => members.entry(name).or_insert(Value::Null),
                item => item.into_existing()?,
            },
        };
        *target = value;
        Ok(())
    }

    fn slot(&mut self, path: &str) -> Outcome<Slot<'_>> {
        let mut tokens = path.split('/').skip(1);
        let first = Slot::within(self.document, tokens.next().ok_or(MISSING)?)?;
        tokens.try_fold(first, |slot, token| Slot::within(slot.into_existing()?, token))
    }
}

/// A place in a container, occupied or not.
enum Slot<'a> {
    Member(&'a mut Members, String),
    Item(&'a mut Vec<Value>, i64),
}

impl<'a> Slot<'a> {
    fn within(container: &'a mut Value, token: &str) -> Outcome<Self> {
        match container {
            Value::Object(members) => Ok(Self::Member(members, token.replace("~1", "/").replace("~0", "~"))),
            Value::Array(items) => {
                let index = if token == "-" { Ok(items.len() as i64) } else { token.parse() };
                Ok(Self::Item(items, index.map_err(|_| "an array index must be a number")?))
            }
            _ => Err(MISSING),
        }
    }

    fn into_existing(self) -> Outcome<&'a mut Value> {
        match self {
            Self::Member(members, name) => members.get_mut(&name).ok_or(MISSING),
            Self::Item(items, index) => position(index, items.len()).map(|at| &mut items[at]),
        }
    }

    fn insert(self, value: Value) -> Outcome {
        match self {
            Self::Member(members, name) => drop(members.insert(name, value)),
            Self::Item(items, index) => items.insert(position(index, items.len() + 1)?, value),
        }
        Ok(())
    }

    fn remove(self) -> Outcome<Value> {
        match self {
            Self::Member(members, name) => members.remove(&name).ok_or(MISSING),
            Self::Item(items, index) => Ok(items.remove(position(index, items.len())?)),
        }
    }
}

fn position(index: i64, count: usize) -> Outcome<usize> {
    let from_start = if index < 0 { index + count as i64 } else { index };
    usize::try_from(from_start).ok().filter(|at| *at < count).ok_or("the index is out of range")
}

fn levels(path: &str) -> usize {
    path.matches('/').count()
}

/// Refuses to nest `value` too deeply at `path`. Returns about how many bytes it takes as JSON.
fn check_depth(path: &str, value: &Value) -> Outcome<usize> {
    measure(value, MAX_DEPTH.saturating_sub(levels(path))).ok_or("the result nests more than 1000 levels deep")
}

fn measure(value: &Value, levels_left: usize) -> Option<usize> {
    let below = |inner| measure(inner, levels_left.checked_sub(1)?);
    let content = match value {
        Value::String(text) => Some(text.len()),
        Value::Array(items) => items.iter().map(below).sum(),
        Value::Object(members) => members.iter().map(|(name, member)| Some(name.len() + 3 + below(member)?)).sum(),
        _ => Some(0),
    };
    Some(content? + 3)
}
