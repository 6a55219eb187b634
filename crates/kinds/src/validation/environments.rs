//! What the CEL expressions of the built-in kinds may refer to, and what they must evaluate to.
//!
//! Validation and evaluation both compile through here, so what is accepted can be run.

use std::sync::LazyLock;

use keelson_expressions::library::{AUTHORIZER, RESOURCE_CHECK};
use keelson_expressions::{CompileError, Declaration, Environment, Program, Type};

/// The place of an expression in a webhook or a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    MatchCondition,
    Variable,
    Validation,
    Message,
    AuditAnnotation,
    ApplyConfiguration,
    JsonPatch,
}

/// Compiles the expressions of one webhook or policy.
///
/// They may use `object`, `oldObject`, `request` and `namespaceObject`; `params` if the policy has a `paramKind`;
/// `authorizer` and `authorizer.requestResource`, except in a message; and `variables`, except in a match condition.
#[derive(Clone, Debug)]
pub struct Compiler {
    plain: Environment,
    with_variables: Environment,
}

impl Compiler {
    pub fn new(has_params: bool) -> Compiler {
        static SHARED: LazyLock<Environment> = LazyLock::new(|| {
            Environment::new()
                .variable("object", Declaration::dynamic())
                .variable("oldObject", Declaration::dynamic())
                .variable("request", request())
                .variable("namespaceObject", namespace())
        });
        let plain = if has_params { SHARED.clone().variable("params", Declaration::dynamic()) } else { SHARED.clone() };
        Compiler { with_variables: plain.clone().with_definitions(), plain }
    }

    /// Compiles the next of a policy's `variables`, for later expressions to use. One that does not compile is still
    /// declared, so that its fault is reported once; reading it is an error.
    pub fn define(&mut self, name: &str, source: &str) -> Result<(), CompileError> {
        let compiled = self.compile(Purpose::Variable, source);
        let program = compiled.clone().or_else(|_| Environment::new().compile("dyn({})['invalid variable']"))?;
        self.with_variables = std::mem::take(&mut self.with_variables).define(name, program);
        compiled.map(drop)
    }

    /// Compiles an expression and checks the type of its result. An error's text is the whole message.
    pub fn compile(&self, purpose: Purpose, source: &str) -> Result<Program, CompileError> {
        let program = compile(&self.environment(purpose), source)?;
        let result = program.result_type().to_string();
        let wanted = match (purpose, result.as_str()) {
            (Purpose::Variable, _) | (Purpose::AuditAnnotation, "string" | "null") => return Ok(program),
            (Purpose::AuditAnnotation, _) => "one of [string null_type]",
            (Purpose::MatchCondition | Purpose::Validation, _) => "bool",
            (Purpose::Message, _) => "string",
            (Purpose::ApplyConfiguration, _) => "Object",
            (Purpose::JsonPatch, _) => "list(JSONPatch)",
        };
        if result == wanted { Ok(program) } else { Err(wrong_result(wanted, &program)) }
    }

    /// The variables of an expression. Declaring `object` again gives it a type, as a policy's type check needs.
    pub fn environment(&self, purpose: Purpose) -> Environment {
        let authorized = |environment: &Environment| {
            let environment = environment.clone().variable("authorizer", Declaration::of(AUTHORIZER));
            environment.variable("authorizer.requestResource", Declaration::of(RESOURCE_CHECK))
        };
        match purpose {
            Purpose::MatchCondition => authorized(&self.plain),
            Purpose::Message => self.with_variables.clone(),
            Purpose::Variable | Purpose::Validation | Purpose::AuditAnnotation => authorized(&self.with_variables),
            Purpose::ApplyConfiguration | Purpose::JsonPatch => authorized(&self.with_variables).with_constructors(),
        }
    }
}

/// Compiles a selector of devices, which is about `device`.
pub fn compile_device_selector(source: &str) -> Result<Program, CompileError> {
    static DEVICE: LazyLock<Environment> =
        LazyLock::new(|| Environment::new().variable("device", device()).with_bind());
    let program = compile(&DEVICE, source)?;
    // An attribute's type is known only at run time.
    if matches!(program.result_type(), Type::Bool | Type::Dyn) {
        Ok(program)
    } else {
        Err(wrong_result("bool or the unknown type", &program))
    }
}

fn compile(environment: &Environment, source: &str) -> Result<Program, CompileError> {
    environment.compile(source).map_err(|error| match error {
        CompileError::Invalid(report) => CompileError::Invalid(format!("compilation failed: {report}")),
        CompileError::Constant(fault) => CompileError::Constant(format!("program instantiation failed: {fault}")),
    })
}

fn wrong_result(wanted: &str, program: &Program) -> CompileError {
    CompileError::Invalid(format!("must evaluate to {wanted} but got {}", program.result_type()))
}

/// An object with the string properties in `texts`, and `others`.
fn object<const N: usize>(name: &str, texts: &str, others: [(&str, Declaration); N]) -> Declaration {
    let texts = texts.split_whitespace().map(|property| (property, Declaration::string()));
    Declaration::object(&format!("kubernetes.{name}"), texts.chain(others))
}

fn strings() -> Declaration {
    Declaration::list(Declaration::string())
}

fn request() -> Declaration {
    let kind = object("GroupVersionKind", "group version kind", []);
    let resource = object("GroupVersionResource", "group version resource", []);
    let user = object("UserInfo", "username uid", [("groups", strings()), ("extra", Declaration::map(strings()))]);
    let others = [
        ("kind", kind.clone()),
        ("requestKind", kind),
        ("resource", resource.clone()),
        ("requestResource", resource),
        ("userInfo", user),
        ("dryRun", Declaration::bool()),
        ("options", Declaration::dynamic()),
    ];
    object("AdmissionRequest", "subResource requestSubResource name namespace operation", others)
}

fn namespace() -> Declaration {
    let time = || Declaration::of(Type::Timestamp);
    let metadata = [
        ("labels", Declaration::map(Declaration::string())),
        ("annotations", Declaration::map(Declaration::string())),
        ("creationTimestamp", time()),
        ("deletionTimestamp", time()),
        ("deletionGracePeriodSeconds", Declaration::int()),
        ("generation", Declaration::int()),
        ("finalizers", strings()),
    ];
    let condition = object("NamespaceCondition", "status type message reason", [("lastTransitionTime", time())]);
    let parts = [
        ("metadata", object("NamespaceMetadata", "name generateName namespace UID resourceVersion", metadata)),
        ("spec", object("NamespaceSpec", "", [("finalizers", strings())])),
        ("status", object("NamespaceStatus", "phase", [("conditions", Declaration::list(condition))])),
    ];
    object("Namespace", "", parts)
}

/// The sizes are the limits of a ResourceSlice, which estimates of cost rely on.
fn device() -> Declaration {
    let by_domain = |value| Declaration::map(Declaration::map(value).at_most(Some(32))).at_most(Some(32));
    let parts = [
        ("driver", Declaration::string().at_most(Some(63))),
        ("allowMultipleAllocations", Declaration::bool()),
        ("attributes", by_domain(Declaration::dynamic().at_most(Some(64)))),
        ("capacity", by_domain(Declaration::of(Type::Opaque("kubernetes.Quantity")))),
    ];
    object("DRADevice", "", parts)
}
