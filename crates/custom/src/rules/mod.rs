//! The CEL rules of `x-kubernetes-validations`.

mod check;
mod evaluate;

use std::sync::OnceLock;

use keelson_expressions::{CompileError, Declaration, Environment, Program, Type};
use keelson_primitives::{FieldErrorKind, FieldPath, JsonExt};
use serde_json::Value;

pub use check::check_rules;
pub(crate) use evaluate::{evaluate, evaluate_strictly};

use crate::resolve_path;

pub(crate) const RULES: &str = "x-kubernetes-validations";
const SELF: &str = "self";
const OLD_SELF: &str = "oldSelf";

/// The rules of one node.
pub(crate) struct Rules {
    /// `None` if the value has no type that an expression could use.
    declaration: Option<Declaration>,
    all: Vec<Rule>,
}

struct Rule {
    condition: Expression,
    message: String,
    message_expression: Option<Expression>,
    reason: FieldErrorKind,
    /// From the rule's node to the field that is blamed. Empty for the node itself.
    field_path: FieldPath,
    optional_old_self: Option<bool>,
}

/// Compiled when it is first needed: most rules of a large schema guard fields that nobody sets.
struct Expression {
    source: String,
    program: OnceLock<Result<Program, String>>,
}

impl Rules {
    pub fn new(schema: &Value, declaration: Option<Declaration>) -> Rules {
        Rules { declaration, all: schema.items_at(RULES).iter().map(|rule| Rule::new(rule, schema)).collect() }
    }
}

impl Rule {
    fn new(rule: &Value, schema: &Value) -> Rule {
        let expression = |source: &str| Expression { source: source.to_owned(), program: OnceLock::new() };
        Rule {
            condition: expression(rule.str_at("rule")),
            message: rule.str_at("message").trim().to_owned(),
            message_expression: Some(rule.str_at("messageExpression")).filter(|it| !it.is_empty()).map(expression),
            reason: match rule.str_at("reason") {
                "FieldValueForbidden" => FieldErrorKind::Forbidden,
                "FieldValueRequired" => FieldErrorKind::Required,
                "FieldValueDuplicate" => FieldErrorKind::Duplicate,
                _ => FieldErrorKind::Invalid,
            },
            field_path: resolve_path(schema, rule.str_at("fieldPath"), true).map(|(_, path)| path).unwrap_or_default(),
            optional_old_self: rule.at("optionalOldSelf").as_bool(),
        }
    }

    fn is_blank(&self) -> bool {
        self.condition.source.trim().is_empty()
    }

    /// What messages call the rule.
    fn name(&self) -> &str {
        if self.message.is_empty() { self.condition.source.trim() } else { &self.message }
    }

    fn program(&self, declaration: &Declaration) -> &Result<Program, String> {
        self.condition.program.get_or_init(|| match self.environment(declaration).compile(&self.condition.source) {
            Ok(program) if *program.result_type() == Type::Bool => Ok(program),
            Ok(_) => Err("cel expression must evaluate to a bool".to_owned()),
            Err(error) => Err(describe(&error)),
        })
    }

    fn message_program(&self, declaration: &Declaration) -> Option<&Result<Program, String>> {
        let Expression { source, program } = self.message_expression.as_ref()?;
        Some(program.get_or_init(|| match self.environment(declaration).compile(source) {
            Ok(program) if *program.result_type() == Type::String => Ok(program),
            Ok(_) => Err("messageExpression must evaluate to a string".to_owned()),
            Err(error) => Err(format!("messageExpression {}", describe(&error))),
        }))
    }

    fn environment(&self, declaration: &Declaration) -> Environment {
        let old = match self.optional_old_self {
            Some(true) => Declaration::optional(declaration.clone()),
            _ => declaration.clone(),
        };
        Environment::new().variable(SELF, declaration.clone()).variable(OLD_SELF, old)
    }
}

fn describe(error: &CompileError) -> String {
    match error {
        CompileError::Invalid(faults) => format!("compilation failed: {faults}"),
        CompileError::Constant(fault) => format!("program instantiation failed: {fault}"),
    }
}
