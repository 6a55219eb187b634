//! Containers of the built-in image, and reading the state of objects.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::{Api, until};

/// A container that runs `keelson tool` from the built-in image.
pub fn tool(name: &str, arguments: &[&str]) -> Value {
    json!({"name": name, "image": "localhost/keelson:builtin", "args": ([&["tool"], arguments].concat())})
}

/// A container that serves `text` on port 8080, and is ready once it does.
pub fn server(text: &str) -> Value {
    let mut container = tool("web", &["serve", "--text", text]);
    container["readinessProbe"] = json!({"httpGet": {"port": 8080}});
    container
}

/// A pod template with the label `app`.
pub fn app_template(app: &str, spec: Value) -> Value {
    json!({"metadata": {"labels": {"app": app}}, "spec": spec})
}

/// The entry of `status.conditions` that has this type.
pub fn find_condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    object.items_at("status.conditions").iter().find(|condition| condition["type"] == kind)
}

/// Whether a condition of this type is `True`.
pub fn has_condition(object: &Value, kind: &str) -> bool {
    find_condition(object, kind).is_some_and(|condition| condition["status"] == "True")
}

pub fn is_ready(pod: &Value) -> bool {
    has_condition(pod, "Ready")
}

impl Api {
    /// Waits until the object at `path` exists and passes `test`, and returns it.
    #[track_caller]
    pub fn wait_for(&self, path: &str, test: impl Fn(&Value) -> bool) -> Value {
        until(path, || self.find(path).filter(&test))
    }

    /// Waits until a condition of the object at `path` is `True`, and returns the object.
    #[track_caller]
    pub fn wait_for_condition(&self, path: &str, kind: &str) -> Value {
        until(&format!("{path} to be {kind}"), || self.find(path).filter(|object| has_condition(object, kind)))
    }

    #[track_caller]
    pub fn wait_until_gone(&self, path: &str) {
        until(&format!("{path} to go"), || self.find(path).is_none().then_some(()));
    }

    /// Waits until the list at `path` has exactly `count` pods, all ready and none terminating, and returns them.
    #[track_caller]
    pub fn ready_pods(&self, path: &str, count: usize) -> Vec<Value> {
        let serves = |pod: &Value| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null();
        let what = format!("{count} ready pods in {path}");
        until(&what, || Some(self.list(path)).filter(|pods| pods.len() == count && pods.iter().all(serves)))
    }

    /// Runs `keelson tool` in the pod at `path`, and returns its exit code and output.
    #[track_caller]
    pub fn run_tool(&self, path: &str, arguments: &[&str]) -> (i32, String) {
        self.run_tool_in(path, "", arguments)
    }

    /// The same in one of several containers.
    #[track_caller]
    pub fn run_tool_in(&self, path: &str, container: &str, arguments: &[&str]) -> (i32, String) {
        let container = Some(container).filter(|name| !name.is_empty());
        let output = self.exec_in(path, container, &[&["/keelson", "tool"], arguments].concat(), b"");
        (output.exit_code, String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
    }
}
