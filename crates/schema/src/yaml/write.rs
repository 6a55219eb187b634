//! Writes JSON as block-style YAML, laid out as kubectl prints it.

use serde_json::Value;

use super::scalar::Scalar;

/// A key that is longer needs the `? key` form, since parsers look only so far ahead for a colon.
const MAX_SIMPLE_KEY: usize = 128;

/// Encodes one document.
pub fn encode(value: &Value) -> String {
    let mut out = String::new();
    node(&mut out, value, 0);
    out
}

/// Writes `value` from the current position, which is `indent` if it is a collection, and ends the line.
fn node(out: &mut String, value: &Value, indent: usize) {
    match value {
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                pad(out, if index == 0 { 0 } else { indent });
                out.push_str("- ");
                node(out, item, indent + 2);
            }
        }
        Value::Object(members) if !members.is_empty() => {
            for (index, (name, member)) in members.iter().enumerate() {
                pad(out, if index == 0 { 0 } else { indent });
                key(out, name, indent);
                let inner = separator(out, member, indent);
                node(out, member, inner);
            }
        }
        Value::String(text) if fits_literal(text) => literal(out, text, indent.max(2)),
        Value::String(text) => {
            inline(out, text);
            out.push('\n');
        }
        other => {
            out.push_str(&other.to_string());
            out.push('\n');
        }
    }
}

fn pad(out: &mut String, width: usize) {
    out.extend(std::iter::repeat_n(' ', width));
}

fn key(out: &mut String, name: &str, indent: usize) {
    if name.len() > MAX_SIMPLE_KEY {
        out.push_str("? ");
        inline(out, name);
        out.push('\n');
        pad(out, indent);
    } else {
        inline(out, name);
    }
    out.push(':');
}

/// Moves from a key's colon to where its value starts, and returns the value's indentation.
fn separator(out: &mut String, member: &Value, indent: usize) -> usize {
    let inner = match member {
        Value::Array(items) if !items.is_empty() => indent,
        Value::Object(members) if !members.is_empty() => indent + 2,
        _ => {
            out.push(' ');
            return indent + 2;
        }
    };
    out.push('\n');
    pad(out, inner);
    inner
}

/// Whether YAML can carry the character unescaped, and takes it for no line break.
fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{FEFF}' | '\u{FFFE}' | '\u{FFFF}')
}

fn fits_literal(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with([' ', '\n'])
        && !text.ends_with(' ')
        && !text.contains(" \n")
        && text.chars().all(|c| c == '\n' || is_printable(c))
}

fn literal(out: &mut String, text: &str, indent: usize) {
    out.push_str(match text.strip_suffix('\n') {
        None => "|-\n",
        Some(rest) if rest.ends_with('\n') => "|+\n",
        Some(_) => "|\n",
    });
    for line in text.lines() {
        pad(out, if line.is_empty() { 0 } else { indent });
        out.push_str(line);
        out.push('\n');
    }
}

fn inline(out: &mut String, text: &str) {
    if reads_as_another_type(text) || !text.chars().all(is_printable) {
        double_quoted(out, text);
    } else if reads_as_syntax(text) {
        out.push('\'');
        out.push_str(&text.replace('\'', "''"));
        out.push('\'');
    } else {
        out.push_str(text);
    }
}

/// Other YAML 1.1 readers also take `2026-01-02` for a date and `12:30` for a number in base 60.
fn reads_as_another_type(text: &str) -> bool {
    let date = text
        .as_bytes()
        .first_chunk::<5>()
        .is_some_and(|[year @ .., dash]| *dash == b'-' && year.iter().all(u8::is_ascii_digit));
    let base_60 = text.contains(':') && text.bytes().all(|byte| byte.is_ascii_digit() || b":._+-".contains(&byte));
    date || base_60 || matches!(text, "<<" | "=") || Scalar::of_plain(text) != Scalar::String
}

fn reads_as_syntax(text: &str) -> bool {
    text.starts_with(|c| " #,[]{}&*!|>'\"%@`".contains(c))
        || text.ends_with([' ', ':'])
        || matches!(text, "-" | "?")
        || ["- ", "? ", "---", "..."].iter().any(|prefix| text.starts_with(prefix))
        || text.contains(": ")
        || text.contains(" #")
}

fn double_quoted(out: &mut String, text: &str) {
    out.push('"');
    for c in text.chars() {
        match c {
            '"' | '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            _ if is_printable(c) => out.push(c),
            _ => out.push_str(&format!("\\u{:04X}", u32::from(c))),
        }
    }
    out.push('"');
}
