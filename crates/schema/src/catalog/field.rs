//! A handle on one field of a struct.

use std::fmt;

use serde_json::Value;

use super::{Catalog, Fact, FieldDef, Type};

/// One field of a struct in a [`Catalog`].
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) def: &'a FieldDef,
}

impl<'a> Field<'a> {
    /// The JSON name; `""` for an inlined struct.
    pub fn name(self) -> &'a str {
        self.catalog.str(self.def.name)
    }

    /// The type of the value. List type and keys are found there.
    pub fn ty(self) -> Type<'a> {
        self.catalog.get(self.def.ty)
    }

    /// The protobuf number, unless protobuf leaves the field out.
    pub fn number(self) -> Option<u32> {
        (self.def.number != 0).then_some(u32::from(self.def.number))
    }

    /// Whether an absent value differs from a zero one.
    pub fn is_pointer(self) -> bool {
        self.def.pointer
    }

    /// Whether JSON leaves out a nil pointer, a zero scalar and an empty list or map.
    pub fn omits_empty(self) -> bool {
        self.def.omit_empty
    }

    /// Whether JSON leaves out a zero value even if it is a time or a struct.
    pub fn omits_zero(self) -> bool {
        self.def.omit_zero
    }

    /// Whether this is a struct whose members JSON puts in the parent.
    pub fn is_inline(self) -> bool {
        self.def.inline
    }

    /// Whether OpenAPI lists the field as required.
    pub fn is_required(self) -> bool {
        self.def.required
    }

    /// Whether the field's strategic patch strategy includes `merge`, `replace` or `retainKeys`.
    pub fn has_patch_strategy(self, strategy: &str) -> bool {
        self.fact(Fact::PatchStrategy).is_some_and(|all| all.split(',').any(|one| one == strategy))
    }

    /// The member by which a strategic patch matches the items of this list.
    pub fn patch_merge_key(self) -> Option<&'a str> {
        self.fact(Fact::PatchMergeKey)
    }

    /// Whether server-side apply treats the value as one leaf, by the field's own word or else its type's.
    pub fn is_atomic(self) -> bool {
        match self.fact(Fact::MapType) {
            Some(map_type) if !matches!(self.ty().shape(), super::Shape::List(_)) => map_type == "atomic",
            _ => self.ty().is_atomic(),
        }
    }

    /// The declared default.
    pub fn default(self) -> Option<Value> {
        serde_json::from_str(self.fact(Fact::Default)?).ok()
    }

    /// The feature gates that guard the field.
    pub fn feature_gates(self) -> impl Iterator<Item = &'a str> + Clone {
        self.facts(Fact::FeatureGate)
    }

    /// The field's `+k8s:` tags: see [`Fact::Tag`].
    pub fn tags(self) -> impl Iterator<Item = &'a str> + Clone {
        self.facts(Fact::Tag)
    }

    /// The first value of `fact`, as declared.
    pub fn fact(self, fact: Fact) -> Option<&'a str> {
        self.facts(fact).next()
    }

    /// Every value of `fact`, as declared.
    pub fn facts(self, fact: Fact) -> impl Iterator<Item = &'a str> + Clone {
        self.catalog.values(self.def.facts, fact)
    }

    pub(crate) fn has_default(self) -> bool {
        self.def.has_default
    }
}

impl fmt::Debug for Field<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.name(), self.ty())
    }
}
