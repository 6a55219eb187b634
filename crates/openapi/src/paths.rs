//! The `paths` of a document. kubectl finds a resource's kind here, and whether it takes `fieldValidation`.

use keelson_schema::{Catalog, Shape, Type, protobuf};
use serde_json::{Map, Value, json};

use crate::models::{Models, set, set_list};
use crate::{Resource, Subresource, capitalized};

const TEXT_MEDIA_TYPES: [&str; 2] = ["application/json", "application/yaml"];

/// The last is only for built-in kinds.
const PATCH_MEDIA_TYPES: [&str; 4] = [
    "application/apply-patch+yaml",
    "application/json-patch+json",
    "application/merge-patch+json",
    "application/strategic-merge-patch+json",
];

/// Members of the options types that are not query parameters.
const NOT_PARAMETERS: [&str; 4] = ["apiVersion", "kind", "preconditions", "sinceTime"];

/// One operation that a verb brings.
struct Action {
    /// The value of `x-kubernetes-action`.
    name: &'static str,
    method: &'static str,
    /// How its `operationId` starts.
    id: &'static str,
    /// The types in `meta/v1` whose members are its query parameters.
    options: &'static [&'static str],
    codes: &'static [u16],
}

#[rustfmt::skip]
impl Action {
    const GET: Self = Self { name: "get", method: "get", id: "read", options: &[], codes: &[200] };
    const LIST: Self = Self { name: "list", id: "list", options: &["ListOptions"], ..Self::GET };
    const WATCH: Self = Self { name: "watch", id: "watch", ..Self::LIST };
    const WATCH_LIST: Self = Self { name: "watchlist", ..Self::WATCH };
    const CREATE: Self = Self { name: "post", method: "post", id: "create", options: &["CreateOptions"], codes: &[200, 201, 202] };
    const UPDATE: Self = Self { name: "put", method: "put", id: "replace", options: &["UpdateOptions"], codes: &[200, 201] };
    const PATCH: Self = Self { name: "patch", method: "patch", id: "patch", options: &["PatchOptions"], codes: &[200, 201] };
    const DELETE: Self = Self { name: "delete", method: "delete", id: "delete", options: &["DeleteOptions"], codes: &[200, 202] };
    const DELETE_ALL: Self = Self { name: "deletecollection", options: &["DeleteOptions", "ListOptions"], codes: &[200], ..Self::DELETE };

    /// The action of a verb on one object.
    fn of(verb: &str) -> Option<Self> {
        Some(match verb {
            "get" => Self::GET,
            "create" => Self::CREATE,
            "update" => Self::UPDATE,
            "patch" => Self::PATCH,
            "delete" => Self::DELETE,
            _ => return None,
        })
    }
}

/// The kind that operations act on.
#[derive(Clone, Copy)]
struct Subject<'a> {
    group: &'a str,
    version: &'a str,
    kind: &'a str,
    /// References to the models of one object and of a list.
    object: &'a Value,
    list: &'a Value,
    returned_by_delete: bool,
}

impl<'a> Subject<'a> {
    fn of(resource: &'a Resource, object: &'a Value, list: &'a Value) -> Self {
        let Resource { group, version, kind, .. } = resource;
        Subject { group, version, kind, object, list, returned_by_delete: resource.returns_deleted_object }
    }
}

/// Collects the paths of one group version.
pub(crate) struct Paths<'a, 'm> {
    models: &'m mut Models<'a>,
    /// As `/apis/apps/v1`.
    root: String,
    /// As `apps_v1`.
    tag: String,
    /// As `AppsV1`.
    id: String,
    is_custom: bool,
    paths: Map<String, Value>,
}

impl<'a, 'm> Paths<'a, 'm> {
    pub fn new(models: &'m mut Models<'a>, root: &str, group_version: (&str, &str)) -> Self {
        let mut this = Paths { is_custom: false, ..Paths::for_custom(models, root, group_version) };
        let responses = responses(&[200], media_types(false), &this.meta_schema("APIResourceList"));
        let id = format!("get{}APIResources", this.id);
        this.insert("/", "get", json!({ "operationId": id, "responses": responses }), true);
        this
    }

    /// Custom resources have no path for discovery, and neither protobuf nor strategic patches.
    pub fn for_custom(models: &'m mut Models<'a>, root: &str, (group, version): (&str, &str)) -> Self {
        let group = group_tag(group);
        let (tag, id) = (format!("{group}_{version}"), capitalized(&group) + &capitalized(version));
        Paths { models, root: format!("/{root}"), tag, id, is_custom: true, paths: Map::new() }
    }

    pub fn models(&mut self) -> &mut Models<'a> {
        self.models
    }

    pub fn finish(self) -> Map<String, Value> {
        self.paths
    }

    /// Adds the operations of a built-in resource.
    pub fn add(&mut self, resource: &Resource) {
        let find = |kind: &str| Catalog::builtin().kind(&resource.group, &resource.version, kind);
        let Some(ty) = find(&resource.kind) else { return };
        let list = find(&format!("{}List", resource.kind)).filter(|_| resource.verbs.iter().any(|verb| verb == "list"));
        let (object, list) = (self.models.schema(ty), self.models.schema(list.unwrap_or(ty)));
        let (item, name) = self.add_verbs(resource, Subject::of(resource, &object, &list));
        for subresource in &resource.subresources {
            let path = format!("{item}/{}", subresource.name);
            self.add_subresource(subresource, &path, &(name.clone() + &capitalized(&subresource.name)));
        }
    }

    /// Adds the operations of a custom resource, given references to its models.
    pub fn add_custom(&mut self, resource: &Resource, object: &Value, list: &Value) {
        let subject = Subject::of(resource, object, list);
        let (item, name) = self.add_verbs(resource, subject);
        for Subresource { name: part, verbs, .. } in &resource.subresources {
            let scale = Catalog::builtin().kind("autoscaling", "v1", "Scale").filter(|_| part == "scale");
            let scale = scale.map(|ty| self.models.schema(ty));
            let subject = Subject { object: scale.as_ref().unwrap_or(object), ..subject };
            for action in verbs.iter().filter_map(|verb| Action::of(verb)) {
                self.operation(&format!("{item}/{part}"), &action, &(name.clone() + &capitalized(part)), subject);
            }
        }
    }

    /// Returns the path of one object, and what the ids of operations call it.
    fn add_verbs(&mut self, resource: &Resource, subject: Subject<'_>) -> (String, String) {
        let Resource { plural, kind, namespaced, .. } = resource;
        let (scope, name) = match namespaced {
            true => ("/namespaces/{namespace}", format!("Namespaced{kind}")),
            false => ("", kind.clone()),
        };
        let (collection, item) = (format!("{scope}/{plural}"), format!("{scope}/{plural}/{{name}}"));
        for verb in &resource.verbs {
            match verb.as_str() {
                "create" => self.operation(&collection, &Action::CREATE, &name, subject),
                "deletecollection" => {
                    self.operation(&collection, &Action::DELETE_ALL, &format!("Collection{name}"), subject);
                }
                "list" | "watch" => {
                    let (action, prefix, suffix) =
                        if verb == "list" { (Action::LIST, "", "") } else { (Action::WATCH_LIST, "/watch", "List") };
                    self.operation(&format!("{prefix}{collection}"), &action, &format!("{name}{suffix}"), subject);
                    if *namespaced {
                        let name = format!("{kind}{suffix}ForAllNamespaces");
                        self.operation(&format!("{prefix}/{plural}"), &action, &name, subject);
                    }
                    if verb == "watch" {
                        self.operation(&format!("/watch{item}"), &Action::WATCH, &name, subject);
                    }
                }
                other => Action::of(other).iter().for_each(|action| self.operation(&item, action, &name, subject)),
            }
        }
        (item, name)
    }

    fn add_subresource(&mut self, subresource: &Subresource, path: &str, name: &str) {
        let Subresource { group, version, kind, .. } = subresource;
        let Some(ty) = Catalog::builtin().kind(group, version, kind) else { return };
        // The kind of exec, attach, port-forward and proxy is that of their query.
        let is_stream = kind.ends_with("Options");
        let object = &if is_stream { Value::Null } else { self.models.schema(ty) };
        let subject = Subject { group, version, kind, object, list: object, returned_by_delete: false };
        let log_options = Catalog::builtin().kind("", "v1", "PodLogOptions").filter(|_| subresource.name == "log");
        for action in subresource.verbs.iter().filter_map(|verb| Action::of(verb)) {
            if let Some(options) = log_options {
                let operation = self.stream(format!("read{}{name}", self.id), "get", "text/plain", options, subject);
                self.insert(path, action.method, operation, true);
            } else if is_stream {
                let with_path = ty.field("path").map(|_| ("/{path}", "WithPath"));
                for (path_suffix, id_suffix) in [("", "")].into_iter().chain(with_path) {
                    // A proxy also passes on the methods that have no verb of their own.
                    let verbless =
                        ["head", "options"].into_iter().filter(|_| with_path.is_some() && action.name == "get");
                    for method in verbless.chain([action.method]) {
                        let id = format!("connect{}{}{name}{id_suffix}", self.id, capitalized(method));
                        let operation = self.stream(id, "connect", "*/*", ty, subject);
                        self.insert(&format!("{path}{path_suffix}"), method, operation, false);
                    }
                }
            } else {
                self.operation(path, &action, name, subject);
            }
        }
    }

    fn operation(&mut self, path: &str, action: &Action, name: &str, subject: Subject<'_>) {
        let mut operation = identify(format!("{}{}{name}", action.id, self.id), action.name, subject);
        let deletes = action.method == "delete";
        let mut parameters: Vec<_> = action.options.iter().flat_map(|name| self.parameters(meta(name))).collect();
        parameters.retain(|parameter| {
            !(deletes && (parameter["name"] == "watch" || parameter["name"] == "allowWatchBookmarks"))
        });
        set_list(&mut operation, "parameters", parameters.into_iter());

        let (bodies, patches, answers) = if self.is_custom {
            (&TEXT_MEDIA_TYPES[..], &PATCH_MEDIA_TYPES[..3], TEXT_MEDIA_TYPES.to_vec())
        } else {
            (&["*/*"][..], &PATCH_MEDIA_TYPES[..], media_types(matches!(action.id, "list" | "watch")))
        };
        let body = match action.method {
            "post" | "put" => Some(content(bodies, subject.object)),
            "patch" => Some(content(patches, &self.meta_schema("Patch"))),
            "delete" => Some(content(bodies, &self.meta_schema("DeleteOptions"))),
            _ => None,
        };
        set(&mut operation, "requestBody", body.map(|content| json!({ "content": content, "required": !deletes })));

        let answer = match action.id {
            "list" => subject.list.clone(),
            "watch" => self.meta_schema("WatchEvent"),
            "delete" if action.name == "deletecollection" || !subject.returned_by_delete => self.meta_schema("Status"),
            _ => subject.object.clone(),
        };
        operation["responses"] = responses(action.codes, answers, &answer);
        self.insert(path, action.method, operation, true);
    }

    /// An operation that answers with bytes, not with an object.
    fn stream(&mut self, id: String, action: &str, media_type: &str, options: Type<'_>, subject: Subject<'_>) -> Value {
        let mut operation = identify(id, action, subject);
        set_list(&mut operation, "parameters", self.parameters(options).into_iter());
        operation["responses"] = responses(&[200], vec![media_type], &json!({ "type": "string" }));
        operation
    }

    fn parameters(&self, options: Type<'_>) -> Vec<Value> {
        let fields = options.fields().filter(|field| !NOT_PARAMETERS.contains(&field.name()));
        let parameters = fields.map(|field| {
            let mut parameter = parameter(field.name(), "query", parameter_type(field.ty()));
            set(&mut parameter, "description", self.models.describe(options, field.name()));
            parameter
        });
        parameters.collect()
    }

    fn meta_schema(&mut self, name: &str) -> Value {
        self.models.schema(meta(name))
    }

    fn insert(&mut self, path: &str, method: &str, mut operation: Value, takes_pretty: bool) {
        operation["tags"] = json!([self.tag]);
        let item = self.paths.entry(format!("{}{path}", self.root)).or_insert_with(|| {
            let variables = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
            let pretty = (takes_pretty && path != "/").then(|| parameter("pretty", "query", "string"));
            let mut item = json!({});
            set_list(&mut item, "parameters", variables.map(|name| parameter(name, "path", "string")).chain(pretty));
            item
        });
        item[method] = operation;
    }
}

/// A group as one word: `core`, `rbacAuthorization`.
pub(crate) fn group_tag(group: &str) -> String {
    let mut words = if group.is_empty() { "core" } else { group.trim_end_matches(".k8s.io") }.split(['.', '-']);
    words.next().into_iter().map(str::to_owned).chain(words.map(capitalized)).collect()
}

pub(crate) fn meta(name: &str) -> Type<'static> {
    Catalog::builtin().named("meta.k8s.io", "v1", name).expect("the catalog has every type of meta/v1")
}

fn identify(id: String, action: &str, Subject { group, version, kind, .. }: Subject<'_>) -> Value {
    let kind = json!({ "group": group, "version": version, "kind": kind });
    json!({ "operationId": id, "x-kubernetes-action": action, "x-kubernetes-group-version-kind": kind })
}

fn parameter(name: &str, place: &str, ty: &str) -> Value {
    let mut parameter = json!({ "name": name, "in": place, "schema": { "type": ty, "uniqueItems": true } });
    set(&mut parameter, "required", (place == "path").then_some(true));
    parameter
}

/// A list is a parameter that is repeated.
fn parameter_type(ty: Type<'_>) -> &'static str {
    match ty.shape() {
        Shape::List(item) => parameter_type(item),
        Shape::Bool => "boolean",
        Shape::Int32 | Shape::Int64 => "integer",
        _ => "string",
    }
}

pub(crate) fn media_types(watchable: bool) -> Vec<&'static str> {
    let streams = ["application/json;stream=watch", protobuf::WATCH_MEDIA_TYPE].into_iter().filter(|_| watchable);
    TEXT_MEDIA_TYPES.into_iter().chain([protobuf::MEDIA_TYPE]).chain(streams).collect()
}

fn content(media_types: &[&str], schema: &Value) -> Value {
    media_types.iter().map(|&media_type| (media_type, json!({ "schema": schema }))).collect()
}

pub(crate) fn responses(codes: &[u16], media_types: Vec<&str>, schema: &Value) -> Value {
    let content = content(&media_types, schema);
    let mut responses = json!({ "401": { "description": "Unauthorized" } });
    for code in codes {
        let description = match code {
            201 => "Created",
            202 => "Accepted",
            _ => "OK",
        };
        responses[code.to_string()] = json!({ "description": description, "content": content });
    }
    responses
}
