//! The life of a CustomResourceDefinition: names, discovery, changes, restarts and deletion.

use keelson_primitives::JsonExt;
use keelson_store::Store;
use serde_json::{Value, json};

use crate::support::{Api, JSON, MERGE, config, names};

pub const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const DEFINITION: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.a.test";
pub const WIDGETS: &str = "/apis/a.test/v1/namespaces/default/widgets";

/// A served version whose `spec` has these properties. `v1` is the stored one.
pub fn version(name: &str, properties: Value) -> Value {
    let status = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let properties = json!({"spec": {"type": "object", "properties": properties}, "status": status});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
    json!({"name": name, "served": true, "storage": name == "v1", "schema": schema})
}

pub fn definition(versions: &[Value]) -> Value {
    let names = json!({"plural": "widgets", "kind": "Widget", "shortNames": ["w"]});
    let spec = json!({"group": "a.test", "scope": "Namespaced", "names": names, "versions": versions});
    json!({"metadata": {"name": "widgets.a.test"}, "spec": spec})
}

pub fn widget(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "a.test/v1", "kind": "Widget", "metadata": {"name": name}, "spec": spec})
}

fn plain() -> Value {
    definition(&[version("v1", json!({"size": {"type": "integer"}}))])
}

async fn conditions(api: &Api, path: &str) -> Vec<String> {
    let definition = api.get(path).await.expect(200);
    let describe = |it: &Value| ["type", "status", "reason"].map(|key| it.str_at(key)).join(" ");
    definition.items_at("status.conditions").iter().map(describe).collect()
}

#[tokio::test]
async fn a_definition_is_in_effect_when_its_create_returns() {
    let api = Api::start().await;
    api.send("POST", &format!("{DEFINITIONS}?dryRun=All"), &plain()).await.expect(201);
    api.get("/apis/a.test").await.expect(404);

    let mut old = version("v1beta1", json!({}));
    old.set_at("deprecated", true);
    let created = api.create(DEFINITIONS, definition(&[old, version("v1", json!({})), version("v2", json!({}))])).await;
    assert!(!created.has("status.conditions"));
    let established = ["NamesAccepted True NoConflicts", "Established True InitialNamesAccepted"];
    assert_eq!(conditions(&api, DEFINITION).await, established);
    api.create(WIDGETS, widget("a", json!({}))).await;

    let group = api.get("/apis/a.test").await.expect(200);
    let versions: Vec<_> = group.items_at("versions").iter().map(|it| it.str_at("version")).collect();
    assert_eq!((versions, group.str_at("preferredVersion.version")), (vec!["v2", "v1", "v1beta1"], "v2"));
    assert_eq!(api.get("/apis/a.test/v1").await.expect(200)["resources"][0]["shortNames"], json!(["w"]));
    let aggregated = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    assert!(names(&api.get_as("/apis", aggregated).await.expect(200)).contains(&"a.test"));
    let openapi = api.get_as("/openapi/v3/apis/a.test/v1", JSON).await.expect(200);
    assert!(openapi["components"]["schemas"]["test.a.v1.Widget"].is_object());

    let deprecated = api.get("/apis/a.test/v1beta1/widgets").await;
    assert_eq!(deprecated.expect(200)["items"][0]["apiVersion"], "a.test/v1beta1");
    assert_eq!(deprecated.headers["warning"], r#"299 - "a.test/v1beta1 Widget is deprecated; use a.test/v2 Widget""#);
}

#[tokio::test]
async fn a_name_stays_with_its_holder_across_a_restart_until_it_is_freed() {
    let store = Store::in_memory();
    let api = Api::start_with(config(), store.clone()).await;
    api.create(DEFINITIONS, plain()).await;
    api.create(WIDGETS, widget("a", json!({}))).await;
    let mut rival = plain();
    rival.set_at("metadata.name", "gadgets.a.test");
    rival.set_at("spec.names", json!({"plural": "gadgets", "kind": "Gadget", "shortNames": ["w"]}));
    api.create(DEFINITIONS, rival).await;

    let api = Api::start_with(config(), store).await;
    let rival = format!("{DEFINITIONS}/gadgets.a.test");
    assert_eq!(
        conditions(&api, &rival).await,
        ["NamesAccepted False ShortNamesConflict", "Established False NotAccepted"]
    );
    api.get("/apis/a.test/v1/gadgets").await.expect(404);
    assert_eq!(names(&api.get(WIDGETS).await.expect(200)), ["a"]);

    api.patch(DEFINITION, MERGE, json!({"spec": {"names": {"shortNames": null}}})).await.expect(200);
    api.get("/apis/a.test/v1/gadgets").await.expect(200);
    assert_eq!(api.get(&rival).await.expect(200).at("status.acceptedNames.shortNames"), &json!(["w"]));
}

#[tokio::test]
async fn a_change_holds_at_once_and_applies_to_stored_objects() {
    let api = Api::start().await;
    api.create(DEFINITIONS, plain()).await;
    api.create(WIDGETS, widget("a", json!({"size": 1}))).await;
    let mut watch = api.watch(WIDGETS, "", JSON).await;
    assert_eq!(watch.take(1).await, ["ADDED a"]);

    let mut versions = [version("v1", json!({"hue": {"type": "string", "default": "red"}})), version("v2", json!({}))];
    api.patch(DEFINITION, MERGE, json!({"spec": {"versions": versions}})).await.expect(200);
    assert_eq!(watch.next().await, None);
    assert_eq!(api.get(WIDGETS).await.expect(200)["items"][0]["spec"], json!({"hue": "red"}));

    versions[0].set_at("storage", false);
    versions[0].set_at("served", false);
    versions[1].set_at("storage", true);
    let changed = api.patch(DEFINITION, MERGE, json!({"spec": {"versions": versions}})).await.expect(200);
    assert_eq!(changed.at("status.storedVersions"), &json!(["v1", "v2"]));
    api.get(WIDGETS).await.expect(404);
    let newer = api.get("/apis/a.test/v2/namespaces/default/widgets/a").await.expect(200);
    assert_eq!((newer.str_at("apiVersion"), newer.at("spec")), ("a.test/v2", &json!({})));
}

#[tokio::test]
async fn deletion_waits_for_the_finalizers_of_objects() {
    let api = Api::start().await;
    api.create(DEFINITIONS, plain()).await;
    let mut held = widget("held", json!({}));
    held.set_at("metadata.finalizers", json!(["a.test/hold"]));
    api.create(WIDGETS, held).await;
    api.create(WIDGETS, widget("loose", json!({}))).await;
    let (mut widgets, mut definitions) = (api.watch(WIDGETS, "", JSON).await, api.watch(DEFINITIONS, "", JSON).await);

    assert_eq!(api.get("/apis/a.test/v1").await.expect(200)["resources"][0].items_at("verbs").len(), 8);
    let deleted = api.delete(DEFINITION).await.expect(200);
    assert_eq!(deleted.at("metadata.finalizers"), &json!(["customresourcecleanup.apiextensions.k8s.io"]));
    assert_eq!(widgets.take(4).await[2..], ["MODIFIED held", "DELETED loose"]);
    assert_eq!(conditions(&api, DEFINITION).await[2], "Terminating True InstanceDeletionInProgress");
    api.send("POST", WIDGETS, &widget("late", json!({}))).await.expect(403);
    let verbs = json!(["delete", "deletecollection", "get", "list", "watch"]);
    assert_eq!(api.get("/apis/a.test/v1").await.expect(200)["resources"][0]["verbs"], verbs);
    assert_eq!(api.get(DEFINITION).await.expect(200)["spec"], deleted["spec"], "a new status keeps the schemas");

    api.patch(&format!("{WIDGETS}/held"), MERGE, json!({"metadata": {"finalizers": null}})).await.expect(200);
    assert_eq!(widgets.take(1).await, ["DELETED held"]);
    assert_eq!(widgets.next().await, None);
    let last = loop {
        let event = definitions.next().await.unwrap();
        if event["type"] == "DELETED" {
            break event;
        }
    };
    assert_eq!(last["object"]["spec"], deleted["spec"]);
    api.get(WIDGETS).await.expect(404);
    api.get("/apis/a.test").await.expect(404);
}

#[tokio::test]
async fn a_deletion_that_was_cut_short_goes_on_after_a_restart() {
    let (api, store) = (Api::start().await, Store::in_memory());
    api.create(DEFINITIONS, plain()).await;
    let object = api.create(WIDGETS, widget("a", json!({}))).await;
    let terminating = api.delete(DEFINITION).await.expect(200);
    let widgets = store.collection(keelson_store::Layout::custom("a.test", "widgets"));
    let definitions =
        store.collection(keelson_store::Layout::builtin("apiextensions.k8s.io", "customresourcedefinitions"));
    store.commit(vec![widgets.create(&object), definitions.create(&terminating)]).await.unwrap();

    let api = Api::start_with(config(), store).await;
    let mut events = api.watch(DEFINITIONS, "resourceVersion=2", JSON).await;
    while definitions.count() > 0 {
        events.next().await.unwrap();
    }
    assert_eq!(widgets.count(), 0);
}

#[tokio::test]
async fn a_definition_named_like_a_built_in_resource_does_not_touch_it() {
    let api = Api::start().await;
    api.create(DEFINITIONS, plain()).await;
    let (mut twin, name) = (plain(), "customresourcedefinitions.apiextensions.k8s.io");
    twin.set_at("metadata", json!({"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}}));
    twin.set_at("spec.group", "apiextensions.k8s.io");
    twin.set_at("spec.names.plural", "customresourcedefinitions");
    api.create(DEFINITIONS, twin).await;
    let path = format!("{DEFINITIONS}/{name}");
    assert_eq!(conditions(&api, &path).await[0], "KubernetesAPIApprovalPolicyConformant False UnapprovedAnnotation");
    api.delete(&path).await.expect(200);
    assert_eq!(names(&api.get(DEFINITIONS).await.expect(200)), ["widgets.a.test"]);
}
