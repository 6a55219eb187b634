//! ValidatingAdmissionPolicy: evaluates the validations, and denies, warns or audits as each binding says.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use keelson_expressions::{Bindings, Budget, Error, Value as Cel};
use keelson_primitives::Status;
use serde_json::{Value, json};

use super::compiled::{Binding, Fault, Policy, Validation};
use super::invocations::{self, Inputs, Invocation, Misconfigured};
use crate::admission::Attributes;

const MAX_MESSAGE_BYTES: usize = 5 * 1024;
const MAX_ANNOTATION_BYTES: usize = 10 * 1024;
const MAX_AUDITED_FAILURES: usize = 50;
const FAILURES_ANNOTATION: &str = "validation.policy.admission.k8s.io/validation_failure";

/// Shows the final object to every validating policy. The first denial is the answer, but all of them warn and audit.
pub async fn validate(attributes: &Attributes<'_>, object: &Value) -> Result<(), Status> {
    let server = attributes.call.server;
    let policies = server.policies.validating.current(server);
    let found = invocations::find(&policies, attributes, object).await;
    if found.is_empty() {
        return Ok(());
    }
    let namespace = attributes.namespace_object();
    let mut outcome = Outcome { attributes, denial: None, audited: Vec::new(), annotations: BTreeMap::new() };
    for invocation in found {
        let invocation = match invocation {
            Ok(invocation) => invocation,
            Err(Misconfigured { policy, binding, message }) => {
                outcome.deny(policy, binding, &message, "");
                continue;
            }
        };
        let view = match attributes.view(&invocation.version, object).await {
            Ok(view) => view,
            Err(_) if invocation.policy.ignores_failure() => continue,
            Err(status) => {
                let message =
                    format!("failed to configure binding: failed to convert object version: {}", status.message);
                outcome.deny(invocation.policy, Some(invocation.binding), &message, "");
                continue;
            }
        };
        for parameter in &invocation.parameters {
            let started = Instant::now();
            let findings =
                examine(invocation.policy, &Inputs { attributes, view: &view, parameter, namespace: &namespace }).await;
            outcome.take(&invocation, findings, started.elapsed());
            // Evaluation does not wait, so nothing else would let other requests in, or this one time out.
            tokio::task::coop::consume_budget().await;
        }
    }
    outcome.finish()
}

/// What one evaluation of a policy found.
#[derive(Default)]
struct Findings<'a> {
    /// With the index of the validation.
    failures: Vec<(usize, Failure<'a>)>,
    /// Keys and values.
    annotations: Vec<Result<(&'a str, String), Fault>>,
}

enum Failure<'a> {
    Violated { message: String, reason: &'a str },
    Faulty(Fault),
}

async fn examine<'a>(policy: &'a Policy, inputs: &Inputs<'_>) -> Findings<'a> {
    let findings = match policy.conditions.hold(inputs.attributes, inputs.view, inputs.parameter).await {
        Ok(false) => Ok(Findings::default()),
        Ok(true) => inputs.attributes.settle(|| evaluate(policy, inputs)).await.map_err(Fault::from),
        Err(message) => Err(Fault::invalid(message)),
    };
    findings.unwrap_or_else(|fault| Findings { failures: vec![(0, Failure::Faulty(fault))], ..Findings::default() })
}

fn evaluate<'a>(policy: &'a Policy, inputs: &Inputs<'_>) -> Result<Findings<'a>, Error> {
    let (bindings, mut budget, mut findings) = (inputs.bindings(), Budget::default(), Findings::default());
    for (index, validation) in policy.validations.iter().enumerate() {
        let failure = match validation.rule.evaluate(&bindings, &mut budget)? {
            Ok(Cel::Bool(true)) => continue,
            Ok(_) => match explain(validation, &bindings, &mut budget) {
                Ok(message) => Failure::Violated { message, reason: &validation.reason },
                Err(Error::Pending) => return Err(Error::Pending),
                Err(error) => {
                    Failure::Faulty(Fault { message: format!("failed messageExpression: {error}"), ..error.into() })
                }
            },
            Err(fault) => Failure::Faulty(fault),
        };
        findings.failures.push((index, failure));
    }
    let mut budget = Budget::default();
    for (key, expression) in &policy.annotations {
        findings.annotations.extend(match expression.evaluate(&bindings, &mut budget)? {
            Ok(value) => value
                .as_str()
                .map(str::trim)
                .filter(|text| !text.is_empty())
                .map(|text| Ok((key.as_str(), text[..text.floor_char_boundary(MAX_ANNOTATION_BYTES)].to_owned()))),
            Err(fault) => Some(Err(fault)),
        });
    }
    Ok(findings)
}

/// The computed message if it is one short line, and otherwise the fixed one.
fn explain<'a>(validation: &'a Validation, bindings: &Bindings<'a>, budget: &mut Budget) -> Result<String, Error> {
    let computed = validation.message_expression.as_ref().map(|it| it.evaluate(bindings, budget)).transpose()?;
    let computed = computed.and_then(Result::ok);
    let text = computed.as_ref().and_then(Cel::as_str).map(str::trim);
    let text = text.filter(|text| (1..=MAX_MESSAGE_BYTES).contains(&text.len()) && !text.contains('\n'));
    Ok(text.unwrap_or(&validation.message).to_owned())
}

/// What the policies so far make of a request.
struct Outcome<'a> {
    attributes: &'a Attributes<'a>,
    denial: Option<Status>,
    audited: Vec<Value>,
    /// The distinct values of each key.
    annotations: BTreeMap<String, Vec<String>>,
}

impl Outcome<'_> {
    fn take(&mut self, invocation: &Invocation<'_>, findings: Findings<'_>, took: Duration) {
        let Invocation { policy, binding, .. } = *invocation;
        let checks = &self.attributes.call.server.policies.validating.checks;
        let count = |error_type, action| checks.observe((&policy.name, &binding.name), error_type, action, took);
        for (index, failure) in findings.failures {
            let (message, reason, error_type) = match failure {
                Failure::Violated { message, reason } => (message, reason, "no_error"),
                Failure::Faulty(fault) if policy.ignores_failure() => {
                    count(fault.error_type, "allow");
                    continue;
                }
                Failure::Faulty(fault) => (fault.message, "", fault.error_type),
            };
            for action in &binding.actions {
                match action.as_str() {
                    "Warn" => {
                        let (policy, binding) = (&policy.name, &binding.name);
                        self.attributes.request.origin.warn(format!(
                            "Validation failed for ValidatingAdmissionPolicy '{policy}' with binding '{binding}': {message}"
                        ));
                        count(error_type, "warn");
                    }
                    "Audit" => {
                        if self.audited.len() < MAX_AUDITED_FAILURES {
                            self.audited.push(json!({
                                "message": message, "policy": policy.name, "binding": binding.name,
                                "expressionIndex": index, "validationActions": binding.actions,
                            }));
                        }
                        count(error_type, "audit");
                    }
                    _ => {
                        self.deny(policy, Some(binding), &message, reason);
                        count(error_type, "deny");
                    }
                }
            }
        }
        for annotation in findings.annotations {
            match annotation {
                Ok((key, value)) => {
                    let values = self.annotations.entry(format!("{}/{key}", policy.name)).or_default();
                    if !values.contains(&value) {
                        values.push(value);
                    }
                }
                Err(_) if policy.ignores_failure() => {}
                // As upstream, whatever the binding's actions are.
                Err(fault) => {
                    self.deny(policy, Some(binding), &fault.message, "");
                    count(fault.error_type, "deny");
                }
            }
        }
    }

    fn deny(&mut self, policy: &Policy, binding: Option<&Binding>, why: &str, reason: &str) {
        self.denial.get_or_insert_with(|| {
            let binding = binding.map(|binding| format!(" with binding '{}'", binding.name)).unwrap_or_default();
            let message = format!("ValidatingAdmissionPolicy '{}'{binding} denied request: {why}", policy.name);
            let (code, reason) = match reason {
                "Forbidden" => (403, "Forbidden"),
                "RequestEntityTooLarge" => (413, "RequestEntityTooLarge"),
                _ => (422, "Invalid"),
            };
            Status { code, reason: reason.into(), ..self.attributes.forbidden(&message) }.with_cause("", message, "")
        });
    }

    fn finish(self) -> Result<(), Status> {
        let origin = self.attributes.request.origin;
        self.annotations.iter().for_each(|(key, values)| origin.annotate(key, &values.join(", ")));
        if !self.audited.is_empty() {
            origin.annotate(FAILURES_ANNOTATION, &Value::Array(self.audited));
        }
        self.denial.map_or(Ok(()), Err)
    }
}
