//! Pods from files, and their mirrors.

use std::fs;

use super::*;

#[test]
fn a_static_pod_follows_its_file_and_not_its_mirror() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let folder = cluster.folder().join("not/yet/there");
    let flags = ["--node-name", "n1", "--pod-manifest-path", folder.to_str().unwrap()];
    let (api, path, file) = (cluster.up(&flags), format!("{PODS}/web-n1"), folder.join("web.json"));
    let write = |text| fs::write(&file, pod("web", json!({"containers": [server(text)]})).to_string()).unwrap();
    let container = |pod: &Value| pod["status"]["containerStatuses"][0]["containerID"].clone();
    fs::create_dir_all(&folder).unwrap();
    write("one");
    let first = api.wait_for(&path, is_ready);
    assert_eq!(first["metadata"]["ownerReferences"][0]["name"], "n1");
    assert_eq!(api.run_tool(&path, &["exit", "7"]).0, 7);

    fs::write(&file, "spec: [").unwrap();
    api.delete(&path);
    let second = api.wait_for(&path, |pod| pod.at("metadata.uid") != first.at("metadata.uid") && is_ready(pod));
    assert_eq!(container(&second), container(&first), "neither a faulty file nor a deletion stops it");

    write("one");
    cluster.stop();
    let api = cluster.up(&flags);
    api.delete(&path);
    let third = api.wait_for(&path, |pod| pod.at("metadata.uid") != second.at("metadata.uid") && is_ready(pod));
    assert_eq!(container(&third), container(&first), "nor does a restart of the node");

    write("two");
    api.wait_for(&path, |pod| is_ready(pod) && container(pod) != container(&first));
    fs::remove_file(&file).unwrap();
    api.wait_until_gone(&path);
}

#[test]
fn a_static_pod_needs_no_api_server() {
    let Some(mut cluster) = cluster_with_root() else { return };
    cluster.up(&API_ONLY);
    cluster.stop();
    let (file, kubeconfig) = (cluster.folder().join("pod.json"), cluster.kubeconfig());
    let spec = json!({
        "containers": [sharing("main", "write /shared/started x ; await-signal 15", json!({}))],
        "volumes": [{"name": "shared", "hostPath": {"path": cluster.folder()}}],
    });
    fs::write(&file, pod("lone", spec).to_string()).unwrap();
    let (node, [kubeconfig, file]) = (cluster.beside(), [&kubeconfig, &file].map(|path| path.to_str().unwrap()));
    let flags = ["--node-name", "n1", "--kubeconfig", kubeconfig, "--pod-manifest-path", file];
    let _process = node.spawn(&[&["up", "--components", "node"], &flags[..]].concat());
    until("the pod to run", || cluster.folder().join("started").exists().then_some(()));

    cluster.up(&API_ONLY).wait_for(&format!("{PODS}/lone-n1"), is_ready);
}
