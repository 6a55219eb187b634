//! Resource quotas and limit ranges.

use keelson_e2e::{becomes, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, api_server, assert_holds, names, patch, pod, update, with};
use crate::lifecycle::Kind;

fn hard(part: &str, cpu: &str, memory: &str) -> Value {
    json!({part: {"hard": {"cpu": cpu, "memory": memory}}})
}

/// Covers: should be able to update and delete ResourceQuota
/// Covers: should manage the lifecycle of a ResourceQuota
#[test]
fn resource_quotas() {
    Kind::new(&api_server(), "v1", "resourcequotas", hard("spec", "1", "500Mi"))
        .lives_with(hard("spec", "2", "750Mi"), hard("spec", "3", "1Gi"));
}

/// Covers: should apply changes to a resourcequota status
#[test]
fn the_status_of_a_quota_changes_apart_from_its_spec() {
    let scene = api_server();
    let api = &scene.api;
    let path = Kind::new(&scene, "v1", "resourcequotas", hard("spec", "1", "500Mi")).create(1, "main");
    let status = format!("{path}/status");
    let assert_in_step = |quota: Value| assert_eq!(quota.at("status.hard"), quota.at("spec.hard"));
    assert_in_step(update(api, &status, &hard("status", "1", "500Mi")));
    patch(api, &path, &hard("spec", "2", "1Gi"));
    assert_in_step(patch(api, &status, &hard("status", "2", "1Gi")));
    assert_in_step(api.get(&status));
    let repatched = api.patch(&status, &with(hard("status", "3", "2Gi"), &hard("spec", "4", "4Gi")));
    assert_holds(&repatched, &with(hard("status", "3", "2Gi"), &hard("spec", "2", "1Gi")));
    assert_holds(&api.get(&path), &hard("spec", "2", "1Gi"));
}

fn amounts(cpu: &str, memory: &str) -> Value {
    json!({"cpu": cpu, "memory": memory})
}

fn limit_range(least_cpu: &str, most_cpu: &str) -> Value {
    json!({"spec": {"limits": [{
        "type": "Container", "min": amounts(least_cpu, "100Mi"), "max": amounts(most_cpu, "500Mi"),
        "default": amounts("400m", "400Mi"), "defaultRequest": amounts("100m", "200Mi"),
    }]}})
}

/// Covers: should create a LimitRange with defaults and ensure pod has those defaults applied
#[test]
fn a_limit_range_fills_in_and_bounds_resources() {
    let scene = api_server();
    let api = &scene.api;
    let path = Kind::new(&scene, "v1", "limitranges", limit_range("50m", "500m")).create(1, "main");
    let asking = |name: &str, resources: &Value| {
        pod(name, json!({"containers": [{"name": "main", "image": IMAGE, "resources": resources}]}))
    };
    let attempt =
        |resources: &Value| api.call("POST", &scene.core("pods?dryRun=All")).json(&asking("x", resources)).send();
    let given = |name: &str, resources: Value| {
        scene.create(&scene.core("pods"), &asking(name, &resources));
        api.get(&scene.core(&format!("pods/{name}")))["spec"]["containers"][0]["resources"].take()
    };
    let (small, large) = (json!({"requests": {"cpu": "10m"}}), json!({"limits": {"cpu": "600m"}}));
    until("the range to apply", || (attempt(&small).code != 201).then_some(()));
    attempt(&small).refused(403, "minimum cpu usage per Container is 50m");
    attempt(&large).refused(403, "maximum cpu usage per Container is 500m");
    assert_eq!(
        given("none", json!({})),
        json!({"requests": amounts("100m", "200Mi"), "limits": amounts("400m", "400Mi")})
    );
    assert_eq!(
        given("some", json!({"requests": {"memory": "150Mi"}, "limits": {"cpu": "300m"}})),
        json!({"requests": amounts("300m", "150Mi"), "limits": amounts("300m", "400Mi")}),
    );

    update(api, &path, &limit_range("5m", "500m"));
    becomes(|| attempt(&small).code, 201);
    attempt(&large).refused(403, "maximum cpu usage");
    api.delete(&path);
    becomes(|| attempt(&large).code, 201);
}

/// Covers: should list, patch and delete a LimitRange by collection
#[test]
fn limit_ranges_are_deleted_in_one_namespace_only() {
    let scene = api_server();
    let ranges = Kind::new(&scene, "v1", "limitranges", limit_range("50m", "500m"));
    let path = ranges.lives_with(limit_range("60m", "600m"), limit_range("70m", "700m")).create(4, "main");
    let metadata = json!({"metadata": {"name": "other", "labels": {"test": scene.namespace}}});
    let elsewhere = format!("/api/v1/namespaces/{}/limitranges", scene.another_namespace());
    scene.create(&elsewhere, &with(limit_range("50m", "500m"), &metadata));
    let everywhere = format!("{}{}", ranges.everywhere, ranges.selecting(""));
    assert_eq!(names(&scene.api, &everywhere).len(), 2);
    patch(&scene.api, &path, &limit_range("80m", "800m"));
    scene.api.delete(&format!("{}{}", ranges.collection, ranges.selecting("")));
    assert_eq!(names(&scene.api, &everywhere), ["other"]);
}
