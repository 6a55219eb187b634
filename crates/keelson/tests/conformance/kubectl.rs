//! The real `kubectl`, taken from the `PATH`.

mod custom;
mod streams;
mod workloads;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Command;

use keelson_e2e::{Process, Scene, skip};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{IMAGE, OTHER_IMAGE, api_server, assert_holds, template, whole_cluster};

struct Kubectl {
    scene: Scene,
    folder: TempDir,
}

impl Kubectl {
    fn find() -> Option<Self> {
        Self::of(|| Some(api_server()))
    }

    fn with_node() -> Option<Self> {
        Self::of(whole_cluster)
    }

    fn of(scene: fn() -> Option<Scene>) -> Option<Self> {
        if Command::new("kubectl").args(["version", "--client"]).output().is_err() {
            skip("needs kubectl on the PATH");
            return None;
        }
        Some(Self { scene: scene()?, folder: tempfile::tempdir().expect("a folder") })
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.env("KUBECONFIG", self.scene.kubeconfig()).env("KUBECACHEDIR", self.folder.path());
        command.current_dir(&self.folder).args(["--namespace", &self.scene.namespace]).args(arguments);
        command
    }

    fn spawn(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.command(arguments))
    }

    #[track_caller]
    fn run(&self, arguments: &[&str]) -> String {
        self.spawn(arguments).finish().succeeded()
    }

    /// Runs `verb` on a manifest of `object`.
    #[track_caller]
    fn submit(&self, verb: &str, object: &Value) {
        std::fs::write(self.folder.path().join("manifest.json"), object.to_string()).expect("a file");
        self.run(&[verb, "--filename=manifest.json"]);
    }

    /// Creates a pod, waits until it is ready, and returns its path.
    #[track_caller]
    fn start_pod(&self, name: &str, spec: Value) -> String {
        self.scene.create(&self.scene.core("pods"), &json!({"metadata": {"name": name}, "spec": spec}));
        let path = self.scene.core(&format!("pods/{name}"));
        self.scene.api.wait_for_condition(&path, "Ready");
        path
    }
}

/// Covers: should check if v1 is in available api versions
/// Covers: should check if Kubernetes control plane services is included in cluster-info
/// Covers: Kubectl version should check is all data is printed
#[test]
fn it_describes_the_cluster() {
    let Some(kubectl) = Kubectl::find() else { return };
    assert!(kubectl.run(&["api-versions"]).lines().any(|line| line == "v1"));
    let info = kubectl.run(&["cluster-info"]);
    assert!(info.contains("Kubernetes control plane") && info.contains("is running at"), "{info}");

    let printed = kubectl.run(&["version", "--output=json"]);
    // A warning about the skew between the two may follow.
    let versions: Value = serde_json::Deserializer::from_str(&printed).into_iter().next().expect("JSON").expect("JSON");
    // An older kubectl leaves out the fields that it does not know.
    assert_holds(&kubectl.scene.api.get("/version"), &versions["serverVersion"]);
    for side in ["clientVersion", "serverVersion"] {
        for field in ["major", "minor", "gitVersion", "gitCommit", "buildDate", "platform"] {
            assert_ne!(versions[side].str_at(field), "", "{side}.{field}");
        }
    }
}

/// Covers: should create a pod from an image when restart is Never
/// Covers: should check if kubectl can dry-run update Pods
#[test]
fn it_runs_a_pod_and_patches_it_in_a_dry_run() {
    let Some(kubectl) = Kubectl::find() else { return };
    let path = kubectl.scene.core("pods/sample");
    kubectl.scene.adopt(path.clone());
    let unscheduled = r#"--overrides={"spec": {"schedulerName": "nobody"}}"#;
    kubectl.run(&["run", "sample", "--restart=Never", "--image", IMAGE, unscheduled]);
    let created = kubectl.scene.api.get(&path);
    assert_holds(&created, &json!({"spec": {"restartPolicy": "Never", "containers": [{"image": IMAGE}]}}));
    assert_eq!(created.items_at("spec.containers").len(), 1);

    let change = json!({"spec": {"containers": [{"name": "sample", "image": OTHER_IMAGE}]}}).to_string();
    let shown = kubectl.run(&["patch", "pod", "sample", "--patch", &change, "--dry-run=server", "--output=yaml"]);
    assert!(shown.contains(OTHER_IMAGE), "{shown}");
    assert_eq!(kubectl.scene.api.get(&path)["spec"], created["spec"]);
}

/// Covers: should check if kubectl diff finds a difference for Deployments
#[test]
fn it_shows_how_a_manifest_differs() {
    let Some(kubectl) = Kubectl::find() else { return };
    let declare = |image: &str| {
        let spec = json!({"selector": {"matchLabels": {"app": "sample"}}, "template": template(image)});
        let object =
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "sample"}, "spec": spec});
        std::fs::write(kubectl.folder.path().join("sample.json"), object.to_string()).expect("a file");
    };
    kubectl.scene.adopt(format!("/apis/apps/v1/namespaces/{}/deployments/sample", kubectl.scene.namespace));
    declare(IMAGE);
    kubectl.run(&["apply", "--filename=sample.json"]);
    declare(OTHER_IMAGE);
    let diff = kubectl.spawn(&["diff", "--filename=sample.json"]).finish();
    assert_eq!(diff.status.code(), Some(1), "{diff:?}");
    for (sign, image) in [('-', IMAGE), ('+', OTHER_IMAGE)] {
        assert!(diff.output.lines().any(|line| line.starts_with(sign) && line.ends_with(image)), "{diff:?}");
    }
}

/// Covers: should support proxy with --port 0
/// Covers: should support --unix-socket=/path
#[test]
fn it_proxies_a_port_and_a_socket() {
    let Some(kubectl) = Kubectl::find() else { return };
    let mut proxy = kubectl.spawn(&["proxy", "--port=0"]);
    assert_serves_v1(TcpStream::connect(proxy.line_after("Starting to serve on ")).expect("the proxy"));
    let mut proxy = kubectl.spawn(&["proxy", "--unix-socket=proxy.sock"]);
    let socket = kubectl.folder.path().join(proxy.line_after("Starting to serve on "));
    assert_serves_v1(UnixStream::connect(socket).expect("the proxy"));
}

fn assert_serves_v1(mut connection: impl Read + Write) {
    connection.write_all(b"GET /api HTTP/1.0\r\nHost: localhost\r\n\r\n").expect("a request");
    let answer = io::read_to_string(connection).expect("an answer");
    let (_, body) = answer.split_once("\r\n\r\n").expect("HTTP");
    assert_holds(&serde_json::from_str(body).expect(&answer), &json!({"versions": ["v1"]}));
}
