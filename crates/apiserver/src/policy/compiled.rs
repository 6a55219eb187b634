//! Policies and bindings, ready to run.

use keelson_expressions::{Bindings, Budget, Error, Program, Value as Cel};
use keelson_kinds::validation::environments::{Compiler, Purpose};
use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::admission::{Conditions, Criteria};

/// A policy of either phase.
pub struct Policy {
    pub name: String,
    spec: Value,
    pub criteria: Criteria,
    pub conditions: Conditions,
    pub validations: Vec<Validation>,
    /// Keys and values.
    pub annotations: Vec<(String, Expression)>,
    pub mutations: Vec<Mutation>,
}

pub struct Validation {
    pub rule: Expression,
    pub message_expression: Option<Expression>,
    /// For when the expression gives none.
    pub message: String,
    pub reason: String,
}

pub enum Mutation {
    ApplyConfiguration(Expression),
    JsonPatch(Expression),
}

impl Policy {
    pub fn compile(object: &Value) -> Self {
        let spec = object.at("spec");
        let mut compiler = Compiler::new(spec.opt_at("paramKind").is_some());
        for variable in spec.items_at("variables") {
            // Reading a variable that did not compile is an error of the expression that does so.
            _ = compiler.define(variable.str_at("name"), variable.str_at("expression"));
        }
        let compile = |purpose, source: &str| {
            Expression(compiler.compile(purpose, source).map_err(|error| format!("compilation error: {error}")))
        };
        let validation = |it: &Value| Validation {
            rule: compile(Purpose::Validation, it.str_at("expression")),
            message_expression: it
                .has("messageExpression")
                .then(|| compile(Purpose::Message, it.str_at("messageExpression"))),
            message: match it.str_at("message").trim() {
                "" => format!("failed expression: {}", it.str_at("expression").trim()),
                message => message.to_owned(),
            },
            reason: it.str_at("reason").to_owned(),
        };
        let annotation =
            |it: &Value| (it.str_at("key").to_owned(), compile(Purpose::AuditAnnotation, it.str_at("valueExpression")));
        let mutation = |it: &Value| match it.str_at("patchType") {
            "JSONPatch" => Mutation::JsonPatch(compile(Purpose::JsonPatch, it.str_at("jsonPatch.expression"))),
            _ => Mutation::ApplyConfiguration(compile(
                Purpose::ApplyConfiguration,
                it.str_at("applyConfiguration.expression"),
            )),
        };
        Self {
            name: object.name().to_owned(),
            spec: spec.clone(),
            criteria: Criteria::new(spec.at("matchConstraints")),
            conditions: Conditions::compile(spec.items_at("matchConditions"), &compiler),
            validations: spec.items_at("validations").iter().map(validation).collect(),
            annotations: spec.items_at("auditAnnotations").iter().map(annotation).collect(),
            mutations: spec.items_at("mutations").iter().map(mutation).collect(),
        }
    }

    pub fn is_compiled_from(&self, object: &Value) -> bool {
        self.name == object.name() && self.spec == *object.at("spec")
    }

    /// The `apiVersion` and `kind` of the parameters.
    pub fn parameter_kind(&self) -> Option<(&str, &str)> {
        self.spec.opt_at("paramKind").map(|kind| (kind.str_at("apiVersion"), kind.str_at("kind")))
    }

    pub fn ignores_failure(&self) -> bool {
        self.spec.str_at("failurePolicy") == "Ignore"
    }

    pub fn is_reinvoked_if_needed(&self) -> bool {
        self.spec.str_at("reinvocationPolicy") == "IfNeeded"
    }
}

pub struct Binding {
    pub name: String,
    /// `None` takes all that the policy does.
    pub criteria: Option<Criteria>,
    /// The `paramRef`, or `null`.
    pub parameters: Value,
    pub actions: Vec<String>,
}

impl Binding {
    pub fn new(object: &Value) -> Self {
        Self {
            name: object.name().to_owned(),
            criteria: object.opt_at("spec.matchResources").map(Criteria::new),
            parameters: object.at("spec.paramRef").clone(),
            actions: object.strings_at("spec.validationActions").map(str::to_owned).collect(),
        }
    }
}

/// Why a policy came to no result. Its `failurePolicy` says what follows.
#[derive(Clone)]
pub struct Fault {
    pub message: String,
    /// The label in metrics.
    pub error_type: &'static str,
}

impl Fault {
    pub fn invalid(message: String) -> Self {
        Self { message, error_type: "invalid_error" }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let error_type = if error == Error::OutOfBudget { "out_of_budget" } else { "invalid_error" };
        Self { message: error.to_string(), error_type }
    }
}

/// One that does not compile can have been stored by another release. It fails each time that it is needed.
pub struct Expression(Result<Program, String>);

impl Expression {
    /// The outer error ends the whole evaluation: the budget is spent, or an authorizer must be asked first.
    pub fn evaluate<'a>(
        &'a self,
        bindings: &Bindings<'a>,
        budget: &mut Budget,
    ) -> Result<Result<Cel<'a>, Fault>, Error> {
        let program = match &self.0 {
            Ok(program) => program,
            Err(message) => return Ok(Err(Fault { message: message.clone(), error_type: "compile_error" })),
        };
        match program.evaluate(bindings, budget) {
            Ok(value) => Ok(Ok(value)),
            Err(error @ (Error::Pending | Error::OutOfBudget)) => Err(error),
            Err(error) => {
                Ok(Err(Fault::invalid(format!("expression '{}' resulted in error: {error}", program.source()))))
            }
        }
    }
}
