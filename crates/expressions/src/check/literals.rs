//! Scalars, lists, maps and objects that are written out.

use cel::common::ast::{EntryExpr, IdedExpr, ListExpr, LiteralValue, MapExpr, StructExpr};

use super::{Checker, unify};
use crate::tree::{Item, Kind, Node};
use crate::{Type, Value};

pub(super) fn scalar(literal: &LiteralValue) -> Node {
    match literal {
        LiteralValue::Null => Node::literal(Value::Null, Type::Null),
        LiteralValue::Boolean(value) => Node::literal(Value::Bool(*value.inner()), Type::Bool),
        LiteralValue::Int(number) => Node::literal(Value::Int(*number.inner()), Type::Int),
        LiteralValue::UInt(number) => Node::literal(Value::Uint(*number.inner()), Type::Uint),
        LiteralValue::Double(number) => Node::literal(Value::Double(*number.inner()), Type::Double),
        LiteralValue::String(text) => Node::literal(text.inner().to_owned().into(), Type::String),
        LiteralValue::Bytes(bytes) => Node::literal(Value::Bytes(bytes.inner().into()), Type::Bytes),
    }
}

impl<'a> Checker<'a> {
    pub(super) fn list(&mut self, list: &'a ListExpr) -> Node {
        let mut common = unify::FREE;
        let mut items = Vec::new();
        for (index, element) in list.elements.iter().enumerate() {
            let (item, ty) = self.item(element, list.optional_indices.binary_search(&index).is_ok());
            self.widen(&mut common, element.id, &ty);
            items.push(item);
        }
        let constant = items.iter().map(constant).collect::<Option<Vec<_>>>().map(Value::from);
        Node { kind: Kind::List(items), ty: Type::list(common), constant }
    }

    pub(super) fn map(&mut self, map: &'a MapExpr) -> Node {
        let (mut keys, mut values) = (unify::FREE, unify::FREE);
        let mut entries = Vec::new();
        for entry in &map.entries {
            let EntryExpr::MapEntry(entry) = &entry.expr else { continue };
            let key = self.check(&entry.key);
            self.widen(&mut keys, entry.key.id, &key.ty);
            let (value, ty) = self.item(&entry.value, entry.optional);
            self.widen(&mut values, entry.value.id, &ty);
            entries.push((key, value));
        }
        let constants: Option<Vec<_>> =
            entries.iter().map(|(key, value)| key.constant.clone().zip(constant(value))).collect();
        let constant = constants.and_then(|entries| Value::map(entries).ok());
        Node { kind: Kind::Map(entries), ty: Type::map(keys, values), constant }
    }

    pub(super) fn object(&mut self, id: u64, literal: &'a StructExpr) -> Node {
        let name = literal.type_name.trim_start_matches('.');
        let Some(Type::Object(object)) = self.environment.constructor(name) else { return self.undeclared(id, name) };
        let mut entries = Vec::new();
        for entry in &literal.entries {
            let EntryExpr::StructField(member) = &entry.expr else { continue };
            let field = &member.field;
            let (value, ty) = self.item(&member.value, member.optional);
            match object.field_type(field) {
                None => self.report(entry.id, format!("undefined field '{field}'")),
                Some(expected) if unify::join(&expected, &ty).is_none() => self.report(
                    entry.id,
                    format!("expected type of field '{field}' is '{expected}' but provided type is '{ty}'"),
                ),
                Some(_) => entries.push((Node::literal(field.clone().into(), Type::String), value)),
            }
        }
        Node::new(Kind::Map(entries), Type::Object(object))
    }

    /// Also gives the type that the item adds to its container.
    fn item(&mut self, expr: &'a IdedExpr, optional: bool) -> (Item, Type) {
        let value = self.check(expr);
        let ty = match &value.ty {
            Type::Optional(inner) if optional => (**inner).clone(),
            other => {
                if optional && !matches!(other, Type::Dyn | Type::Error) {
                    self.mismatch(expr.id, &Type::optional(other.clone()), other);
                }
                other.clone()
            }
        };
        (Item { value, optional }, ty)
    }

    fn widen(&mut self, common: &mut Type, id: u64, ty: &Type) {
        if self.in_format || unify::is_same(common, ty) {
            *common = unify::join(common, ty).unwrap_or(Type::Dyn);
        } else {
            self.mismatch(id, common, ty);
        }
    }
}

fn constant(item: &Item) -> Option<Value<'static>> {
    item.value.constant.clone().filter(|_| !item.optional)
}
