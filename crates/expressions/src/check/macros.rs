//! The calls that bind variables or take a field, not a value.

use cel::common::ast::{CallExpr, Expr, IdedExpr, LiteralValue, operators};

use super::calls::no_overload;
use super::{Checker, unify};
use crate::Type;
use crate::tree::{Fold, Kind, Loop, Node};

/// The parts of a comprehension, as written.
struct Comprehension<'a> {
    fold: Fold,
    variables: &'a [IdedExpr],
    filter: Option<&'a IdedExpr>,
    body: &'a IdedExpr,
}

impl<'a> Comprehension<'a> {
    fn of(name: &str, args: &'a [IdedExpr]) -> Option<Comprehension<'a>> {
        let (fold, variables) = match (name, args.len()) {
            ("all", 2 | 3) => (Fold::All, args.len() - 1),
            ("exists", 2 | 3) => (Fold::Exists, args.len() - 1),
            ("exists_one" | "existsOne", 2 | 3) => (Fold::ExistsOne, args.len() - 1),
            ("map", 2 | 3) => (Fold::List, 1),
            ("transformList", 3 | 4) => (Fold::List, 2),
            ("transformMap", 3 | 4) => (Fold::Map, 2),
            ("transformMapEntry", 3 | 4) => (Fold::Entries, 2),
            ("filter", 2) => {
                return Some(Comprehension {
                    fold: Fold::List,
                    variables: &args[..1],
                    filter: args.last(),
                    body: &args[0],
                });
            }
            _ => return None,
        };
        let (variables, rest) = args.split_at(variables);
        let (body, filter) = rest.split_last()?;
        Some(Comprehension { fold, variables, filter: filter.first(), body })
    }
}

fn identifier(expr: &IdedExpr) -> Option<&str> {
    if let Expr::Ident(name) = &expr.expr { Some(name) } else { None }
}

impl<'a> Checker<'a> {
    /// `None` if the call is an ordinary one.
    pub(super) fn expand(&mut self, id: u64, call: &'a CallExpr) -> Option<Node> {
        Some(match (call.func_name.as_str(), call.target.as_deref(), &call.args[..]) {
            ("has", None, [argument]) => self.has(argument),
            (
                operators::OPT_SELECT,
                None,
                [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(field)), id }],
            ) => {
                let operand = self.check(operand);
                self.select(*id, operand, field.inner(), true)
            }
            (name @ ("optMap" | "optFlatMap"), Some(target), [variable, body]) => {
                self.map_optional(id, name, target, variable, body)
            }
            ("bind", Some(target), [variable, value, body])
                if self.environment.has_bind() && identifier(target) == Some("cel") =>
            {
                self.bind(variable, value, body)
            }
            ("sortBy", Some(target), args @ [_, _]) => self.sort_by(id, target, Comprehension::of("map", args)?),
            (name, Some(target), args) => {
                let comprehension = Comprehension::of(name, args)?;
                let range = self.check(target);
                self.comprehension(target.id, range, comprehension)
            }
            _ => return None,
        })
    }

    fn has(&mut self, argument: &'a IdedExpr) -> Node {
        let Expr::Select(select) = &argument.expr else {
            return self.fail(argument.id, "invalid argument to has() macro");
        };
        let operand = self.check(&select.operand);
        match self.select(argument.id, operand, &select.field, false).kind {
            Kind::Select { operand, field, .. } => Node::new(Kind::Has { operand, field }, Type::Bool),
            failed => Node::new(failed, Type::Bool),
        }
    }

    fn comprehension(&mut self, range_id: u64, range: Node, parts: Comprehension<'a>) -> Node {
        let Comprehension { fold, variables, filter, body: source } = parts;
        let two_variables = variables.len() == 2;
        let (first, second) = match &range.ty {
            Type::List(item) if two_variables => (Type::Int, (**item).clone()),
            Type::List(item) => ((**item).clone(), Type::Error),
            Type::Map(key, value) => ((**key).clone(), (**value).clone()),
            Type::Dyn | Type::Param(_) | Type::Error => (Type::Dyn, Type::Dyn),
            other => {
                let rule = "cannot be range of a comprehension (must be list, map, or dynamic)";
                self.report(range_id, format!("expression of type '{other}' {rule}"));
                (Type::Error, Type::Error)
            }
        };
        if let Some(variable) = variables.iter().find(|variable| identifier(variable).is_none()) {
            return self.fail(variable.id, "argument must be a simple name");
        }
        let names: Vec<_> = variables.iter().filter_map(identifier).collect();
        if two_variables && names[0] == names[1] {
            return self.fail(variables[1].id, format!("duplicate variable name: {}", names[0]));
        }
        let outer = self.locals.len();
        self.locals.extend(names.into_iter().zip([first.clone(), second]));
        let filter = filter.map(|filter| self.condition(filter));
        let is_test = matches!(fold, Fold::All | Fold::Exists | Fold::ExistsOne);
        let body = if is_test { self.condition(source) } else { self.check(source) };
        self.locals.truncate(outer);
        let ty = match (fold, &body.ty) {
            (Fold::All | Fold::Exists | Fold::ExistsOne, _) => Type::Bool,
            (Fold::List, item) => Type::list(item.clone()),
            (Fold::Map, value) => Type::map(first, value.clone()),
            (Fold::Entries, map @ Type::Map(..)) => map.clone(),
            (Fold::Entries, Type::Dyn | Type::Error) => Type::map(Type::Dyn, Type::Dyn),
            (Fold::Entries, other) => {
                let args = [Type::map(Type::Dyn, Type::Dyn), other.clone()];
                return self.fail(source.id, no_overload("cel.@mapInsert", false, &args));
            }
        };
        Node::new(Kind::Loop(Box::new(Loop { range, two_variables, fold, filter, body })), ty)
    }

    fn bind(&mut self, variable: &'a IdedExpr, value: &'a IdedExpr, body: &'a IdedExpr) -> Node {
        let Some(local) = identifier(variable) else {
            return self.fail(variable.id, "cel.bind() variable names must be simple identifiers");
        };
        let value = self.check(value);
        self.locals.push((local, value.ty.clone()));
        let body = self.check(body);
        self.locals.pop();
        let ty = body.ty.clone();
        Node::new(Kind::Bind(Box::new([value, body])), ty)
    }

    /// Binds the list, maps it to its keys, and hands both to the library.
    fn sort_by(&mut self, id: u64, target: &'a IdedExpr, keys: Comprehension<'a>) -> Node {
        let list = self.check(target);
        let slot = self.locals.len();
        let local = || Node::new(Kind::Local(slot), list.ty.clone());
        self.locals.push(("", list.ty.clone()));
        // The evaluator passes through two more nodes than were written.
        self.depth += 2;
        let keys = self.comprehension(target.id, local(), keys);
        self.depth -= 2;
        self.locals.pop();
        let mut sorted = self.resolve(id, "@sortByAssociatedKeys", true, vec![local(), keys], &[id, id]);
        if matches!(list.ty, Type::List(_)) {
            sorted.ty = list.ty.clone();
        }
        let ty = sorted.ty.clone();
        Node::new(Kind::Bind(Box::new([list, sorted])), ty)
    }

    fn map_optional(
        &mut self,
        id: u64,
        name: &str,
        target: &'a IdedExpr,
        variable: &'a IdedExpr,
        body: &'a IdedExpr,
    ) -> Node {
        let Some(local) = identifier(variable) else {
            return self.fail(variable.id, format!("{name}() variable name must be a simple identifier"));
        };
        let target = self.check(target);
        let content = match &target.ty {
            Type::Optional(content) => (**content).clone(),
            Type::Dyn | Type::Param(_) | Type::Error => Type::Dyn,
            other => return self.fail(id, no_overload("hasValue", true, std::slice::from_ref(other))),
        };
        self.locals.push((local, content));
        let body = self.check(body);
        self.locals.pop();
        let (flat, none) = (name == "optFlatMap", Type::optional(unify::FREE));
        let ty = if flat { unify::join(&body.ty, &none) } else { Some(Type::optional(body.ty.clone())) };
        match ty {
            Some(ty) => Node::new(Kind::MapOptional { flat, terms: Box::new([target, body]) }, ty),
            None => self.fail(id, no_overload(operators::CONDITIONAL, false, &[Type::Bool, body.ty, none])),
        }
    }
}
