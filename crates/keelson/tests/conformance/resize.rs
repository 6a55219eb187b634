//! Resizing pods in place.

use keelson_e2e::{Scene, Size, tool};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{try_edit, whole_cluster};

fn containers(sizes: &[Size]) -> Value {
    let container = |(i, size): (usize, &Size)| {
        let mut container = tool(&format!("c{i}"), &["serve", "--port", &format!("808{i}")]);
        container["resources"] = size.written();
        container
    };
    json!({"containers": sizes.iter().enumerate().map(container).collect::<Vec<_>>()})
}

fn start(scene: &Scene, name: &str, sizes: &[Size]) -> String {
    scene.create(&scene.core("pods"), &json!({"metadata": {"name": name}, "spec": containers(sizes)}));
    let path = scene.core(&format!("pods/{name}"));
    scene.api.wait_for_condition(&path, "Ready");
    path
}

/// The spec, the status and the cgroups must all have `sizes`, with no container restarted.
#[track_caller]
fn assert_sized(scene: &Scene, path: &str, sizes: &[Size]) {
    let pod = scene.api.wait_until_resized(path);
    for (size, status) in sizes.iter().zip(pod.items_at("status.containerStatuses")) {
        assert_eq!((&status["resources"], &status["restartCount"]), (&size.written(), &json!(0)));
        assert_eq!(status["allocatedResources"], size.written()["requests"]);
        scene.api.assert_limits(path, status.str_at("name"), *size);
    }
}

#[track_caller]
fn resize(scene: &Scene, path: &str, sizes: &[Size]) {
    scene.api.resize(path, &containers(sizes));
    assert_sized(scene, path, sizes);
}

/// Covers: 3 containers - increase cpu & mem on c1, c2, decrease cpu & mem on c3 - net increase
/// Covers: 3 containers - increase cpu & mem on c1, decrease cpu & mem on c2, c3 - net decrease
/// Covers: 3 containers - increase: CPU (c1,c3), memory (c2, c3) ; decrease: CPU (c2)
/// Covers: resize pod via the replace endpoint
#[test]
fn guaranteed_pods_are_resized() {
    let Some(scene) = whole_cluster() else { return };
    let sizes = |amounts: [(i64, i64); 3]| amounts.map(|(cpu, memory)| Size::guaranteed(cpu, memory));
    let path = start(&scene, "app", &sizes([(300, 100), (300, 100), (300, 100)]));
    resize(&scene, &path, &sizes([(350, 120), (350, 120), (250, 90)]));
    resize(&scene, &path, &sizes([(360, 130), (250, 90), (200, 80)]));
    resize(&scene, &path, &sizes([(400, 130), (200, 110), (250, 100)]));

    let (last, subresource) = (sizes([(300, 140), (200, 110), (250, 100)]), format!("{path}/resize"));
    let edit = |mut pod: Value| {
        pod["spec"]["containers"][0]["resources"] = last[0].written();
        pod
    };
    try_edit(&scene.api, &subresource, &edit).ok();
    assert_sized(&scene, &path, &last);
    assert_eq!(scene.api.get(&subresource), scene.api.get(&path));
}

/// Covers: extended 6 containers - various operations performed (including adding limits and requests)
/// Covers: extended resize with equivalents
#[test]
fn burstable_pods_are_resized() {
    let Some(scene) = whole_cluster() else { return };
    let size = |cpu, memory| Size { cpu, memory };
    let (none, whole) = (Size::default(), size([20, 300], [80, 120]));
    let path = start(&scene, "six", &[whole, none, size([20, 0], [0, 0]), size([0, 0], [80, 0]), whole, whole]);
    let changed = [
        whole,
        size([30, 0], [90, 0]),
        size([20, 300], [0, 0]),
        size([0, 0], [80, 120]),
        size([30, 250], [70, 130]),
        size([10, 350], [90, 110]),
    ];
    resize(&scene, &path, &changed);

    // The kernel has the same weight for both requests, so only the status can differ.
    let mut changed = changed;
    for request in [2, 1] {
        changed[1].cpu[0] = request;
        resize(&scene, &path, &changed);
    }
}
