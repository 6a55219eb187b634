//! Which policies a request concerns, through which bindings and with which parameters.

use keelson_expressions::Bindings;
use serde_json::Value;

use super::active::Bound;
use super::compiled::{Binding, Policy};
use super::{GROUP, parameters};
use crate::admission::{Attributes, Version, View};

/// One policy with one binding, to be evaluated once for each of the parameters.
pub struct Invocation<'a> {
    pub policy: &'a Policy,
    pub binding: &'a Binding,
    pub version: Version,
    pub parameters: Vec<Value>,
    pub is_static: bool,
}

/// A policy or a binding that cannot be evaluated, and whose failure is not to be ignored.
pub struct Misconfigured<'a> {
    pub policy: &'a Policy,
    pub binding: Option<&'a Binding>,
    pub message: String,
}

/// In the order of `policies`.
pub async fn find<'a>(
    policies: &'a [Bound],
    attributes: &Attributes<'_>,
    object: &Value,
) -> Vec<Result<Invocation<'a>, Misconfigured<'a>>> {
    let mut found = Vec::new();
    if attributes.is_review() {
        return found;
    }
    // A policy from the API could otherwise prevent its own repair.
    let resource = &attributes.call.served.resource;
    let is_about_policies = &*resource.group == GROUP && resource.kind.contains("AdmissionPolicy");
    for Bound { policy, bindings, is_static } in policies.iter().filter(|it| it.is_static || !is_about_policies) {
        let policy = &**policy;
        let failure = |binding: Option<&'a Binding>, why: String| {
            let message = format!("failed to configure {}: {why}", binding.map_or("policy", |_| "binding"));
            (!policy.ignores_failure()).then_some(Err(Misconfigured { policy, binding, message }))
        };
        let version = match policy.criteria.select(attributes, object) {
            Ok(Some(version)) => version,
            Ok(None) => continue,
            Err(status) => {
                found.extend(failure(None, status.message));
                continue;
            }
        };
        let mut parameter_kind = None;
        if let Some((api_version, kind)) = policy.parameter_kind() {
            parameter_kind = attributes.call.server.registry.find_kind(api_version, kind);
            if parameter_kind.is_none() {
                let slash = if api_version.contains('/') { "" } else { "/" };
                let why =
                    format!("failed to find resource referenced by paramKind: '{slash}{api_version}, Kind={kind}'");
                found.extend(failure(None, why));
                continue;
            }
        }
        for binding in bindings {
            let parameters = match binding.criteria.as_ref().map(|criteria| criteria.select(attributes, object)) {
                Some(Ok(None)) => continue,
                Some(Err(status)) => Err(status.message),
                _ => {
                    parameters::collect(parameter_kind.as_deref(), &binding.parameters, attributes.request.namespace)
                        .await
                }
            };
            found.extend(match parameters {
                Ok(parameters) if parameters.is_empty() => None,
                Ok(parameters) => Some(Ok(Invocation {
                    policy,
                    binding,
                    version: version.clone(),
                    parameters,
                    is_static: *is_static,
                })),
                Err(why) => failure(Some(binding), why),
            });
        }
    }
    found
}

/// All that the expressions of one evaluation can read.
pub struct Inputs<'a> {
    pub attributes: &'a Attributes<'a>,
    pub view: &'a View<'a>,
    pub parameter: &'a Value,
    pub namespace: &'a Value,
}

impl<'a> Inputs<'a> {
    pub fn bindings(&self) -> Bindings<'a> {
        self.attributes.bindings(self.view).json("params", self.parameter).json("namespaceObject", self.namespace)
    }
}
