//! Custom resources whose versions a webhook converts.

use bytes::Bytes;
use http::{Request, Response};
use keelson_e2e::{Scene, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::definitions::{Defined, object_of, version};
use crate::fixtures::{api_server, assert_holds, names, with};
use crate::tls_backend::TlsBackend;

/// `v1` has `hostPort`, which `v2` splits into `host` and `port`.
async fn convert(request: Request<Bytes>) -> Response<String> {
    let mut review: Value = serde_json::from_slice(request.body()).expect("a review");
    let request = review.remove_at("request").expect("a request");
    let converted = request.items_at("objects").iter().map(|object| {
        let fields = match object.str_at("hostPort").split_once(':') {
            Some((host, port)) => json!({"host": host, "port": port}),
            None => json!({"hostPort": format!("{}:{}", object.str_at("host"), object.str_at("port"))}),
        };
        let head =
            json!({"apiVersion": request["desiredAPIVersion"], "kind": "Widget", "metadata": object["metadata"]});
        with(head, &fields)
    });
    review["response"] =
        json!({"uid": request["uid"], "convertedObjects": Vec::from_iter(converted), "result": {"status": "Success"}});
    Response::builder().header("content-type", "application/json").body(review.to_string()).expect("a response")
}

fn versions(stored: &str) -> Value {
    let one = |name: &str, fields: &[&str]| {
        let properties = fields.iter().map(|field| (*field, json!({"type": "string"}))).collect();
        let selectable = Vec::from_iter(fields.iter().map(|field| json!({"jsonPath": format!(".{field}")})));
        with(version(name, object_of(properties)), &json!({"storage": name == stored, "selectableFields": selectable}))
    };
    json!([one("v1", &["hostPort"]), one("v2", &["host", "port"])])
}

fn converted_widgets(scene: &Scene) -> (Defined<'_>, TlsBackend) {
    let backend = TlsBackend::start(scene, "converter", convert);
    let webhook = json!({"conversionReviewVersions": ["v1"], "clientConfig": backend.client_config("/convert")});
    let spec = json!({"versions": versions("v1"), "conversion": {"strategy": "Webhook", "webhook": webhook}});
    let widgets = Defined::new(scene, "Widget", spec);
    let probe = widgets.object("v2", "probe", json!({"host": "a", "port": "1"}));
    until("the webhook to be reached", || {
        (scene.api.call("POST", &widgets.path("v2", "?dryRun=All")).json(&probe).send().code == 201).then_some(())
    });
    widgets.list("v2");
    (widgets, backend)
}

/// Covers: should be able to convert from CR v1 to CR v2
/// Covers: should be able to convert a non homogeneous list of CRs
#[test]
fn objects_are_read_at_any_version_however_they_are_stored() {
    let scene = api_server();
    let (widgets, _backend) = converted_widgets(&scene);
    widgets.create("v1", "old", json!({"hostPort": "a:1"}));
    let old = json!({"apiVersion": format!("{}/v2", widgets.group), "host": "a", "port": "1", "hostPort": null});
    assert_holds(&scene.api.get(&widgets.path("v2", "/old")), &old);

    widgets.redefine(json!({"versions": versions("v2")}));
    widgets.create("v1", "new", json!({"hostPort": "b:2"}));
    let new = with(old.clone(), &json!({"host": "b", "port": "2"}));
    assert_holds(&widgets.list("v2"), &json!([old, new]));
    assert_holds(&widgets.list("v1"), &json!([{"hostPort": "a:1"}, {"hostPort": "b:2"}]));
    scene.api.delete(&widgets.path("v2", ""));
}

/// Covers: MUST list and watch custom resources matching the field selector
#[test]
fn each_version_selects_by_its_own_fields() {
    let scene = api_server();
    let (api, (widgets, _backend)) = (&scene.api, converted_widgets(&scene));
    let select = |version, selector: &str| widgets.path(version, &format!("?fieldSelector={selector}"));
    let (host, both, joined) =
        (select("v2", "host%3Da"), select("v2", "host%3Da,port%3D80"), select("v1", "hostPort%3Da:80"));
    let watches = [&host, &both, &joined].map(|path| api.call("GET", &format!("{path}&watch=true")).events());
    for (name, host, port) in [("one", "a", "80"), ("two", "a", "81"), ("other", "b", "80")] {
        widgets.create("v2", name, json!({"host": host, "port": port}));
    }
    assert_eq!(names(api, &host), ["one", "two"]);
    assert_eq!(names(api, &both), ["one"]);
    assert_eq!(names(api, &joined), ["one"]);

    api.delete(&both);
    api.patch(&widgets.path("v2", "/two"), &json!({"host": "b"}));
    assert_eq!(names(api, &select("v2", "host%3Db")), ["other", "two"]);
    assert!(names(api, &host).is_empty());
    let just_one = &["ADDED one", "DELETED one"][..];
    let expected = [&["ADDED one", "ADDED two", "DELETED one", "DELETED two"][..], just_one, just_one];
    for (watch, expected) in watches.into_iter().zip(expected) {
        let events = watch.map(|event| format!("{} {}", event.str_at("type"), event["object"].name()));
        assert_eq!(Vec::from_iter(events.take(expected.len())), expected);
    }
    api.delete(&widgets.path("v2", ""));
}
