//! Pulling, guarding and collecting images. The images hold no program, so pods use them as volumes.

mod registry;

use std::fs;
use std::sync::atomic::Ordering;

use keelson_e2e::{Api, Cluster, becomes, until};
use keelson_pki::Authority;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use self::registry::Registry;
use crate::fixtures::{PODS, cluster_with_root, pod, start_pod, tool, with};

const ACCOUNT: &str = "/api/v1/namespaces/default/serviceaccounts/default";

fn up(cluster: &mut Cluster, flags: &[&str]) -> Api {
    let api = cluster.up(flags);
    api.wait_for(ACCOUNT, |_| true);
    api
}

/// A pod that has the `data` of an image at `/data`.
fn reader(name: &str, image: &str, policy: &str, secrets: &[&str]) -> Value {
    let mounts = json!({"volumeMounts": [{"name": "image", "mountPath": "/data", "subPath": "data"}]});
    let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
    let volumes = json!([{"name": "image", "image": {"reference": image, "pullPolicy": policy}}]);
    pod(
        name,
        json!({"containers": [with(tool("main", &["serve"]), mounts)], "volumes": volumes, "imagePullSecrets": secrets}),
    )
}

#[track_caller]
fn assert_reads(api: &Api, pod: &Value, repository: &str) {
    assert_eq!(api.run_tool(&start_pod(api, pod), &["cat", "/data/name"]), (0, repository.to_owned()));
}

#[track_caller]
fn assert_waits(api: &Api, pod: &Value, phrase: &str) {
    let path = format!("{PODS}/{}", api.create(PODS, pod).name());
    api.wait_for(&path, |pod| pod["status"]["containerStatuses"][0]["state"]["waiting"].to_string().contains(phrase));
    api.delete(&path);
}

#[test]
fn a_private_image_is_only_for_pods_with_credentials() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let registry = Registry::start(None);
    let (image, api) = (registry.push("private/app"), up(&mut cluster, &[]));
    for (name, password) in [("right", "right"), ("copy", "right"), ("wrong", "wrong")] {
        let config = json!({"auths": {&registry.host: {"username": "user", "password": password}}}).to_string();
        let secret = json!({"metadata": {"name": name}, "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": config}});
        api.create("/api/v1/namespaces/default/secrets", &secret);
    }
    assert_reads(&api, &reader("owner", &image, "IfNotPresent", &["absent", "wrong", "right"]), "private/app");
    assert!(api.run_tool(&format!("{PODS}/owner"), &["write", "/data/name", ""]).1.contains("Read-only"));

    cluster.kill();
    let api = up(&mut cluster, &[]);
    assert_waits(&api, &reader("none", &image, "IfNotPresent", &[]), "pull access denied");
    assert_waits(&api, &reader("wrong", &image, "IfNotPresent", &["wrong"]), "pull access denied");
    assert_waits(&api, &reader("never", &image, "Never", &[]), "ErrImageNeverPull");
    assert_waits(
        &api,
        &pod("container", json!({"containers": [{"name": "main", "image": image}]})),
        "pull access denied",
    );
    api.patch(ACCOUNT, &json!({"imagePullSecrets": [{"name": "copy"}]}));
    // Admission reads the account from a cache.
    let inherits = |pod: Value| !pod.items_at("spec.imagePullSecrets").is_empty();
    let heir = reader("heir", &image, "Never", &[]);
    becomes(|| inherits(api.create(&format!("{PODS}?dryRun=All"), &heir)), true);
    assert_reads(&api, &heir, "private/app");
}

#[test]
fn registries_are_reached_as_configured() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let [known, unknown] = ["known", "unknown"].map(|name| Authority::generate(name).unwrap());
    let [trusted, excused, stranger, mirror] =
        [Some(&known), Some(&unknown), Some(&unknown), None].map(Registry::start);
    let ca_file = cluster.folder().join("ca.pem");
    fs::write(&ca_file, known.certificate()).unwrap();
    let flags = [
        format!("--registry-ca={}", ca_file.display()),
        format!("--insecure-registry={}", excused.host),
        format!("--registry-mirror={}=http://{}/cache", trusted.host, mirror.host),
    ];
    let api = up(&mut cluster, &flags.each_ref().map(String::as_str));

    mirror.push("cache/both");
    assert_reads(&api, &reader("mirrored", &trusted.push("both"), "Always", &[]), "cache/both");
    assert_reads(&api, &reader("trusted", &trusted.push("origin"), "Always", &[]), "origin");
    assert_reads(&api, &reader("excused", &excused.push("excused"), "Always", &[]), "excused");
    assert_waits(&api, &reader("stranger", &stranger.push("stranger"), "Always", &[]), "certificate");
}

#[test]
fn a_crash_during_a_pull_leaves_nothing_half_made() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let (registry, store) = (Registry::start(None), cluster.data_dir().join("images"));
    let api = up(&mut cluster, &[]);
    registry.stalls.store(true, Ordering::SeqCst);
    api.create(PODS, &reader("patient", &registry.push("slow"), "IfNotPresent", &[]));
    let staged = || fs::read_dir(store.join("staging")).unwrap().flatten().map(|entry| entry.path());
    until("half of the layer", || staged().find(|layer| layer.join("root/data/name").exists()));
    cluster.kill();
    assert!(!fs::read_to_string(store.join("index.json")).unwrap().contains("slow"));

    registry.stalls.store(false, Ordering::SeqCst);
    let (api, path) = (up(&mut cluster, &[]), format!("{PODS}/patient"));
    api.wait_for_condition(&path, "Ready");
    assert_eq!(api.run_tool(&path, &["cat", "/data/name"]).1, "slow");
    becomes(|| staged().count(), 0);
}

#[test]
fn only_unused_pulled_images_are_collected() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let (registry, index) = (Registry::start(None), cluster.data_dir().join("images/index.json"));
    let api = up(&mut cluster, &["--minimum-image-ttl-duration=0s", "--image-maximum-gc-age=1s"]);
    for name in ["kept", "dropped"] {
        assert_reads(&api, &reader(name, &registry.push(name), "IfNotPresent", &[]), name);
    }
    api.delete(&format!("{PODS}/dropped"));
    let has = |name| fs::read_to_string(&index).unwrap().contains(name);
    becomes(|| has("/dropped:1"), false);
    assert!(has("/kept:1") && has("keelson:builtin"));
}

/// Covers: ImageVolume should succeed with pod and pull policy of Always
#[test]
fn an_image_volume_is_pulled_for_each_pod_that_asks() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let registry = Registry::start(None);
    let (image, api) = (registry.push("public/app"), up(&mut cluster, &[]));
    for name in ["first", "second"] {
        assert_reads(&api, &reader(name, &image, "Always", &[]), "public/app");
        let pulls =
            format!("/api/v1/namespaces/default/events?fieldSelector=reason%3DPulling,involvedObject.name%3D{name}");
        api.wait_for(&pulls, |events| events.to_string().contains(&image));
    }
}
