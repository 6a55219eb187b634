//! Runs tables of expressions.

use crate::{Bindings, Budget, Declaration, Environment};

/// Evaluates `source`. The variable `blank` is an empty string that keeps an argument from being constant.
fn evaluate(source: &str) -> Result<serde_json::Value, String> {
    let environment = Environment::new().with_constructors().variable("blank", Declaration::string());
    let program = environment.compile(source).map_err(|error| format!("compiling: {error}"))?;
    let blank = serde_json::Value::from("");
    let bindings = Bindings::new().json("blank", &blank);
    let value = program.evaluate(&bindings, &mut Budget::default());
    value.and_then(|value| value.to_json()).map_err(|error| format!("running: {error}"))
}

#[track_caller]
fn assert_none(faults: impl Iterator<Item = String>) {
    let faults: Vec<_> = faults.collect();
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

/// Each expression is true.
#[track_caller]
pub fn hold(sources: &[&str]) {
    let outcomes = sources.iter().map(|source| (source, evaluate(source)));
    assert_none(outcomes.filter(|(_, got)| *got != Ok(true.into())).map(|(source, got)| format!("{source}: {got:?}")));
}

/// Each expression fails to compile or to run, with an error that has the given phrase.
#[track_caller]
pub fn fail(cases: &[(&str, &str)]) {
    assert_none(cases.iter().filter_map(|(source, phrase)| match evaluate(source) {
        Err(error) if error.contains(phrase) => None,
        got => Some(format!("{source}: wanted {phrase:?}, got {got:?}")),
    }));
}

/// Each expression has the given highest estimated cost and the given metered cost.
#[track_caller]
pub fn cost(cases: &[(&str, u64, u64)]) {
    assert_none(cases.iter().filter_map(|&(source, estimated, metered)| {
        let program = Environment::new().compile(source).expect(source);
        let runs_on = |total| program.evaluate(&Bindings::new(), &mut Budget::new(total)).is_ok();
        let got = (program.estimated_cost().max, (0..10_000).find(|&total| runs_on(total)));
        (got != (estimated, Some(metered))).then(|| format!("{source}: wanted {estimated} and {metered}, got {got:?}"))
    }));
}
