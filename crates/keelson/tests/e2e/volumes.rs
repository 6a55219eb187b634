//! Claims, the default class, and the directories behind them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use keelson_e2e::{Api, becomes, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const VOLUMES: &str = "/api/v1/persistentvolumes";
const CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
const IS_DEFAULT: &str = "storageclass.kubernetes.io/is-default-class";

fn claim_spec(fields: Value) -> Value {
    with(json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}), fields)
}

fn create_claim(api: &Api, name: &str, fields: Value) {
    api.create(CLAIMS, &json!({"metadata": {"name": name}, "spec": claim_spec(fields)}));
}

/// A pod that has the volume at /data, and its sub-path `part` at /part.
fn user(name: &str, source: Value) -> Value {
    let mounts =
        json!([{"name": "data", "mountPath": "/data"}, {"name": "data", "mountPath": "/part", "subPath": "part"}]);
    let container = with(tool("main", &["serve"]), json!({"volumeMounts": mounts}));
    let security = json!({"runAsUser": 1000, "fsGroup": 2000});
    let volumes = [with(json!({"name": "data"}), source)];
    pod(name, json!({"containers": [container], "securityContext": security, "volumes": volumes}))
}

/// The path of a bound claim's volume in the API, and on disk.
fn volume_of(api: &Api, claim: &str) -> (String, PathBuf) {
    let claim = api.wait_for(&format!("{CLAIMS}/{claim}"), |claim| claim.str_at("status.phase") == "Bound");
    let volume = format!("{VOLUMES}/{}", claim.str_at("spec.volumeName"));
    let directory = api.get(&volume).str_at("spec.local.path").into();
    (volume, directory)
}

fn wait_for_event(api: &Api, phrase: &str) {
    let events = || api.list("/api/v1/namespaces/default/events");
    until(phrase, || events().into_iter().find(|event| event.str_at("message").contains(phrase)));
}

#[test]
fn a_default_volume_outlives_its_pods_and_a_restart_but_not_its_claim() {
    let Some((mut cluster, api)) = running_node() else { return };
    create_claim(&api, "data", json!({}));
    let writer = start_pod(&api, &user("writer", json!({"persistentVolumeClaim": {"claimName": "data"}})));
    assert_eq!(api.run_tool(&writer, &["write", "/part/file", "kept"]).0, 0);
    let (volume, directory) = volume_of(&api, "data");
    assert_eq!(fs::metadata(directory.join("part/file")).unwrap().gid(), 2000);
    assert!(directory.starts_with(cluster.data_dir().canonicalize().unwrap().join("volumes")));

    cluster.kill();
    let api = cluster.up(&[]);
    api.delete(&writer);
    api.wait_until_gone(&writer);
    let reader = user("reader", json!({"persistentVolumeClaim": {"claimName": "data", "readOnly": true}}));
    let reader = start_pod(&api, &reader);
    assert_ne!(api.run_tool(&reader, &["write", "/data/part/file", "lost"]).0, 0);

    // Whichever is deleted first, the data stays while a pod has it, and then goes.
    api.delete(&volume);
    api.delete(&format!("{CLAIMS}/data"));
    assert_eq!(api.run_tool(&reader, &["cat", "/data/part/file"]), (0, "kept".into()));
    api.delete(&reader);
    api.wait_until_gone(&volume);
    assert!(!directory.exists());
}

#[test]
fn an_ephemeral_volume_goes_with_its_pod_and_a_device_is_refused() {
    let Some((_cluster, api)) = running_node() else { return };
    let ephemeral = |fields| json!({"ephemeral": {"volumeClaimTemplate": {"spec": claim_spec(fields)}}});
    let scratch = start_pod(&api, &user("scratch", ephemeral(json!({}))));
    let (volume, directory) = volume_of(&api, "scratch-data");
    assert!(directory.is_dir());
    api.delete(&scratch);
    api.wait_until_gone(&volume);
    assert!(!directory.exists());

    api.create(PODS, &user("device", ephemeral(json!({"volumeMode": "Block"}))));
    wait_for_event(&api, "a local directory does not support volumeMode Block");
}

#[test]
fn many_claims_get_a_volume_each() {
    let mut cluster = cluster();
    let api = cluster.up(&["--components", "api,controllers"]);
    let names = || (0..20).map(|number| format!("n{number}"));
    for name in names() {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Mi"}, "nfs": {"server": "none", "path": "/"}});
        api.create(VOLUMES, &json!({"metadata": {"name": name}, "spec": spec}));
        create_claim(&api, &name, json!({"storageClassName": ""}));
    }
    for name in names() {
        assert_eq!(api.get(&volume_of(&api, &name).0).str_at("spec.claimRef.name"), name);
    }
}

#[test]
fn our_class_is_the_default_unless_the_user_decides_otherwise() {
    let defaults = |api: &Api| -> Vec<String> {
        let marked = api.list(CLASSES).into_iter().filter(|class| class.annotation(IS_DEFAULT) == Some("true"));
        marked.map(|class| class.name().to_owned()).collect()
    };
    let mut cluster = cluster();
    let api = cluster.up(&["--components", "api,controllers"]);
    becomes(|| defaults(&api), ["keelson-local"]);
    let metadata = json!({"name": "mine", "annotations": {IS_DEFAULT: "true"}});
    api.create(CLASSES, &json!({"metadata": metadata, "provisioner": "example.com/test"}));
    becomes(|| defaults(&api), ["mine"]);
    api.delete(&format!("{CLASSES}/mine"));
    becomes(|| defaults(&api), ["keelson-local"]);

    cluster.stop();
    let api = cluster.up(&["--components", "api,controllers", "--disable", "local-storage"]);
    api.wait_until_gone(&format!("{CLASSES}/keelson-local"));
}
