//! The most that an expression can cost, from the sizes that its variables' declarations allow.
//!
//! Whether a CustomResourceDefinition is accepted depends on these figures, so they are upstream's, quirks included.
//! Upstream expands a macro into a loop over an accumulator; the constants here are the costs of those hidden steps.

use crate::declaration::Declaration;
use crate::function::{Operand, Range};
use crate::tree::{Call, Fold, Item, Kind, LIST_COST, Loop, MAP_COST, Node};
use crate::{Environment, Type};

const FREE: Range = Range::exactly(0);
const ONE: Range = Range::exactly(1);

pub(crate) fn estimate(root: &Node, environment: &Environment) -> Range {
    let own = environment.find("self").map_or(Place::Lost, |variable| Place::At(&variable.declaration));
    Estimator { own, locals: Vec::new() }.visit(root).cost
}

/// Where in the declarations a value comes from.
#[derive(Clone, Copy, Default)]
enum Place<'a> {
    /// It is computed.
    #[default]
    Nowhere,
    At(&'a Declaration),
    /// The key of a map, to which upstream gives the size 0.
    Key,
    /// It is part of a variable, but not a declared part.
    Lost,
}

/// The sizes of the keys and values of a container that the expression builds.
#[derive(Clone, Copy)]
struct Contents {
    is_list: bool,
    keys: Range,
    values: Range,
}

/// What is known of one node.
#[derive(Clone, Copy, Default)]
struct Facts<'a> {
    cost: Range,
    place: Place<'a>,
    size: Option<Range>,
    contents: Option<Contents>,
}

impl Place<'_> {
    fn size(self) -> Option<Range> {
        match self {
            Place::At(declaration) => Some(Range::new(0, declaration.max_size())),
            Place::Key => Some(FREE),
            Place::Nowhere | Place::Lost => None,
        }
    }
}

impl<'a> Facts<'a> {
    fn costing(cost: Range) -> Facts<'a> {
        Facts { cost, ..Facts::default() }
    }

    fn at(place: Place<'a>, cost: Range) -> Facts<'a> {
        Facts { cost, place, size: place.size(), contents: None }
    }

    fn size(&self) -> Range {
        self.size.unwrap_or(Range::UNKNOWN)
    }

    fn joint_contents(&self, other: &Facts<'_>) -> Option<Contents> {
        let (a, b) = self.contents.zip(other.contents)?;
        Some(Contents { is_list: a.is_list, keys: a.keys.union(b.keys), values: a.values.union(b.values) })
    }
}

struct Estimator<'a> {
    /// The place of `self`.
    own: Place<'a>,
    locals: Vec<Facts<'a>>,
}

impl<'a> Estimator<'a> {
    fn visit(&mut self, node: &'a Node) -> Facts<'a> {
        let mut facts = match &node.kind {
            Kind::Literal => {
                Facts { size: node.constant.as_ref().map(|c| Range::exactly(c.size())), ..Facts::default() }
            }
            // Upstream takes every name that is not a macro's for `self`.
            Kind::TypeName => Facts::at(self.own, ONE),
            Kind::Variable(variable) => {
                let declaration = &variable.declaration;
                let is_optional = matches!(declaration.ty(), Type::Optional(_));
                Facts::at(Place::At(if is_optional { declaration.element() } else { declaration }), ONE)
            }
            Kind::Local(slot) => Facts { cost: ONE, ..self.locals[*slot] },
            Kind::Definitions(_) => Facts::at(Place::Lost, ONE),
            Kind::Definition(_) => Facts::at(Place::Lost, ONE + ONE),
            Kind::Select { operand, optional: true, .. } => Facts::costing(self.visit(operand).cost + ONE),
            Kind::Select { operand, field, .. } => {
                let holder = self.visit(operand);
                let place = self.step(holder.place, |from| Some(Place::At(from.fields()?.exact_field(field)?)));
                let is_typed = matches!(operand.ty, Type::Map(..) | Type::Object(_));
                Facts::at(place, holder.cost + Range::exactly(is_typed.into()))
            }
            Kind::Has { operand, .. } => Facts::costing(self.visit(operand).cost),
            Kind::Index { operand, key, optional } => {
                let holder = self.visit(operand);
                let cost = holder.cost + self.visit(key).cost + ONE;
                if *optional || matches!(operand.ty, Type::Optional(_)) {
                    Facts::costing(cost)
                } else {
                    let item = Facts::at(self.element(holder.place), cost);
                    Facts { size: holder.contents.map(|contents| contents.values).or(item.size), ..item }
                }
            }
            Kind::Logic { terms, .. } => {
                let [left, right] = terms.each_ref().map(|term| self.visit(term).cost);
                Facts::costing(Range::new(left.min, (left + right).max))
            }
            Kind::Conditional(terms) => {
                let [condition, yes, no] = terms.each_ref().map(|term| self.visit(term));
                let (size, contents) = (Some(yes.size().union(no.size())), yes.joint_contents(&no));
                Facts { size, contents, ..Facts::costing(condition.cost + yes.cost.union(no.cost)) }
            }
            Kind::Fallback { terms, .. } => {
                Facts::costing(self.visit(&terms[0]).cost + self.visit(&terms[1]).cost + ONE)
            }
            Kind::Call(call) => self.call(call),
            Kind::List(items) => {
                let (cost, values) = self.all(items.iter().map(|item| &item.value));
                container(cost + Range::exactly(LIST_COST), items.len(), Contents { is_list: true, keys: ONE, values })
            }
            Kind::Map(entries) => self.map(node, entries),
            Kind::Loop(comprehension) => self.comprehension(comprehension),
            Kind::Bind(terms) => {
                let value = self.visit(&terms[0]);
                let body = self.with(&[value], &terms[1]);
                Facts { cost: Range::exactly(LIST_COST) + value.cost + body.cost, place: Place::Nowhere, ..body }
            }
            Kind::MapOptional { flat, terms } => {
                // Upstream computes the optional twice: to test it, and to unwrap it.
                let target = self.visit(&terms[0]).cost + ONE;
                let body = self.with(&[Facts::default()], &terms[1]).cost;
                let present = Range::exactly(LIST_COST + u64::from(!flat)) + target + body;
                let size = if node.ty.is_scalar() { ONE } else { Range::UNKNOWN };
                Facts { size: Some(size), ..Facts::costing(target + present.union(ONE)) }
            }
        };
        if node.ty.is_scalar() {
            facts.size.get_or_insert(ONE);
        }
        facts
    }

    fn with(&mut self, locals: &[Facts<'a>], node: &'a Node) -> Facts<'a> {
        self.locals.extend(locals);
        let facts = self.visit(node);
        self.locals.truncate(self.locals.len() - locals.len());
        facts
    }

    /// Upstream drops the first step of every path as being `self`, so a part of a computed value is sized as `self`.
    fn step(&self, from: Place<'a>, next: impl FnOnce(&'a Declaration) -> Option<Place<'a>>) -> Place<'a> {
        match from {
            Place::Nowhere => self.own,
            Place::At(declaration) => next(declaration).unwrap_or(Place::Lost),
            Place::Key | Place::Lost => Place::Lost,
        }
    }

    fn element(&self, from: Place<'a>) -> Place<'a> {
        self.step(from, |container| container.declared_element().map(Place::At))
    }

    /// The cost of all the nodes, and the size of any one.
    fn all(&mut self, nodes: impl Iterator<Item = &'a Node>) -> (Range, Range) {
        let each = nodes.map(|node| self.visit(node)).map(|facts| (facts.cost, facts.size()));
        each.reduce(|a, b| (a.0 + b.0, a.1.union(b.1))).unwrap_or_default()
    }

    fn map(&mut self, node: &Node, entries: &'a [(Node, Item)]) -> Facts<'a> {
        let (key_cost, keys) = self.all(entries.iter().map(|(key, _)| key));
        let (value_cost, values) = self.all(entries.iter().map(|(_, item)| &item.value));
        let cost = key_cost + value_cost + Range::exactly(node.construction_cost());
        container(cost, entries.len(), Contents { is_list: false, keys, values })
    }

    fn call(&mut self, call: &'a Call) -> Facts<'a> {
        let args: Vec<_> = call.args.iter().map(|arg| self.visit(arg)).collect();
        let arguments = args.iter().fold(FREE, |sum, arg| sum + arg.cost);
        let contents = match (call.candidates[0].overload.name, &args[..]) {
            ("dyn", [value]) => return Facts { cost: arguments + ONE, place: Place::Nowhere, ..*value },
            (cel::common::ast::operators::ADD, [left, right]) => left.joint_contents(right),
            _ => None,
        };
        let operand = |(node, facts): (&'a Node, &Facts<'a>)| {
            let items = if matches!(facts.place, Place::Nowhere) { None } else { self.element(facts.place).size() };
            let literal = node.constant.as_ref().filter(|_| matches!(node.kind, Kind::Literal));
            Operand { ty: &node.ty, size: facts.size(), item_size: items.unwrap_or(Range::UNKNOWN), literal }
        };
        let operands: Vec<_> = call.args.iter().zip(&args).map(operand).collect();
        let estimates: Vec<_> =
            call.candidates.iter().map(|candidate| (candidate.overload.estimate)(&operands)).collect();
        let cost = estimates.iter().map(|estimate| estimate.cost).reduce(Range::union).unwrap_or(ONE);
        let size = estimates.iter().filter_map(|estimate| estimate.size).reduce(Range::union);
        Facts { cost: arguments + cost, place: Place::Nowhere, size, contents }
    }

    fn comprehension(&mut self, comprehension: &'a Loop) -> Facts<'a> {
        let range = self.visit(&comprehension.range);
        let locals = self.variables(comprehension, &range);
        let body = self.with(&locals, &comprehension.body);
        let (start, mut step, end) = match comprehension.fold {
            Fold::All => (0, Range::exactly(3) + Range::new(0, body.cost.max), 1),
            Fold::Exists => (0, Range::exactly(4) + Range::new(0, body.cost.max), 1),
            Fold::ExistsOne => (0, Range::new(1, 2) + body.cost, 2),
            Fold::List => (LIST_COST, Range::exactly(LIST_COST + 2) + body.cost, 1),
            Fold::Map => (MAP_COST, Range::exactly(3) + body.cost, 1),
            Fold::Entries => (MAP_COST, Range::exactly(2) + body.cost, 1),
        };
        if let Some(filter) = &comprehension.filter {
            step = self.with(&locals, filter).cost + step.union(ONE);
        }
        let cost = range.cost + Range::exactly(start + end) + range.size() * step;
        let contents = Contents { is_list: true, keys: ONE, values: body.size().union(FREE) };
        let size = if start == 0 { ONE } else { range.size() };
        Facts {
            size: Some(size),
            contents: (comprehension.fold == Fold::List).then_some(contents),
            ..Facts::costing(cost)
        }
    }

    fn variables(&self, comprehension: &Loop, range: &Facts<'a>) -> Vec<Facts<'a>> {
        let local =
            |place: Place<'a>, built: Option<Range>| Facts { size: place.size().or(built), ..Facts::at(place, ONE) };
        let is_list =
            range.contents.map_or(matches!(comprehension.range.ty, Type::List(_)), |contents| contents.is_list);
        let keys = self.step(range.place, |container| matches!(container.ty(), Type::Map(..)).then_some(Place::Key));
        let key = local(keys, range.contents.map(|contents| contents.keys));
        let value = local(self.element(range.place), range.contents.map(|contents| contents.values));
        match (comprehension.two_variables, is_list) {
            (true, _) => vec![key, value],
            (false, true) => vec![value],
            (false, false) => vec![key],
        }
    }
}

fn container<'a>(cost: Range, len: usize, contents: Contents) -> Facts<'a> {
    Facts { cost, place: Place::Nowhere, size: Some(Range::exactly(len as u64)), contents: Some(contents) }
}
