//! The volumes that a pod has without a claim.

use keelson_e2e::{Scene, app_template, becomes, tool};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{whole_cluster, with};

/// A way to show a ConfigMap or a Secret: the field that names the kind, and whether it is inside a projection.
#[derive(Clone, Copy)]
struct Form(&'static str, bool);

const FORMS: [Form; 4] =
    [Form("configMap", false), Form("configMap", true), Form("secret", false), Form("secret", true)];

impl Form {
    /// A volume's source; `fields` may have `items`, `optional` and `defaultMode`.
    fn source(self, object: &str, mut fields: Value) -> Value {
        let Self(kind, is_projected) = self;
        if kind != "downwardAPI" {
            fields[if kind == "secret" && !is_projected { "secretName" } else { "name" }] = object.into();
        }
        if !is_projected {
            return json!({kind: fields});
        }
        let default_mode = fields.as_object_mut().unwrap().remove("defaultMode");
        json!({"projected": {"defaultMode": default_mode, "sources": [{kind: fields}]}})
    }
}

/// Volumes, and a file in each with what `tool describe` must say of it.
#[derive(Default)]
struct Table {
    volumes: Vec<Value>,
    mounts: Vec<Value>,
    files: Vec<String>,
    expected: Vec<String>,
}

impl Table {
    /// Mounts a new volume and returns where.
    fn mount(&mut self, source: Value, mount: Value) -> String {
        let name = format!("v{}", self.volumes.len());
        self.volumes.push(with(source, &json!({"name": name})));
        self.mounts.push(with(json!({"name": name, "mountPath": format!("/{name}")}), &mount));
        self.mounts[self.mounts.len() - 1].str_at("mountPath").to_owned()
    }

    fn expect(&mut self, file: String, description: &str) {
        self.files.push(file);
        self.expected.push(description.to_owned());
    }

    fn row(&mut self, source: Value, file: &str, description: &str) {
        let root = self.mount(source, json!({}));
        self.expect(format!("{root}/{file}"), description);
    }

    fn container(&self, name: &str) -> Value {
        with(tool(name, &["serve"]), &json!({"volumeMounts": self.mounts}))
    }

    /// Starts a pod that has the volumes, with `change` laid over it, and returns its path.
    fn start(&self, scene: &Scene, name: &str, change: Value) -> String {
        let pod = json!({"metadata": {"name": name}, "spec": {"containers": [self.container("main")], "volumes": self.volumes}});
        scene.create(&scene.core("pods"), &with(pod, &change));
        let path = scene.core(&format!("pods/{name}"));
        scene.api.wait_for_condition(&path, "Ready");
        path
    }

    fn read(&self, scene: &Scene, pod: &str) -> Vec<String> {
        let arguments: Vec<_> = ["describe"].into_iter().chain(self.files.iter().map(String::as_str)).collect();
        scene.api.run_tool_in(pod, "main", &arguments).1.lines().map(str::to_owned).collect()
    }

    #[track_caller]
    fn check(&self, scene: &Scene, pod: &str) {
        assert_eq!(self.read(scene, pod), self.expected, "{:?}", self.files);
    }
}

/// Creates a ConfigMap and a Secret of one name, whose `key` is `value`.
fn create_both(scene: &Scene, name: &str, value: &str) {
    scene.create(&scene.core("configmaps"), &json!({"metadata": {"name": name}, "data": {"key": value}}));
    scene.create(&scene.core("secrets"), &json!({"metadata": {"name": name}, "stringData": {"key": value}}));
}

fn field(path: &str, field_path: &str) -> Value {
    json!({"path": path, "fieldRef": {"fieldPath": field_path}})
}

/// Covers: ConfigMap should be consumable from pods in volume [NodeConformance]
/// Covers: ConfigMap should be consumable from pods in volume as non-root [NodeConformance]
/// Covers: ConfigMap should be consumable from pods in volume with defaultMode set
/// Covers: ConfigMap should be consumable from pods in volume with mappings [NodeConformance]
/// Covers: ConfigMap should be consumable from pods in volume with mappings and Item mode set
/// Covers: ConfigMap should be consumable from pods in volume with mappings as non-root
/// Covers: ConfigMap should be consumable in multiple volumes in the same pod
/// Covers: ConfigMap binary data should be reflected in volume
/// Covers: Projected configMap should be consumable from pods in volume [NodeConformance]
/// Covers: Projected configMap should be consumable from pods in volume as non-root [NodeConformance]
/// Covers: Projected configMap should be consumable from pods in volume with defaultMode set
/// Covers: Projected configMap should be consumable from pods in volume with mappings [NodeConformance]
/// Covers: Projected configMap should be consumable from pods in volume with mappings and Item mode set
/// Covers: Projected configMap should be consumable from pods in volume with mappings as non-root
/// Covers: Projected configMap should be consumable in multiple volumes in the same pod
/// Covers: Secrets should be consumable from pods in volume [NodeConformance]
/// Covers: Secrets should be consumable from pods in volume as non-root with defaultMode and fsGroup set
/// Covers: Secrets should be consumable from pods in volume with defaultMode set
/// Covers: Secrets should be consumable from pods in volume with mappings [NodeConformance]
/// Covers: Secrets should be consumable from pods in volume with mappings and Item Mode set
/// Covers: Secrets should be consumable in multiple volumes in a pod
/// Covers: Secrets should be able to mount in a volume regardless of a different secret
/// Covers: Projected secret should be consumable from pods in volume [NodeConformance]
/// Covers: Projected secret should be consumable from pods in volume as non-root with defaultMode and fsGroup set
/// Covers: Projected secret should be consumable from pods in volume with defaultMode set
/// Covers: Projected secret should be consumable from pods in volume with mappings [NodeConformance]
/// Covers: Projected secret should be consumable from pods in volume with mappings and Item Mode set
/// Covers: Projected secret should be consumable in multiple volumes in a pod
/// Covers: EmptyDir wrapper volumes should not conflict
#[test]
fn keys_become_files() {
    let Some(scene) = whole_cluster() else { return };
    let namesake = json!({"metadata": {"name": "data"}, "stringData": {"key": "of another namespace"}});
    scene.create(&format!("/api/v1/namespaces/{}/secrets", scene.another_namespace()), &namesake);
    create_both(&scene, "data", "value");
    let binary =
        json!({"metadata": {"name": "binary"}, "data": {"text": "value"}, "binaryData": {"bytes": "3sr+AA=="}});
    scene.create(&scene.core("configmaps"), &binary);

    let mapped = |mode: Value| json!({"items": [{"key": "key", "path": "path/to/file", "mode": mode}]});
    let (mut root, mut user, mut group) = <(Table, Table, Table)>::default();
    for form in FORMS {
        for table in [&mut root, &mut user] {
            table.row(form.source("data", json!({})), "key", "644 0:0 value");
            table.row(form.source("data", mapped(Value::Null)), "path/to/file", "644 0:0 value");
            table.row(form.source("data", mapped(Value::Null)), "key", "NotFound");
        }
        for _ in 0..2 {
            root.row(form.source("data", json!({"defaultMode": 0o400})), "key", "400 0:0 value");
        }
        root.row(form.source("data", mapped(json!(0o400))), "path/to/file", "400 0:0 value");
        user.row(form.source("data", json!({"defaultMode": 0o400})), "key", "PermissionDenied");
        group.row(form.source("data", json!({"defaultMode": 0o440})), "key", "440 0:1001 value");
    }
    root.row(FORMS[0].source("binary", json!({})), "text", "644 0:0 value");
    root.row(FORMS[0].source("binary", json!({})), "bytes", r"644 0:0 \xde\xca\xfe\x00");
    for (name, table, security) in [
        ("root", root, json!({})),
        ("user", user, json!({"runAsUser": 1000})),
        ("group", group, json!({"runAsUser": 1000, "fsGroup": 1001})),
    ] {
        let pod = table.start(&scene, name, json!({"spec": {"securityContext": security}}));
        table.check(&scene, &pod);
        assert!(scene.api.run_tool(&pod, &["write", "/v0/new", ""]).1.contains("Read-only"));
    }
}

/// Covers: ConfigMap updates should be reflected in volume
/// Covers: ConfigMap optional updates should be reflected in volume
/// Covers: Projected configMap updates should be reflected in volume
/// Covers: Projected configMap optional updates should be reflected in volume
/// Covers: Secrets optional updates should be reflected in volume
/// Covers: Projected secret optional updates should be reflected in volume
#[test]
fn files_follow_their_objects() {
    let Some(scene) = whole_cluster() else { return };
    for name in ["updated", "deleted"] {
        create_both(&scene, name, "old");
    }
    let (old, new, absent) = ("644 0:0 old", "644 0:0 new", "NotFound");
    let (mut table, mut afterwards) = (Table::default(), Vec::new());
    for form in FORMS {
        for (object, optional, key, before, after) in [
            ("updated", false, "key", old, absent),
            ("updated", true, "added", absent, new),
            ("updated", false, "changed", old, new),
            ("deleted", true, "key", old, absent),
            ("created", true, "key", absent, new),
        ] {
            table.row(form.source(object, json!({"optional": optional})), key, before);
            afterwards.push(after);
        }
    }
    let edit = |text: Value, encoded: Value| {
        scene.api.patch(&scene.core("configmaps/updated"), &json!({"data": text}));
        scene.api.patch(&scene.core("secrets/updated"), &json!({"data": encoded}));
    };
    edit(json!({"changed": "old"}), json!({"changed": "b2xk"}));
    let pod = table.start(&scene, "reader", json!({}));
    table.check(&scene, &pod);

    edit(
        json!({"key": null, "added": "new", "changed": "new"}),
        json!({"key": null, "added": "bmV3", "changed": "bmV3"}),
    );
    create_both(&scene, "created", "new");
    for kind in ["configmaps", "secrets"] {
        scene.api.delete(&scene.core(&format!("{kind}/deleted")));
    }
    becomes(|| table.read(&scene, &pod), afterwards);
}

/// Covers: Downward API volume should provide container's cpu limit
/// Covers: Downward API volume should provide container's cpu request
/// Covers: Downward API volume should provide container's memory limit
/// Covers: Downward API volume should provide container's memory request
/// Covers: Downward API volume should provide node allocatable (cpu) as default
/// Covers: Downward API volume should provide node allocatable (memory) as default
/// Covers: Downward API volume should provide podname only
/// Covers: Downward API volume should set DefaultMode on files
/// Covers: Downward API volume should set mode on item file
/// Covers: Downward API volume should update annotations on modification
/// Covers: Downward API volume should update labels on modification
/// Covers: Projected downwardAPI should provide container's cpu limit
/// Covers: Projected downwardAPI should provide container's cpu request
/// Covers: Projected downwardAPI should provide container's memory limit
/// Covers: Projected downwardAPI should provide container's memory request
/// Covers: Projected downwardAPI should provide node allocatable (cpu) as default
/// Covers: Projected downwardAPI should provide node allocatable (memory) as default
/// Covers: Projected downwardAPI should provide podname only
/// Covers: Projected downwardAPI should set DefaultMode on files
/// Covers: Projected downwardAPI should set mode on item file
/// Covers: Projected downwardAPI should update annotations on modification
/// Covers: Projected downwardAPI should update labels on modification
/// Covers: Projected combined should project all components
#[test]
fn a_pod_reads_about_itself() {
    let Some(scene) = whole_cluster() else { return };
    create_both(&scene, "data", "value");
    let allocatable = |resource: &str| {
        let node = scene.api.list("/api/v1/nodes").remove(0);
        node["status"]["allocatable"][resource]
            .as_str()
            .unwrap()
            .parse::<keelson_primitives::Quantity>()
            .unwrap()
            .value()
    };
    let resource = |container: &str, resource: &str| json!({"path": resource, "resourceFieldRef": {"containerName": container, "resource": resource}});
    let amounts = [("limits.cpu", 2), ("requests.cpu", 1), ("limits.memory", 128 << 20), ("requests.memory", 32 << 20)];
    let amounts = amounts.map(|(name, amount)| (resource("main", name), amount)).into_iter();
    // A pod that runs shows that the node has registered.
    Table::default().start(&scene, "first", json!({}));
    let defaults = ["cpu", "memory"].map(|name| (resource("unlimited", &format!("limits.{name}")), allocatable(name)));

    let (mut table, mut changing) = (Table::default(), Vec::new());
    for form in [Form("downwardAPI", false), Form("downwardAPI", true)] {
        let name = field("name", "metadata.name");
        table.row(form.source("", json!({"items": [name]})), "name", "644 0:0 mirror");
        table.row(form.source("", json!({"items": [name], "defaultMode": 0o400})), "name", "400 0:0 mirror");
        table.row(form.source("", json!({"items": [with(name, &json!({"mode": 0o400}))]})), "name", "400 0:0 mirror");
        for (item, amount) in amounts.clone().chain(defaults.clone()) {
            table.row(form.source("", json!({"items": [item]})), item.str_at("path"), &format!("644 0:0 {amount}"));
        }
        for map in ["labels", "annotations"] {
            let source = form.source("", json!({"items": [field("map", &format!("metadata.{map}"))]}));
            changing.push(table.mount(source, json!({})) + "/map");
        }
    }
    let items: Vec<_> = amounts.clone().map(|(item, _)| item).chain([field("name", "metadata.name")]).collect();
    let renamed = |path| json!({"name": "data", "items": [{"key": "key", "path": path}]});
    let sources =
        json!([{"downwardAPI": {"items": items}}, {"secret": renamed("secret")}, {"configMap": renamed("config")}]);
    let combined = table.mount(json!({"projected": {"sources": sources}}), json!({}));
    for (file, content) in [("name", "mirror"), ("secret", "value"), ("config", "value")] {
        table.expect(format!("{combined}/{file}"), &format!("644 0:0 {content}"));
    }
    for (item, amount) in amounts {
        table.expect(format!("{combined}/{}", item.str_at("path")), &format!("644 0:0 {amount}"));
    }

    let resources =
        json!({"requests": {"cpu": "25m", "memory": "32Mi"}, "limits": {"cpu": "1250m", "memory": "128Mi"}});
    let containers = [
        with(table.container("main"), &json!({"resources": resources})),
        with(table.container("unlimited"), &json!({"args": ["tool", "serve", "--port", "8081"]})),
    ];
    let marked = |value| json!({"metadata": {"labels": {"mark": value}, "annotations": {"mark": value}}});
    let pod = table.start(&scene, "mirror", with(marked("old"), &json!({"spec": {"containers": containers}})));
    table.check(&scene, &pod);
    let shows =
        |file: &str, line| scene.api.run_tool_in(&pod, "main", &["cat", file]).1.lines().any(|found| found == line);
    assert!(changing.iter().all(|file| shows(file, "mark=\"old\"")));
    scene.api.patch(&pod, &marked("new"));
    becomes(|| changing.iter().all(|file| shows(file, "mark=\"new\"")), true);
}

/// Covers: EmptyDir volumes should support (non-root,0644,default)
/// Covers: EmptyDir volumes should support (non-root,0644,tmpfs)
/// Covers: EmptyDir volumes should support (non-root,0666,default)
/// Covers: EmptyDir volumes should support (non-root,0666,tmpfs)
/// Covers: EmptyDir volumes should support (non-root,0777,default)
/// Covers: EmptyDir volumes should support (non-root,0777,tmpfs)
/// Covers: EmptyDir volumes should support (root,0644,default)
/// Covers: EmptyDir volumes should support (root,0644,tmpfs)
/// Covers: EmptyDir volumes should support (root,0666,default)
/// Covers: EmptyDir volumes should support (root,0666,tmpfs)
/// Covers: EmptyDir volumes should support (root,0777,default)
/// Covers: EmptyDir volumes should support (root,0777,tmpfs)
/// Covers: EmptyDir volumes volume on default medium should have the correct mode
/// Covers: EmptyDir volumes volume on tmpfs should have the correct mode
/// Covers: EmptyDir volumes pod should support shared volumes between containers
#[test]
fn empty_directories_are_open_to_all() {
    let Some(scene) = whole_cluster() else { return };
    for user in [0, 1001] {
        let (mut table, mut steps) = (Table::default(), vec!["steps".to_owned()]);
        for (medium, described) in [("", "777 0:0 directory"), ("Memory", "1777 0:0 tmpfs")] {
            let root = table.mount(json!({"emptyDir": {"medium": medium}}), json!({}));
            table.expect(root.clone(), described);
            for mode in ["644", "666", "777"] {
                let file = format!("{root}/{mode}");
                steps.extend(["write", &file, "content", "&&", "set-mode", &file, mode, "&&"].map(str::to_owned));
                table.expect(file, &format!("{mode} {user}:0 content"));
            }
        }
        // Another container writes what this one reads.
        let steps: Vec<_> = steps.iter().map(String::as_str).chain(["serve", "--port", "8081"]).collect();
        let writer = with(tool("writer", &steps), &json!({"volumeMounts": table.mounts}));
        let spec = json!({"securityContext": {"runAsUser": user, "runAsGroup": 0}, "containers": [table.container("main"), writer]});
        let pod = table.start(&scene, &format!("user-{user}"), json!({"spec": spec}));
        becomes(|| table.read(&scene, &pod), table.expected.clone());
    }
}

/// Covers: should support subpaths with configmap pod [Conformance]
/// Covers: should support subpaths with configmap pod with mountPath of existing file
/// Covers: should support subpaths with downward pod
/// Covers: should support subpaths with projected pod
/// Covers: should support subpaths with secret pod
#[test]
fn a_sub_path_shows_one_file() {
    let Some(scene) = whole_cluster() else { return };
    create_both(&scene, "data", "value");
    let mut table = Table::default();
    let downward = Form("downwardAPI", false).source("", json!({"items": [field("key", "metadata.name")]}));
    let sources = FORMS.map(|form| form.source("data", json!({}))).into_iter().chain([downward]);
    for source in sources {
        let file = table.mount(source, json!({"subPath": "key"}));
        table.expect(file, "644 0:0 value");
    }
    let existing =
        table.mount(FORMS[0].source("data", json!({})), json!({"subPath": "key", "mountPath": "/etc/resolv.conf"}));
    table.expect(existing, "644 0:0 value");
    table.check(&scene, &table.start(&scene, "value", json!({})));
}

/// Covers: should not cause race condition when used for configmaps
#[test]
fn many_pods_mount_many_config_maps() {
    let Some(scene) = whole_cluster() else { return };
    let mut table = Table::default();
    for number in 0..50 {
        let name = format!("map-{number}");
        scene.create(&scene.core("configmaps"), &json!({"metadata": {"name": name}, "data": {"key": name}}));
        table.row(FORMS[0].source(&name, json!({})), "key", &format!("644 0:0 {name}"));
    }
    let template = app_template("many", json!({"containers": [table.container("main")], "volumes": table.volumes}));
    let controller = json!({"metadata": {"name": "many"}, "spec": {"replicas": 5, "template": template}});
    scene.create(&scene.core("replicationcontrollers"), &controller);
    for pod in scene.api.ready_pods(&scene.pods_of("many"), 5) {
        table.check(&scene, &scene.core(&format!("pods/{}", pod.name())));
    }
}
