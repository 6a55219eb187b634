//! Regular expressions in Go's dialect of RE2, respelled for the `regex` crate.
//!
//! The two differ in that Go's `\d`, `\s`, `\w` and `\b` are ASCII only, its classes do not nest, and a brace that
//! starts no count stands for itself.

use std::mem;

use regex::{Regex, RegexBuilder};

use crate::work;

/// The highest count in `{m,n}`, and the highest product of counts within each other.
const MAX_REPEAT: u32 = 1000;
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// Each Unicode class or wide range can take kilobytes to hold, and milliseconds to fold to one case.
const MAX_WIDE_CLASSES: usize = 128;
const MAX_PROGRAM_BYTES: usize = 10 << 20;
const USUAL_PROGRAM_BYTES: usize = 32 << 10;
const WIDE_CLASS_WORK: usize = 1 << 18;
const TOO_LARGE: &str = "expression too large";
const BAD_ESCAPE: &str = "invalid escape sequence";
const BAD_RANGE: &str = "invalid character class range";
const BAD_COUNT: &str = "invalid repeat count";

/// Compiles a pattern, or says what is wrong with it.
pub fn compile(pattern: &str) -> Result<Regex, String> {
    let respelled = respell(pattern)?;
    // A program does not tell its size, so the work is counted by the limit that it fits in.
    for limit in [USUAL_PROGRAM_BYTES, MAX_PROGRAM_BYTES / 16, MAX_PROGRAM_BYTES] {
        work::spend(limit + respelled.len() * work::STORE).map_err(|error| error.to_string())?;
        match RegexBuilder::new(&respelled).size_limit(limit).build() {
            Ok(regex) => return Ok(regex),
            Err(regex::Error::CompiledTooBig(_)) => {}
            Err(error) => return Err(check(pattern).err().unwrap_or_else(|| error.to_string())),
        }
    }
    Err(TOO_LARGE.to_owned())
}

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
    compile(pattern).is_ok_and(|regex| regex.is_match(text))
}

type Fault = &'static str;

fn respell(pattern: &str) -> Result<String, Fault> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(TOO_LARGE);
    }
    Reader { rest: pattern, wide_classes: 0 }.pattern()
}

/// What an escape or a member of a class stands for.
enum Atom {
    Character(char),
    /// Already respelled.
    Class(String),
}

impl Atom {
    fn spelling(self) -> String {
        match self {
            Atom::Character(c) => literal(c),
            Atom::Class(class) => class,
        }
    }
}

fn literal(c: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(c))
}

struct Reader<'a> {
    rest: &'a str,
    wide_classes: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|after| self.rest = after).is_some()
    }

    fn take(&mut self, bytes: usize) -> Option<&'a str> {
        let (taken, after) = self.rest.split_at_checked(bytes)?;
        self.rest = after;
        Some(taken)
    }

    fn take_until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, after) = self.rest.split_once(end)?;
        self.rest = after;
        Some(taken)
    }

    fn note_wide_class(&mut self) -> Result<(), Fault> {
        self.wide_classes += 1;
        if self.wide_classes > MAX_WIDE_CLASSES || work::spend(WIDE_CLASS_WORK).is_err() {
            Err(TOO_LARGE)
        } else {
            Ok(())
        }
    }

    fn pattern(mut self) -> Result<String, Fault> {
        let mut out = String::new();
        // The product of nested counts: in the last item, at most in this group, and at most in each group around it.
        let (mut last, mut most, mut outer) = (1, 1, Vec::new());
        let mut after_repeat = false;
        while let Some(c) = self.next() {
            let repeat = match c {
                '*' | '+' | '?' => Some((c.to_string(), 1)),
                '{' => self.count()?,
                _ => None,
            };
            if let Some((operator, times)) = repeat {
                if mem::replace(&mut after_repeat, true) {
                    return Err("invalid nested repetition operator");
                }
                if out.is_empty() || out.ends_with(['(', '|', ':']) {
                    return Err("missing argument to repetition operator");
                }
                most = u32::max(most, last * times);
                if most > MAX_REPEAT {
                    return Err(BAD_COUNT);
                }
                out.extend([operator.as_str(), if self.eat("?") { "?" } else { "" }]);
                continue;
            }
            (last, after_repeat) = (1, false);
            match c {
                '(' => {
                    out += &self.group()?;
                    if !out.ends_with(')') {
                        outer.push(mem::replace(&mut most, 1));
                    }
                }
                ')' => {
                    last = most;
                    most = most.max(outer.pop().ok_or("unexpected )")?);
                    out.push(c);
                }
                '\\' if self.eat("Q") => {
                    let quoted = self.take_until(r"\E").unwrap_or_else(|| mem::take(&mut self.rest));
                    out.extend(quoted.chars().map(literal));
                }
                '\\' if self.eat("A") => out += r"\A",
                '\\' if self.eat("z") => out += r"\z",
                '\\' if self.eat("b") => out += r"(?-u:\b)",
                '\\' if self.eat("B") => out += r"(?-u:\B)",
                '\\' => out += &self.escape()?.spelling(),
                '[' => out += &self.class()?,
                '{' | '}' | ']' | ':' => out += &literal(c),
                _ => out.push(c),
            }
        }
        if outer.is_empty() { Ok(out) } else { Err("missing closing )") }
    }

    /// After a brace: the operator and its highest bound, if a count follows.
    fn count(&mut self) -> Result<Option<(String, u32)>, Fault> {
        let length = self.rest.find(|c: char| !c.is_ascii_digit() && c != ',').unwrap_or(self.rest.len());
        let (bounds, after) = self.rest.split_at(length);
        let (low, high) = bounds.split_once(',').unwrap_or((bounds, ""));
        let high = if high.is_empty() { low } else { high };
        let is_number = |text: &str| text == "0" || !(text.is_empty() || text.starts_with('0') || text.contains(','));
        let Some(after) = after.strip_prefix('}').filter(|_| is_number(low) && is_number(high)) else {
            return Ok(None);
        };
        self.rest = after;
        match (low.parse::<u32>(), high.parse::<u32>()) {
            (Ok(low), Ok(high)) if low <= high && high <= MAX_REPEAT => Ok(Some((format!("{{{bounds}}}"), high))),
            _ => Err(BAD_COUNT),
        }
    }

    /// After a parenthesis: the opening of a group, or a whole change of flags.
    fn group(&mut self) -> Result<String, Fault> {
        if self.eat("?P<") || self.eat("?<") {
            // Go lets groups share a name, and names do not change what matches.
            let is_name = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            self.take_until(">").filter(is_name).ok_or("invalid named capture")?;
        } else if self.eat("?") {
            let length = self.rest.find(|c| !"imsU-".contains(c)).unwrap_or(self.rest.len());
            return match (self.take(length), self.next()) {
                (Some(""), Some(')')) => Ok("(?:)".to_owned()),
                (Some(flags), Some(end @ (':' | ')'))) => Ok(format!("(?{flags}{end}")),
                _ => Err("invalid or unsupported Perl syntax"),
            };
        }
        Ok("(?:".to_owned())
    }

    /// After a backslash.
    fn escape(&mut self) -> Result<Atom, Fault> {
        let c = self.next().ok_or("trailing backslash at end of expression")?;
        let negated = if c.is_ascii_uppercase() { "^" } else { "" };
        let code = match c {
            'd' | 'D' => return Ok(Atom::Class(format!("[{negated}0-9]"))),
            's' | 'S' => return Ok(Atom::Class(format!(r"[{negated}\t\n\f\r ]"))),
            'w' | 'W' => return Ok(Atom::Class(format!("[{negated}0-9A-Za-z_]"))),
            'p' | 'P' => return self.unicode_class(c == 'P').map(Atom::Class),
            'a' => Some(0x07),
            't' => Some(0x09),
            'n' => Some(0x0a),
            'v' => Some(0x0b),
            'f' => Some(0x0c),
            'r' => Some(0x0d),
            'x' => {
                let digits = if self.eat("{") { self.take_until("}") } else { self.take(2) };
                digits.filter(|digits| !digits.starts_with('+')).and_then(|digits| u32::from_str_radix(digits, 16).ok())
            }
            // A lone digit would be a back-reference.
            '0'..='7' if c == '0' || self.rest.starts_with(|digit: char| digit.is_digit(8)) => {
                let more = self.rest.chars().take(2).take_while(|digit| digit.is_digit(8)).count();
                self.take(more).and_then(|digits| u32::from_str_radix(&format!("{c}{digits}"), 8).ok())
            }
            _ => (c.is_ascii() && !c.is_ascii_alphanumeric()).then_some(c.into()),
        };
        // Go accepts surrogates, as in `[\x{d800}-\x{dfff}]`. No text has one, nor should it have this noncharacter.
        let code = code.map(|code| if (0xd800..0xe000).contains(&code) { 0xfdd0 } else { code });
        code.and_then(char::from_u32).map(Atom::Character).ok_or(BAD_ESCAPE)
    }

    /// After `\p`: a general category or a script. Go has none of the other properties.
    fn unicode_class(&mut self, negated: bool) -> Result<String, Fault> {
        self.note_wide_class()?;
        let name = if self.eat("{") { self.take_until("}") } else { self.take(1) }.ok_or(BAD_RANGE)?;
        let (name, negated) = name.strip_prefix('^').map_or((name, negated), |name| (name, !negated));
        let letter = if negated { 'P' } else { 'p' };
        let spellings = ["gc", "sc"].map(|property| format!(r"\{letter}{{{property}={name}}}"));
        spellings.into_iter().find(|class| regex_syntax::parse(class).is_ok()).ok_or(BAD_RANGE)
    }

    /// After an opening bracket.
    fn class(&mut self) -> Result<String, Fault> {
        let opening = if self.eat("^") { "[^" } else { "[" };
        let mut members = String::new();
        while members.is_empty() || !self.eat("]") {
            match self.member()? {
                Atom::Character(low) if !self.rest.starts_with("-]") && self.eat("-") => match self.member()? {
                    Atom::Character(high) if low <= high => {
                        if u32::from(high) - u32::from(low) > 0x1000 {
                            self.note_wide_class()?;
                        }
                        members += &format!("{}-{}", literal(low), literal(high));
                    }
                    _ => return Err(BAD_RANGE),
                },
                member => members += &member.spelling(),
            }
        }
        Ok(format!("{opening}{members}]"))
    }

    fn member(&mut self) -> Result<Atom, Fault> {
        if let Some(rest) = self.rest.strip_prefix("[:") {
            let (name, after) = rest.split_at(rest.find(|c: char| c != '^' && !c.is_ascii_alphabetic()).unwrap_or(0));
            if let Some(after) = after.strip_prefix(":]") {
                self.rest = after;
                let known = regex_syntax::ast::ClassAsciiKind::from_name(name.strip_prefix('^').unwrap_or(name));
                return known.map(|_| Atom::Class(format!("[:{name}:]"))).ok_or(BAD_RANGE);
            }
        }
        match self.next().ok_or("missing closing ]")? {
            '\\' => self.escape(),
            c => Ok(Atom::Character(c)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_in_go() {
        #[rustfmt::skip]
        let cases = [
            (r"^[\w-.]+$",              "a-.",       "é"),
            (r"^\d\s$",                 "1 ",        "١\u{a0}"),
            (r"a\b",                    "aé",        "ab"),
            (r"^[[a&&b]{2,3}?$",        "[&",        "["),
            (r"^{a}{,2}\<\/$",          "{a}{,2}</", "a"),
            (r"^a{01}:+$",              "a{01}::",   "a:"),
            (r"^\Qa.b\E\101\x42$",      "a.bAB",     "axbAB"),
            (r"^\p{Greek}\pL\p{Any}$",  "αa!",       "aa!"),
            (r"^(?s:.)(a{10}){100}|^b", "b",         "a"),
            (r"(?i)^(?P<n>[]a-c[:digit:]-])+\p{^L}$", "]B1-!", "d!"),
        ];
        for (pattern, good, bad) in cases {
            assert_eq!(check(pattern), Ok(()), "{pattern}");
            assert!(matches(pattern, good) && !matches(pattern, bad), "{pattern}");
        }
    }

    #[test]
    fn what_go_refuses_is_refused() {
        #[rustfmt::skip]
        let cases = [
            ("(", "missing closing )"), (")", "unexpected )"), ("[a", "missing closing ]"), ("[z-a]", BAD_RANGE),
            ("a**", "invalid nested"), ("*", "missing argument"), ("(*)", "missing argument"), ("a{1001}", BAD_COUNT),
            ("(a{100}){11}", BAD_COUNT), ("a{2,1}", BAD_COUNT), (r"(a)\1", BAD_ESCAPE), (r"\u0041", BAD_ESCAPE),
            (r"\xé", BAD_ESCAPE), (r"[\b]", BAD_ESCAPE), ("\\", "trailing backslash"), ("(?=a)", "Perl syntax"),
            ("(?x)a", "Perl syntax"), ("(?<=a)", "named capture"), (r"\p{Alphabetic}", BAD_RANGE),
            ("[[:nope:]]", BAD_RANGE),
        ];
        for (pattern, phrase) in cases {
            assert!(compile(pattern).is_err_and(|fault| fault.contains(phrase)), "{pattern}: {:?}", compile(pattern));
        }
    }

    #[test]
    fn size_is_bounded() {
        for pattern in ["a".repeat(MAX_PATTERN_BYTES + 1), r"\p{Zs}".repeat(MAX_WIDE_CLASSES + 1)] {
            assert_eq!(check(&pattern), Err(TOO_LARGE.to_owned()));
        }
        assert!(check(&format!("{}{}", "(".repeat(20_000), ")".repeat(20_000))).is_err());
    }
}
