//! Which objects a list or watch is about, and the narrowest index that holds them all.

use std::sync::Arc;

use keelson_primitives::{FieldSelector, Selector};

use crate::{Layout, Object};

type Predicate = Arc<dyn Fn(&Object) -> bool + Send + Sync>;

/// Selects objects of a collection. The default selects all.
#[derive(Clone, Default)]
pub struct Filter {
    /// `None` for all namespaces, and for a resource that has none.
    pub namespace: Option<String>,
    /// The label selector.
    pub labels: Option<Selector>,
    /// The field selector. A field that the collection lacks reads as empty.
    pub fields: Option<FieldSelector>,
    /// A further test, such as a shard. For watches it runs on the writer's thread, so it must be quick.
    pub also: Option<Predicate>,
}

impl Filter {
    /// Selects all objects of one namespace; `""` stands for all namespaces.
    pub fn in_namespace(namespace: &str) -> Self {
        Self { namespace: (!namespace.is_empty()).then(|| namespace.to_owned()), ..Self::default() }
    }

    /// Whether `object` is selected.
    pub fn matches(&self, object: &Object) -> bool {
        self.also.as_ref().is_none_or(|also| also(object))
            && self.labels.as_ref().is_none_or(|labels| labels.matches(object.labels()))
            && self.namespace.as_ref().is_none_or(|namespace| namespace == object.namespace())
            && self.fields.as_ref().is_none_or(|fields| {
                fields.requirements.iter().all(|wanted| wanted.accepts(object.field(&wanted.field).unwrap_or_default()))
            })
    }

    /// The one value that `field` has in every selected object.
    fn required(&self, field: &str) -> Option<&str> {
        self.fields.as_ref()?.exact(field)
    }

    pub(crate) fn required_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().or_else(|| self.required("metadata.namespace")).filter(|name| !name.is_empty())
    }

    pub(crate) fn required_name(&self) -> Option<&str> {
        self.required("metadata.name")
    }

    pub(crate) fn required_indexed_value(&self, layout: &Layout) -> Option<&str> {
        self.required(layout.indexed.as_deref()?)
    }
}
