//! `kubectl` on workloads that really run.

use keelson_e2e::{app_template, becomes, is_ready, tool, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::Kubectl;
use crate::fixtures::{IMAGE, assert_holds, with};

const PORT: u16 = 6379;

fn listening(arguments: &[&str]) -> Value {
    let probed = json!({"ports": [{"containerPort": PORT}], "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1}});
    json!({"terminationGracePeriodSeconds": 0, "containers": [with(tool("main", arguments), &probed)]})
}

fn web() -> Value {
    listening(&["serve", "--port", &PORT.to_string()])
}

impl Kubectl {
    /// Creates the ReplicationController `web`, and returns its pods once they are ready.
    fn start_controller(&self, replicas: usize) -> Vec<Value> {
        let spec = json!({"replicas": replicas, "template": app_template("web", web())});
        self.scene.adopt(self.scene.core("replicationcontrollers/web"));
        self.submit(
            "create",
            &json!({"apiVersion": "v1", "kind": "ReplicationController", "metadata": {"name": "web"}, "spec": spec}),
        );
        self.scene.api.ready_pods(&self.scene.pods_of("web"), replicas)
    }

    /// The body of the answer to a GET through the API server's proxy, once it is a success.
    fn fetch(&self, path: &str) -> String {
        let get = || self.scene.api.call("GET", &self.scene.core(path)).send();
        until(path, || Some(get()).filter(|answer| answer.code == 200)).text()
    }

    /// Checks a description, in which runs of spaces count as one.
    #[track_caller]
    fn assert_describes(&self, kind: &str, name: &str, phrases: &[&str]) {
        let text = self.run(&["describe", kind, name]).split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in [&*format!("Name: {name}")].iter().chain(phrases) {
            assert!(text.contains(phrase), "{phrase:?} is not in {text}");
        }
    }
}

/// Covers: Update Demo should create and stop a replication controller
/// Covers: Update Demo should scale a replication controller
#[test]
fn it_creates_scales_and_stops_a_replication_controller() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    let (api, pods) = (&kubectl.scene.api, kubectl.scene.pods_of("web"));
    for pod in kubectl.start_controller(2) {
        assert!(kubectl.fetch(&format!("pods/{}/proxy/", pod.name())).contains(pod.name()));
    }
    for replicas in [1, 2] {
        kubectl.run(&["scale", "rc", "web", &format!("--replicas={replicas}")]);
        api.ready_pods(&pods, replicas);
        assert_eq!(kubectl.run(&["get", "pods", "--selector=app=web", "--output=name"]).lines().count(), replicas);
    }
    kubectl.run(&["delete", "rc", "web"]);
    becomes(|| api.list(&pods).len(), 0);
}

/// Covers: should create services for rc
/// Covers: should check if kubectl describe prints relevant information for rc and pods
#[test]
fn it_exposes_and_describes_a_replication_controller() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    let (scene, pod) = (&kubectl.scene, kubectl.start_controller(1).remove(0));
    for (kind, source, name, port) in [("rc", "web", "first", 1234), ("service", "first", "second", 2345)] {
        let path = scene.core(&format!("services/{name}"));
        scene.adopt(path.clone());
        kubectl.run(&[
            "expose",
            kind,
            source,
            "--name",
            name,
            &format!("--port={port}"),
            &format!("--target-port={PORT}"),
        ]);
        assert_holds(&scene.api.get(&path), &json!({"spec": {"ports": [{"port": port, "targetPort": PORT}]}}));
        let endpoints =
            scene.api.wait_for(&scene.core(&format!("endpoints/{name}")), |it| it["subsets"][0].has("addresses"));
        assert_holds(
            &endpoints,
            &json!({"subsets": [{"addresses": [{"ip": pod["status"]["podIP"]}], "ports": [{"port": PORT}]}]}),
        );
        assert!(kubectl.fetch(&format!("services/{name}:{port}/proxy/")).contains(pod.name()));
    }

    let (namespace, node, ip) =
        (format!("Namespace: {}", scene.namespace), pod.str_at("spec.nodeName"), pod.str_at("status.podIP"));
    let (image, labels) = ("Image: localhost/keelson:builtin", "Labels: app=web");
    let (placed, addressed, endpoint) =
        (format!("Node: {node}/"), format!("IP: {ip}"), format!("Endpoints: {ip}:{PORT}"));
    let owner = "Controlled By: ReplicationController/web";
    let of_pod = [
        &*namespace,
        &placed,
        labels,
        "Status: Running",
        &addressed,
        owner,
        image,
        "State: Running",
        "QoS Class: BestEffort",
    ];
    kubectl.assert_describes("pod", pod.name(), &of_pod);
    let counts = ["Replicas: 1 current / 1 desired", "Pods Status: 1 Running / 0 Waiting / 0 Succeeded / 0 Failed"];
    kubectl.assert_describes("rc", "web", &[&namespace, "Selector: app=web", counts[0], counts[1], image]);
    kubectl.assert_describes(
        "service",
        "first",
        &[&namespace, "Type: ClusterIP", "1234/TCP", &endpoint, "Session Affinity: None"],
    );
    let of_node = [
        "Conditions:",
        "Ready True",
        "InternalIP:",
        "Capacity:",
        "Kernel Version:",
        "Kubelet Version: v1.",
        pod.name(),
    ];
    kubectl.assert_describes("node", node, &of_node);
    kubectl.assert_describes("namespace", &scene.namespace, &["Labels:", "Annotations:", "Status: Active"]);
}

/// Covers: should update the label on a resource
/// Covers: should add annotations for pods in rc
/// Covers: should update a single-container pod's image
#[test]
fn it_labels_patches_and_replaces_a_running_pod() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    let name = kubectl.start_controller(1)[0].name().to_owned();
    let (api, path) = (&kubectl.scene.api, kubectl.scene.core(&format!("pods/{name}")));
    let labelled = || kubectl.run(&["get", "pods", "--selector=colour=red", "--output=name"]);
    kubectl.run(&["label", "pod", &name, "colour=red"]);
    assert_eq!(labelled().trim(), format!("pod/{name}"));
    kubectl.run(&["label", "pod", &name, "colour-"]);
    assert_eq!(labelled(), "");

    let annotated = json!({"metadata": {"annotations": {"x": "y"}}});
    kubectl.run(&["patch", "pod", &name, "--patch", &annotated.to_string()]);
    assert_holds(&api.get(&path), &annotated);

    // The node has only one image, so the pod starts with one that it lacks.
    let mut spec = web();
    let image = spec["containers"][0]["image"].take();
    spec["containers"][0] = with(spec["containers"][0].take(), &json!({"image": IMAGE, "imagePullPolicy": "Never"}));
    kubectl.scene.create(&kubectl.scene.core("pods"), &json!({"metadata": {"name": "replaced"}, "spec": spec}));
    let path = kubectl.scene.core("pods/replaced");
    let mut pod = api.wait_for(&path, |pod| pod.has("status.containerStatuses"));
    pod["spec"]["containers"][0]["image"] = image.clone();
    pod["metadata"].as_object_mut().expect("metadata").remove("resourceVersion");
    kubectl.submit("replace", &pod);
    assert_eq!(api.wait_for(&path, is_ready)["status"]["containerStatuses"][0]["image"], image);
    kubectl.run(&["replace", "--force", "--filename=manifest.json"]);
    let anew = api.wait_for(&path, is_ready);
    assert!(anew["metadata"]["uid"] != pod["metadata"]["uid"] && anew["spec"]["containers"][0]["image"] == image);
}

/// Covers: Guestbook application should create and stop a working application
#[test]
fn it_creates_and_stops_a_guestbook() {
    let Some(kubectl) = Kubectl::with_node() else { return };
    let (scene, port) = (&kubectl.scene, PORT.to_string());
    let start = |app: &str, replicas: usize, backends: &[&str]| {
        let labels = json!({"app": app});
        let template = app_template(app, listening(&[&["guestbook", "--port", &port], backends].concat()));
        let deployed = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
        let served = json!({"selector": labels, "ports": [{"port": PORT}]});
        let service = scene.core(&format!("services/{app}"));
        scene.adopt(service.clone());
        scene.adopt(scene.path("apps/v1", &format!("deployments/{app}")));
        kubectl.submit(
            "create",
            &json!({"apiVersion": "v1", "kind": "List", "items": [
                {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app}, "spec": deployed},
                {"apiVersion": "v1", "kind": "Service", "metadata": {"name": app}, "spec": served},
            ]}),
        );
        format!("{}:{PORT}", scene.api.get(&service).str_at("spec.clusterIP"))
    };
    let primary = start("primary", 1, &[]);
    let replicas = start("replica", 2, &["--read-from", &primary]);
    start("frontend", 1, &["--write-to", &primary, "--read-from", &replicas]);

    kubectl.fetch(&format!("services/frontend:{PORT}/proxy/set/hello"));
    assert_eq!(kubectl.fetch(&format!("services/frontend:{PORT}/proxy/get")), "hello");
    kubectl.run(&["delete", "deployments,services", "primary", "replica", "frontend"]);
    becomes(|| scene.api.list(&scene.core("pods")).len(), 0);
}
