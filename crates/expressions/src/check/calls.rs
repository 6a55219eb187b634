//! Calls and operators: which overloads apply, and what can be done before the expression runs.

use std::collections::HashMap;
use std::sync::LazyLock;

use cel::common::ast::{CallExpr, Expr, IdedExpr, operators as names};

use super::{Checker, names::dotted, unify};
use crate::function::{Overload, Refusal};
use crate::tree::{Call, Candidate, Kind, Node};
use crate::{Type, Value, library, operators};

/// Upstream computes these once if their argument is constant.
const CONVERSIONS: [&str; 10] =
    ["bool", "bytes", "double", "duration", "dyn", "int", "string", "timestamp", "type", "uint"];

fn overloads(name: &str) -> Option<&'static [Overload]> {
    static BY_NAME: LazyLock<HashMap<&str, Vec<Overload>>> = LazyLock::new(|| {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for overload in operators::overloads().into_iter().chain(library::overloads()) {
            by_name.entry(overload.name).or_default().push(overload);
        }
        by_name
    });
    BY_NAME.get(name).map(Vec::as_slice)
}

impl<'a> Checker<'a> {
    pub(super) fn call(&mut self, id: u64, call: &'a CallExpr) -> Node {
        let name = call.func_name.trim_start_matches('.');
        if let (names::LOGICAL_AND | names::LOGICAL_OR, [left, right]) = (name, &call.args[..]) {
            let terms = Box::new([self.condition(left), self.condition(right)]);
            return Node::new(Kind::Logic { decisive: name == names::LOGICAL_OR, terms }, Type::Bool);
        }
        // In `sets.contains(a, b)`, `sets` is part of the function's name.
        let qualified = call.target.as_deref().and_then(dotted).map(|prefix| format!("{prefix}.{name}"));
        let (name, target) = match &qualified {
            Some(qualified) if self.is_function(qualified) => (qualified.as_str(), None),
            _ => (name, call.target.as_deref()),
        };
        let sources: Vec<&IdedExpr> = target.into_iter().chain(&call.args).collect();
        let outer = self.in_format;
        self.in_format |= name == "format";
        let args: Vec<_> = sources.iter().map(|arg| self.check(arg)).collect();
        self.in_format = outer;
        if name == "format"
            && let Some((item, reason)) = format_fault(call, &args)
        {
            return self.fail(item.unwrap_or(id), reason);
        }
        let ids: Vec<_> = sources.iter().map(|arg| arg.id).collect();
        self.resolve(id, name, target.is_some(), args, &ids)
    }

    fn is_function(&self, name: &str) -> bool {
        overloads(name).is_some() && (self.environment.has_constructors() || !library::is_for_mutations(name))
    }

    /// `ids` has the position of each argument.
    pub(super) fn resolve(&mut self, id: u64, name: &str, member: bool, args: Vec<Node>, ids: &[u64]) -> Node {
        let types: Vec<_> = args.iter().map(|arg| arg.ty.clone()).collect();
        let node = match name {
            names::CONDITIONAL => conditional(args),
            names::INDEX | names::OPT_INDEX => self.index(args, name == names::OPT_INDEX),
            "or" | "orValue" => fallback(args, name == "orValue").filter(|_| member),
            _ => match overloads(name) {
                Some(overloads) => self.choose(overloads, member, args, ids),
                None => return self.undeclared(id, name),
            },
        };
        node.unwrap_or_else(|| self.fail(id, no_overload(name, member, &types)))
    }

    fn choose(&mut self, overloads: &'static [Overload], member: bool, args: Vec<Node>, ids: &[u64]) -> Option<Node> {
        let constants: Vec<_> = args.iter().map(|arg| arg.constant.as_ref()).collect();
        let mut result: Option<Type> = None;
        let mut candidates = Vec::new();
        for overload in overloads.iter().filter(|overload| overload.member == member) {
            let Some(ty) = unify::apply(&overload.params, &overload.result, args.iter().map(|arg| &arg.ty)) else {
                continue;
            };
            result = Some(if result.is_none_or(|known| known == ty) { ty } else { Type::Dyn });
            // After a fault the constants may be stand-ins.
            let prepare = overload.prepare.filter(|_| args.iter().all(|arg| arg.ty != Type::Error));
            let prepared = match prepare.map_or(Ok(None), |prepare| prepare(&constants)) {
                Ok(prepared) => prepared,
                Err(Refusal::Argument(index, reason)) => return Some(self.fail(*ids.get(index)?, reason)),
                Err(Refusal::Program(reason)) => {
                    self.bad_constant.get_or_insert(reason);
                    None
                }
            };
            candidates.push(Candidate { overload, prepared });
        }
        let ty = result?;
        let call = Call { flat_cost: flat_cost(&candidates, &args), candidates, args };
        let constant = self.convert_constant(&call);
        Some(Node { kind: Kind::Call(Box::new(call)), ty, constant })
    }

    fn convert_constant(&mut self, call: &Call) -> Option<Value<'static>> {
        let [Node { constant: Some(value), .. }] = &call.args[..] else { return None };
        let mut overloads = call.candidates.iter().map(|candidate| candidate.overload);
        let overload =
            overloads.find(|overload| CONVERSIONS.contains(&overload.name) && value.is_a(&overload.params[0]))?;
        match (overload.run)(std::slice::from_ref(value)) {
            Ok(converted) => Some(converted),
            Err(error) => {
                self.bad_constant.get_or_insert(error.to_string());
                None
            }
        }
    }

    fn index(&mut self, args: Vec<Node>, optional: bool) -> Option<Node> {
        let [operand, key] = args.try_into().ok()?;
        let (holder, chained) = match &operand.ty {
            Type::Optional(inner) => (&**inner, true),
            other => (other, false),
        };
        let ty = match holder {
            Type::List(item) => unify::join(&key.ty, &Type::Int).map(|_| (**item).clone())?,
            Type::Map(keys, value) => unify::join(&key.ty, keys).map(|_| (**value).clone())?,
            Type::Dyn | Type::Param(_) | Type::Error => Type::Dyn,
            _ => return None,
        };
        if let Some(Value::String(field)) = &key.constant {
            self.note_use(&operand, field);
        }
        let ty = if optional || chained { Type::optional(ty) } else { ty };
        Some(Node::new(Kind::Index { operand: Box::new(operand), key: Box::new(key), optional }, ty))
    }
}

/// Checks a constant template against the types in a list literal. Gives the position of the item at fault, if one is.
fn format_fault(call: &CallExpr, args: &[Node]) -> Option<(Option<u64>, String)> {
    let [Node { constant: Some(Value::String(template)), .. }, Node { kind: Kind::List(items), .. }] = args else {
        return None;
    };
    let Expr::List(list) = &call.args.first()?.expr else { return None };
    let types: Vec<_> = items.iter().map(|item| &item.value.ty).collect();
    let (item, reason) = library::check_format(template, &types).err()?;
    Some((item.and_then(|index| list.elements.get(index)).map(|item| item.id), reason))
}

fn conditional(args: Vec<Node>) -> Option<Node> {
    let terms: [Node; 3] = args.try_into().ok()?;
    let ty = unify::join(&terms[0].ty, &Type::Bool).and(unify::join(&terms[1].ty, &terms[2].ty))?;
    Some(Node::new(Kind::Conditional(Box::new(terms)), ty))
}

fn fallback(args: Vec<Node>, unwrap: bool) -> Option<Node> {
    let terms: [Node; 2] = args.try_into().ok()?;
    let optional = Type::optional(Type::Param(0));
    let result = if unwrap { Type::Param(0) } else { optional.clone() };
    let ty = unify::apply(&[optional, result.clone()], &result, terms.iter().map(|term| &term.ty))?;
    Some(Node::new(Kind::Fallback { unwrap, terms: Box::new(terms) }, ty))
}

/// Upstream charges 1 for an operator whose overload is chosen at run time, and nothing for a search of constants.
fn flat_cost(candidates: &[Candidate], args: &[Node]) -> Option<u64> {
    let name = candidates.first()?.overload.name;
    let is_plain = |item: Value<'_>| !matches!(item, Value::List(_) | Value::Map(_) | Value::Bytes(_) | Value::Null);
    match args {
        [_, Node { constant: Some(Value::List(list)), .. }]
            if name == names::IN && list.iter().flatten().all(is_plain) =>
        {
            Some(0)
        }
        _ => (candidates.len() > 1 && (name == names::IN || name.starts_with('_'))).then_some(1),
    }
}

pub(super) fn no_overload(name: &str, member: bool, args: &[Type]) -> String {
    let mut types = args.iter().map(Type::to_string);
    let receiver = if member { types.next().map(|ty| ty + ".") } else { None }.unwrap_or_default();
    format!("found no matching overload for '{name}' applied to '{receiver}({})'", types.collect::<Vec<_>>().join(", "))
}
