//! Fields and indices.

use super::{Evaluator, Outcome};
use crate::tree::{Kind, Node};
use crate::{Error, Value, work};

type Found<'a> = Result<Option<Value<'a>>, Error>;

impl<'a> Evaluator<'a, '_> {
    pub(super) fn select(&mut self, operand: &'a Node, field: &'a str, optional: bool) -> Outcome<'a> {
        let holder = self.holder(operand, field)?;
        self.qualify(&holder, &field.into(), optional)
    }

    pub(super) fn index(&mut self, operand: &'a Node, key: &'a Node, optional: bool) -> Outcome<'a> {
        let holder = self.resolve(operand)?;
        let key = self.resolve(key)?;
        self.qualify(&holder, &key, optional)
    }

    pub(super) fn has(&mut self, operand: &'a Node, field: &'a str) -> Outcome<'a> {
        let holder = self.holder(operand, field)?;
        self.charge(1)?;
        Ok(Value::Bool(match content(&holder) {
            Some(holder) => lookup(holder, &field.into())?.is_some(),
            None => false,
        }))
    }

    /// Of `variables`, only the one that is asked for is computed.
    fn holder(&mut self, operand: &'a Node, field: &str) -> Outcome<'a> {
        let Kind::Definitions(definitions) = &operand.kind else { return self.resolve(operand) };
        work::spend(definitions.len())?;
        let wanted = definitions.iter().rfind(|definition| &*definition.name == field);
        self.definitions(wanted.map_or(&[], std::slice::from_ref))
    }

    /// Once one step of a chain is optional, so is each that follows.
    fn qualify(&mut self, holder: &Value<'a>, key: &Value<'a>, optional: bool) -> Outcome<'a> {
        if optional || matches!(holder, Value::Optional(_)) {
            let found = content(holder).map_or(Ok(None), |holder| lookup(holder, key))?;
            self.charge(found.is_some().into())?;
            return Ok(Value::optional(found));
        }
        self.charge(1)?;
        lookup(holder, key)?.ok_or_else(|| {
            let fault = if matches!(holder, Value::List(_)) { "index out of bounds" } else { "no such key" };
            Error::new(format!("{fault}: {}", key.describe()))
        })
    }
}

fn content<'v, 'a>(value: &'v Value<'a>) -> Option<&'v Value<'a>> {
    if let Value::Optional(content) = value { content.as_deref() } else { Some(value) }
}

/// A scalar or null has no members, which is not an error to `has` or `.?`.
fn lookup<'a>(holder: &Value<'a>, key: &Value<'a>) -> Found<'a> {
    match holder {
        Value::Map(map) => map.get(key),
        Value::List(list) => {
            let index = match *key {
                Value::Int(index) => usize::try_from(index).ok(),
                Value::Uint(index) => usize::try_from(index).ok(),
                Value::Double(index) if index.fract() == 0.0 => (index >= 0.0).then_some(index as usize),
                _ => return Err(Error::new(format!("unsupported index type '{}' in list", key.type_name()))),
            };
            index.filter(|index| *index < list.len()).map(|index| list.get(index)).transpose()
        }
        _ => Ok(None),
    }
}
