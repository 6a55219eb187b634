//! `jsonpatch.escapeKey`, which makes a key fit to be one step of a JSON pointer.

use super::arguments::Arguments;
use super::cost::fit_bytes;
use crate::Type;
use crate::function::Overload;

/// Whether a function exists only where mutations are compiled.
pub fn is_for_mutations(function: &str) -> bool {
    function.starts_with("jsonpatch.")
}

pub fn overloads() -> Vec<Overload> {
    let escape_key = Overload::global("jsonpatch.escapeKey", [Type::String], Type::String, |args| {
        let escaped = args.str(0)?.replace('~', "~0").replace('/', "~1");
        fit_bytes(escaped.len())?;
        Ok(escaped.into())
    });
    vec![escape_key.rewrites_text()]
}

#[cfg(test)]
mod tests {
    #[test]
    fn tildes_and_slashes_are_escaped() {
        crate::library::testing::hold(&["jsonpatch.escapeKey('a/b~1') == 'a~1b~01'"]);
    }
}
