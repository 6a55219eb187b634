//! The metered evaluator. Its charges are upstream's; see [`crate::work`] for what they leave out.

mod access;
mod inputs;
mod loops;

pub use inputs::{Bindings, Budget};

use crate::environment::Definition;
use crate::tree::{Call, Item, Kind, LIST_COST, Node};
use crate::value::MapBuilder;
use crate::{Error, Type, Value, work};

/// Comparing, converting and dropping a value all recurse into it.
const MAX_VALUE_DEPTH: usize = 128;

type Outcome<'a> = Result<Value<'a>, Error>;

pub(crate) fn run<'a>(root: &'a Node, bindings: &Bindings<'a>, budget: &mut Budget) -> Outcome<'a> {
    let allowance = work::Allowance::grant(budget.work_left.min(work::PER_EXPRESSION));
    let outcome = Evaluator::new(bindings, budget).evaluate(root);
    budget.work_left -= allowance.used();
    if budget.work_left == 0 { Err(Error::OutOfBudget) } else { outcome }
}

struct Evaluator<'a, 'r> {
    bindings: &'r Bindings<'a>,
    budget: &'r mut Budget,
    locals: Vec<Value<'a>>,
    /// The cost of this expression so far, without that of the definitions that it uses.
    cost: u64,
    /// Nodes visited since work was last counted.
    visits: usize,
}

impl<'a, 'r> Evaluator<'a, 'r> {
    fn new(bindings: &'r Bindings<'a>, budget: &'r mut Budget) -> Self {
        Evaluator { bindings, budget, locals: Vec::new(), cost: 0, visits: 0 }
    }

    fn charge(&mut self, cost: u64) -> Result<(), Error> {
        self.cost = self.cost.saturating_add(cost);
        let affordable = cost <= self.budget.left;
        self.budget.left = self.budget.left.saturating_sub(cost);
        match affordable {
            false => Err(Error::OutOfBudget),
            true if self.cost > Budget::PER_EXPRESSION => Err(Error::CostLimit),
            true => Ok(()),
        }
    }

    fn count_work(&mut self) -> Result<(), Error> {
        work::spend(std::mem::take(&mut self.visits) * work::VISIT)
    }

    /// Upstream charges 1 for a whole chain of a name, fields and indices, and 1 for each field or index in it.
    fn evaluate(&mut self, node: &'a Node) -> Outcome<'a> {
        if matches!(
            node.kind,
            Kind::Variable(_) | Kind::Local(_) | Kind::Definition(_) | Kind::Select { .. } | Kind::Index { .. }
        ) {
            self.charge(1)?;
        }
        self.resolve(node)
    }

    /// Evaluates a node without charging for the chain that it may end.
    fn resolve(&mut self, node: &'a Node) -> Outcome<'a> {
        self.visits += 1;
        if let Some(constant) = &node.constant {
            return Ok(borrow(constant));
        }
        match &node.kind {
            Kind::Literal | Kind::TypeName => Err(Error::no_overload()),
            Kind::Variable(variable) => self.bindings.read(variable),
            Kind::Local(slot) => Ok(self.locals[*slot].clone()),
            Kind::Definition(definition) => self.definition(definition),
            Kind::Definitions(definitions) => self.definitions(definitions),
            Kind::Select { operand, field, optional } => self.select(operand, field, *optional),
            Kind::Has { operand, field } => self.has(operand, field),
            Kind::Index { operand, key, optional } => self.index(operand, key, *optional),
            Kind::Logic { decisive, terms } => self.logic(*decisive, terms),
            Kind::Conditional(terms) => self.conditional(terms),
            Kind::Fallback { unwrap, terms } => self.fallback(*unwrap, terms),
            Kind::Call(call) => self.call(call),
            Kind::List(items) => self.list(items),
            Kind::Map(entries) => self.map(node, entries),
            Kind::Loop(comprehension) => self.comprehension(comprehension),
            Kind::Bind(terms) => self.evaluate(&terms[0]).and_then(|value| self.with(value, &terms[1])),
            Kind::MapOptional { flat, terms } => self.map_optional(*flat, terms),
        }
    }

    fn test(&mut self, node: &'a Node) -> Result<bool, Error> {
        self.evaluate(node)?.as_bool().ok_or_else(Error::no_overload)
    }

    fn with(&mut self, local: Value<'a>, node: &'a Node) -> Outcome<'a> {
        self.locals.push(local);
        let outcome = self.evaluate(node);
        self.locals.pop();
        outcome
    }

    /// A decisive term wins over an error in the other, on either side.
    fn logic(&mut self, decisive: bool, [left, right]: &'a [Node; 2]) -> Outcome<'a> {
        match self.test(left) {
            Ok(value) if value == decisive => Ok(value),
            Ok(_) => self.test(right),
            Err(error) if error.is_fatal() => Err(error),
            Err(first) => match self.test(right) {
                Ok(value) if value == decisive => Ok(value),
                Err(second) if second.is_fatal() => Err(second),
                _ => Err(first),
            },
        }
        .map(Value::Bool)
    }

    fn conditional(&mut self, [condition, yes, no]: &'a [Node; 3]) -> Outcome<'a> {
        let branch = if self.test(condition)? { yes } else { no };
        self.resolve(branch)
    }

    fn optional(&mut self, node: &'a Node) -> Result<Option<Value<'a>>, Error> {
        match self.evaluate(node)? {
            Value::Optional(content) => Ok(content.as_deref().cloned()),
            _ => Err(Error::no_overload()),
        }
    }

    fn fallback(&mut self, unwrap: bool, [first, second]: &'a [Node; 2]) -> Outcome<'a> {
        match self.optional(first)? {
            Some(content) if unwrap => Ok(content),
            Some(content) => Ok(Value::optional(Some(content))),
            None => self.evaluate(second),
        }
    }

    fn map_optional(&mut self, flat: bool, [target, body]: &'a [Node; 2]) -> Outcome<'a> {
        let before = self.cost;
        let Some(content) = self.optional(target)? else { return self.charge(2).map(|()| Value::Optional(None)) };
        // Upstream computes the optional a second time to unwrap it.
        self.charge(self.cost - before + 2 + u64::from(!flat))?;
        let value = self.with(content, body)?;
        if flat { Ok(value) } else { shallow(Value::optional(Some(value))) }
    }

    fn call(&mut self, call: &'a Call) -> Outcome<'a> {
        if let [only] = &call.args[..] {
            let args = [self.evaluate(only)?];
            return self.dispatch(call, &args);
        }
        if let [first, second] = &call.args[..] {
            let args = [self.evaluate(first)?, self.evaluate(second)?];
            return self.dispatch(call, &args);
        }
        let args: Vec<_> = call.args.iter().map(|arg| self.evaluate(arg)).collect::<Result<_, _>>()?;
        self.dispatch(call, &args)
    }

    fn dispatch(&mut self, call: &Call, args: &[Value<'a>]) -> Outcome<'a> {
        let takes = |params: &[Type]| args.iter().zip(params).all(|(arg, param)| arg.is_a(param));
        let Some(chosen) = call.candidates.iter().find(|candidate| takes(&candidate.overload.params)) else {
            self.charge(1)?;
            return Err(Error::no_overload());
        };
        let outcome = match &chosen.prepared {
            Some(prepared) => prepared(args),
            None => (chosen.overload.run)(args),
        };
        let result = outcome.as_ref().unwrap_or(&Value::Null);
        self.charge(call.flat_cost.unwrap_or_else(|| (chosen.overload.cost)(args, result)))?;
        self.count_work()?;
        outcome.and_then(shallow)
    }

    fn item(&mut self, item: &'a Item) -> Result<Option<Value<'a>>, Error> {
        if item.optional { self.optional(&item.value) } else { self.evaluate(&item.value).map(Some) }
    }

    fn list(&mut self, items: &'a [Item]) -> Outcome<'a> {
        self.charge(LIST_COST)?;
        work::spend(items.len() * work::STORE)?;
        let mut values = Vec::with_capacity(items.len());
        for item in items {
            values.extend(self.item(item)?);
        }
        shallow(values.into())
    }

    fn map(&mut self, node: &'a Node, entries: &'a [(Node, Item)]) -> Outcome<'a> {
        self.charge(node.construction_cost())?;
        let mut map = MapBuilder::default();
        for (key, item) in entries {
            let key = self.evaluate(key)?;
            if let Some(value) = self.item(item)? {
                map.insert(key, value)?;
            }
        }
        shallow(map.finish(matches!(node.ty, Type::Object(_)).then(|| node.ty.name())))
    }

    /// A definition has a cost limit of its own, and draws on the same budget.
    fn definition(&mut self, definition: &'a Definition) -> Outcome<'a> {
        self.charge(1)?;
        if let Some(outcome) = self.bindings.recall(definition) {
            return outcome;
        }
        let outcome = match Evaluator::new(self.bindings, self.budget).evaluate(definition.program.root()) {
            Err(error) if error.is_fatal() => return Err(error),
            outcome => outcome.map_err(|error| {
                Error::new(format!("composited variable {:?} fails to evaluate: {error}", definition.name))
            }),
        };
        self.bindings.remember(definition, outcome.clone());
        outcome
    }

    fn definitions(&mut self, definitions: &'a [std::sync::Arc<Definition>]) -> Outcome<'a> {
        let mut map = MapBuilder::default();
        for definition in definitions {
            map.insert((*definition.name).into(), self.definition(definition)?)?;
        }
        shallow(map.finish(Some("kubernetes.variables")))
    }
}

/// Borrowing a string spares threads from contending for its reference count.
fn borrow<'a>(constant: &'a Value<'static>) -> Value<'a> {
    constant.as_str().map_or_else(|| constant.clone(), Value::from)
}

fn shallow(value: Value<'_>) -> Outcome<'_> {
    if value.depth() > MAX_VALUE_DEPTH { Err(Error::new("the value is nested too deeply")) } else { Ok(value) }
}
