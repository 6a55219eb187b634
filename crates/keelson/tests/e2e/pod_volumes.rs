//! What conformance leaves out of pod volumes: host paths, tampered sub-paths, propagation, groups and resizes.

use std::fs;

use keelson_e2e::becomes;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{PODS, pod, running_node, start_pod, tool, with};

fn mounting(container: Value, mounts: Value) -> Value {
    with(container, json!({"volumeMounts": mounts}))
}

#[test]
fn a_sub_path_is_not_led_out_of_its_volume() {
    let Some((cluster, api)) = running_node() else { return };
    let outside = cluster.folder().join("outside");
    fs::create_dir(&outside).unwrap();
    for (name, target, sub_path) in [("absolute", outside.to_str().unwrap(), "link/made"), ("relative", "..", "link")] {
        let plant = mounting(tool("plant", &["symlink", target, "/v/link"]), json!([{"name": "v", "mountPath": "/v"}]));
        let main = mounting(tool("main", &["serve"]), json!([{"name": "v", "mountPath": "/v", "subPath": sub_path}]));
        let volumes = json!([{"name": "v", "emptyDir": {}}]);
        api.create(PODS, &pod(name, json!({"initContainers": [plant], "containers": [main], "volumes": volumes})));
        api.wait_for(&format!("{PODS}/{name}"), |pod| pod["status"].to_string().contains("leads outside the volume"));
    }
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn host_paths_are_made_and_can_be_read_only_throughout() {
    let Some((cluster, api)) = running_node() else { return };
    let (host, file) = (cluster.folder().join("host"), cluster.folder().join("file"));
    fs::create_dir_all(host.join("below")).unwrap();
    rustix::mount::mount("tmpfs", host.join("below"), "tmpfs", rustix::mount::MountFlags::empty(), None).unwrap();
    let volumes = json!([
        {"name": "host", "hostPath": {"path": host, "type": "Directory"}},
        {"name": "file", "hostPath": {"path": file, "type": "FileOrCreate"}},
    ]);
    let mounts = json!([
        {"name": "host", "mountPath": "/shallow", "readOnly": true},
        {"name": "host", "mountPath": "/deep", "readOnly": true, "recursiveReadOnly": "IfPossible"},
        {"name": "file", "mountPath": "/file"},
    ]);
    let path = start_pod(
        &api,
        &pod("app", json!({"containers": [mounting(tool("main", &["serve"]), mounts)], "volumes": volumes})),
    );
    let written = ["/shallow/new", "/shallow/below/new", "/deep/below/new", "/file"]
        .map(|file| api.run_tool(&path, &["write", file, "text"]).0 == 0);
    assert_eq!((written, fs::read_to_string(file).unwrap()), ([false, true, false, true], "text".into()));
    let statuses = &api.get(&path)["status"]["containerStatuses"][0]["volumeMounts"];
    assert_eq!([&statuses[0]["recursiveReadOnly"], &statuses[1]["recursiveReadOnly"]], ["Disabled", "Enabled"]);
    rustix::mount::unmount(host.join("below"), rustix::mount::UnmountFlags::DETACH).unwrap();
}

#[test]
fn a_mount_passes_between_containers_and_goes_with_the_pod() {
    let Some((cluster, api)) = running_node() else { return };
    let mounts = json!([
        {"name": "v", "mountPath": "/follows", "mountPropagation": "HostToContainer"},
        {"name": "v", "mountPath": "/private"},
    ]);
    let steps = [
        "steps",
        "mount-tmpfs",
        "/v/mounted",
        "&&",
        "write",
        "/v/mounted/file",
        "text",
        "&&",
        "serve",
        "--port",
        "8081",
    ];
    let mounter = mounting(
        tool("mounter", &steps),
        json!([{"name": "v", "mountPath": "/v", "mountPropagation": "Bidirectional"}]),
    );
    let mounter = with(mounter, json!({"securityContext": {"privileged": true}}));
    let containers = [mounting(tool("watcher", &["serve"]), mounts), mounter];
    let path =
        start_pod(&api, &pod("app", json!({"containers": containers, "volumes": [{"name": "v", "emptyDir": {}}]})));
    let sees = |file| api.run_tool_in(&path, "watcher", &["cat", file]).0 == 0;
    becomes(|| sees("/follows/mounted/file"), true);

    let pods_dir = cluster.data_dir().join("pods");
    let late = pods_dir.join(api.get(&path).str_at("metadata.uid")).join("volumes/empty/v/late");
    fs::create_dir(&late).unwrap();
    rustix::mount::mount("tmpfs", &late, "tmpfs", rustix::mount::MountFlags::empty(), None).unwrap();
    fs::write(late.join("file"), "").unwrap();
    assert_eq!([sees("/follows/late/file"), sees("/private/late/file")], [true, false]);

    api.delete(&path);
    becomes(|| fs::read_to_string("/proc/thread-self/mountinfo").unwrap().contains(pods_dir.to_str().unwrap()), false);
}

#[test]
fn volumes_have_the_pods_group_and_follow_a_resize() {
    let Some((_cluster, api)) = running_node() else { return };
    let limit = json!({"path": "cpu", "resourceFieldRef": {"containerName": "main", "resource": "limits.cpu", "divisor": "1m"}});
    let volumes = json!([
        {"name": "disk", "emptyDir": {"sizeLimit": "1Mi"}},
        {"name": "memory", "emptyDir": {"medium": "Memory"}},
        {"name": "own", "downwardAPI": {"items": [limit], "defaultMode": 0o400}},
    ]);
    let mounts = ["disk", "memory", "own"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let sized = |cpu| json!({"name": "main", "resources": {"limits": {"cpu": cpu}, "requests": {"cpu": "10m"}}});
    let main = with(mounting(tool("main", &["serve"]), json!(mounts)), sized("500m"));
    let security = json!({"runAsUser": 1000, "fsGroup": 2000});
    let path =
        start_pod(&api, &pod("app", json!({"containers": [main], "volumes": volumes, "securityContext": security})));
    let described = api.run_tool(&path, &["describe", "/disk", "/memory", "/own/cpu"]).1;
    assert_eq!(described, "2777 0:2000 directory\n3777 0:2000 tmpfs\n440 0:2000 500\n");

    let resize = json!({"spec": {"containers": [sized("700m")]}}).to_string();
    api.call("PATCH", &format!("{path}/resize")).body("application/strategic-merge-patch+json", resize).send().ok();
    becomes(|| api.run_tool(&path, &["cat", "/own/cpu"]).1, "700");
}
