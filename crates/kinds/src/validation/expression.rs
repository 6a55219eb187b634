//! The one place that every CEL expression of every kind passes through, and so where compiling them belongs.

use super::Field;

/// Checks a CEL expression. It is not compiled, so only a blank one is refused.
pub fn validate_expression(expression: Field) {
    expression.must(!is_blank(expression), "compilation failed: the expression is empty");
}

/// Checks a CEL expression that must be present.
pub fn require_expression(expression: Field, detail: &str) {
    if is_blank(expression) { expression.missing(detail) } else { validate_expression(expression) }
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
