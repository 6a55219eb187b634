//! Behind the `WorkloadWithJob` gate, an Indexed Job that runs all its pods at once has them scheduled as a gang.

use keelson_client::{Client, Resource, Result};
use keelson_primitives::{JsonExt, names};
use keelson_reconcile::views::PodGroupView;
use keelson_reconcile::{Meta, MetadataOnly, ObjectRef, OwnerReference, Recorder, View};
use serde_json::{Value, json};

use super::view::{Job, SUSPENDED};
use crate::writes::unless_gone;

const WORKLOADS: Resource = Resource::namespaced("scheduling.k8s.io/v1alpha2", "workloads", "Workload");
/// What a DNS label has room for in front of `-pgt-0`.
const LONGEST_TEMPLATE_PREFIX: usize = 57;

/// Whether the controller has yet to act on the Job. One that began without a gang stays without.
pub fn is_new(job: &Job) -> bool {
    job.status.start_time.is_none() && job.status.conditions.get(SUSPENDED).is_none()
}

/// Makes `pod` a member of the Job's PodGroup, if it is to have one, and creates that and its Workload if need be.
pub async fn enlist(client: &Client, recorder: &Recorder, job: &Job, pod: &mut Value) -> Result<()> {
    let Job { metadata, spec, .. } = job;
    let runs_at_once = spec.is_indexed() && spec.parallelism > 1 && spec.completions == Some(spec.parallelism);
    if !runs_at_once || pod.has("spec.schedulingGroup") {
        return Ok(());
    }
    let owner = OwnerReference::controller(&Job::RESOURCE, metadata);
    let policy = json!({"gang": {"minCount": spec.parallelism}});
    let template = format!("{:.LONGEST_TEMPLATE_PREFIX$}-pgt-0", metadata.name.as_str());
    let name = format!("{}-{}", metadata.name, names::safe_encode(&format!("{:.8}", metadata.uid.as_str())));
    let workload = match find(client, &WORKLOADS, job, &name).await? {
        Some(workload) => workload,
        None if !is_new(job) => return Ok(()),
        None => {
            let spec = json!({
                "controllerRef": {"apiGroup": "batch", "kind": "Job", "name": metadata.name},
                "podGroupTemplates": [{"name": template, "schedulingPolicy": policy}],
            });
            create(client, recorder, &WORKLOADS, job, json!({"name": name, "ownerReferences": [owner]}), spec).await?
        }
    };
    let name = format!("{name}-{template}");
    let group = match find(client, &PodGroupView::RESOURCE, job, &name).await? {
        Some(group) => group,
        None => {
            let metadata = json!({"name": name, "ownerReferences": [owner, reference(&WORKLOADS, &workload)]});
            let source = json!({"workload": {"workloadName": workload.name, "podGroupTemplateName": template}});
            let spec = json!({"podGroupTemplateRef": source, "schedulingPolicy": policy});
            create(client, recorder, &PodGroupView::RESOURCE, job, metadata, spec).await?
        }
    };
    pod.set_at("spec.schedulingGroup.podGroupName", name);
    pod.ensure_array("metadata.ownerReferences").push(json!(reference(&PodGroupView::RESOURCE, &group)));
    Ok(())
}

/// A reference to an owner that neither controls its dependent nor waits for it.
fn reference(resource: &Resource, owner: &Meta) -> OwnerReference {
    OwnerReference { controller: None, block_owner_deletion: None, ..OwnerReference::controller(resource, owner) }
}

async fn find(client: &Client, resource: &Resource, job: &Job, name: &str) -> Result<Option<Meta>> {
    let reply = unless_gone(client.api(resource, &job.metadata.namespace).get(name).await)?;
    Ok(reply.map(|reply| reply.json::<MetadataOnly>()).transpose()?.map(|object| object.meta))
}

async fn create(
    client: &Client,
    recorder: &Recorder,
    resource: &Resource,
    job: &Job,
    metadata: Value,
    spec: Value,
) -> Result<Meta> {
    let (kind, about) = (&resource.kind, ObjectRef::of(job));
    let object = json!({"apiVersion": resource.api_version, "kind": kind, "metadata": metadata, "spec": spec});
    let reply = client.api(resource, &job.metadata.namespace).create(&object).await.inspect_err(|error| {
        recorder.warning(about.clone(), "FailedCreate", format!("Error creating {kind}: {error}"));
    })?;
    let created = reply.json::<MetadataOnly>()?.meta;
    let message = format!("Created {kind} {} for Job {}", created.name, job.metadata.name);
    recorder.normal(about, &format!("{kind}Created"), message);
    Ok(created)
}
