//! The rules for CEL expressions, and for the messages that go with them.

use keelson_expressions::{Budget, CompileError};

use super::environments::{Compiler, Purpose, compile_device_selector};
use super::{Field, Ratchet};

/// Checks that an expression compiles.
pub fn validate_expression(expression: Field, compiler: &Compiler, purpose: Purpose) {
    expression.check(|expression| _ = report(expression, compiler.compile(purpose, expression.str())));
}

/// Checks an expression that must be present.
pub fn require_expression(expression: Field, detail: &str, compiler: &Compiler, purpose: Purpose) {
    if is_blank(expression) { expression.missing(detail) } else { validate_expression(expression, compiler, purpose) }
}

/// Checks that a selector of devices compiles, and cannot cost too much.
pub fn validate_device_selector(expression: Field) {
    let program = report(expression, compile_device_selector(expression.str()));
    let is_costly = program.is_some_and(|program| program.estimated_cost().max > Budget::PER_EXPRESSION);
    expression.when(is_costly).ratcheted(Ratchet::Expression).forbidden("too complex, exceeds cost limit");
}

/// Reports why an expression does not compile. One that is already stored does not block an update.
pub fn report<T>(expression: Field, compiled: Result<T, CompileError>) -> Option<T> {
    let expression = expression.ratcheted(Ratchet::Expression);
    match &compiled {
        Ok(_) => {}
        Err(CompileError::Invalid(detail)) => expression.invalid(detail),
        Err(CompileError::Constant(detail)) => expression.internal(detail),
    }
    compiled.ok()
}

/// Checks the fixed message that is shown when an expression is false.
pub fn validate_message(message: Field) {
    message
        .unless_empty()
        .must(!is_blank(message), "must be non-empty if specified")
        .must(!has_line_break(message.str().trim()), "must not contain line breaks");
}

/// Whether a string is absent or only white space.
pub fn is_blank(text: Field) -> bool {
    text.str().trim().is_empty()
}

/// Whether the text has one of CEL's line breaks.
pub fn has_line_break(text: &str) -> bool {
    text.contains(['\n', '\r'])
}

/// Whether the text is an identifier, by the rule that C and CEL share.
pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}
