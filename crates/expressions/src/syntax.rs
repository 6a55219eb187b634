//! Parsing, by the `cel` crate, within bounds on size and stack.

use cel::common::ast::{IdedExpr, SourceInfo};

use crate::error::{CompileError, Fault};

const MAX_CHARACTERS: usize = 100_000;

/// Upstream's bound on nesting.
pub(crate) const MAX_DEPTH: usize = 250;

/// The generated parser takes tens of kilobytes of stack for each level of nesting.
const DEEP_STACK_BYTES: usize = 64 << 20;

/// With no more brackets and operators than this, an expression is parsed on the caller's stack.
const SHALLOW_SYMBOLS: usize = 12;

/// Parses `source`, with its macros left as calls, and hands the tree to `check`.
pub(crate) fn parse<T: Send>(
    source: &str,
    check: impl FnOnce(&IdedExpr, &SourceInfo) -> Result<T, CompileError> + Send,
) -> Result<T, CompileError> {
    let refusal = |reason: String| CompileError::Invalid(format!("ERROR: <input>:-1:0: {reason}"));
    let characters = source.chars().count();
    if characters > MAX_CHARACTERS {
        return Err(refusal(format!(
            "expression code point size exceeds limit: size: {characters}, limit {MAX_CHARACTERS}"
        )));
    }
    let run = || {
        let parser = cel::Env::default().parser().max_recursion_depth(MAX_DEPTH as u16);
        match parser.parse_with_source_info(source) {
            Ok((tree, positions)) => check(&tree, &positions),
            Err(errors) => {
                let fault = |error: cel::ParseError| Fault { offset: offset(source, error.pos), message: error.msg };
                Err(CompileError::at(source, errors.errors.into_iter().map(fault).collect()))
            }
        }
    };
    let outcome = if source.bytes().filter(|byte| b"([{?.+-*/%<>=!".contains(byte)).count() <= SHALLOW_SYMBOLS {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(run))
    } else {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(DEEP_STACK_BYTES).spawn_scoped(scope, run);
            thread.map(|thread| thread.join())
        })
        .map_err(|error| refusal(format!("cannot start the parser: {error}")))?
    };
    outcome.unwrap_or_else(|_| Err(refusal("Syntax error: the expression cannot be parsed".into())))
}

/// The byte offset of a line and a column, both counted from 1.
fn offset(source: &str, (line, column): (isize, isize)) -> usize {
    let before = |position: isize| (position.max(1) - 1) as usize;
    let start: usize = source.split_inclusive('\n').take(before(line)).map(str::len).sum();
    start + source[start..].chars().take(before(column)).map(char::len_utf8).sum::<usize>()
}
