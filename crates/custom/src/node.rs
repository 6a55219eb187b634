//! A structural schema, compiled for walking objects.

use std::collections::BTreeMap;

use keelson_expressions::Declaration;
use keelson_primitives::JsonExt;
use keelson_schema::ListType;
use serde_json::Value;

use crate::place::Place;
use crate::prune::whole_numbers;
use crate::rules::{RULES, Rules};
use crate::values::Constraints;

pub(crate) const EMBEDDED: &str = "x-kubernetes-embedded-resource";

/// The members that every resource has, whatever its schema says.
pub(crate) const META_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// The schema of one value.
pub(crate) struct Node {
    pub kind: Kind,
    pub nullable: bool,
    pub preserves_unknown: bool,
    pub is_embedded: bool,
    pub is_atomic_map: bool,
    pub list_type: ListType,
    pub list_keys: Vec<String>,
    pub default: Option<Value>,
    pub properties: BTreeMap<String, Node>,
    pub additional: Additional,
    pub items: Option<Box<Node>>,
    pub constraints: Constraints,
    pub rules: Option<Box<Rules>>,
    pub holds: Holds,
}

/// The value of `type`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Any,
    Object,
    Array,
    String,
    Integer,
    Number,
    Boolean,
    /// A type that does not exist, which no value has. Only a schema that is being refused has one.
    Unknown,
    IntOrString,
}

/// The value of `additionalProperties`.
pub(crate) enum Additional {
    Unset,
    Allowed,
    Forbidden,
    Schema(Box<Node>),
}

/// What a node or any node below it has, so that walks skip all the others.
#[derive(Clone, Copy)]
pub(crate) struct Holds {
    pub defaults: bool,
    pub resources: bool,
    pub keyed_lists: bool,
    pub rules: bool,
}

impl Kind {
    fn of(schema: &Value) -> Kind {
        match schema.str_at("type") {
            _ if schema.bool_at("x-kubernetes-int-or-string") => Kind::IntOrString,
            "object" => Kind::Object,
            "array" => Kind::Array,
            "string" => Kind::String,
            "integer" => Kind::Integer,
            "number" => Kind::Number,
            "boolean" => Kind::Boolean,
            "" => Kind::Any,
            _ => Kind::Unknown,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Kind::Any => "",
            Kind::Unknown => "unknown",
            Kind::Object => "object",
            Kind::Array => "array",
            Kind::String => "string",
            Kind::Integer => "integer",
            Kind::Number => "number",
            Kind::Boolean => "boolean",
            Kind::IntOrString => "integer,string",
        }
    }
}

impl Node {
    /// Compiles the schema of a whole resource. Keywords that are malformed count as absent.
    pub fn root(schema: &Value) -> Node {
        Node::new(schema, true, None)
    }

    /// Compiles a schema under `allOf` or the like.
    pub fn clause(schema: &Value) -> Node {
        Node::new(schema, false, None)
    }

    /// `declared` is the value's CEL type, if rules further up have needed it.
    fn new(schema: &Value, is_root: bool, declared: Option<&Declaration>) -> Node {
        let has_rules = !schema.items_at(RULES).is_empty();
        let own = (has_rules && declared.is_none()).then(|| Declaration::from_schema(schema, is_root)).flatten();
        let declared = declared.or(own.as_ref());
        let element = |inner| Box::new(Node::new(inner, false, declared.and_then(Declaration::declared_element)));
        let mut properties = BTreeMap::new();
        for (name, inner) in schema.entries_at("properties") {
            properties.insert(name.to_owned(), Node::new(inner, false, declared.and_then(|it| it.property(name))));
        }
        let additional = match schema.at("additionalProperties") {
            Value::Bool(true) => Additional::Allowed,
            Value::Bool(false) => Additional::Forbidden,
            inner @ Value::Object(_) => Additional::Schema(element(inner)),
            _ => Additional::Unset,
        };
        let items = schema.get("items").filter(|inner| inner.is_object()).map(element);
        let rules = has_rules.then(|| Box::new(Rules::new(schema, declared.cloned())));
        Node::around(schema, properties, additional, items, rules)
    }

    /// Kept out of the recursion, whose frames would otherwise be large.
    #[inline(never)]
    fn around(
        schema: &Value,
        properties: BTreeMap<String, Node>,
        additional: Additional,
        items: Option<Box<Node>>,
        rules: Option<Box<Rules>>,
    ) -> Node {
        let kind = Kind::of(schema);
        let list_type = match schema.str_at("x-kubernetes-list-type") {
            "set" => ListType::Set,
            "map" => ListType::Map,
            _ => ListType::Atomic,
        };
        let (default, is_embedded) = (schema.opt_at("default").map(whole_numbers), schema.bool_at(EMBEDDED));
        let children = || properties.values().chain(additional.schema()).chain(items.as_deref()).map(|it| it.holds);
        let holds = Holds {
            defaults: default.is_some() || children().any(|child| child.defaults),
            resources: is_embedded || children().any(|child| child.resources),
            keyed_lists: list_type != ListType::Atomic || children().any(|child| child.keyed_lists),
            rules: rules.is_some() || children().any(|child| child.rules),
        };
        Node {
            kind,
            nullable: schema.bool_at("nullable"),
            preserves_unknown: schema.bool_at("x-kubernetes-preserve-unknown-fields"),
            is_embedded,
            is_atomic_map: schema.str_at("x-kubernetes-map-type") == "atomic",
            list_type,
            list_keys: schema.strings_at("x-kubernetes-list-map-keys").map(str::to_owned).collect(),
            default,
            properties,
            additional,
            items,
            constraints: Constraints::new(schema, kind),
            rules,
            holds,
        }
    }

    /// The schema of an object's member, by name or as one of its additional properties.
    pub fn member(&self, name: &str) -> Option<&Node> {
        self.properties.get(name).or(self.additional.schema())
    }

    /// The place of a member, spelled as a key unless it is a declared property.
    pub fn place_of<'a>(&self, parent: &'a Place<'a>, name: &'a str) -> Place<'a> {
        if self.properties.contains_key(name) { Place::Field(parent, name) } else { Place::Key(parent, name) }
    }

    /// Calls `visit` with `value` and each value inside it that has a schema, where that schema `holds` something.
    pub fn walk(
        &self,
        value: &Value,
        place: &Place,
        holds: fn(Holds) -> bool,
        visit: &mut impl FnMut(&Node, &Value, &Place),
    ) {
        if !holds(self.holds) {
            return;
        }
        visit(self, value, place);
        for (name, member) in value.entries_at("") {
            if let Some(node) = self.member(name) {
                node.walk(member, &self.place_of(place, name), holds, visit);
            }
        }
        if let Some(node) = &self.items {
            for (index, item) in value.items_at("").iter().enumerate() {
                node.walk(item, &Place::Index(place, index), holds, visit);
            }
        }
    }
}

impl Additional {
    pub fn schema(&self) -> Option<&Node> {
        if let Additional::Schema(node) = self { Some(node) } else { None }
    }
}
