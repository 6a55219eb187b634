//! Server-side apply: merging, pruning, conflicts and refusals.

use keelson_schema::{Builder, Fact, FieldSpec, Layout};

use super::*;
use crate::managed::Versions;

fn spec(spec: Value) -> Value {
    deployment(json!({"spec": spec}))
}

fn named(names: &str) -> Value {
    with_containers(names.chars().map(|name| json!({"name": name})).collect())
}

fn names(object: &Value) -> String {
    containers(object).as_array().into_iter().flatten().map(|item| item["name"].as_str().unwrap()).collect()
}

#[test]
fn an_applier_manages_exactly_what_it_states() {
    let mut config = with_containers(json!([{"name": "c", "resources": {}, "env": []}]));
    (config["metadata"]["labels"], config["status"]) = (json!({"a": "1"}), json!({"replicas": 1}));
    config["spec"]["paused"] = false.into();
    let container = json!({r#"k:{"name":"c"}"#: {".": {}, "f:name": {}, "f:resources": {}}});
    let fields = json!({
        "f:metadata": {"f:labels": {"f:a": {}}},
        "f:spec": {"f:paused": {}, "f:template": {"f:spec": {"f:containers": container}}},
    });
    assert_eq!(*fields_of(&applied(&by("m"), None, config), "m"), fields);
}

#[test]
fn a_field_goes_when_its_last_manager_lets_go() {
    let both = applied(&by("m"), None, spec(json!({"replicas": 1, "paused": true})));
    let both = applied(&by("n"), Some(&both), spec(json!({"replicas": 1})));
    let one = applied(&by("m"), Some(&both), spec(json!({})));
    assert_eq!((&one["spec"]["replicas"], &one["spec"]["paused"]), (&json!(1), &Value::Null));
    assert_eq!(applied(&by("n"), Some(&one), spec(json!({})))["spec"]["replicas"], Value::Null);
}

#[test]
fn a_released_item_takes_others_fields_along() {
    let live = applied(&by("m"), None, named("a"));
    let live = edit(&by("n"), &live, with_containers(json!([{"name": "a", "image": "i"}])));
    let object = applied(&by("m"), Some(&live), named("b"));
    assert_eq!((names(&object), managers(&object)), ("b".into(), vec!["m"]));
}

#[test]
fn list_order_follows_the_configuration_around_others_items() {
    let cases =
        [("ab", "c", "abc"), ("abc", "xb", "axbc"), ("abc", "ca", "bca"), ("abcd", "ca", "bcda"), ("ab", "ax", "abx")];
    for (live, config, expected) in cases {
        let object = applied(&by("m"), Some(&create(&by("n"), named(live))), named(config));
        assert_eq!(names(&object), expected, "{config} onto {live}");
    }
}

#[test]
fn conflicts_name_each_manager_and_field_until_forced() {
    let image = |image| with_containers(json!([{"name": "c", "image": image}]));
    let live = edit(&by("editor"), &applied(&by("m"), None, image("old")), spec(json!({"replicas": 1})));
    let refusal = |config| try_apply(&by("n"), Some(&live), config, false).unwrap_err();

    let one = refusal(spec(json!({"replicas": 2})));
    assert_eq!(one.message, r#"Apply failed with 1 conflict: conflict with "editor" using apps/v1: .spec.replicas"#);
    let cause = &one.details.as_ref().unwrap().causes[0];
    assert_eq!((one.code, &*cause.reason, &*cause.field), (409, "FieldManagerConflict", ".spec.replicas"));

    let mut config = image("new");
    config["spec"]["replicas"] = 2.into();
    let lines = [
        r#"Apply failed with 2 conflicts: conflicts with "editor" using apps/v1:"#,
        "- .spec.replicas",
        r#"conflicts with "m":"#,
        r#"- .spec.template.spec.containers[name="c"].image"#,
    ];
    assert_eq!(refusal(config.clone()).message, lines.join("\n"));
    assert_eq!(managers(&try_apply(&by("n"), Some(&live), config, true).unwrap()), ["m", "n"]);
}

#[test]
fn the_fields_of_an_untracked_object_are_protected() {
    let live = normal(&by("m"), spec(json!({"replicas": 1})));
    let refusal = try_apply(&by("m"), Some(&live), spec(json!({"replicas": 2})), false).unwrap_err();
    assert!(refusal.message.contains(r#"conflict with "before-first-apply""#), "{refusal}");
}

#[test]
fn kubectl_takes_over_what_it_applied_client_side() {
    const ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
    let replicas = |count: i32| spec(json!({"replicas": count}));
    let mut object = replicas(1);
    object["metadata"]["annotations"][ANNOTATION] = replicas(1).to_string().into();
    let live = create(&by("kubectl-client-side-apply"), object);

    let taken = applied(&by("kubectl"), Some(&live), replicas(2));
    assert_eq!(taken["metadata"]["annotations"][ANNOTATION], format!("{}\n", replicas(2)));
    assert!(try_apply(&by("other"), Some(&live), replicas(2), false).is_err());
    let scaled = edit(&by("hpa"), &live, replicas(5));
    assert!(try_apply(&by("kubectl"), Some(&scaled), replicas(2), false).is_err());
}

#[test]
fn a_configuration_that_does_not_fit_is_refused() {
    let cases = [
        (spec(json!({"replcas": 1})), ".spec.replcas: field not declared in schema"),
        (spec(json!({"replicas": "1"})), ".spec.replicas: expected numeric"),
        (with_containers(json!({})), ".containers: expected list"),
        (with_containers(json!(["c"])), "element 0: associative list with keys may not have non-map elements"),
        (named("aa"), r#"duplicate entries for key [name="a"]"#),
        (deployment(json!({"metadata": {"managedFields": []}})), "metadata.managedFields must be nil"),
        (json!({"apiVersion": "apps/v1", "kind": "DaemonSet"}), "invalid object type: apps/v1, Kind=DaemonSet"),
        (json!([]), "invalid object type"),
    ];
    for (config, expected) in cases {
        let refusal = managed::apply(&by("m"), None, config, false).unwrap_err();
        assert!(refusal.code == 400 && refusal.message.contains(expected), "{refusal}");
    }
}

#[test]
fn an_embedded_object_is_one_value() {
    let context = Context { ty: Catalog::builtin().kind("apps", "v1", "ControllerRevision").unwrap(), ..by("m") };
    let config = json!({"apiVersion": "apps/v1", "kind": "ControllerRevision", "data": {"a": {"b": 1}}});
    assert_eq!(*fields_of(&applied(&context, None, config), "m"), json!({"f:data": {}}));
}

/// A custom resource whose `spec` is any JSON.
struct Widgets(Catalog, keelson_schema::TypeId);

impl Widgets {
    fn new(spec_facts: &[(Fact, &str)]) -> Self {
        let mut builder = Builder::default();
        let spec = FieldSpec { name: "spec", ty: builder.add(Layout::Any, spec_facts), required: false, facts: &[] };
        let id = builder.add(Layout::Struct(&[spec]), &[(Fact::PreserveUnknown, "")]);
        Self(builder.finish(), id)
    }

    fn apply(&self, manager: &str, api_version: &str, live: Option<&Value>, spec: Value) -> Result<Value, Status> {
        let context = Context { ty: self.0.get(self.1), api_version, versions: Some(self), ..by(manager) };
        let live = live.map(|live| self.convert(live, api_version).unwrap().1);
        let config = json!({"apiVersion": api_version, "kind": "Widget", "metadata": {"name": "w"}, "spec": spec});
        managed::apply(&context, live.as_ref(), config, false)
    }
}

/// `spec.size` of v1 is `spec.count` in v2.
impl Versions for Widgets {
    fn convert(&self, object: &Value, api_version: &str) -> Option<(Type<'_>, Value)> {
        let (from, to) = if api_version == "x/v1" { ("count", "size") } else { ("size", "count") };
        let mut object = object.clone();
        object["apiVersion"] = api_version.into();
        if let Some(value) = object.get_mut("spec").and_then(|spec| spec.as_object_mut()?.remove(from)) {
            object["spec"][to] = value;
        }
        Some((self.0.get(self.1), object))
    }
}

#[test]
fn without_a_schema_objects_have_parts_and_lists_do_not() {
    let object = Widgets::new(&[]).apply("m", "x/v1", None, json!({"a": {"b": 1}, "l": [{"c": 1}]})).unwrap();
    assert_eq!(*fields_of(&object, "m"), json!({"f:spec": {"f:a": {".": {}, "f:b": {}}, "f:l": {}}}));
}

#[test]
fn a_value_that_becomes_atomic_stays_with_its_managers() {
    let live = Widgets::new(&[]).apply("m", "x/v1", None, json!({"a": 1})).unwrap();
    let refusal = Widgets::new(&[(Fact::MapType, "atomic")]).apply("n", "x/v1", Some(&live), json!({"b": 1}));
    assert!(refusal.unwrap_err().message.ends_with(r#"conflict with "m": .spec"#));
}

#[test]
fn managers_of_other_versions_conflict_and_keep_their_fields() {
    let widgets = Widgets::new(&[]);
    let live = widgets.apply("old", "x/v1", None, json!({"size": 1, "colour": "red"})).unwrap();
    let refusal = widgets.apply("new", "x/v2", Some(&live), json!({"count": 2})).unwrap_err();
    assert!(refusal.message.ends_with(r#"conflict with "old": .spec.size"#), "{refusal}");

    let shared = widgets.apply("new", "x/v2", Some(&live), json!({"count": 1})).unwrap();
    let kept = widgets.apply("old", "x/v1", Some(&shared), json!({"shape": "round"})).unwrap();
    assert_eq!(kept["spec"], json!({"size": 1, "shape": "round"}));
    let upgraded = widgets.apply("old", "x/v2", Some(&live), json!({"shape": "round"})).unwrap();
    assert_eq!(upgraded["spec"], json!({"shape": "round"}));
}
