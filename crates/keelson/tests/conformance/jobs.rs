//! Jobs. Most of these tests end the pods themselves, on a fake node.

use keelson_e2e::{FakeNodes, Scene, app_template, becomes, find_condition, tool, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, TIME, assert_holds, condition, control_plane, patch, try_edit, whole_cluster, with};

const INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// The Job called `work`.
struct Job<'a> {
    scene: &'a Scene,
    path: String,
}

impl<'a> Job<'a> {
    #[track_caller]
    fn create(scene: &'a Scene, pod: Value, spec: Value) -> Self {
        let template = app_template("work", with(json!({"restartPolicy": "Never"}), &pod));
        let job = json!({"metadata": {"name": "work"}, "spec": with(json!({"template": template}), &spec)});
        scene.api.create(&scene.path("batch/v1", "jobs"), &job);
        Self { scene, path: scene.path("batch/v1", "jobs/work") }
    }

    fn pods(&self) -> Vec<Value> {
        self.scene.api.list(&self.scene.pods_of("work"))
    }

    /// Waits for a running pod of this index, and returns its path.
    #[track_caller]
    fn pod_of(&self, index: usize) -> String {
        let index = index.to_string();
        let is_it = |pod: &Value| pod.annotation(INDEX) == Some(&index) && pod["status"]["phase"] == "Running";
        let pod = until("a running pod of the index", || self.pods().into_iter().find(is_it));
        self.scene.core(&format!("pods/{}", pod.name()))
    }

    /// Ends a running pod of this index, and dates that so far back that the Job need not back off.
    #[track_caller]
    fn exit(&self, index: usize, code: i32) {
        let state = json!({"terminated": {"exitCode": code, "startedAt": TIME, "finishedAt": TIME}});
        let container = json!({"name": "main", "image": IMAGE, "imageID": "", "ready": false, "state": state});
        let status = json!({"phase": if code == 0 { "Succeeded" } else { "Failed" }, "containerStatuses": [container]});
        self.scene.api.patch(&format!("{}/status", self.pod_of(index)), &json!({"status": status}));
    }

    /// Waits for the Job to finish so and for this reason, and returns its status.
    #[track_caller]
    fn ends(&self, ending: &str, reason: &str) -> Value {
        let job = self.scene.api.wait_for_condition(&self.path, ending);
        for kind in [if ending == "Complete" { "SuccessCriteriaMet" } else { "FailureTarget" }, ending] {
            assert_holds(find_condition(&job, kind).unwrap(), &json!({"status": "True", "reason": reason}));
        }
        let running = ["status.active", "status.ready", "status.terminating"].map(|count| job.int_at(count));
        assert_eq!(running, [0; 3], "{job}");
        job["status"].clone()
    }
}

fn indexed(completions: usize, spec: Value) -> Value {
    with(json!({"completionMode": "Indexed", "completions": completions, "parallelism": completions}), &spec)
}

fn on_exit_42(action: &str) -> Value {
    json!({"rules": [{"action": action, "onExitCodes": {"operator": "In", "values": [42]}}]})
}

/// Runs `test` on a Job whose pods run on a fake node until they are told to end.
#[track_caller]
fn with_job(spec: Value, test: impl FnOnce(&Job, &FakeNodes)) {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    test(&Job::create(&scene, nodes.pod_spec(IMAGE), spec), &nodes);
}

/// Covers: should create pods for an Indexed job with completion indexes and specified hostname
#[test]
fn an_indexed_job_tells_each_pod_its_index() {
    let Some(scene) = whole_cluster() else { return };
    let pod = json!({"containers": [tool("main", &["env"])]});
    let job = Job::create(&scene, pod, indexed(3, json!({"parallelism": 2})));
    assert_holds(&job.ends("Complete", "CompletionsReached"), &json!({"succeeded": 3, "completedIndexes": "0-2"}));
    let mut pods = job.pods();
    pods.sort_by_key(|pod| pod.name().to_owned());
    assert_eq!(pods.iter().filter_map(|pod| pod.annotation(INDEX)).collect::<Vec<_>>(), ["0", "1", "2"]);
    for (index, pod) in pods.iter().enumerate() {
        let log = scene.api.call("GET", &scene.core(&format!("pods/{}/log", pod.name()))).send().text();
        for variable in [format!("JOB_COMPLETION_INDEX={index}"), format!("HOSTNAME=work-{index}")] {
            assert!(log.lines().any(|line| line == variable), "no {variable} in {log}");
        }
    }
}

/// Covers: should run a job to completion when tasks sometimes fail and are locally restarted
#[test]
fn a_job_completes_after_its_containers_restart() {
    let Some(scene) = whole_cluster() else { return };
    let mut container = tool("main", &["fail-once", "/data/failed"]);
    container["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    let volumes = json!([{"name": "data", "emptyDir": {}}]);
    let pod = json!({"restartPolicy": "OnFailure", "containers": [container], "volumes": volumes});
    let job = Job::create(&scene, pod, json!({"completions": 2, "parallelism": 2}));
    assert_eq!(job.ends("Complete", "CompletionsReached")["succeeded"], 2);
    let restarts = |pod: &Value| pod["status"]["containerStatuses"][0].int_at("restartCount");
    assert_eq!(job.pods().iter().map(restarts).collect::<Vec<_>>(), [1, 1]);
}

/// Covers: Job should adopt matching orphans and release non-matching pods
#[test]
fn a_job_adopts_and_releases_pods() {
    with_job(json!({"completions": 4, "parallelism": 2}), |Job { scene, path }, _| {
        let (api, uid) = (&scene.api, scene.api.get(path)["metadata"]["uid"].take());
        let pod = scene.core(&format!("pods/{}", api.ready_pods(&scene.pods_of("work"), 2)[0].name()));
        api.patch(&pod, &json!({"metadata": {"ownerReferences": null}}));
        let adopted = api.wait_for(&pod, |pod| pod["metadata"]["ownerReferences"][0]["uid"] == uid);
        assert_eq!(adopted["metadata"]["finalizers"], json!(["batch.kubernetes.io/job-tracking"]));
        api.patch(&pod, &json!({"metadata": {"labels": null}}));
        api.wait_for(&pod, |pod| !pod.has("metadata.ownerReferences") && !pod.has("metadata.finalizers"));
        api.ready_pods(&scene.pods_of("work"), 2);
    });
}

/// Covers: Job should delete a job
#[test]
fn a_deleted_job_takes_its_pods_along() {
    with_job(json!({"completions": 4, "parallelism": 2}), |job, _| {
        let api = &job.scene.api;
        api.wait_for(&job.path, |job| job["status"]["active"] == 2 && job["status"]["ready"] == 2);
        assert_eq!(job.pods().len(), 2);
        api.delete(&format!("{}?propagationPolicy=Background", job.path));
        api.wait_until_gone(&job.path);
        becomes(|| job.pods().len(), 0);
    });
}

/// Covers: should apply changes to a job status
#[test]
fn a_running_job_keeps_the_conditions_of_others() {
    with_job(indexed(1, json!({})), |job, _| {
        let (api, status) = (&job.scene.api, format!("{}/status", job.path));
        api.wait_for(&job.path, |job| job["status"]["ready"] == 1);
        patch(api, &status, &with(condition("Patched"), &json!({"metadata": {"annotations": {"patched": "true"}}})));
        try_edit(api, &status, &|job| with(job, &condition("Updated"))).ok();
        job.exit(0, 0);
        job.ends("Complete", "CompletionsReached");
        assert_holds(&api.get(&status), &condition("Updated"));
    });
}

/// Covers: should allow to use the pod failure policy on exit code to fail the job early
#[test]
fn an_exit_code_fails_a_job_early() {
    with_job(indexed(2, json!({"podFailurePolicy": on_exit_42("FailJob")})), |job, _| {
        job.exit(0, 42);
        job.ends("Failed", "PodFailurePolicy");
    });
}

/// Covers: should allow to use a pod failure policy to ignore failure matching on DisruptionTarget condition
#[test]
fn an_eviction_need_not_count_as_a_failure() {
    let policy = json!({"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]});
    with_job(indexed(2, json!({"backoffLimit": 0, "podFailurePolicy": policy})), |job, nodes| {
        let (api, pods) = (&job.scene.api, [job.pod_of(0), job.pod_of(1)]);
        // The evicted pods are ended here, and their replacements are started here.
        nodes.silence(&nodes.names[0]);
        for (index, pod) in pods.iter().enumerate() {
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": api.get(pod).name()}});
            api.create(&format!("{pod}/eviction"), &eviction);
            job.exit(index, 137);
        }
        for _ in pods {
            let is_placed = |pod: &Value| pod["status"]["phase"] == "Pending" && pod.has("spec.nodeName");
            let pod = until("a replacement", || job.pods().into_iter().find(is_placed));
            let status = job.scene.core(&format!("pods/{}/status", pod.name()));
            api.patch(&status, &json!({"status": {"phase": "Succeeded"}}));
        }
        let status = job.ends("Complete", "CompletionsReached");
        assert_eq!((status.int_at("succeeded"), status.int_at("failed")), (2, 0));
    });
}

/// Covers: should execute all indexes despite some failing when using backoffLimitPerIndex
#[test]
fn each_index_has_its_own_retries() {
    with_job(indexed(4, json!({"backoffLimitPerIndex": 1})), |job, _| {
        for (index, code) in [(1, 1), (3, 1), (0, 0), (1, 1), (3, 1), (2, 0)] {
            job.exit(index, code);
        }
        let expected = json!({"completedIndexes": "0,2", "failedIndexes": "1,3", "succeeded": 2, "failed": 4});
        assert_holds(&job.ends("Failed", "FailedIndexes"), &expected);
    });
}

/// Covers: should mark indexes as failed when the FailIndex action is matched in podFailurePolicy
#[test]
fn an_exit_code_fails_an_index_without_retries() {
    with_job(indexed(2, json!({"backoffLimitPerIndex": 1, "podFailurePolicy": on_exit_42("FailIndex")})), |job, _| {
        job.exit(1, 42);
        job.exit(0, 0);
        let expected = json!({"completedIndexes": "0", "failedIndexes": "1", "succeeded": 1, "failed": 1});
        assert_holds(&job.ends("Failed", "FailedIndexes"), &expected);
        assert_eq!(job.pods().len(), 2);
    });
}

/// Covers: should terminate job execution when the number of failed indexes exceeds maxFailedIndexes
#[test]
fn too_many_failed_indexes_end_a_job() {
    with_job(indexed(4, json!({"parallelism": 1, "backoffLimitPerIndex": 0, "maxFailedIndexes": 0})), |job, _| {
        job.exit(0, 1);
        assert_holds(&job.ends("Failed", "MaxFailedIndexesExceeded"), &json!({"failedIndexes": "0", "failed": 1}));
        assert_eq!(job.pods().len(), 1);
    });
}

/// Covers: with successPolicy should succeeded when all indexes succeeded
/// Covers: with successPolicy succeededCount rule should succeeded even when some indexes remain pending
/// Covers: with successPolicy succeededIndexes rule should succeeded even when some indexes remain pending
#[test]
fn a_success_policy_completes_a_job() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let cases: [(Value, &[usize], &str); 3] = [
        (json!({"succeededCount": 3}), &[0, 1, 2], "0-2"),
        (json!({"succeededCount": 1}), &[1], "1"),
        (json!({"succeededIndexes": "0"}), &[2, 0], "0,2"),
    ];
    for (rule, succeeding, completed) in cases {
        let job = Job::create(&scene, nodes.pod_spec(IMAGE), indexed(3, json!({"successPolicy": {"rules": [rule]}})));
        succeeding.iter().for_each(|index| job.exit(*index, 0));
        let status = job.ends("Complete", "SuccessPolicy");
        assert_eq!((status.str_at("completedIndexes"), status.int_at("failed")), (completed, 0));
        scene.api.delete(&format!("{}?propagationPolicy=Background", job.path));
        becomes(|| job.pods().len(), 0);
    }
}

#[test]
fn restarts_count_towards_the_backoff_limit() {
    let Some(scene) = whole_cluster() else { return };
    let pod = json!({"restartPolicy": "OnFailure", "containers": [tool("main", &["exit", "1"])]});
    let job = Job::create(&scene, pod, json!({"backoffLimit": 1}));
    assert_eq!(job.ends("Failed", "BackoffLimitExceeded")["failed"], 1);
    becomes(|| job.pods().len(), 0);
}
