//! Variables, type names and fields.

use cel::common::ast::{Expr, IdedExpr};

use super::Checker;
use crate::environment::DEFINITIONS;
use crate::tree::{Kind, Node};
use crate::{Type, Value};

const TYPE_NAMES: [&str; 15] = [
    "bool",
    "bytes",
    "double",
    "int",
    "list",
    "map",
    "null_type",
    "optional_type",
    "string",
    "type",
    "uint",
    "google.protobuf.Duration",
    "google.protobuf.Timestamp",
    "net.CIDR",
    "net.IP",
];

/// No variable, type or function has a name of more parts.
const MAX_NAME_PARTS: usize = 3;

/// `a.b.c` as one name.
pub(super) fn dotted(mut expr: &IdedExpr) -> Option<String> {
    let mut suffix = String::new();
    for _ in 0..MAX_NAME_PARTS {
        match &expr.expr {
            Expr::Ident(name) => return Some(format!("{}{suffix}", name.trim_start_matches('.'))),
            Expr::Select(select) => {
                suffix = format!(".{}{suffix}", select.field);
                expr = &select.operand;
            }
            _ => break,
        }
    }
    None
}

impl Checker<'_> {
    pub(super) fn name(&mut self, name: &str) -> Option<Node> {
        let name = name.trim_start_matches('.');
        if let Some(slot) = self.locals.iter().rposition(|(local, _)| *local == name) {
            return Some(Node::new(Kind::Local(slot), self.locals[slot].1.clone()));
        }
        if let Some(variable) = self.environment.find(name) {
            let node = Node::new(Kind::Variable(variable.clone()), variable.declaration.ty().clone());
            self.note_use(&node, "");
            return Some(node);
        }
        if name == DEFINITIONS {
            let (definitions, ty) = self.environment.definitions()?;
            let deepest = definitions.iter().map(|definition| definition.program.depth()).max();
            self.deepest = self.deepest.max(self.depth + deepest.unwrap_or(0));
            return Some(Node::new(Kind::Definitions(definitions.to_vec()), ty));
        }
        let name = TYPE_NAMES.into_iter().find(|known| *known == name)?;
        Some(Node { kind: Kind::TypeName, ty: Type::Type, constant: Some(Value::Type(name.into())) })
    }

    /// A selection that is really one name, such as `authorizer.requestResource` or `variables.replicas`.
    pub(super) fn qualified(&mut self, expr: &IdedExpr) -> Option<Node> {
        let name = dotted(expr)?;
        let (first, rest) = name.split_once('.')?;
        if self.locals.iter().any(|(local, _)| *local == first) {
            return None;
        }
        if first != DEFINITIONS {
            return self.name(&name);
        }
        let definition = self.environment.definition(rest)?;
        self.deepest = self.deepest.max(self.depth + definition.program.depth());
        Some(Node::new(Kind::Definition(definition.clone()), definition.ty()))
    }

    pub(super) fn select(&mut self, id: u64, operand: Node, field: &str, optional: bool) -> Node {
        let (holder, chained) = match &operand.ty {
            Type::Optional(inner) => (&**inner, true),
            other => (other, false),
        };
        let ty = match holder {
            Type::Map(_, value) => (**value).clone(),
            Type::Object(object) => match object.field_type(field) {
                Some(ty) => ty,
                None => return self.fail(id, format!("undefined field '{field}'")),
            },
            Type::Dyn | Type::Param(_) | Type::Error => Type::Dyn,
            other => {
                self.report(id, format!("type '{other}' does not support field selection"));
                Type::Dyn
            }
        };
        self.note_use(&operand, field);
        let ty = if optional || chained { Type::optional(ty) } else { ty };
        Node::new(Kind::Select { operand: Box::new(operand), field: field.into(), optional }, ty)
    }
}
