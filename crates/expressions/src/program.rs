//! A compiled expression.

use std::fmt;
use std::sync::Arc;

use crate::check::{self, Checked};
use crate::function::Range;
use crate::tree::Node;
use crate::{Bindings, Budget, CompileError, Environment, Error, Type, Value, estimate, evaluate};

/// An expression that passed the type check. Cloning is cheap.
#[derive(Clone)]
pub struct Program(Arc<Compiled>);

struct Compiled {
    source: Box<str>,
    checked: Checked,
    estimated_cost: Range,
}

impl Program {
    pub(crate) fn compile(environment: &Environment, source: &str) -> Result<Program, CompileError> {
        let checked = check::check(environment, source)?;
        let estimated_cost = estimate::estimate(&checked.root, environment);
        Ok(Program(Arc::new(Compiled { source: source.into(), checked, estimated_cost })))
    }

    pub fn source(&self) -> &str {
        &self.0.source
    }

    pub fn result_type(&self) -> &Type {
        &self.root().ty
    }

    /// The least and the most that one evaluation can cost.
    pub fn estimated_cost(&self) -> Range {
        self.0.estimated_cost
    }

    /// Whether the expression names `variable`, as a transition rule names `oldSelf`.
    pub fn uses(&self, variable: &str) -> bool {
        self.selects(variable, "")
    }

    /// Whether the expression has `variable.field`, `variable.?field` or `variable["field"]`.
    pub fn selects(&self, variable: &str, field: &str) -> bool {
        self.0.checked.uses.iter().any(|(used, selected)| (&**used, &**selected) == (variable, field))
    }

    /// Runs the expression and takes its cost from `budget`, whether or not it succeeds.
    pub fn evaluate<'a>(&'a self, bindings: &Bindings<'a>, budget: &mut Budget) -> Result<Value<'a>, Error> {
        evaluate::run(self.root(), bindings, budget)
    }

    pub(crate) fn root(&self) -> &Node {
        &self.0.checked.root
    }

    pub(crate) fn depth(&self) -> usize {
        self.0.checked.depth
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.source()).finish()
    }
}
