//! Regular expressions in Go's dialect, which schemas are written in, respelled for the `regex` crate.

/// The highest count that Go allows in `{m,n}`.
const MAX_REPEAT: u32 = 1000;

/// Says what is wrong with a pattern. It is parsed but not compiled, which is far cheaper.
pub fn check(pattern: &str) -> Result<(), String> {
    match regex_syntax::Parser::new().parse(&respell(pattern)?) {
        Ok(_) => Ok(()),
        Err(regex_syntax::Error::Parse(error)) => Err(error.kind().to_string()),
        Err(regex_syntax::Error::Translate(error)) => Err(error.kind().to_string()),
        Err(error) => Err(error.to_string()),
    }
}

/// Whether a pattern matches anywhere in the text. A malformed one matches nothing.
pub fn matches(pattern: &str, text: &str) -> bool {
    respell(pattern).ok().and_then(|pattern| regex::Regex::new(&pattern).ok()).is_some_and(|it| it.is_match(text))
}

fn respell(pattern: &str) -> Result<String, &'static str> {
    let (mut out, mut rest) = (String::new(), pattern);
    let mut repeated = false;
    while let Some(c) = next(&mut rest) {
        let counted = if c == '{' { count(rest)? } else { None };
        let repeats = counted.is_some() || "*+?".contains(c);
        match c {
            _ if repeats && repeated => return Err("invalid nested repetition operator"),
            _ if repeats => {
                let length = counted.unwrap_or(0);
                let (operator, after) = rest.split_at(length + usize::from(rest[length..].starts_with('?')));
                out.extend([c].into_iter().chain(operator.chars()));
                rest = after;
            }
            '(' if rest.starts_with('?') => {
                // Go lets groups share a name, and names do not change what matches.
                let named = rest.strip_prefix("?P<").or(rest.strip_prefix("?<")).and_then(|it| it.split_once('>'));
                match named.filter(|(name, _)| name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')) {
                    Some((_, after)) => (out, rest) = (out + "(", after),
                    None => (out, rest) = (out + "(?", &rest[1..]),
                }
            }
            '\\' if rest.starts_with('Q') => {
                let (literal, after) = rest[1..].split_once(r"\E").unwrap_or((&rest[1..], ""));
                (out, rest) = (out + &regex::escape(literal), after);
            }
            '\\' => out += &escape(&mut rest)?,
            '[' => out += &class(&mut rest)?,
            '{' | '}' | ']' => out += &literal(c),
            _ => out.push(c),
        }
        repeated = repeats;
    }
    Ok(out)
}

fn next(rest: &mut &str) -> Option<char> {
    let c = rest.chars().next()?;
    *rest = &rest[c.len_utf8()..];
    Some(c)
}

fn literal(c: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(c))
}

/// The length of the `m,n}` that follows a brace. Any other brace stands for itself.
fn count(rest: &str) -> Result<Option<usize>, &'static str> {
    let length = rest.find(|c: char| !c.is_ascii_digit() && c != ',').unwrap_or(rest.len());
    let bounds = &rest[..length];
    if !rest[length..].starts_with('}') || bounds.is_empty() || bounds.starts_with(',') || bounds.split(',').count() > 2
    {
        return Ok(None);
    }
    let is_small = |bound: &str| bound.parse::<u32>().is_ok_and(|bound| bound <= MAX_REPEAT);
    if bounds.split_terminator(',').all(is_small) { Ok(Some(length + 1)) } else { Err("invalid repeat count") }
}

/// Respells what follows a backslash. Go's shorthand classes are ASCII only.
fn escape(rest: &mut &str) -> Result<String, &'static str> {
    let c = next(rest).ok_or("trailing backslash at end of expression")?;
    let negated = if c.is_ascii_uppercase() { "^" } else { "" };
    Ok(match c {
        'd' | 'D' => format!("[{negated}0-9]"),
        's' | 'S' => format!(r"[{negated}\t\n\f\r ]"),
        'w' | 'W' => format!("[{negated}0-9A-Za-z_]"),
        'b' | 'B' => format!(r"(?-u:\{c})"),
        'a' | 'f' | 'n' | 'r' | 't' | 'v' | 'A' | 'z' => format!(r"\{c}"),
        'p' | 'P' | 'x' => {
            let braced = rest.strip_prefix('{').and_then(|_| rest.find('}')).map(|end| end + 1);
            let length = braced.unwrap_or(if c == 'x' { 2 } else { 1 });
            let (argument, after) = rest.split_at_checked(length).ok_or("invalid escape sequence")?;
            *rest = after;
            match (c, argument.strip_prefix("{^")) {
                ('p', Some(name)) => format!(r"\P{{{name}"),
                ('P', Some(name)) => format!(r"\p{{{name}"),
                _ => format!(r"\{c}{argument}"),
            }
        }
        // A lone digit would be a back-reference.
        '0'..='7' if c == '0' || rest.starts_with(|digit: char| digit.is_digit(8)) => {
            let (digits, after) = rest.split_at(rest.chars().take(2).take_while(|digit| digit.is_digit(8)).count());
            *rest = after;
            format!(r"\x{{{:x}}}", u32::from_str_radix(&format!("{c}{digits}"), 8).unwrap_or_default())
        }
        _ if c.is_ascii() && !c.is_ascii_alphanumeric() => literal(c),
        _ => return Err("invalid escape sequence"),
    })
}

/// Respells what follows an opening bracket. Go has no nested classes and no operators on them.
fn class(rest: &mut &str) -> Result<String, &'static str> {
    let opening = if let Some(after) = rest.strip_prefix('^') {
        *rest = after;
        "[^"
    } else {
        "["
    };
    let mut members = String::new();
    while members.is_empty() || !rest.starts_with(']') {
        let member = class_member(rest)?;
        members += &member;
        let is_single = !member.starts_with('[') && !member.starts_with(r"\p") && !member.starts_with(r"\P");
        if let Some(after) = rest.strip_prefix('-').filter(|after| is_single && !after.starts_with(']')) {
            *rest = after;
            members = members + "-" + &class_member(rest)?;
        }
    }
    *rest = &rest[1..];
    Ok(format!("{opening}{members}]"))
}

fn class_member(rest: &mut &str) -> Result<String, &'static str> {
    let named = rest
        .strip_prefix("[:")
        .map(|it| it.split_at(it.find(|c: char| c != '^' && !c.is_ascii_lowercase()).unwrap_or(0)));
    if let Some((name, after)) = named.and_then(|(name, after)| Some((name, after.strip_prefix(":]")?))) {
        *rest = after;
        return Ok(format!("[:{name}:]"));
    }
    match next(rest).ok_or("missing closing ]")? {
        '\\' if rest.starts_with(['b', 'B']) => Err("invalid escape sequence"),
        '\\' => escape(rest),
        c => Ok(literal(c)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_in_go() {
        #[rustfmt::skip]
        let cases = [
            (r"^[\w-.]+$",          "a-.", "é"),
            (r"^[[a&&b]{2,3}?$",    "[&",  "["),
            (r"^{a}{,2}\<\/$",      "{a}{,2}</", "a"),
            (r"^\Qa.b\E\101\x42$",  "a.bAB", "axbAB"),
            (r"(?i)^(?P<n>[]a-c[:digit:]-])+\p{^L}$", "]B1-!", "d!"),
        ];
        for (pattern, good, bad) in cases {
            assert_eq!(check(pattern), Ok(()), "{pattern}");
            assert!(matches(pattern, good) && !matches(pattern, bad), "{pattern}");
        }
        for pattern in ["(", "[a", "[z-a]", "a**", "*", "a{1001}", r"(a)\1", "(?=a)", r"\u0041", "\\", r"\xé"] {
            assert!(check(pattern).is_err(), "{pattern}");
        }
    }
}
