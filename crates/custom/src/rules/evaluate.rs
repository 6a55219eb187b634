//! Runs the rules of a schema over an object.

use std::ops::ControlFlow::{self, Break, Continue};

use keelson_expressions::{Bindings, Budget, Declaration, Error, Program};
use keelson_primitives::{FieldErrorKind, JsonExt};
use serde_json::Value;

use super::{OLD_SELF, Rule, SELF};
use crate::correlation::Pair;
use crate::node::Node;
use crate::place::{Faults, Place};

/// The longest result of a message expression that is shown.
const MAX_MESSAGE_BYTES: usize = 5 << 10;

/// The faults of an object, and those that are forgiven because an update did not make them.
pub(crate) fn evaluate(root: &Node, object: &Value, old: Option<&Value>) -> (Faults, Faults) {
    Run::over(root, object, old, &Place::ROOT, true, &mut Budget::default())
}

/// The faults of a value, of which none is forgiven.
pub(crate) fn evaluate_strictly(
    node: &Node,
    value: &Value,
    old: Option<&Value>,
    at: &Place,
    budget: &mut Budget,
) -> Faults {
    Run::over(node, value, old, at, false, budget).0
}

struct Run<'b> {
    budget: &'b mut Budget,
    ratchets: bool,
    faults: Faults,
    forgiven: Faults,
}

/// A value that rules apply to.
#[derive(Clone, Copy)]
struct Subject<'a, 'v> {
    node: &'v Node,
    value: &'v Value,
    place: &'a Place<'a>,
    pair: Option<&'a Pair<'v>>,
    /// The closest value around this one that has a predecessor.
    outer: Option<&'a Pair<'v>>,
}

impl Run<'_> {
    fn over(
        node: &Node,
        value: &Value,
        old: Option<&Value>,
        place: &Place,
        ratchets: bool,
        budget: &mut Budget,
    ) -> (Faults, Faults) {
        let mut run = Run { budget, ratchets, faults: Faults::default(), forgiven: Faults::default() };
        let pair = old.map(|old| Pair::new(node, value, old));
        // A run that stops early has reported why.
        let _ = run.visit(Subject { node, value, place, pair: pair.as_ref(), outer: None });
        (run.faults, run.forgiven)
    }

    fn visit(&mut self, subject: Subject) -> ControlFlow<()> {
        let Subject { node, value, place, pair, outer } = subject;
        if value.is_null() {
            return Continue(());
        }
        if let Some(rules) = &node.rules {
            match &rules.declaration {
                Some(declaration) => (rules.all.iter().filter(|rule| !rule.is_blank()))
                    .try_for_each(|rule| self.apply(rule, declaration, subject))?,
                None => self.fail(subject, "rule compiler initialization error: the schema has no type".to_owned()),
            }
        }
        let outer = pair.or(outer);
        for (name, value) in value.entries_at("") {
            if let Some(inner) = node.member(name).filter(|inner| inner.holds.rules) {
                let (place, pair) = (&node.place_of(place, name), pair.and_then(|pair| pair.member(name)));
                self.visit(Subject { node: inner, value, place, pair: pair.as_ref(), outer })?;
            }
        }
        if let Some(node) = node.items.as_deref().filter(|inner| inner.holds.rules) {
            for (index, value) in value.items_at("").iter().enumerate() {
                let (place, pair) = (&Place::Index(place, index), pair.and_then(|pair| pair.item(value)));
                self.visit(Subject { node, value, place, pair: pair.as_ref(), outer })?;
            }
        }
        Continue(())
    }

    fn apply(&mut self, rule: &Rule, declaration: &Declaration, subject: Subject) -> ControlFlow<()> {
        let program = match rule.program(declaration) {
            Ok(program) => program,
            Err(error) => {
                self.fail(subject, format!("rule compile error: {error}"));
                return Continue(());
            }
        };
        let is_transition = program.uses(OLD_SELF);
        let bindings = Bindings::new().json(SELF, subject.value);
        let bindings = match subject.pair.map(|pair| pair.old).filter(|old| !old.is_null()) {
            Some(old) => bindings.json(OLD_SELF, old),
            None if is_transition && rule.optional_old_self != Some(true) => return Continue(()),
            None => bindings,
        };
        match program.evaluate(&bindings, self.budget) {
            Ok(verdict) if verdict.as_bool() == Some(true) => Continue(()),
            Ok(_) => {
                let message = rule.message_program(declaration).and_then(|program| program.as_ref().ok());
                let message = message.map_or(Ok(None), |program| self.compose(program, &bindings));
                let may_forgive = self.ratchets && !is_transition;
                self.refuse(rule, subject, message, may_forgive)
            }
            Err(error) => {
                let stops = !matches!(error, Error::Failed(_));
                self.fail(subject, describe(&error, rule.name()));
                if stops { Break(()) } else { Continue(()) }
            }
        }
    }

    /// The result of a message expression, if it is fit to show. Only its cost makes it fail.
    fn compose<'a>(&mut self, program: &'a Program, bindings: &Bindings<'a>) -> Result<Option<String>, String> {
        let is_fit = |text: &&str| (1..=MAX_MESSAGE_BYTES).contains(&text.len()) && !text.contains('\n');
        match program.evaluate(bindings, self.budget) {
            Ok(message) => Ok(message.as_str().map(str::trim).filter(is_fit).map(str::to_owned)),
            Err(Error::OutOfBudget) => Err("messageExpression evaluation failed due to running out of cost budget, \
                                            no further validation rules will be run"
                .to_owned()),
            Err(Error::CostLimit) => Err(format!(
                "no further validation rules will be run due to call cost exceeds limit for messageExpression: {:?}",
                program.source()
            )),
            Err(_) => Ok(None),
        }
    }

    /// Reports a rule that is false.
    fn refuse(
        &mut self,
        rule: &Rule,
        subject: Subject,
        message: Result<Option<String>, String>,
        may_forgive: bool,
    ) -> ControlFlow<()> {
        let place = match rule.field_path.as_str() {
            "" => *subject.place,
            path => Place::Field(subject.place, path),
        };
        let (kind, detail, flow) = match message {
            Ok(Some(message)) => (rule.reason, message, Continue(())),
            Ok(None) if rule.message.is_empty() => (rule.reason, format!("failed rule: {}", rule.name()), Continue(())),
            Ok(None) => (rule.reason, rule.message.clone(), Continue(())),
            Err(excess) => (FieldErrorKind::Invalid, excess, Break(())),
        };
        // A run that stops must refuse the object, or the rules that are left would go unchecked.
        let is_forgiven =
            may_forgive && flow.is_continue() && subject.pair.or(subject.outer).is_some_and(Pair::is_unchanged);
        let faults = if is_forgiven { &mut self.forgiven } else { &mut self.faults };
        let scalar = || Some(subject.value).filter(|value| !value.is_object() && !value.is_array()).cloned();
        faults.add(&place, kind, || match kind {
            FieldErrorKind::Invalid => (scalar(), detail),
            FieldErrorKind::Duplicate => (scalar(), String::new()),
            _ => (None, detail),
        });
        flow
    }

    /// Reports a rule that gave no answer.
    fn fail(&mut self, subject: Subject, detail: String) {
        self.faults.add(subject.place, FieldErrorKind::Invalid, || (Some(subject.node.kind.name().into()), detail));
    }
}

fn describe(error: &Error, rule: &str) -> String {
    match error {
        Error::OutOfBudget => error.to_string(),
        Error::CostLimit => {
            format!(
                "'{error}': no further validation rules will be run due to call cost exceeds limit for rule: {rule}"
            )
        }
        Error::Failed(cause) if cause.starts_with("no such overload") => format!(
            "'{cause}': call arguments did not match a supported operator, function or macro signature for rule: {rule}"
        ),
        _ => format!("{error} evaluating rule: {rule}"),
    }
}
