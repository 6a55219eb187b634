//! MutatingAdmissionPolicy: applies each mutation in turn to the result of the one before.

use std::time::Instant;

use keelson_expressions::Budget;
use keelson_primitives::{JsonExt, Status};
use keelson_schema::normalize;
use serde_json::Value;

use super::compiled::{Binding, Fault, Mutation, Policy};
use super::invocations::{self, Inputs, Invocation, Misconfigured};
use super::patches;
use crate::admission::{Attributes, Reinvocation, Version};
use crate::wire::encode::builtin_type;

/// One round of the mutating policies.
pub async fn mutate(
    attributes: &Attributes<'_>,
    object: &mut Value,
    reinvocation: &mut Reinvocation,
) -> Result<(), Status> {
    let server = attributes.call.server;
    let policies = server.policies.mutating.current(server);
    let mut round = Round { attributes, namespace: Value::Null, denial: None };
    let mut invocations = Vec::new();
    for found in invocations::find(&policies, attributes, object).await {
        match found {
            Ok(invocation) => invocations.push(invocation),
            Err(Misconfigured { policy, binding, message }) => round.fail(policy, binding, &message, "Forbidden"),
        }
    }
    // A deletion has nothing to change.
    if !invocations.is_empty() && !object.is_null() {
        round.namespace = attributes.namespace_object();
        for invocation in &invocations {
            let Invocation { policy, binding, is_static, .. } = invocation;
            for parameter in &invocation.parameters {
                let (namespace, name) = (parameter.namespace(), parameter.name());
                let key = format!("policy/{is_static}/{}/{}/{namespace}/{name}", policy.name, binding.name);
                if !reinvocation.skips(&key)
                    && let Some(changed) = round.invoke(invocation, parameter, object).await?
                {
                    reinvocation.ran(&key, changed, policy.is_reinvoked_if_needed());
                }
            }
        }
    }
    round.denial.map_or(Ok(()), Err)
}

struct Round<'a> {
    attributes: &'a Attributes<'a>,
    namespace: Value,
    /// Has a cause for each failure.
    denial: Option<Status>,
}

impl Round<'_> {
    /// Whether the object changed, or `None` if the policy did not apply.
    async fn invoke(
        &mut self,
        invocation: &Invocation<'_>,
        parameter: &Value,
        object: &mut Value,
    ) -> Result<Option<bool>, Status> {
        let (attributes, Invocation { policy, binding, version, .. }) = (self.attributes, invocation);
        let applies = match attributes.view(version, object).await {
            Ok(view) => policy.conditions.hold(attributes, &view, parameter).await,
            Err(status) => Err(format!("failed to convert object version: {}", status.message)),
        };
        if !applies.inspect_err(|why| self.fail(policy, Some(binding), why, "Invalid")).unwrap_or(false) {
            return Ok(None);
        }
        let mut original = None;
        for mutation in &policy.mutations {
            let started = Instant::now();
            let view = attributes.view(version, object).await?;
            let inputs = Inputs { attributes, view: &view, parameter, namespace: &self.namespace };
            let patched = patch(mutation, version, &inputs).await?;
            let error_type = patched.as_ref().map_or_else(|fault| fault.error_type, |_| "no_error");
            let checks = &attributes.call.server.policies.mutating.checks;
            checks.observe((&policy.name, &binding.name), error_type, "", started.elapsed());
            match patched {
                Ok(patched) if patched == *view.object => {}
                Ok(patched) => {
                    drop(view);
                    let adopted = attributes.adopt(version, patched).await?;
                    original.get_or_insert(std::mem::replace(object, adopted));
                }
                Err(fault) => self.fail(policy, Some(binding), &fault.message, "Invalid"),
            }
            // Evaluation does not wait, so nothing else would let other requests in, or this one time out.
            tokio::task::coop::consume_budget().await;
        }
        Ok(Some(original.is_some_and(|original| original != *object)))
    }

    fn fail(&mut self, policy: &Policy, binding: Option<&Binding>, why: &str, reason: &'static str) {
        if policy.ignores_failure() {
            return;
        }
        let message = match binding {
            Some(binding) => format!("policy '{}' with binding '{}' denied request: {why}", policy.name, binding.name),
            None => format!("policy {:?} denied request: {why}", policy.name),
        };
        let first = || Status { reason: reason.into(), message: message.clone(), ..self.attributes.forbidden("") };
        self.denial = Some(self.denial.take().unwrap_or_else(first).with_cause("", message, ""));
    }
}

/// The object in the view after one mutation. The outer error ends the request, whatever the failure policy.
async fn patch(mutation: &Mutation, version: &Version, inputs: &Inputs<'_>) -> Result<Result<Value, Fault>, Status> {
    let types = version.types(inputs.attributes.call);
    let is_own_kind = types.api_version == version.served.api_version && types.kind == &*version.served.resource.kind;
    let ty = if is_own_kind { version.served.ty() } else { builtin_type(types.api_version, types.kind) }?;
    let (Mutation::ApplyConfiguration(expression) | Mutation::JsonPatch(expression)) = mutation;
    let evaluate = || {
        Ok(expression.evaluate(&inputs.bindings(), &mut Budget::default())?.and_then(|value| {
            let patched = match mutation {
                Mutation::ApplyConfiguration(_) => patches::apply_configuration(ty, &inputs.view.object, &value),
                Mutation::JsonPatch(_) => patches::json_patch(&inputs.view.object, &value),
            };
            patched.map_err(Fault::invalid)
        }))
    };
    let mut patched = inputs.attributes.settle(evaluate).await.unwrap_or_else(|error| Err(error.into()));
    // A custom resource is pruned instead.
    if let Ok(patched) = &mut patched
        && (version.served.custom.is_none() || !is_own_kind)
    {
        let dropped = normalize(ty, patched).map_err(Status::internal)?.strict_errors(&[]);
        if !dropped.is_empty() {
            return Err(Status::internal(format!("strict decoding error: {}", dropped.join(", "))));
        }
    }
    Ok(patched)
}
