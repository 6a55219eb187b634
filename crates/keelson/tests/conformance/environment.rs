//! What a container is started with: its command, its arguments and its environment.

use std::collections::BTreeMap;

use keelson_e2e::{Scene, tool, until};
use keelson_primitives::{JsonExt, Quantity};
use serde_json::{Value, json};

use crate::fixtures::{assert_holds, whole_cluster, with};

fn create_pod(scene: &Scene, metadata: Value, spec: Value) -> String {
    let pod = scene.create(&scene.core("pods"), &json!({"metadata": metadata, "spec": spec}));
    scene.core(&format!("pods/{}", pod.name()))
}

/// Runs a pod of these containers to its end. Returns the pod, and what each container printed.
fn run<const N: usize>(scene: &Scene, containers: [Value; N]) -> (Value, [String; N]) {
    let spec = json!({"containers": containers[..], "restartPolicy": "Never"});
    let path = create_pod(scene, json!({"name": "sample"}), spec);
    let pod = scene.api.wait_for(&path, |pod| matches!(pod.str_at("status.phase"), "Succeeded" | "Failed"));
    assert_eq!(pod.str_at("status.phase"), "Succeeded", "{pod}");
    let log = |container: Value| format!("{path}/log?container={}", container.str_at("name"));
    (pod, containers.map(|container| scene.api.call("GET", &log(container)).send().text()))
}

fn variables(printed: &str) -> Value {
    json!(printed.lines().filter_map(|line| line.split_once('=')).collect::<BTreeMap<_, _>>())
}

fn field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

/// Covers: ConfigMap should be consumable as environment variable names with various prefixes
/// Covers: ConfigMap should be consumable via environment variable [
/// Covers: ConfigMap should be consumable via the environment
/// Covers: Secrets should be consumable as environment variable names variable names with various prefixes
/// Covers: Secrets should be consumable from pods in env vars
/// Covers: Secrets should be consumable via the environment
#[test]
fn config_maps_and_secrets_become_variables() {
    let Some(scene) = whole_cluster() else { return };
    let data = |kind: &str| json!({"first": format!("{kind} 1"), "data-2": format!("{kind} 2")});
    scene.create(&scene.core("configmaps"), &json!({"metadata": {"name": "source"}, "data": data("configMap")}));
    scene.create(&scene.core("secrets"), &json!({"metadata": {"name": "source"}, "stringData": data("secret")}));
    let (kinds, prefixes) = (["configMap", "secret"], ["", "p_", "1-", "$_", "@ !~"]);
    let container = |kind: &str| {
        let one = json!({"name": "ONE", "valueFrom": {format!("{kind}KeyRef"): {"name": "source", "key": "data-2"}}});
        let all = prefixes.map(|prefix| json!({"prefix": prefix, format!("{kind}Ref"): {"name": "source"}}));
        with(tool(&kind.to_lowercase(), &["env"]), &json!({"env": [one], "envFrom": all}))
    };
    let (_, printed) = run(&scene, kinds.map(container));
    for (kind, found) in kinds.into_iter().zip(printed.map(|text| variables(&text))) {
        assert_eq!(found["ONE"], data(kind)["data-2"]);
        for (prefix, key) in prefixes.iter().flat_map(|prefix| ["first", "data-2"].map(|key| (prefix, key))) {
            assert_eq!(found[format!("{prefix}{key}")], data(kind)[key], "{prefix}{key} in {found}");
        }
    }
}

/// Covers: limits.cpu/memory and requests.cpu/memory as env vars
/// Covers: Downward API should provide default limits.cpu/memory from node allocatable
/// Covers: Downward API should provide host IP as an env var
/// Covers: Downward API should provide hostIPs as an env var
/// Covers: Downward API should provide pod UID as env vars
/// Covers: Downward API should provide pod name, namespace and IP address as env vars
#[test]
fn the_pod_describes_itself_in_variables() {
    let Some(scene) = whole_cluster() else { return };
    let paths = ["metadata.name", "metadata.namespace", "metadata.uid", "status.podIP", "status.hostIP"];
    let amounts = ["limits.cpu", "limits.memory", "requests.cpu", "requests.memory"];
    let mut env = Vec::from(paths.map(|path| field(path, path)));
    env.push(field("HOST_IPS", "status.hostIPs"));
    env.extend(amounts.map(|name| json!({"name": name, "valueFrom": {"resourceFieldRef": {"resource": name}}})));
    let resources =
        json!({"requests": {"cpu": "250m", "memory": "32Mi"}, "limits": {"cpu": "1250m", "memory": "64Mi"}});
    let limited = with(tool("limited", &["env"]), &json!({"env": env, "resources": resources}));
    let (pod, printed) = run(&scene, [limited, with(tool("unlimited", &["env"]), &json!({"env": env}))]);
    let [limited, unlimited] = printed.map(|text| variables(&text));

    for path in paths {
        assert!(limited[path].is_string() && limited[path] == *pod.at(path), "{path} in {limited} and {pod}");
    }
    let host_addresses: Vec<_> = pod.items_at("status.hostIPs").iter().map(|entry| entry.str_at("ip")).collect();
    assert_eq!(limited["HOST_IPS"], host_addresses.join(","));
    assert_eq!(amounts.map(|name| limited[name].clone()), ["2", "67108864", "1", "33554432"]);
    let node = scene.api.get(&format!("/api/v1/nodes/{}", pod.str_at("spec.nodeName")));
    for resource in ["cpu", "memory"] {
        let allocatable = Quantity::from_json(&node["status"]["allocatable"][resource]).unwrap().value();
        assert_eq!(unlimited[format!("limits.{resource}")], allocatable.to_string());
    }
}

/// Covers: s default arguments (container cmd)
/// Covers: s default command (container entrypoint)
/// Covers: s default command and arguments
/// Covers: Containers should use the image defaults if command and args are blank
#[test]
fn command_and_arguments_replace_those_of_the_image() {
    let Some(scene) = whole_cluster() else { return };
    // The image runs `/keelson --version`.
    let container = |name: &str, command: &[&str], arguments: &[&str]| {
        with(tool(name, &[]), &json!({"command": command, "args": arguments}))
    };
    let containers = [
        container("neither", &[], &[]),
        container("arguments", &[], &["tool", "echo", "arguments"]),
        container("command", &["/keelson", "tool", "echo", "command"], &[]),
        container("both", &["/keelson", "tool", "echo", "command"], &["arguments"]),
    ];
    let version = concat!("keelson ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(run(&scene, containers).1, [version, "arguments\n", "command\n", "command arguments\n"]);
}

/// Covers: Variable Expansion should allow composing env vars into new env vars
/// Covers: Variable Expansion should allow substituting values in a container's args
/// Covers: Variable Expansion should allow substituting values in a container's command
#[test]
fn variables_expand_in_variables_command_and_arguments() {
    let Some(scene) = whole_cluster() else { return };
    let env =
        [("A", "one"), ("B", "two"), ("BOTH", "$(A);;$(B)")].map(|(name, value)| json!({"name": name, "value": value}));
    let echo =
        json!({"env": env, "command": ["/keelson", "tool", "echo", "$(A)"], "args": ["$(BOTH)", "$$(A)", "$(C)"]});
    let containers = [with(tool("env", &["env"]), &json!({"env": env})), with(tool("echo", &[]), &echo)];
    let (_, [environment, line]) = run(&scene, containers);
    assert_holds(&variables(&environment), &json!({"A": "one", "B": "two", "BOTH": "one;;two"}));
    assert_eq!(line, "one one;;two $(A) $(C)\n");
}

/// Creates a pod with a volume at `/whole`, and at `/part` the folder of it that an annotation names.
fn pod_with_sub_path(scene: &Scene, name: &str, folder: &str) -> String {
    let mounts = json!([
        {"name": "work", "mountPath": "/whole"},
        {"name": "work", "mountPath": "/part", "subPathExpr": "$(FOLDER)/$(NAME)"},
    ]);
    let env = [field("FOLDER", "metadata.annotations['folder']"), field("NAME", "metadata.name")];
    let container = with(tool("main", &["serve"]), &json!({"env": env, "volumeMounts": mounts}));
    let spec = json!({"containers": [container], "volumes": [{"name": "work", "emptyDir": {}}]});
    create_pod(scene, json!({"name": name, "annotations": {"folder": folder}}), spec)
}

/// Covers: Variable Expansion should allow substituting values in a volume subpath [
/// Covers: Variable Expansion should fail substituting values in a volume subpath with absolute path
/// Covers: Variable Expansion should fail substituting values in a volume subpath with backticks
/// Covers: Variable Expansion should succeed in writing subpaths in container
/// Covers: Variable Expansion should verify that a failing subpath expansion can be modified
#[test]
fn variables_expand_in_a_sub_path() {
    let Some(scene) = whole_cluster() else { return };
    let api = &scene.api;
    let [climbing, absolute] =
        [("climbing", ".."), ("absolute", "/tmp")].map(|(name, folder)| pod_with_sub_path(&scene, name, folder));
    for path in [&climbing, &absolute] {
        until("the container to be refused", || {
            let status = api.get(path).items_at("status.containerStatuses").first()?.clone();
            (status.str_at("state.waiting.reason") == "CreateContainerConfigError").then_some(())
        });
    }

    let rename = |folder: &str| api.patch(&absolute, &json!({"metadata": {"annotations": {"folder": folder}}}));
    rename("mended");
    api.wait_for_condition(&absolute, "Ready");
    let steps = ["steps", "write", "/part/file", "text", "&&", "cat", "/whole/mended/absolute/file"];
    assert_eq!(api.run_tool(&absolute, &steps), (0, "text".into()));

    rename("/broken");
    for path in [&climbing, &absolute] {
        api.delete(path);
        api.wait_until_gone(path);
    }
}
