//! The names by which expressions reach properties that are not CEL identifiers.

use std::borrow::Cow;

/// The escaped form of a word that CEL reserves.
pub(super) fn keyword(name: &str) -> Option<&'static str> {
    macro_rules! escaped {
        ($($word:literal)*) => {
            match name {
                $($word => Some(concat!("__", $word, "__")),)*
                _ => None,
            }
        };
    }
    escaped!("true" "false" "null" "in" "as" "break" "const" "continue" "else" "for" "function" "if" "import" "let"
        "loop" "package" "namespace" "return" "var" "void" "while")
}

/// The field name of a property, or `None` if expressions cannot reach it.
pub fn escape(property: &str) -> Option<Cow<'_, str>> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-/".contains(&byte);
    if property.bytes().next()?.is_ascii_digit() || !property.bytes().all(allowed) {
        return None;
    }
    if let Some(escaped) = keyword(property) {
        return Some(escaped.into());
    }
    let mut name = Cow::Borrowed(property);
    for (text, escaped) in [("__", "__underscores__"), (".", "__dot__"), ("-", "__dash__"), ("/", "__slash__")] {
        if name.contains(text) {
            name = name.replace(text, escaped).into();
        }
    }
    Some(name)
}
