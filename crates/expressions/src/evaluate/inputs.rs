//! What an evaluation is given: the values of its variables, and what it may spend.

use std::cell::RefCell;

use serde_json::Value as Json;

use crate::environment::{Definition, Variable};
use crate::{Error, Type, Value, work};

/// The values of the variables, for any number of evaluations.
#[derive(Default)]
pub struct Bindings<'a> {
    inputs: Vec<(&'a str, Input<'a>)>,
    /// The outcome of each definition that has run.
    computed: RefCell<Vec<(&'a Definition, Result<Value<'a>, Error>)>>,
}

enum Input<'a> {
    Json(&'a Json),
    Value(Value<'a>),
}

impl<'a> Bindings<'a> {
    pub fn new() -> Bindings<'a> {
        Bindings::default()
    }

    /// Binds a variable to JSON, which is read in place as the variable's declaration says.
    pub fn json(self, name: &'a str, json: &'a Json) -> Bindings<'a> {
        self.bind(name, Input::Json(json))
    }

    pub fn value(self, name: &'a str, value: Value<'a>) -> Bindings<'a> {
        self.bind(name, Input::Value(value))
    }

    fn bind(mut self, name: &'a str, input: Input<'a>) -> Bindings<'a> {
        self.inputs.push((name, input));
        self.computed.get_mut().clear();
        self
    }

    pub(super) fn read(&self, variable: &'a Variable) -> Result<Value<'a>, Error> {
        match self.inputs.iter().rfind(|(name, _)| *name == &*variable.name) {
            Some((_, Input::Json(json))) => Value::from_json(json, &variable.declaration),
            Some((_, Input::Value(value))) => Ok(value.clone()),
            None if matches!(variable.declaration.ty(), Type::Optional(_)) => Ok(Value::Optional(None)),
            None => Err(Error::new(format!("no such attribute(s): {}", variable.name))),
        }
    }

    pub(super) fn recall(&self, definition: &Definition) -> Option<Result<Value<'a>, Error>> {
        let computed = self.computed.borrow();
        let outcome = computed.iter().find(|(known, _)| std::ptr::eq(*known, definition));
        work::spend(computed.len() / work::VISIT).map_or_else(|error| Some(Err(error)), |()| Some(outcome?.1.clone()))
    }

    pub(super) fn remember(&self, definition: &'a Definition, outcome: Result<Value<'a>, Error>) {
        self.computed.borrow_mut().push((definition, outcome));
    }
}

/// The cost that several evaluations may reach together.
#[derive(Clone, Debug)]
pub struct Budget {
    total: u64,
    pub(super) left: u64,
    pub(super) work_left: u64,
}

impl Budget {
    /// What any one evaluation may cost.
    pub const PER_EXPRESSION: u64 = 1_000_000;
    /// For all the rules of a custom resource, or all the validations of a policy binding.
    pub const VALIDATION: u64 = 10_000_000;
    /// For all the match conditions of a webhook or a policy.
    pub const MATCH_CONDITIONS: u64 = 2_500_000;

    pub fn new(total: u64) -> Budget {
        Budget { total, left: total, work_left: work::PER_BUDGET }
    }

    pub fn spent(&self) -> u64 {
        self.total - self.left
    }
}

impl Default for Budget {
    fn default() -> Budget {
        Budget::new(Budget::VALIDATION)
    }
}
