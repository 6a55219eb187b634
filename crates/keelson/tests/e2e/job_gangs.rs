//! Jobs whose pods are scheduled as a gang.

use keelson_e2e::until;
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{PODS, cluster};

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const SCHEDULING: &str = "/apis/scheduling.k8s.io/v1alpha2/namespaces/default";

#[test]
fn an_indexed_job_that_runs_at_once_gets_a_pod_group() {
    let mut cluster = cluster();
    let gates = "GenericWorkload=true,WorkloadWithJob=true";
    let api = cluster.up(&["--components", "api,controllers", "--feature-gates", gates]);
    for (name, completions) in [("gang", 2), ("waves", 4)] {
        let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "example.com/worker:1"}]});
        let spec = json!({"completionMode": "Indexed", "completions": completions, "parallelism": 2, "template": {"spec": pod}});
        api.create(JOBS, &json!({"metadata": {"name": name}, "spec": spec}));
    }
    let pods = until("the pods of both Jobs", || Some(api.list(PODS)).filter(|pods| pods.len() == 4));
    let [group] = &api.list(&format!("{SCHEDULING}/podgroups"))[..] else { panic!("not exactly one PodGroup") };
    let groups: Vec<_> = pods.iter().map(|pod| pod.str_at("spec.schedulingGroup.podGroupName")).collect();
    assert_eq!(groups, [group.name(), group.name(), "", ""]);
    assert_eq!(group.int_at("spec.schedulingPolicy.gang.minCount"), 2);
    let workload = format!("{SCHEDULING}/workloads/{}", group.str_at("spec.podGroupTemplateRef.workload.workloadName"));
    assert_eq!(api.get(&workload).str_at("spec.controllerRef.name"), "gang");

    let resize = json!({"spec": {"completions": 3, "parallelism": 3}}).to_string();
    let answer = api.call("PATCH", &format!("{JOBS}/gang")).body("application/merge-patch+json", resize).send();
    answer.refused(422, "cannot change parallelism");
}
