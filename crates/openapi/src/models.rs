//! The `components.schemas` of a document: a model for each named type that its paths can reach.

use keelson_schema::{Fact, Field, Shape, Type};
use serde_json::{Map, Value, json};

use crate::descriptions::Descriptions;

/// This model has the `apiVersion`, `kind` and `metadata` of a list.
const LIST_LIKE_MODEL: &str = "io.k8s.apimachinery.pkg.apis.meta.v1.Status";

/// Collects models as they are referred to.
pub(crate) struct Models<'a> {
    descriptions: &'a Descriptions<'a>,
    /// The group version of the document.
    group_version: (&'a str, &'a str),
    schemas: Map<String, Value>,
}

impl<'a> Models<'a> {
    pub fn new(descriptions: &'a Descriptions<'a>, group_version: (&'a str, &'a str)) -> Self {
        Models { descriptions, group_version, schemas: Map::new() }
    }

    pub fn finish(self) -> Map<String, Value> {
        self.schemas
    }

    /// A reference to the model of `ty`, which is added if it is new; or the schema itself, for a type with no model.
    pub fn schema(&mut self, ty: Type<'_>) -> Value {
        let inlined = matches!(ty.shape(), Shape::String | Shape::List(_) | Shape::Map(_));
        let Some(name) = ty.model_name().filter(|_| !inlined) else { return self.structure(ty) };
        if !self.schemas.contains_key(&name) {
            // The placeholder ends the recursion of a type that contains itself.
            self.schemas.insert(name.clone(), Value::Null);
            self.schemas[&name] = self.model(ty, &name);
        }
        reference(&name)
    }

    /// Adds a model that the catalog lacks, and returns a reference to it.
    pub fn define(&mut self, name: &str, model: Value) -> Value {
        self.schemas.insert(name.to_owned(), model);
        reference(name)
    }

    /// The description of a field of `ty`.
    pub fn describe(&self, ty: Type<'_>, field: &str) -> Option<&'a str> {
        let of = |model: &str| self.descriptions.get(format!("{model}.{field}").as_str()).copied();
        // `k8s-openapi` has no model for a list.
        let shared = || match field {
            _ if !ty.is_kind() => None,
            "items" => Some("The objects in the list."),
            _ => of(LIST_LIKE_MODEL).filter(|_| matches!(field, "apiVersion" | "kind" | "metadata")),
        };
        of(&ty.model_name()?).or_else(shared)
    }

    fn model(&mut self, ty: Type<'_>, name: &str) -> Value {
        let mut model = self.structure(ty);
        let listed = ty.name().strip_suffix("List").filter(|_| ty.is_kind());
        let description = self.descriptions.get(name).map(|text| (*text).to_owned());
        set(&mut model, "description", description.or_else(|| Some(format!("A list of {} objects.", listed?))));
        if ty.shape() == Shape::Struct {
            set(&mut model, "x-kubernetes-map-type", ty.fact(Fact::MapType));
            set(&mut model, "x-kubernetes-unions", ty.fact(Fact::Union).map(|_| unions(ty)));
            set_list(&mut model, "x-kubernetes-group-version-kind", self.kinds(ty).into_iter());
        }
        model
    }

    /// The group versions under which `ty` is a kind.
    fn kinds(&self, ty: Type<'_>) -> Vec<Value> {
        let everywhere = matches!(ty.name(), "DeleteOptions" | "WatchEvent");
        let mut group_versions = match ty.group_version() {
            Some(("meta.k8s.io", _)) if everywhere => vec![("", "v1"), self.group_version],
            Some(("meta.k8s.io", _)) if ty.is_kind() => vec![("", "v1")],
            own => own.into_iter().filter(|_| ty.is_kind()).collect(),
        };
        group_versions.dedup();
        let kinds = group_versions.into_iter();
        kinds.map(|(group, version)| json!({ "group": group, "version": version, "kind": ty.name() })).collect()
    }

    fn structure(&mut self, ty: Type<'_>) -> Value {
        let mut schema = match ty.shape() {
            Shape::Struct => self.object(ty),
            Shape::List(item) => json!({ "type": "array", "items": self.element(item) }),
            Shape::Map(value) => json!({ "type": "object", "additionalProperties": self.element(value) }),
            Shape::String | Shape::Duration => json!({ "type": "string" }),
            Shape::Bool => json!({ "type": "boolean" }),
            Shape::Int32 => json!({ "type": "integer", "format": "int32" }),
            Shape::Int64 => json!({ "type": "integer", "format": "int64" }),
            Shape::Float => json!({ "type": "number", "format": "double" }),
            Shape::Bytes => json!({ "type": "string", "format": "byte" }),
            Shape::Time | Shape::MicroTime => json!({ "type": "string", "format": "date-time" }),
            Shape::Quantity => json!({ "oneOf": [{ "type": "string" }, { "type": "number" }] }),
            Shape::IntOrString => {
                json!({ "format": "int-or-string", "oneOf": [{ "type": "integer" }, { "type": "string" }] })
            }
            Shape::Any if matches!(ty.name(), "RawExtension" | "FieldsV1") => json!({ "type": "object" }),
            Shape::Any => json!({}),
        };
        set_list(&mut schema, "enum", ty.enum_values());
        schema
    }

    fn object(&mut self, ty: Type<'_>) -> Value {
        let mut schema = json!({ "type": "object" });
        for field in ty.fields() {
            schema["properties"][field.name()] = self.property(ty, field);
        }
        let mut required = Vec::new();
        collect_required(ty, &mut required);
        set_list(&mut schema, "required", required.into_iter());
        schema
    }

    fn element(&mut self, ty: Type<'_>) -> Value {
        let mut schema = self.schema(ty);
        set(&mut schema, "default", zero(ty));
        with_siblings_allowed(schema)
    }

    fn property(&mut self, owner: Type<'_>, field: Field<'_>) -> Value {
        let mut schema = self.schema(field.ty());
        let written_when_unset = !field.is_pointer() && (!field.omits_empty() || field.ty().shape() == Shape::Struct);
        set(&mut schema, "default", field.default().or_else(|| zero(field.ty()).filter(|_| written_when_unset)));
        set(&mut schema, "description", self.describe(owner, field.name()));
        set(&mut schema, "x-kubernetes-list-type", field.fact(Fact::ListType));
        set_list(&mut schema, "x-kubernetes-list-map-keys", field.facts(Fact::ListKey));
        set(&mut schema, "x-kubernetes-map-type", field.fact(Fact::MapType));
        set(&mut schema, "x-kubernetes-patch-strategy", field.fact(Fact::PatchStrategy));
        set(&mut schema, "x-kubernetes-patch-merge-key", field.patch_merge_key());
        with_siblings_allowed(schema)
    }
}

fn reference(model: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{model}") })
}

/// Sets `key` if there is a value for it.
pub(crate) fn set(schema: &mut Value, key: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        schema[key] = value.into();
    }
}

/// Sets `key` unless there are no items.
pub(crate) fn set_list(schema: &mut Value, key: &str, items: impl Iterator<Item: Into<Value>>) {
    set(schema, key, Some(items.map(Into::into).collect::<Vec<Value>>()).filter(|items| !items.is_empty()));
}

/// OpenAPI 3.0 ignores whatever stands beside a `$ref`, so the reference moves into an `allOf`.
fn with_siblings_allowed(mut schema: Value) -> Value {
    if let Some(reference) = schema.as_object_mut().filter(|keys| keys.len() > 1).and_then(|keys| keys.remove("$ref")) {
        schema["allOf"] = json!([{ "$ref": reference }]);
    }
    schema
}

/// Upstream publishes Go's zero values as defaults. Server-side apply takes the keys of list items from them.
fn zero(ty: Type<'_>) -> Option<Value> {
    match ty.shape() {
        Shape::Struct => Some(json!({})),
        Shape::String => Some("".into()),
        Shape::Bool => Some(false.into()),
        Shape::Int32 | Shape::Int64 | Shape::Float => Some(0.into()),
        _ => None,
    }
}

fn collect_required<'a>(ty: Type<'a>, required: &mut Vec<&'a str>) {
    for field in ty.declared_fields() {
        if field.is_inline() {
            collect_required(field.ty(), required);
        } else if field.is_required() {
            required.push(field.name());
        }
    }
}

fn unions(ty: Type<'_>) -> Value {
    let mut union = json!({ "fields-to-discriminateBy": {} });
    for field in ty.fields() {
        match field.fact(Fact::Union) {
            Some(_) => union["discriminator"] = field.name().into(),
            None => union["fields-to-discriminateBy"][field.name()] = crate::capitalized(field.name()).into(),
        }
    }
    json!([union])
}
