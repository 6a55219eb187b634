//! Liveness and readiness.

use jiff::Timestamp;
use keelson_e2e::{find_condition, until};

use super::*;

const SERVER: &str = "serve-health /sick";

/// A pod with one container, probed every second.
fn probed(scene: &Scene, name: &str, script: &str, kind: &str, probe: Value) -> String {
    let probe = with(json!({"periodSeconds": 1, "timeoutSeconds": 20, "failureThreshold": 1}), &probe);
    let mut container = running("main", script, json!({kind: probe}));
    if kind == "livenessProbe" {
        container["startupProbe"] = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 1, "failureThreshold": 90});
    }
    launch(scene, name, json!({"containers": [container]}))
}

fn restarts(pod: &Value) -> i64 {
    status(pod, "main").int_at("restartCount")
}

/// Covers: should *not* be restarted with a /healthz http liveness probe
/// Covers: should *not* be restarted with a GRPC liveness probe
/// Covers: should *not* be restarted with a exec "cat /tmp/health" liveness probe
/// Covers: should *not* be restarted with a tcp:8080 liveness probe
/// Covers: should be restarted with a /healthz http liveness probe
/// Covers: should be restarted with a GRPC liveness probe
/// Covers: should be restarted with a exec "cat /tmp/health" liveness probe
/// Covers: should have monotonically increasing restart count
#[test]
fn only_a_failing_liveness_probe_restarts() {
    let Some(scene) = with_short_back_off() else { return };
    let live = |name, script, probe| probed(&scene, name, script, "livenessProbe", probe);
    let (http, grpc) = (json!({"httpGet": {"port": 8080, "path": "/healthz"}}), json!({"grpc": {"port": 8080}}));
    let sick = "write /sick x && serve-health /sick";
    let looping = live("looping", sick, http.clone());
    let failing =
        [live("grpc-port", SERVER, json!({"grpc": {"port": 8081}})), live("no-file", SERVER, exec("cat /health"))];
    let turning = [live("http", SERVER, http), live("grpc", SERVER, grpc)];
    let steady = [
        live("tcp", sick, json!({"tcpSocket": {"port": 8080}})),
        live("exec", "write /health x && serve-health /sick", exec("cat /health")),
    ];

    for path in &turning {
        until("three probes", || (log(&scene, path, "main").matches("true").count() >= 3).then_some(()));
        assert_eq!(restarts(&scene.api.get(path)), 0, "{path}");
        scene.api.exec(path, &["/keelson", "tool", "write", "/sick", "x"], b"");
    }
    let mut seen = 0;
    while seen < 5 {
        let now = restarts(&scene.api.wait_for(&looping, |pod| restarts(pod) != seen));
        assert!(now > seen, "{now} restarts after {seen}");
        seen = now;
    }
    for path in turning.iter().chain(&failing) {
        scene.api.wait_for(path, |pod| restarts(pod) > 0);
    }
    for path in &steady {
        assert_eq!(restarts(&scene.api.wait_for(path, is_ready)), 0, "{path}");
    }
}

/// Covers: with readiness probe should not be ready before initial delay and never restart
/// Covers: with readiness probe that fails should never be ready and never restart
#[test]
fn readiness_waits_and_never_restarts() {
    let Some(scene) = whole_cluster() else { return };
    let ready = |name, script, probe| probed(&scene, name, script, "readinessProbe", probe);
    let delayed = ready("delayed", SERVER, json!({"httpGet": {"port": 8080}, "initialDelaySeconds": 3}));
    let failing = ready("failing", SERVER, exec("exit 1"));
    let slow = ready("slow", SERVER, with(exec("await-file /never"), &json!({"timeoutSeconds": 1})));

    let pod = scene.api.wait_for(&delayed, is_ready);
    let time = |text: &str| text.parse::<Timestamp>().unwrap();
    let became_ready = time(find_condition(&pod, "Ready").unwrap().str_at("lastTransitionTime"));
    assert!(became_ready.duration_since(time(status(&pod, "main").str_at("state.running.startedAt"))).as_secs() >= 3);
    assert_eq!(restarts(&pod), 0);
    for (name, path, phrase) in [("failing", failing, "Readiness probe failed"), ("slow", slow, "timed out")] {
        let events = scene.core(&format!("events?fieldSelector=involvedObject.name%3D{name}"));
        until(phrase, || scene.api.list(&events).into_iter().find(|event| event.str_at("message").contains(phrase)));
        let pod = in_phase(&scene, &path, "Running");
        assert!(!is_ready(&pod) && restarts(&pod) == 0, "{pod}");
    }
}
