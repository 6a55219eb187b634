//! Kubernetes' dialect of JSONPath, which is not that of RFC 9535: dots are escaped with a backslash, a filter holds one
//! comparison, and an index out of range makes the whole path find nothing.

use std::cmp::Ordering;

use serde_json::Value;

/// Bounds the work for a path such as `..*..*..*`.
const MAX_MATCHES: usize = 100_000;

pub struct JsonPath(Vec<Step>);

enum Step {
    Member(String),
    Children,
    Descendants,
    Index(i64),
    Slice { start: Option<i64>, end: Option<i64>, stride: usize },
    Union(Vec<Step>),
    Filter(Operand, Option<(&'static str, Operand)>),
}

enum Operand {
    Path(JsonPath),
    Literal(Value),
}

impl JsonPath {
    pub fn parse(mut text: &str) -> Option<Self> {
        let mut steps = Vec::new();
        while let Some(next) = text.chars().next() {
            let rest = &text[next.len_utf8()..];
            text = match next {
                ' ' | '@' | '$' => rest,
                '.' if rest.starts_with('.') => {
                    steps.push(Step::Descendants);
                    if rest[1..].starts_with('[') { &rest[1..] } else { rest }
                }
                '.' => member(rest, &mut steps),
                '[' if rest.starts_with("?(") => {
                    let end = outside_quotes(rest, |rest| rest.starts_with(')'))?;
                    steps.push(filter(&rest[2..end])?);
                    rest[end..].strip_prefix(")]")?
                }
                '[' => {
                    let (inside, rest) = rest.split_once(']')?;
                    steps.push(Step::Union(inside.split(',').map(|it| subscript(it.trim())).collect::<Option<_>>()?));
                    rest
                }
                _ => return None,
            };
        }
        Some(Self(steps))
    }

    pub fn first<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        let mut found = vec![root];
        for step in &self.0 {
            for value in std::mem::take(&mut found) {
                step.apply(value, &mut found)?;
                if found.len() > MAX_MATCHES {
                    break;
                }
            }
        }
        found.first().copied()
    }
}

/// Reads a name from the start of `text`, and returns what follows it.
fn member<'a>(text: &'a str, steps: &mut Vec<Step>) -> &'a str {
    let mut is_escaped = false;
    let end = text.find(|next: char| {
        let ends = !is_escaped && " .,[]$@{}".contains(next);
        is_escaped = !is_escaped && next == '\\';
        ends
    });
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    match name {
        "" => {}
        "*" => steps.push(Step::Children),
        _ => steps.push(Step::Member(name.replace('\\', ""))),
    }
    rest
}

fn subscript(text: &str) -> Option<Step> {
    if let Some(name) = text.strip_prefix('\'').and_then(|text| text.strip_suffix('\'')) {
        return Some(Step::Member(name.replace('\\', "")));
    }
    let bound = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
    let (start, end, stride) = match text.split(':').collect::<Vec<_>>()[..] {
        ["*"] => ("", "", ""),
        [index] => return index.parse().ok().map(Step::Index),
        [start, end] => (start, end, ""),
        [start, end, stride] => (start, end, stride),
        _ => return None,
    };
    let stride = usize::try_from(bound(stride)?.unwrap_or(1)).ok().filter(|stride| *stride > 0)?;
    Some(Step::Slice { start: bound(start)?, end: bound(end)?, stride })
}

/// A filter ends at the first parenthesis, so none can hold another and the parser does not recurse further.
fn filter(text: &str) -> Option<Step> {
    let Some(at) = outside_quotes(text, |rest| rest.starts_with(['=', '!', '<', '>'])) else {
        return Some(Step::Filter(operand(text)?, None));
    };
    let operator = ["==", "!=", "<=", ">=", "<", ">"].into_iter().find(|it| text[at..].starts_with(it))?;
    Some(Step::Filter(operand(&text[..at])?, Some((operator, operand(&text[at + operator.len()..])?))))
}

fn operand(text: &str) -> Option<Operand> {
    let text = text.trim();
    if let Some(quoted) = text.strip_prefix('\'') {
        return Some(Operand::Literal(quoted.strip_suffix('\'')?.into()));
    }
    serde_json::from_str(text).ok().map(Operand::Literal).or_else(|| JsonPath::parse(text).map(Operand::Path))
}

/// The first position that is not in quotes and from which the text `is_it`.
fn outside_quotes(text: &str, is_it: impl Fn(&str) -> bool) -> Option<usize> {
    let (mut quote, mut is_escaped) = (None, false);
    for (at, next) in text.char_indices() {
        match quote {
            _ if is_escaped => {}
            Some(open) if open == next => quote = None,
            None if matches!(next, '"' | '\'') => quote = Some(next),
            None if is_it(&text[at..]) => return Some(at),
            _ => {}
        }
        is_escaped = !is_escaped && next == '\\';
    }
    None
}

impl Step {
    /// Adds what this step selects in `value` to `found`. `None` if it cannot apply to such a value.
    fn apply<'a>(&self, value: &'a Value, found: &mut Vec<&'a Value>) -> Option<()> {
        let position = |index: i64, items: &[Value]| {
            usize::try_from(if index < 0 { index + items.len() as i64 } else { index }).ok()
        };
        match self {
            _ if value.is_null() => {}
            Self::Member(name) => found.extend(value.get(name)),
            Self::Children => found.extend(children(value)),
            Self::Descendants => descend(value, found),
            Self::Union(steps) => steps.iter().try_for_each(|step| step.apply(value, found))?,
            Self::Index(index) => {
                let items = value.as_array()?;
                found.push(items.get(position(*index, items)?)?);
            }
            Self::Slice { start, end, stride } => {
                let items = value.as_array()?;
                let end = end.map_or(Some(items.len()), |end| position(end, items))?;
                found.extend(items.get(position(start.unwrap_or(0), items)?..end)?.iter().step_by(*stride));
            }
            Self::Filter(left, comparison) => {
                for item in value.as_array()? {
                    let Some(left) = left.of(item) else { continue };
                    let passes = match comparison {
                        None => true,
                        Some((operator, right)) => {
                            right.of(item).map_or(Some(false), |right| compare(left, operator, right))?
                        }
                    };
                    found.extend(passes.then_some(item));
                }
            }
        }
        Some(())
    }
}

impl Operand {
    fn of<'a>(&'a self, item: &'a Value) -> Option<&'a Value> {
        match self {
            Self::Path(path) => path.first(item),
            Self::Literal(value) => Some(value),
        }
    }
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|members| members.values()))
}

fn descend<'a>(value: &'a Value, found: &mut Vec<&'a Value>) {
    if children(value).next().is_some() {
        found.push(value);
        children(value).for_each(|child| descend(child, found));
    }
}

fn compare(left: &Value, operator: &str, right: &Value) -> Option<bool> {
    let order = match (left, right) {
        (Value::String(left), Value::String(right)) => left.cmp(right),
        (Value::Bool(left), Value::Bool(right)) => left.cmp(right),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?)?,
    };
    Some(match order {
        Ordering::Less => matches!(operator, "<" | "<=" | "!="),
        Ordering::Equal => matches!(operator, "==" | "<=" | ">="),
        Ordering::Greater => matches!(operator, ">" | ">=" | "!="),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_finds_its_first_match() {
        let object = json!({"a.b/c": 1, "list": [{"type": "A", "n": 1}, {"type": "B)", "n": 2, "on": true}]});
        #[rustfmt::skip]
        let cases = [
            (r".a\.b/c",                    json!(1)),
            (r".['a\.b/c']",                json!(1)),
            (".list[*].type",               json!("A")),
            (".list[-1].n",                 json!(2)),
            (".list[-1:].n",                json!(2)),
            (".list[1,0].n",                json!(2)),
            (".list[2].n",                  json!(null)),
            (r#".list[?(@.type=="B)")].n"#, json!(2)),
            (".list[?(@.type != 'A')].n",   json!(2)),
            (".list[?(@.n >= 2)].type",     json!("B)")),
            (".list[?(@.on==true)].n",      json!(2)),
            (".list[?(@.on)].n",            json!(2)),
            ("..on",                        json!(true)),
            (".missing[0].x",               json!(null)),
        ];
        for (path, expected) in cases {
            assert_eq!(JsonPath::parse(path).unwrap().first(&object).unwrap_or(&Value::Null), &expected, "{path}");
        }
    }

    #[test]
    fn a_malformed_path_is_refused() {
        for path in [".a[", ".a[x]", ".a[::0]", ".a[?(@.b=='c)]", ".a[?(@.b=1)]", ".a[?(@.b[?(@.c)])]", ".a]é"] {
            assert!(JsonPath::parse(path).is_none(), "{path}");
        }
    }
}
