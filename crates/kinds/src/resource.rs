//! What the API server needs to know about a resource, as data.

use keelson_primitives::names::{self, Faults};

use crate::{Column, Context, Field, Scalable, Strategy};

const ALL_VERBS: &[&str] = &["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];
const EDIT_VERBS: &[&str] = &["get", "patch", "update"];

/// One version of one resource. Tables override the fields of [`Resource::new`] that differ.
#[derive(Clone, Copy)]
pub struct Resource {
    /// The API group; empty for the core group.
    pub group: &'static str,
    /// The version within the group.
    pub version: &'static str,
    /// The kind of its objects.
    pub kind: &'static str,
    /// The name in URLs.
    pub plural: &'static str,
    /// The feature gate without which it is not served.
    pub gate: Option<&'static str>,
    /// Whether objects live in a namespace.
    pub namespaced: bool,
    /// Abbreviations that kubectl accepts.
    pub short_names: &'static [&'static str],
    /// Sets of resources that this one belongs to, such as `all`.
    pub categories: &'static [&'static str],
    /// The verbs that are served.
    pub verbs: &'static [&'static str],
    /// The subresources. With `status` among them, only that one writes the status, and it cannot write the spec.
    pub subresources: &'static [Subresource],
    /// The `apiVersion` that objects are stored as, if it is another. See [`Strategy::to_storage`].
    pub stored_as: Option<&'static str>,
    /// Whether a delete answers with the object rather than a `Status`.
    pub returns_deleted_object: bool,
    /// What a delete does to dependents when the request does not say.
    pub default_propagation: Propagation,
    /// Whether a PUT may create the object.
    pub allow_create_on_update: bool,
    /// Whether a PUT may omit the resource version.
    pub allow_unconditional_update: bool,
    /// Whether a create may set the status although there is a status subresource.
    pub keeps_status_on_create: bool,
    /// The paths whose change raises `metadata.generation`. With none, objects have no generation.
    pub generation_tracks: &'static [&'static str],
    /// The paths, through lists, of embedded JSON that is compared as text.
    pub verbatim_paths: &'static [&'static str],
    /// The format of `metadata.name`.
    pub name_format: fn(&str) -> Faults,
    /// Whether a finalizer must have a domain unless it is one of the standard ones.
    pub qualified_finalizers: bool,
    /// The warning that every request gets, if the resource is deprecated.
    pub deprecation: Option<&'static str>,
    /// What field selectors may name besides `metadata.name` and `metadata.namespace`.
    pub selectable_fields: &'static [SelectableField],
    /// The columns of its table.
    pub columns: &'static [Column],
    /// How the `scale` subresource maps onto an object.
    pub scale: Option<Scalable<'static>>,
    /// The rules that are code.
    pub strategy: &'static dyn Strategy,
}

impl Resource {
    /// A namespaced resource with every verb and no subresource.
    pub const fn new(
        (group, version): (&'static str, &'static str),
        kind: &'static str,
        plural: &'static str,
        strategy: &'static dyn Strategy,
    ) -> Self {
        Self {
            group,
            version,
            kind,
            plural,
            gate: None,
            namespaced: true,
            short_names: &[],
            categories: &[],
            verbs: ALL_VERBS,
            subresources: &[],
            stored_as: None,
            returns_deleted_object: false,
            default_propagation: Propagation::Background,
            allow_create_on_update: false,
            allow_unconditional_update: true,
            keeps_status_on_create: false,
            generation_tracks: &[],
            verbatim_paths: &[],
            name_format: names::dns_subdomain,
            qualified_finalizers: true,
            deprecation: None,
            selectable_fields: &[],
            columns: &[Column::NAME, Column::CREATED_AT],
            scale: None,
            strategy,
        }
    }

    /// What holds for a version of a custom resource, whose names and schema only its definition knows.
    pub fn custom(namespaced: bool, has_status: bool, has_scale: bool) -> Self {
        const SUBRESOURCES: &[Subresource] = &[Subresource::STATUS, Subresource::SCALE];
        Self {
            namespaced,
            verbs: &["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"],
            subresources: &SUBRESOURCES[usize::from(!has_status)..1 + usize::from(has_scale)],
            allow_unconditional_update: false,
            qualified_finalizers: false,
            ..Self::new(("", ""), "", "", &DefinedElsewhere)
        }
    }

    /// The singular name.
    pub fn singular(&self) -> String {
        self.kind.to_ascii_lowercase()
    }

    /// The `apiVersion` of its objects.
    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.to_owned() } else { format!("{}/{}", self.group, self.version) }
    }

    /// The name that errors use, such as `deployments.apps`.
    pub fn qualified_plural(&self) -> String {
        self.qualify(self.plural)
    }

    /// The kind that validation errors use, such as `Deployment.apps`.
    pub fn qualified_kind(&self) -> String {
        self.qualify(self.kind)
    }

    fn qualify(&self, name: &str) -> String {
        if self.group.is_empty() { name.to_owned() } else { format!("{name}.{}", self.group) }
    }

    /// The subresource with this name.
    pub fn subresource(&self, name: &str) -> Option<&'static Subresource> {
        self.subresources.iter().find(|subresource| subresource.name == name)
    }
}

/// The strategy of custom resources, whose rules are in their schema.
struct DefinedElsewhere;

impl Strategy for DefinedElsewhere {
    fn validate(&self, _: Field, _: Context) {}
}

/// What deleting an object does to the objects that it owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Propagation {
    /// They are deleted afterwards.
    Background,
    /// They are kept.
    Orphan,
    /// The kind takes no part in garbage collection, whatever the request says.
    Unsupported,
}

/// A path below an object.
#[derive(Clone, Copy, Debug)]
pub struct Subresource {
    /// The last segment of its URL.
    pub name: &'static str,
    /// The verbs that are served.
    pub verbs: &'static [&'static str],
    /// The group, version and kind of its body, unless that is the parent object.
    pub body: Option<(&'static str, &'static str, &'static str)>,
}

impl Subresource {
    /// Writes the status and nothing of the spec.
    pub const STATUS: Self = Self::view("status");
    /// Reads and writes the number of replicas. See [`Resource::scale`].
    pub const SCALE: Self = Self { body: Some(("autoscaling", "v1", "Scale")), ..Self::view("scale") };

    /// A subresource that reads the whole object and writes the part that the strategy allows.
    pub const fn view(name: &'static str) -> Self {
        Self { name, verbs: EDIT_VERBS, body: None }
    }

    /// Passes HTTP requests on to the object. `options` is the kind that describes its query.
    pub const fn proxy(options: &'static str) -> Self {
        Self::action("proxy", &["create", "delete", "get", "patch", "update"], ("", "v1", options))
    }

    /// A subresource with a body of its own kind, which the API server acts on.
    pub const fn action(
        name: &'static str,
        verbs: &'static [&'static str],
        body: (&'static str, &'static str, &'static str),
    ) -> Self {
        Self { name, verbs, body: Some(body) }
    }
}

/// A field that selectors may name.
#[derive(Clone, Copy, Debug)]
pub struct SelectableField {
    /// The name in a selector.
    pub name: &'static str,
    /// Dotted paths in the stored object; the first that is not empty gives the value.
    pub paths: &'static [&'static str],
    /// The value when every path is empty.
    pub absent: &'static str,
}

impl SelectableField {
    /// A string whose name in a selector is its first path.
    pub const fn at(paths: &'static [&'static str]) -> Self {
        Self { name: paths[0], paths, absent: "" }
    }

    /// The same field under another name.
    pub const fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// The same field with another value for when it is absent.
    pub const fn or(self, absent: &'static str) -> Self {
        Self { absent, ..self }
    }
}
