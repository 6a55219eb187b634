//! Post-start and pre-stop hooks.

use keelson_e2e::{becomes, server};

use super::*;

/// Covers: should execute poststart exec hook properly
/// Covers: should execute poststart http hook properly
/// Covers: should execute prestop exec hook properly
/// Covers: should execute prestop http hook properly
/// Covers: PreStop should call prestop when killing a pod
#[test]
fn hooks_run_after_the_start_and_before_the_stop() {
    let Some(scene) = whole_cluster() else { return };
    let witness = with(server("ok"), &json!({"readinessProbe": {"httpGet": {"path": "/ready"}}}));
    let witness = start(&scene, "witness", json!({"containers": [witness]}));
    let address = scene.api.get(&witness).str_at("status.podIP").to_owned();
    let calls = |path: &str| log(&scene, &witness, "web").matches(&format!("GET {path} ")).count();

    let http = |path| json!({"httpGet": {"host": address, "port": 8080, "path": path}});
    let get = exec(&format!("get {address}:8080"));
    let containers = [
        running("exec", "serve", json!({"lifecycle": {"postStart": get, "preStop": get}})),
        running(
            "http",
            "serve --port 8081",
            json!({"lifecycle": {"postStart": http("/start"), "preStop": http("/stop")}}),
        ),
    ];
    let hooked = start(&scene, "hooked", json!({"containers": containers, "terminationGracePeriodSeconds": 15}));
    becomes(|| ["/", "/start", "/stop"].map(calls), [1, 1, 0]);
    scene.api.delete(&hooked);
    scene.api.wait_until_gone(&hooked);
    becomes(|| ["/", "/start", "/stop"].map(calls), [2, 1, 1]);
}
