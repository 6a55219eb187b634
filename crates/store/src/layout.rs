//! Where a collection's keys live, and which fields of its objects can be selected on.

/// A field that field selectors may name, beyond `metadata.name` and `metadata.namespace`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SelectableField {
    /// The name in selectors.
    pub name: String,
    /// Dotted JSON paths to a string, number or boolean. The first with a non-empty value wins.
    pub paths: Vec<String>,
    /// The value when none has one.
    pub absent: String,
}

impl SelectableField {
    /// A field that is named by its path and is empty when absent.
    pub fn at(path: &str) -> Self {
        Self { name: path.to_owned(), paths: vec![path.to_owned()], absent: String::new() }
    }
}

/// Describes a collection: all objects of one resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) prefix: String,
    pub(crate) fields: Vec<SelectableField>,
    pub(crate) indexed: Option<String>,
}

impl Layout {
    /// A resource that Kubernetes defines, under the key prefix that upstream gives it in etcd.
    pub fn builtin(group: &str, plural: &str) -> Self {
        match (group, plural) {
            ("", "nodes") => Self::under("minions"),
            ("", "services") => Self::under("services/specs"),
            ("", "endpoints") => Self::under("services/endpoints"),
            ("", "replicationcontrollers") => Self::under("controllers"),
            ("networking.k8s.io", "ingresses") => Self::under("ingress"),
            ("apiextensions.k8s.io" | "apiregistration.k8s.io", _) => Self::custom(group, plural),
            _ => Self::under(plural),
        }
    }

    /// A custom resource.
    pub fn custom(group: &str, plural: &str) -> Self {
        Self::under(&format!("{group}/{plural}"))
    }

    fn under(path: &str) -> Self {
        Self { prefix: format!("/registry/{path}/"), fields: Vec::new(), indexed: None }
    }

    /// Sets the selectable fields.
    pub fn with_fields(self, fields: impl IntoIterator<Item = SelectableField>) -> Self {
        Self { fields: fields.into_iter().collect(), ..self }
    }

    /// Indexes lists and watches by one of the selectable fields, such as `spec.nodeName`.
    pub fn indexed_by(self, field: &str) -> Self {
        Self { indexed: Some(field.to_owned()), ..self }
    }

    /// What every key of the collection starts with, such as `/registry/pods/`.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }
}
