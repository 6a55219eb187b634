//! Counts the conformance behaviours that our tests name.
//!
//! A test names one with a line of its doc comment: `Covers:` and a part of the behaviour's codename.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// Holds the end-to-end tests.
const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/keelson/tests");
const MARKER: &str = "/// Covers:";

/// A test's statement that it checks a behaviour.
#[derive(Debug, PartialEq)]
struct Claim {
    part: String,
    test: String,
}

/// Prints, by sig, which behaviours of the list at `path` have a test.
pub fn report(path: &Path) -> Result<()> {
    let codenames = read_codenames(path).with_context(|| format!("cannot read behaviours from {}", path.display()))?;
    let mut claims = Vec::new();
    collect_claims(Path::new(TESTS), &mut claims)?;
    let covered = resolve(&claims, &codenames)?;

    let mut sigs = BTreeMap::<_, Vec<_>>::new();
    for codename in &codenames {
        let (sig, title) = codename.split_once("] ").unwrap_or(("other", codename));
        let title = title.trim_end_matches(" [Conformance]");
        sigs.entry(sig.trim_start_matches('[')).or_default().push((title, covered.get(codename.as_str())));
    }
    for (sig, behaviours) in &sigs {
        println!("{sig}");
        for (title, tests) in behaviours {
            match tests {
                Some(tests) => println!("  covered    {title} ({})", tests.join(", ")),
                None => println!("  uncovered  {title}"),
            }
        }
        println!();
    }
    for (sig, behaviours) in &sigs {
        let count = behaviours.iter().filter(|(_, tests)| tests.is_some()).count();
        println!("{sig:<20} {count:>3} of {:>3}", behaviours.len());
    }
    println!("{:<20} {:>3} of {:>3}", "covered in all", covered.len(), codenames.len());
    Ok(())
}

fn read_codenames(path: &Path) -> Result<Vec<String>> {
    let behaviours: Vec<Value> = serde_saphyr::from_slice(&fs::read(path)?)?;
    let codename = |(index, behaviour): (usize, &Value)| {
        behaviour["codename"].as_str().map(str::to_owned).with_context(|| format!("entry {index} has no codename"))
    };
    behaviours.iter().enumerate().map(codename).collect()
}

fn collect_claims(path: &Path, claims: &mut Vec<Claim>) -> Result<()> {
    let unreadable = || format!("cannot read {}", path.display());
    if path.is_dir() {
        for entry in fs::read_dir(path).with_context(unreadable)? {
            collect_claims(&entry.with_context(unreadable)?.path(), claims)?;
        }
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let source = fs::read_to_string(path).with_context(unreadable)?;
        let module = path.file_stem().unwrap_or_default().to_string_lossy();
        claims.extend(parse_claims(&module, &source).with_context(|| path.display().to_string())?);
    }
    Ok(())
}

/// The claims in a source file. Only a test that runs may make one.
fn parse_claims(module: &str, source: &str) -> Result<Vec<Claim>> {
    let lines: Vec<_> = source.lines().map(str::trim).collect();
    let mut claims = Vec::new();
    for (index, line) in lines.iter().enumerate() {
        let Some(part) = line.strip_prefix(MARKER) else { continue };
        let mut item = lines[index..].iter().skip_while(|line| line.starts_with("///"));
        let (Some(&"#[test]"), Some(signature)) = (item.next(), item.next().and_then(|line| line.strip_prefix("fn ")))
        else {
            bail!("line {} names a behaviour, but is not on a plain #[test] function", index + 1);
        };
        let function = signature.split('(').next().unwrap_or_default();
        claims.push(Claim { part: part.trim().to_owned(), test: format!("{module}::{function}") });
    }
    Ok(claims)
}

/// The tests of each codename that has any.
fn resolve<'a>(claims: &'a [Claim], codenames: &'a [String]) -> Result<BTreeMap<&'a str, Vec<&'a str>>> {
    let (mut covered, mut faults) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for Claim { part, test } in claims {
        let matches: Vec<_> = codenames.iter().filter(|codename| codename.contains(part)).collect();
        match matches[..] {
            [codename] => covered.entry(codename.as_str()).or_default().push(test.as_str()),
            [] => faults.push(format!("{test} names {part:?}, which is in no codename")),
            [first, second, ..] => faults.push(format!(
                "{test} names {part:?}, which is in {} codenames, such as {first:?} and {second:?}",
                matches.len()
            )),
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(covered)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim(part: &str) -> Claim {
        Claim { part: part.to_owned(), test: "area::works".to_owned() }
    }

    #[test]
    fn only_a_test_that_runs_may_claim() {
        let source = "/// Covers: one\n/// Covers: two\n#[test]\nfn works() {}";
        assert_eq!(parse_claims("area", source).unwrap(), [claim("one"), claim("two")]);
        for item in ["fn helper() {}", "#[test]\n#[ignore]\nfn works() {}", ""] {
            assert!(parse_claims("area", &format!("/// Covers: one\n{item}")).is_err(), "{item}");
        }
    }

    #[test]
    fn a_claim_must_match_exactly_one_codename() {
        let codenames = ["[sig-a] lists pods".to_owned(), "[sig-a] lists nodes".to_owned()];
        let claims = [claim("pods")];
        assert_eq!(resolve(&claims, &codenames).unwrap(), [("[sig-a] lists pods", vec!["area::works"])].into());
        for (part, phrase) in [("lists", "in 2 codenames"), ("jobs", "in no codename")] {
            assert!(resolve(&[claim(part)], &codenames).unwrap_err().to_string().contains(phrase));
        }
    }
}
