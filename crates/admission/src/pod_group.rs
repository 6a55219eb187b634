//! Protects a new PodGroup from early deletion, and checks that the template it names exists.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use crate::storage::add_finalizer;
use crate::{Mutation, Operation, Plugin, Request};

pub const POD_GROUPS: &str = "podgroups.scheduling.k8s.io";

pub struct PodGroupProtection;

#[async_trait]
impl Plugin for PodGroupProtection {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, POD_GROUPS)
    }

    async fn mutate(&self, _: &Request<'_>, group: &mut Value) -> Result<Mutation, Status> {
        Ok(add_finalizer(group, "scheduling.k8s.io/podgroup-protection"))
    }
}

pub struct PodGroupWorkloadExists;

#[async_trait]
impl Plugin for PodGroupWorkloadExists {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, POD_GROUPS)
    }

    async fn validate(&self, request: &Request<'_>, group: &Value) -> Result<(), Status> {
        let reference = group.at("spec.podGroupTemplateRef.workload");
        if reference.is_null() {
            return Ok(());
        }
        let (name, template) = (reference.str_at("workloadName"), reference.str_at("podGroupTemplateName"));
        let has_template = |workload: &Value| {
            workload.items_at("spec.podGroupTemplates").iter().any(|it| it.str_at("name") == template)
        };
        let why = match request.cluster.get("workloads.scheduling.k8s.io", request.namespace, name) {
            None => format!("Workload {name:?} not found"),
            Some(workload) if has_template(&workload) => return Ok(()),
            Some(_) => format!("PodGroupTemplate {template:?} not found in Workload {name:?}"),
        };
        Err(request.forbid(group, format_args!("PodGroup rejected: {why}")))
    }
}
