//! Semantic versions.

use std::any::Any;
use std::cmp::Ordering;

use semver::Version;

use super::arguments::Arguments;
use super::time::is_digits;
use crate::function::{Overload, Run};
use crate::{Error, Opaque, Type, Value};

const NAME: &str = "kubernetes.Semver";
const SEMVER: Type = Type::Opaque(NAME);

impl Opaque for Version {
    fn type_name(&self) -> &'static str {
        NAME
    }

    /// Build metadata does not count.
    fn equals(&self, other: &dyn Opaque) -> bool {
        (other as &dyn Any).downcast_ref().is_some_and(|other| self.cmp_precedence(other).is_eq())
    }
}

pub fn overloads() -> Vec<Overload> {
    let getter = |name, run: Run| Overload::member(name, [SEMVER], Type::Int, run);
    let comparison = |name, result, run: Run| Overload::member(name, [SEMVER, SEMVER], result, run);
    let mut overloads = vec![
        getter("major", |args| Ok(args.opaque::<Version>(0)?.major.cast_signed().into())),
        getter("minor", |args| Ok(args.opaque::<Version>(0)?.minor.cast_signed().into())),
        getter("patch", |args| Ok(args.opaque::<Version>(0)?.patch.cast_signed().into())),
        comparison("isGreaterThan", Type::Bool, |args| Ok(order(args)?.is_gt().into())),
        comparison("isLessThan", Type::Bool, |args| Ok(order(args)?.is_lt().into())),
        comparison("compareTo", Type::Int, |args| Ok(Value::Int(order(args)? as i64))),
    ];
    for params in [&[Type::String][..], &[Type::String, Type::Bool]] {
        overloads.extend([
            Overload::global("semver", params, SEMVER, |args| read(args).map(Value::opaque)).reads_text(),
            Overload::global("isSemver", params, Type::Bool, |args| Ok(read(args).is_ok().into())).reads_text(),
        ]);
    }
    overloads
}

fn order(args: &[Value<'_>]) -> Result<Ordering, Error> {
    Ok(args.opaque::<Version>(0)?.cmp_precedence(args.opaque(1)?))
}

/// Reads the first argument, normalized if the second is true.
fn read(args: &[Value<'_>]) -> Result<Version, Error> {
    let text = args.str(0)?;
    if args.get(1).and_then(Value::as_bool) == Some(true) { parse(&normalize(text)?) } else { parse(text) }
}

fn parse(text: &str) -> Result<Version, Error> {
    if text.is_empty() {
        return Err(Error::new("Version string empty"));
    }
    if text.splitn(3, '.').count() < 3 {
        return Err(Error::new("No Major.Minor.Patch elements found"));
    }
    let version = Version::parse(text).map_err(|error| Error::new(format!("invalid semantic version: {error}")))?;
    if version.pre.split('.').any(|part| is_digits(part) && part.parse::<u64>().is_err()) {
        return Err(Error::new("invalid semantic version: a pre-release number is out of range"));
    }
    Ok(version)
}

/// Drops a `v` and leading zeros, and fills in a missing minor or patch number.
fn normalize(text: &str) -> Result<String, Error> {
    let without_zeros = |part: &str| match part.trim_start_matches('0') {
        _ if part.len() <= 1 => part.to_owned(),
        rest if rest.starts_with(|c: char| c.is_ascii_digit()) => rest.to_owned(),
        rest => format!("0{rest}"),
    };
    let mut parts: Vec<_> = text.strip_prefix('v').unwrap_or(text).splitn(3, '.').map(without_zeros).collect();
    if parts.len() < 3 && text.contains(['+', '-']) {
        return Err(Error::new("short version cannot contain PreRelease/Build meta data"));
    }
    parts.resize(3, "0".to_owned());
    Ok(parts.join("."))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{fail, hold};

    #[test]
    fn versions_are_read_and_ordered() {
        hold(&[
            "[semver('1.2.3-a+b')].all(v, [v.major(), v.minor(), v.patch()] == [1, 2, 3])",
            "semver('1.0.0+a') == semver('1.0.0+b') && semver('1.0.0-rc.1').isLessThan(semver('1.0.0'))",
            "semver('1.0.0-rc.10').isGreaterThan(semver('1.0.0-rc.9')) && semver('1.0.0').compareTo(semver('2.0.0')) == -1",
            "!['v1.0.0', '1.0', '01.0.0', '1.0.0-01', '1.0.0-', ' 1.0.0', '1.0.0-99999999999999999999999']\
                .exists(text, isSemver(text))",
            "semver('v01.02', true) == semver('1.2.0') && semver('1.0.00-a', true) == semver('1.0.0-a')",
            "isSemver('1.0.0+01') && !isSemver('1..', true) && !isSemver('v1', false)",
        ]);
        fail(&[("semver('1.2')", "No Major.Minor.Patch elements found"), ("semver('1-a', true)", "short version")]);
    }
}
