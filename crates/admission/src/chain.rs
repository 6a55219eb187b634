//! The enabled plugins, in order.

use keelson_primitives::Status;
use serde_json::Value;

use crate::namespace_lifecycle::NamespaceLifecycle;
use crate::{Mutation, Plugin, Request};

/// Runs plugins one after another. The first refusal ends the request.
pub struct Chain(Vec<Box<dyn Plugin>>);

impl Default for Chain {
    /// The plugins that are on by default.
    fn default() -> Self {
        Self(vec![Box::new(NamespaceLifecycle)])
    }
}

impl Chain {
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
