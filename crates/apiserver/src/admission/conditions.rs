//! Runs CEL over a request: its variables, its authorizer and match conditions.

use keelson_auth::{Access, UserInfo};
use keelson_expressions::library::{self, Decision, Principal, Question, Resource, Target};
use keelson_expressions::{Bindings, Budget, Error, Program};
use keelson_kinds::validation::environments::{Compiler, Purpose};
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{Attributes, View};

impl Attributes<'_> {
    /// `object`, `oldObject`, `request` and `authorizer`.
    pub fn bindings<'v>(&self, view: &'v View<'_>) -> Bindings<'v> {
        let target = &self.call.target;
        let resource = Resource {
            group: target.group.into(),
            resource: target.resource.into(),
            subresource: target.subresource.into(),
            namespace: self.namespace().into(),
            name: self.name().into(),
            ..Resource::default()
        };
        Bindings::new()
            .json("object", &view.object)
            .json("oldObject", &view.old)
            .json("request", &view.request)
            .value("authorizer", library::authorizer(self.answers.clone()))
            .value("authorizer.requestResource", library::request_resource(self.answers.clone(), resource))
    }

    /// Repeats `evaluate` until every authorization check that it makes has been answered.
    pub async fn settle<T>(&self, mut evaluate: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        loop {
            let question = match evaluate() {
                Err(Error::Pending) => self.answers.take_open().ok_or(Error::Pending)?,
                outcome => return outcome,
            };
            let decision = self.decide(&question).await;
            self.answers.record(question, decision);
        }
    }

    async fn decide(&self, Question { principal, verb, target }: &Question) -> Decision {
        let user = match principal {
            Principal::Requester => self.call.user.clone(),
            Principal::ServiceAccount { namespace, name } => {
                UserInfo::named(&format!("system:serviceaccount:{namespace}:{name}"))
            }
        };
        let access = match target {
            Target::Path(path) => Access { verb, path, ..Access::default() },
            Target::Resource(Resource {
                group,
                resource,
                subresource,
                namespace,
                name,
                field_selector,
                label_selector,
            }) => {
                let (version, path) = ("*", "");
                Access {
                    verb,
                    group,
                    version,
                    resource,
                    subresource,
                    namespace,
                    name,
                    path,
                    field_selector,
                    label_selector,
                }
            }
        };
        let decision = self.call.server.authorizer.decide(&user, &access).await;
        Decision { allowed: decision.is_allowed(), reason: decision.reason, error: decision.error }
    }
}

/// The `matchConditions` of a webhook or a policy.
pub struct Conditions(Vec<Result<Program, String>>);

impl Conditions {
    /// One that does not compile fails whenever it is evaluated.
    pub fn compile(conditions: &[Value], compiler: &Compiler) -> Self {
        let compile = |condition: &Value| {
            let program = compiler.compile(Purpose::MatchCondition, condition.str_at("expression"));
            program.map_err(|error| format!("compilation error: {error}"))
        };
        Self(conditions.iter().map(compile).collect())
    }

    /// Whether all hold. One that is false outweighs any that fail.
    pub async fn hold(&self, attributes: &Attributes<'_>, view: &View<'_>, params: &Value) -> Result<bool, String> {
        if self.0.is_empty() {
            return Ok(true);
        }
        let evaluate =
            || self.faults(&attributes.bindings(view).json("params", params).json("namespaceObject", &Value::Null));
        match attributes.settle(evaluate).await.map_err(|error| error.to_string())?.as_deref() {
            None => Ok(false),
            Some([]) => Ok(true),
            Some([only]) => Err(only.clone()),
            Some(several) => Err(format!("[{}]", several.join(", "))),
        }
    }

    /// Why some conditions have no value, or `None` if one is false.
    fn faults<'a>(&'a self, bindings: &Bindings<'a>) -> Result<Option<Vec<String>>, Error> {
        let (mut budget, mut faults) = (Budget::new(Budget::MATCH_CONDITIONS), Vec::new());
        for condition in &self.0 {
            match condition.as_ref().map(|program| (program.source(), program.evaluate(bindings, &mut budget))) {
                Ok((_, Ok(value))) if value.as_bool() == Some(false) => return Ok(None),
                Ok((_, Ok(_))) => {}
                Ok((_, Err(error @ (Error::Pending | Error::OutOfBudget)))) => return Err(error),
                Ok((source, Err(error))) => faults.push(format!("expression '{source}' resulted in error: {error}")),
                Err(fault) => faults.push(fault.clone()),
            }
        }
        Ok(Some(faults))
    }
}
