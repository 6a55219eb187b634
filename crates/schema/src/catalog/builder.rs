//! Builds a catalog at run time, and derives the indexes that every catalog needs.

use super::{Catalog, Fact, FieldDef, Repr, Span, Type, TypeDef, TypeId};

/// Builds a [`Catalog`] from its leaves up.
#[derive(Default)]
pub struct Builder {
    pub(super) catalog: Catalog,
}

/// The structure of a type to add.
pub enum Layout<'a> {
    Struct(&'a [FieldSpec<'a>]),
    List(TypeId),
    Map(TypeId),
    String,
    Bool,
    Int64,
    Float,
    IntOrString,
    Any,
}

/// A member of a struct to add. It is kept when zero and dropped when null, as in a custom resource.
pub struct FieldSpec<'a> {
    pub name: &'a str,
    pub ty: TypeId,
    pub required: bool,
    pub facts: &'a [(Fact, &'a str)],
}

impl Builder {
    /// Adds an unnamed type.
    pub fn add(&mut self, layout: Layout<'_>, facts: &[(Fact, &str)]) -> TypeId {
        let mut def = TypeDef { facts: self.add_facts(facts), ..TypeDef::default() };
        (def.repr, def.element) = match layout {
            Layout::Struct(fields) => {
                def.fields = self.add_fields(fields);
                (Repr::Struct, def.element)
            }
            Layout::List(element) => (Repr::List, element),
            Layout::Map(element) => (Repr::Map, element),
            Layout::String => (Repr::String, def.element),
            Layout::Bool => (Repr::Bool, def.element),
            Layout::Int64 => (Repr::Int64, def.element),
            Layout::Float => (Repr::Float, def.element),
            Layout::IntOrString => (Repr::IntOrString, def.element),
            Layout::Any => (Repr::Raw, def.element),
        };
        self.push(def)
    }

    /// Refers to a type of the built-in catalog, such as `ObjectMeta`. A type of any other catalog gives `None`.
    pub fn builtin(ty: Type<'_>) -> Option<TypeId> {
        let index = Catalog::builtin().types.iter().position(|def| std::ptr::eq(def, ty.def))?;
        Some(TypeId(index as u32 | TypeId::IMPORTED))
    }

    /// Finishes the catalog; [`Catalog::get`] then finds each type by its id.
    pub fn finish(self) -> Catalog {
        let mut catalog = self.catalog;
        index_members(&mut catalog);
        mark_defaults(&mut catalog);
        catalog.types.shrink_to_fit();
        catalog.fields.shrink_to_fit();
        catalog.facts.shrink_to_fit();
        catalog
    }

    pub(super) fn push(&mut self, def: TypeDef) -> TypeId {
        self.catalog.types.push(def);
        TypeId(self.catalog.types.len() as u32 - 1)
    }

    fn add_fields(&mut self, fields: &[FieldSpec<'_>]) -> Span {
        let start = self.catalog.fields.len();
        for field in fields {
            let def = FieldDef {
                name: self.add_text(field.name),
                facts: self.add_facts(field.facts),
                ty: field.ty,
                pointer: true,
                omit_empty: true,
                required: field.required,
                ..FieldDef::default()
            };
            self.catalog.fields.push(def);
        }
        Span::new(start, self.catalog.fields.len())
    }

    fn add_facts(&mut self, facts: &[(Fact, &str)]) -> Span {
        let start = self.catalog.facts.len();
        for (fact, value) in facts {
            let value = self.add_text(value);
            self.catalog.facts.push((*fact, value));
        }
        Span::new(start, self.catalog.facts.len())
    }

    fn add_text(&mut self, value: &str) -> Span {
        let text = self.catalog.text.to_mut();
        text.push_str(value);
        Span::new(text.len() - value.len(), text.len())
    }
}

/// Lists each struct's JSON members in the order of a `Value`'s keys, so that the two can be walked in step.
fn index_members(catalog: &mut Catalog) {
    fn flatten(catalog: &Catalog, fields: Span, members: &mut Vec<u32>) {
        for index in fields.start..fields.end {
            match &catalog.fields[index as usize] {
                field if field.inline => flatten(catalog, catalog.types[field.ty.index()].fields, members),
                _ => members.push(index),
            }
        }
    }
    let mut members = Vec::with_capacity(catalog.fields.len());
    for index in 0..catalog.types.len() {
        let start = members.len();
        flatten(catalog, catalog.types[index].fields, &mut members);
        members[start..].sort_unstable_by_key(|field| catalog.str(catalog.fields[*field as usize].name));
        catalog.types[index].members = Span::new(start, members.len());
    }
    catalog.members = members;
}

/// Marks the types that hold a default somewhere, so that defaulting skips all the others.
fn mark_defaults(catalog: &mut Catalog) {
    for field in &mut catalog.fields {
        field.has_default = catalog.facts[field.facts.range()].iter().any(|(fact, _)| *fact == Fact::Default);
    }
    let mut visited = vec![false; catalog.types.len()];
    for index in 0..catalog.types.len() {
        holds_defaults(catalog, TypeId(index as u32), &mut visited);
    }
}

/// The only recursive type, a CRD's schema, declares no default, so a cycle may be cut where it closes.
fn holds_defaults(catalog: &mut Catalog, id: TypeId, visited: &mut [bool]) -> bool {
    if id.is_imported() || std::mem::replace(&mut visited[id.index()], true) {
        return catalog.get(id).holds_defaults();
    }
    let TypeDef { repr, element, fields, .. } = catalog.types[id.index()];
    let mut found = matches!(repr, Repr::List | Repr::Map) && holds_defaults(catalog, element, visited);
    for index in fields.range() {
        let FieldDef { ty, has_default, .. } = catalog.fields[index];
        found |= has_default || holds_defaults(catalog, ty, visited);
    }
    catalog.types[id.index()].holds_defaults = found;
    found
}
