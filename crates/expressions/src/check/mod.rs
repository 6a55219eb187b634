//! The type checker, which turns a syntax tree into a checked one.

mod calls;
mod literals;
mod macros;
mod names;
mod unify;

use std::collections::BTreeSet;

use cel::common::ast::{Expr, IdedExpr, SourceInfo};

use crate::error::{CompileError, Fault};
use crate::tree::{Kind, Node};
use crate::{Environment, Type, Value, syntax, work};

/// A type can double with each macro, as in `.map(x, {x: x})`.
const MAX_TYPE_PARTS: usize = 128;

/// Bounds the evaluator's recursion through definitions that use each other.
const MAX_TOTAL_DEPTH: usize = 500;

const MAX_FAULTS: usize = 100;

pub(crate) struct Checked {
    pub root: Node,
    /// How deep evaluation can recurse.
    pub depth: usize,
    /// Each variable that is used, with `""`, and with each field that is selected from it.
    pub uses: BTreeSet<(Box<str>, Box<str>)>,
}

pub(crate) fn check(environment: &Environment, source: &str) -> Result<Checked, CompileError> {
    syntax::parse(source, |tree, positions| {
        let _allowance = work::Allowance::grant(work::PER_EXPRESSION);
        let mut checker = Checker {
            environment,
            positions,
            locals: Vec::new(),
            depth: 0,
            deepest: 0,
            in_format: false,
            uses: BTreeSet::new(),
            faults: Vec::new(),
            bad_constant: None,
        };
        let mut root = checker.check(tree);
        if checker.deepest > MAX_TOTAL_DEPTH {
            checker.report(tree.id, "the variables that this expression uses nest too deeply");
        }
        if !checker.faults.is_empty() {
            return Err(CompileError::at(source, checker.faults));
        }
        if let Some(reason) = checker.bad_constant {
            return Err(CompileError::Constant(reason));
        }
        root.ty = unify::substitute(&root.ty, &|_| Type::Dyn);
        Ok(Checked { root, depth: checker.deepest, uses: checker.uses })
    })
}

struct Checker<'a> {
    environment: &'a Environment,
    positions: &'a SourceInfo,
    locals: Vec<(&'a str, Type)>,
    depth: usize,
    deepest: usize,
    /// The arguments of `format` are the one place where a literal may mix types.
    in_format: bool,
    uses: BTreeSet<(Box<str>, Box<str>)>,
    faults: Vec<Fault>,
    bad_constant: Option<String>,
}

impl<'a> Checker<'a> {
    fn check(&mut self, expr: &'a IdedExpr) -> Node {
        if self.depth > syntax::MAX_DEPTH {
            return self.fail(expr.id, "max recursion depth exceeded");
        }
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        let node = match &expr.expr {
            Expr::Literal(literal) => literals::scalar(literal),
            Expr::Ident(name) => self.name(name).unwrap_or_else(|| self.undeclared(expr.id, name)),
            Expr::Select(select) => self.qualified(expr).unwrap_or_else(|| {
                let operand = self.check(&select.operand);
                self.select(expr.id, operand, &select.field, false)
            }),
            Expr::Call(call) => self.expand(expr.id, call).unwrap_or_else(|| self.call(expr.id, call)),
            Expr::List(list) => self.list(list),
            Expr::Map(map) => self.map(map),
            Expr::Struct(object) => self.object(expr.id, object),
            Expr::Comprehension(_) | Expr::Unspecified => self.fail(expr.id, "unsupported syntax"),
        };
        self.depth -= 1;
        if unify::parts(&node.ty) > MAX_TYPE_PARTS {
            return self.fail(expr.id, "the type of this expression is too complex");
        }
        node
    }

    /// Checks an expression that must be a condition.
    fn condition(&mut self, expr: &'a IdedExpr) -> Node {
        let node = self.check(expr);
        if unify::join(&node.ty, &Type::Bool).is_none() {
            self.mismatch(expr.id, &Type::Bool, &node.ty);
        }
        node
    }

    fn report(&mut self, id: u64, message: impl Into<String>) {
        if self.faults.len() < MAX_FAULTS {
            let offset = self.positions.offset_for(id).map_or(0, |(start, _)| start as usize);
            self.faults.push(Fault { offset, message: message.into() });
        }
    }

    /// Reports a fault, and gives a node that fits anywhere so that the fault is reported once.
    fn fail(&mut self, id: u64, message: impl Into<String>) -> Node {
        self.report(id, message);
        Node::literal(Value::Null, Type::Error)
    }

    fn mismatch(&mut self, id: u64, expected: &Type, found: &Type) {
        self.report(id, format!("expected type '{expected}' but found '{found}'"));
    }

    fn undeclared(&mut self, id: u64, name: &str) -> Node {
        self.fail(id, format!("undeclared reference to '{name}' (in container '')"))
    }

    fn note_use(&mut self, operand: &Node, field: &str) {
        if let Kind::Variable(variable) = &operand.kind {
            self.uses.insert((variable.name.clone(), field.into()));
        }
    }
}
