//! Holds pods to the Pod Security Standards that their namespace chooses. Templates of pods draw only warnings.

mod namespaces;
mod policy;

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use keelson_rules::pod_security::Standard;
use serde_json::Value;

pub use self::policy::Configuration;
use crate::{Operation, Plugin, Request};

const ENFORCED: &str = "pod-security.kubernetes.io/enforce-policy";
const VIOLATIONS: &str = "pod-security.kubernetes.io/audit-violations";
const EXEMPT: &str = "pod-security.kubernetes.io/exempt";
const ERROR: &str = "pod-security.kubernetes.io/error";

pub struct PodSecurity(pub Configuration);

/// Where the objects of `resource` keep a pod template.
fn template_path(resource: &str) -> Option<&'static str> {
    match resource {
        "podtemplates" => Some("template"),
        "cronjobs.batch" => Some("spec.jobTemplate.spec.template"),
        "daemonsets.apps"
        | "deployments.apps"
        | "jobs.batch"
        | "replicasets.apps"
        | "replicationcontrollers"
        | "statefulsets.apps" => Some("spec.template"),
        _ => None,
    }
}

#[async_trait]
impl Plugin for PodSecurity {
    fn handles(&self, request: &Request<'_>) -> bool {
        matches!(request.operation, Operation::Create | Operation::Update)
            && match request.resource {
                // Listed by exception, so that a new way to change a pod is checked.
                "pods" => !matches!(request.subresource, "status" | "binding" | "eviction"),
                other => request.subresource.is_empty() && (other == "namespaces" || template_path(other).is_some()),
            }
    }

    async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        match request.resource {
            "namespaces" => self.check_namespace(request, object),
            resource => self.check_pod(request, template_path(resource).map_or(object, |path| object.at(path))),
        }
    }
}

impl PodSecurity {
    fn check_pod(&self, request: &Request<'_>, pod: &Value) -> Result<(), Status> {
        let (origin, is_template) = (request.origin, request.resource != "pods");
        let exemptions = [
            ("namespace", self.exempts_namespace(request.namespace)),
            ("user", self.0.exemptions.usernames.contains(&request.user.name)),
            ("runtimeClass", self.exempts_runtime_class(pod)),
        ];
        if let Some((ground, _)) = exemptions.iter().find(|(_, applies)| *applies) {
            origin.annotate(EXEMPT, ground);
            return Ok(());
        }
        // A pod that was let in can still be labelled, finalized and deleted after the rules tighten.
        if pod.is_null() || (!is_template && request.old.is_some_and(|old| runs_the_same(pod, old))) {
            return Ok(());
        }
        let label = |key: &str| request.cluster.label("namespaces", request.namespace, key);
        let (policy, faults) = self.0.defaults.for_labels(label);
        if !faults.is_empty() {
            origin.annotate(ERROR, &format_args!("Failed to parse policy: {}", policy::field_errors(faults)));
        }
        let complaint = |standard: Standard| {
            let violations: Vec<_> = standard.violations(pod).iter().map(ToString::to_string).collect();
            (!violations.is_empty()).then(|| format!("PodSecurity \"{standard}\": {}", violations.join(", ")))
        };
        if let Some(complaint) = complaint(policy.audit) {
            origin.annotate(VIOLATIONS, &format_args!("would violate {complaint}"));
        }
        if !is_template {
            origin.annotate(ENFORCED, &policy.enforce);
            if let Some(complaint) = complaint(policy.enforce) {
                return Err(request.forbid(pod, format_args!("violates {complaint}")));
            }
        }
        if (is_template || policy.warn != policy.enforce)
            && let Some(complaint) = complaint(policy.warn)
        {
            origin.warn(format!("would violate {complaint}"));
        }
        Ok(())
    }

    fn exempts_namespace(&self, name: &str) -> bool {
        self.0.exemptions.namespaces.iter().any(|exempt| exempt == name)
    }

    fn exempts_runtime_class(&self, pod: &Value) -> bool {
        self.0.exemptions.runtime_classes.iter().any(|exempt| exempt == pod.str_at("spec.runtimeClassName"))
    }
}

/// Whether an update neither adds a container nor changes an image. Nothing else that is checked can change.
fn runs_the_same(pod: &Value, old: &Value) -> bool {
    ["spec.containers", "spec.initContainers", "spec.ephemeralContainers"].iter().all(|list| {
        let (new, old) = (pod.items_at(list), old.items_at(list));
        new.len() == old.len() && new.iter().zip(old).all(|(new, old)| new.at("image") == old.at("image"))
    })
}
