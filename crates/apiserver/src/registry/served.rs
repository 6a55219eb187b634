//! One version of one resource, built-in or custom, and the steps in which the two differ.

use std::borrow::Cow;
use std::ops::Deref;

use keelson_kinds::{Resource, Scalable};
use keelson_primitives::{JsonExt, Status};
use keelson_schema::Type;
use keelson_store::{Collection, Object};
use serde_json::Value;

use crate::custom::Custom;
use crate::wire::encode::builtin_type;

/// A resource under names that may have been chosen at run time. They stand before those of the `rules`, which are
/// empty for a custom resource.
pub struct Named {
    pub group: Cow<'static, str>,
    pub version: Cow<'static, str>,
    pub kind: Cow<'static, str>,
    pub plural: Cow<'static, str>,
    pub singular: String,
    pub short_names: Vec<Cow<'static, str>>,
    pub categories: Vec<Cow<'static, str>>,
    pub deprecation: Option<Cow<'static, str>>,
    pub rules: Resource,
}

impl From<Resource> for Named {
    fn from(rules: Resource) -> Self {
        Self {
            group: rules.group.into(),
            version: rules.version.into(),
            kind: rules.kind.into(),
            plural: rules.plural.into(),
            singular: rules.singular(),
            short_names: rules.short_names.iter().copied().map(Cow::from).collect(),
            categories: rules.categories.iter().copied().map(Cow::from).collect(),
            deprecation: rules.deprecation.map(Cow::from),
            rules,
        }
    }
}

impl Deref for Named {
    type Target = Resource;

    fn deref(&self) -> &Resource {
        &self.rules
    }
}

impl Named {
    pub fn singular(&self) -> &str {
        &self.singular
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.to_string() } else { format!("{}/{}", self.group, self.version) }
    }

    pub fn qualified_plural(&self) -> String {
        self.qualify(&self.plural)
    }

    pub fn qualified_kind(&self) -> String {
        self.qualify(&self.kind)
    }

    fn qualify(&self, name: &str) -> String {
        if self.group.is_empty() { name.to_owned() } else { format!("{name}.{}", self.group) }
    }
}

/// One version of one resource.
pub struct Served {
    pub resource: Named,
    /// The plural with its group.
    pub name: String,
    pub api_version: String,
    /// Shared by all versions of the resource.
    pub collection: Collection,
    pub custom: Option<Custom>,
}

impl Served {
    pub fn new(resource: Named, collection: Collection, custom: Option<Custom>) -> Self {
        Self { name: resource.qualified_plural(), api_version: resource.api_version(), resource, collection, custom }
    }

    pub fn ty(&self) -> Result<Type<'_>, Status> {
        match &self.custom {
            Some(custom) => Ok(custom.schema().ty()),
            None => builtin_type(&self.api_version, &self.resource.kind),
        }
    }

    pub fn list_kind(&self) -> String {
        let declared = |custom: &Custom| custom.definition.list_kind().to_owned();
        self.custom.as_ref().map_or_else(|| format!("{}List", self.resource.kind), declared)
    }

    pub fn scalable(&self) -> Option<Scalable<'_>> {
        self.custom.as_ref().map_or(self.resource.scale, Custom::scalable)
    }

    /// Fills in the defaults of an object in this version.
    pub fn default(&self, object: &mut Value) {
        match &self.custom {
            Some(custom) => custom.schema().apply_defaults(object),
            None => self.resource.default(object),
        }
    }

    /// A stored object as a tree in this version.
    pub async fn load(&self, stored: &Object) -> Result<Value, Status> {
        match &self.custom {
            Some(custom) => Box::pin(custom.load(stored)).await,
            None => Ok(self.read(stored)),
        }
    }

    /// An object of this version in the one that it is stored in.
    pub async fn for_storage(&self, object: Value) -> Result<Value, Status> {
        match &self.custom {
            Some(Custom { definition, .. }) => Box::pin(definition.convert_one(object, definition.stored_as())).await,
            None => Ok(self.to_storage(object)),
        }
    }

    /// An object of this version in another version of the same resource.
    pub async fn convert(&self, object: Value, to: &Self) -> Result<Value, Status> {
        match &self.custom {
            Some(custom) => Box::pin(custom.definition.convert_one(object, &to.api_version)).await,
            None if self.api_version == to.api_version => Ok(object),
            None => Ok(to.to_served(self.to_storage(object))),
        }
    }

    /// Whether objects need no [`to_served`](Self::to_served). Custom ones never do: they are converted beforehand.
    pub fn is_stored_version(&self) -> bool {
        self.resource.stored_as.is_none()
    }

    /// As [`load`](Self::load), for a built-in resource.
    pub fn read(&self, stored: &Object) -> Value {
        self.to_served(stored.to_value())
    }

    pub fn to_served(&self, mut object: Value) -> Value {
        if !self.is_stored_version() {
            self.resource.strategy.to_served(&mut object);
            object.set_at("apiVersion", self.api_version.as_str());
        }
        object
    }

    pub fn to_storage(&self, mut object: Value) -> Value {
        if let Some(api_version) = self.resource.stored_as {
            self.resource.strategy.to_storage(&mut object);
            object.set_at("apiVersion", api_version);
        }
        object
    }
}
