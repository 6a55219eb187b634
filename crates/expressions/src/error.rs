//! Why an expression does not compile, or has no value.

use std::fmt::Write;

/// Why an evaluation gave no value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// An error of the language, which `||`, `&&`, `all` and `exists` absorb when the other side decides.
    #[error("{0}")]
    Failed(String),
    /// One expression did too much.
    #[error("operation cancelled: actual cost limit exceeded")]
    CostLimit,
    /// The expressions that share a [`Budget`](crate::Budget) did too much together.
    #[error("validation failed due to running out of cost budget, no further validation rules will be run")]
    OutOfBudget,
    /// The expression needs an answer that the caller must fetch before it evaluates again.
    #[error("an authorization check has not been answered yet")]
    Pending,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Error {
        Error::Failed(message.into())
    }

    pub fn no_overload() -> Error {
        Error::new("no such overload")
    }

    /// Whether the evaluation ends here, whatever surrounds the failed part.
    pub(crate) fn is_fatal(&self) -> bool {
        !matches!(self, Error::Failed(_))
    }
}

/// Why an expression was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CompileError {
    /// Every fault of syntax or type, each with its line and a caret.
    #[error("{0}")]
    Invalid(String),
    /// A constant part cannot be computed. Upstream reports these as "program instantiation failed".
    #[error("{0}")]
    Constant(String),
}

/// A fault at a byte offset of the source.
pub(crate) struct Fault {
    pub offset: usize,
    pub message: String,
}

/// Each fault quotes its line, so a long line with many faults would make a huge message.
const MAX_REPORT_BYTES: usize = 64 << 10;

impl CompileError {
    pub(crate) fn at(source: &str, mut faults: Vec<Fault>) -> CompileError {
        faults.sort_by_key(|fault| fault.offset);
        let mut report = String::new();
        for Fault { offset, message } in faults {
            if report.len() > MAX_REPORT_BYTES {
                break;
            }
            let before = &source[..source.floor_char_boundary(offset)];
            let start = before.rfind('\n').map_or(0, |at| at + 1);
            let (line, column) = (before.matches('\n').count() + 1, before[start..].chars().count());
            let separator = if report.is_empty() { "" } else { "\n" };
            let _ = write!(report, "{separator}ERROR: <input>:{line}:{}: {message}", column + 1);
            if let Some(text) = source[start..].lines().next() {
                let _ = write!(report, "\n | {}\n | {}^", text.replace('\t', " "), ".".repeat(column));
            }
        }
        CompileError::Invalid(report)
    }
}
