//! The CEL expressions that choose which requests a webhook is asked about.

use keelson_expressions::{Bindings, Budget, Declaration, Environment, Program, Type};
use serde_json::Value;

pub struct Conditions(Vec<Program>);

impl Conditions {
    pub fn compile(sources: &[String]) -> Result<Self, String> {
        if sources.is_empty() {
            return Ok(Self(Vec::new()));
        }
        let environment = Environment::new().variable("request", request());
        let compile = |(index, source): (usize, &String)| {
            let fault = |why: String| format!("matchConditions[{index}].expression: Invalid value: {source:?}: {why}");
            let program = environment.compile(source).map_err(|error| fault(format!("compilation failed: {error}")))?;
            match program.result_type() {
                Type::Bool => Ok(program),
                other => Err(fault(format!("must evaluate to bool but got {other}"))),
            }
        };
        sources.iter().enumerate().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// Whether all hold for the spec of a review. One that is false outweighs any that fail.
    pub fn hold(&self, spec: &Value) -> Result<bool, String> {
        let (bindings, mut budget, mut outcome) = (Bindings::new().json("request", spec), Budget::default(), Ok(true));
        for program in &self.0 {
            match program.evaluate(&bindings, &mut budget) {
                Ok(value) if value.as_bool() == Some(true) => {}
                Ok(_) => return Ok(false),
                Err(error) => {
                    let source = program.source();
                    outcome = Err(format!("cel evaluation error: expression '{source}' resulted in error: {error}"));
                }
            }
        }
        outcome
    }
}

/// A SubjectAccessReviewSpec.
fn request() -> Declaration {
    let (text, texts) = (Declaration::string, || Declaration::list(Declaration::string()));
    let selector = |name, requirement| {
        let requirement =
            Declaration::object(requirement, [("key", text()), ("operator", text()), ("values", texts())]);
        Declaration::object(name, [("rawSelector", text()), ("requirements", Declaration::list(requirement))])
    };
    let resource = [
        ("verb", text()),
        ("group", text()),
        ("version", text()),
        ("resource", text()),
        ("subresource", text()),
        ("namespace", text()),
        ("name", text()),
        ("fieldSelector", selector("kubernetes.FieldSelectorAttributes", "kubernetes.FieldSelectorRequirement")),
        ("labelSelector", selector("kubernetes.LabelSelectorAttributes", "kubernetes.LabelSelectorRequirement")),
    ];
    let path = [("verb", text()), ("path", text())];
    let spec = [
        ("resourceAttributes", Declaration::object("kubernetes.ResourceAttributes", resource)),
        ("nonResourceAttributes", Declaration::object("kubernetes.NonResourceAttributes", path)),
        ("user", text()),
        ("uid", text()),
        ("groups", texts()),
        ("extra", Declaration::map(texts())),
    ];
    Declaration::object("kubernetes.SubjectAccessReviewSpec", spec)
}
