//! The enabled plugins, in order.

use keelson_primitives::{FeatureGates, Status};
use serde_json::Value;

use crate::default_class::{DEFAULT_INGRESS_CLASS, DEFAULT_STORAGE_CLASS};
use crate::limit_ranger::LimitRanger;
use crate::namespace_lifecycle::NamespaceLifecycle;
use crate::pod_group::PodGroups;
use crate::pod_resize::PodResizeValidator;
use crate::pod_security::PodSecurityLabels;
use crate::priority::Priority;
use crate::runtime_class::RuntimeClass;
use crate::service_account::ServiceAccount;
use crate::storage::{PersistentVolumeClaimResize, StorageObjectInUseProtection};
use crate::taints::{DefaultTolerationSeconds, TaintNodesByCondition};
use crate::topology_labels::PodTopologyLabels;
use crate::{Mutation, Plugin, Request};

/// Runs plugins one after another. The first refusal ends the request.
pub struct Chain(Vec<Box<dyn Plugin>>);

impl Default for Chain {
    fn default() -> Self {
        Self::new(&FeatureGates::default())
    }
}

impl Chain {
    /// The plugins that are on by default, in upstream's order.
    pub fn new(gates: &FeatureGates) -> Self {
        let mut plugins: Vec<Box<dyn Plugin>> = vec![
            Box::new(NamespaceLifecycle),
            Box::new(LimitRanger),
            Box::new(ServiceAccount),
            Box::new(TaintNodesByCondition),
            Box::new(PodSecurityLabels),
            Box::new(Priority::new(gates)),
            Box::new(DefaultTolerationSeconds),
            Box::new(DEFAULT_STORAGE_CLASS),
            Box::new(StorageObjectInUseProtection),
            Box::new(PodGroups),
            Box::new(PersistentVolumeClaimResize),
            Box::new(RuntimeClass),
            Box::new(DEFAULT_INGRESS_CLASS),
        ];
        if gates.enabled("PodTopologyLabelsAdmission") {
            plugins.push(Box::new(PodTopologyLabels));
        }
        plugins.push(Box::new(PodResizeValidator));
        Self(plugins)
    }

    /// Lets every plugin edit `object`.
    pub async fn mutate(&self, request: &Request<'_>, object: &mut Value) -> Result<Mutation, Status> {
        let mut outcome = Mutation::Unchanged;
        for plugin in &self.0 {
            if plugin.handles(request) && plugin.mutate(request, object).await? == Mutation::Changed {
                outcome = Mutation::Changed;
            }
        }
        Ok(outcome)
    }

    /// Lets every plugin refuse `object`.
    pub async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        for plugin in &self.0 {
            if plugin.handles(request) {
                plugin.validate(request, object).await?;
            }
        }
        Ok(())
    }
}
