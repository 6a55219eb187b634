//! A checked expression: names are resolved, overloads chosen and constants computed.

use std::sync::Arc;

use crate::environment::{Definition, Variable};
use crate::function::{Overload, Prepared};
use crate::{Type, Value};

pub(crate) struct Node {
    pub kind: Kind,
    pub ty: Type,
    /// The value, if it is known without running. `kind` is kept because estimates do not fold constants.
    pub constant: Option<Value<'static>>,
}

pub(crate) enum Kind {
    Literal,
    TypeName,
    Variable(Arc<Variable>),
    /// A variable of a macro, counted from the outermost.
    Local(usize),
    /// `variables`, as a whole.
    Definitions(Vec<Arc<Definition>>),
    /// `variables.name`.
    Definition(Arc<Definition>),
    Select {
        operand: Box<Node>,
        field: Box<str>,
        optional: bool,
    },
    Has {
        operand: Box<Node>,
        field: Box<str>,
    },
    Index {
        operand: Box<Node>,
        key: Box<Node>,
        optional: bool,
    },
    /// `||` if `decisive` is true, else `&&`.
    Logic {
        decisive: bool,
        terms: Box<[Node; 2]>,
    },
    /// The condition and the two branches.
    Conditional(Box<[Node; 3]>),
    /// `orValue` if `unwrap`, else `or`.
    Fallback {
        unwrap: bool,
        terms: Box<[Node; 2]>,
    },
    Call(Box<Call>),
    List(Vec<Item>),
    /// A map, or an object if the node's type is one.
    Map(Vec<(Node, Item)>),
    Loop(Box<Loop>),
    /// The second node, with the value of the first as a new local.
    Bind(Box<[Node; 2]>),
    /// Like `Bind`, with the content of an optional: `optFlatMap` if `flat`, else `optMap`.
    MapOptional {
        flat: bool,
        terms: Box<[Node; 2]>,
    },
}

/// An item or a value in a literal. An optional one is left out when it is empty.
pub(crate) struct Item {
    pub value: Node,
    pub optional: bool,
}

pub(crate) struct Call {
    /// Never empty. There are several when an argument is `dyn`.
    pub candidates: Vec<Candidate>,
    /// The receiver comes first.
    pub args: Vec<Node>,
    /// The run-time cost, where upstream does not compute it from the arguments.
    pub flat_cost: Option<u64>,
}

pub(crate) struct Candidate {
    pub overload: &'static Overload,
    pub prepared: Option<Prepared>,
}

/// A comprehension. Its one or two variables are new locals.
pub(crate) struct Loop {
    pub range: Node,
    pub two_variables: bool,
    pub fold: Fold,
    pub filter: Option<Node>,
    pub body: Node,
}

/// What a comprehension makes of the values of its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fold {
    All,
    Exists,
    ExistsOne,
    List,
    /// A map from each key or index to the value.
    Map,
    /// The union of the values, which are maps.
    Entries,
}

/// Upstream's costs of making a list, a map and an object.
pub(crate) const LIST_COST: u64 = 10;
pub(crate) const MAP_COST: u64 = 30;
pub(crate) const OBJECT_COST: u64 = 40;

impl Node {
    pub fn new(kind: Kind, ty: Type) -> Node {
        Node { kind, ty, constant: None }
    }

    pub fn literal(value: Value<'static>, ty: Type) -> Node {
        Node { kind: Kind::Literal, ty, constant: Some(value) }
    }

    /// The cost of making this node's map or object.
    pub fn construction_cost(&self) -> u64 {
        if matches!(self.ty, Type::Object(_)) { OBJECT_COST } else { MAP_COST }
    }
}
