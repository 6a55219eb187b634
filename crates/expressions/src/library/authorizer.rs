//! `authorizer.group('').resource('pods').check('get').allowed()` and its kin.
//!
//! Evaluation is synchronous and authorization is not, so a check may have no answer yet. The caller then finds the
//! answer and evaluates again; see [`Answers`]. The cost of a check allows an expression two of them.

use std::any::Any;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use keelson_primitives::names;

use super::arguments::{Arguments, same};
use super::cost::NEW_LIST;
use crate::function::{Estimate, Overload, Range, Run, TRAVERSAL};
use crate::{Error, Opaque, Type, Value, work};

const AUTHORIZER_NAME: &str = "kubernetes.authorization.Authorizer";
const PATH_CHECK_NAME: &str = "kubernetes.authorization.PathCheck";
const GROUP_CHECK_NAME: &str = "kubernetes.authorization.GroupCheck";
const RESOURCE_CHECK_NAME: &str = "kubernetes.authorization.ResourceCheck";
const DECISION_NAME: &str = "kubernetes.authorization.Decision";

/// The type of [`authorizer`].
pub const AUTHORIZER: Type = Type::Opaque(AUTHORIZER_NAME);
/// The type of [`request_resource`].
pub const RESOURCE_CHECK: Type = Type::Opaque(RESOURCE_CHECK_NAME);
const PATH_CHECK: Type = Type::Opaque(PATH_CHECK_NAME);
const GROUP_CHECK: Type = Type::Opaque(GROUP_CHECK_NAME);
const DECISION: Type = Type::Opaque(DECISION_NAME);

const CHECK_COST: u64 = 350_000;
/// The cost of one requirement of a selector, which takes two characters at least.
const REQUIREMENT_COST: u64 = 50;

/// Answers the checks of an expression.
pub trait Authorizer: Debug + Send + Sync {
    /// The decision, or `None` if it is not known yet, which ends the evaluation with [`Error::Pending`].
    fn decide(&self, question: &Question) -> Option<Decision>;
}

/// Whether someone may do something.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    pub principal: Principal,
    pub verb: String,
    pub target: Target,
}

/// Whom a question is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// The user who sent the request.
    Requester,
    ServiceAccount {
        namespace: String,
        name: String,
    },
}

/// What a question is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Path(Arc<str>),
    Resource(Resource),
}

/// Objects of any API version. A part that is not set is empty, and selectors are as written, well formed or not.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resource {
    pub group: Arc<str>,
    pub resource: Arc<str>,
    pub subresource: Arc<str>,
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    pub field_selector: Arc<str>,
    pub label_selector: Arc<str>,
}

/// The answer to a [`Question`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    pub allowed: bool,
    pub reason: String,
    /// What went wrong in deciding; empty if nothing did.
    pub error: String,
}

/// An [`Authorizer`] that knows what it has been told, and remembers the first question that it could not answer.
///
/// Evaluate on a copy of the budget. While the outcome is [`Error::Pending`], decide the question that
/// [`Answers::take_open`] gives, [`Answers::record`] the decision and evaluate again.
#[derive(Debug, Default)]
pub struct Answers(Mutex<Ledger>);

#[derive(Debug, Default)]
struct Ledger {
    known: Vec<(Question, Decision)>,
    open: Option<Question>,
}

impl Answers {
    /// The question that the last evaluation needed an answer to, if any.
    pub fn take_open(&self) -> Option<Question> {
        self.ledger().open.take()
    }

    /// Keeps a decision for every later evaluation.
    pub fn record(&self, question: Question, decision: Decision) {
        self.ledger().known.push((question, decision));
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Authorizer for Answers {
    fn decide(&self, question: &Question) -> Option<Decision> {
        let mut ledger = self.ledger();
        let decision = ledger.known.iter().find(|(known, _)| known == question).map(|(_, decision)| decision.clone());
        if decision.is_none() {
            ledger.open.get_or_insert_with(|| question.clone());
        }
        decision
    }
}

/// The value of the variable `authorizer`.
pub fn authorizer(authorizer: Arc<dyn Authorizer>) -> Value<'static> {
    Value::opaque(Check { authorizer, principal: Principal::Requester, stage: Stage::Start })
}

/// The value of `authorizer.requestResource`.
pub fn request_resource(authorizer: Arc<dyn Authorizer>, resource: Resource) -> Value<'static> {
    Value::opaque(Check {
        authorizer,
        principal: Principal::Requester,
        stage: Stage::Ready(Target::Resource(resource)),
    })
}

/// A question that is being put together.
#[derive(Clone, Debug)]
struct Check {
    authorizer: Arc<dyn Authorizer>,
    principal: Principal,
    stage: Stage,
}

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    Start,
    Group(Arc<str>),
    Ready(Target),
}

impl Opaque for Check {
    fn type_name(&self) -> &'static str {
        match self.stage {
            Stage::Start => AUTHORIZER_NAME,
            Stage::Group(_) => GROUP_CHECK_NAME,
            Stage::Ready(Target::Path(_)) => PATH_CHECK_NAME,
            Stage::Ready(Target::Resource(_)) => RESOURCE_CHECK_NAME,
        }
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        let other = (other as &dyn Any).downcast_ref::<Check>();
        other.is_some_and(|other| self.principal == other.principal && self.stage == other.stage)
    }
}

impl Opaque for Decision {
    fn type_name(&self) -> &'static str {
        DECISION_NAME
    }

    fn equals(&self, other: &dyn Opaque) -> bool {
        same(self, other)
    }
}

pub fn overloads() -> Vec<Overload> {
    let step = |name, from, to, run: Run| Overload::member(name, [from, Type::String], to, run);
    let setter = |name, run| step(name, RESOURCE_CHECK, RESOURCE_CHECK, run);
    let selector = |name, run| {
        setter(name, run)
            .estimate(|operands| Estimate::of(selector_cost(operands[1].size)))
            .cost(|args, _| selector_cost(Range::exactly(args[1].size())).max)
    };
    let check = |of| {
        step("check", of, DECISION, check)
            .estimate(|_| Estimate::of(Range::exactly(CHECK_COST)))
            .cost(|_, _| CHECK_COST)
    };
    let getter = |name, result, run: Run| Overload::member(name, [DECISION], result, run);
    vec![
        Overload::member("serviceAccount", [AUTHORIZER, Type::String, Type::String], AUTHORIZER, service_account),
        step("path", AUTHORIZER, PATH_CHECK, |args| advance(args, Stage::Ready(Target::Path(required(args, "path")?)))),
        step("group", AUTHORIZER, GROUP_CHECK, |args| advance(args, Stage::Group(shared(args.str(1)?)?))),
        step("resource", GROUP_CHECK, RESOURCE_CHECK, resource),
        setter("subresource", |args| set(args, |resource| &mut resource.subresource)),
        setter("namespace", |args| set(args, |resource| &mut resource.namespace)),
        setter("name", |args| set(args, |resource| &mut resource.name)),
        selector("fieldSelector", |args| set(args, |resource| &mut resource.field_selector)),
        selector("labelSelector", |args| set(args, |resource| &mut resource.label_selector)),
        check(PATH_CHECK),
        check(RESOURCE_CHECK),
        getter("allowed", Type::Bool, |args| Ok(args.opaque::<Decision>(0)?.allowed.into())),
        getter("reason", Type::String, |args| Ok(args.opaque::<Decision>(0)?.reason.clone().into())),
        getter("errored", Type::Bool, |args| Ok((!args.opaque::<Decision>(0)?.error.is_empty()).into())),
        getter("error", Type::String, |args| Ok(args.opaque::<Decision>(0)?.error.clone().into())),
    ]
}

fn selector_cost(length: Range) -> Range {
    Range::exactly(NEW_LIST) + length.scaled(TRAVERSAL) + length.scaled(0.5) * Range::exactly(REQUIREMENT_COST)
}

fn shared(text: &str) -> Result<Arc<str>, Error> {
    work::spend(text.len()).map(|()| text.into())
}

fn required(args: &[Value<'_>], what: &str) -> Result<Arc<str>, Error> {
    let text = args.str(1)?;
    if text.trim().is_empty() { Err(Error::new(format!("{what} must not be empty"))) } else { shared(text) }
}

fn advance(args: &[Value<'_>], stage: Stage) -> Result<Value<'static>, Error> {
    Ok(Value::opaque(Check { stage, ..args.opaque::<Check>(0)?.clone() }))
}

fn service_account<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let (namespace, name) = (args.str(1)?, args.str(2)?);
    if !names::is_dns_subdomain(name) {
        return Err(Error::new("Invalid service account name"));
    }
    if !names::is_dns_label(namespace) {
        return Err(Error::new("Invalid service account namespace"));
    }
    let principal = Principal::ServiceAccount { namespace: namespace.to_owned(), name: name.to_owned() };
    Ok(Value::opaque(Check { principal, ..args.opaque::<Check>(0)?.clone() }))
}

fn resource<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let Stage::Group(group) = &args.opaque::<Check>(0)?.stage else { return Err(Error::no_overload()) };
    let resource = Resource { group: group.clone(), resource: required(args, "resource")?, ..Resource::default() };
    advance(args, Stage::Ready(Target::Resource(resource)))
}

fn set(args: &[Value<'_>], part: fn(&mut Resource) -> &mut Arc<str>) -> Result<Value<'static>, Error> {
    let mut check = args.opaque::<Check>(0)?.clone();
    let Stage::Ready(Target::Resource(resource)) = &mut check.stage else { return Err(Error::no_overload()) };
    *part(resource) = shared(args.str(1)?)?;
    Ok(Value::opaque(check))
}

fn check<'a>(args: &[Value<'a>]) -> Result<Value<'a>, Error> {
    let Check { authorizer, principal, stage: Stage::Ready(target) } = args.opaque::<Check>(0)?.clone() else {
        return Err(Error::no_overload());
    };
    let decision = authorizer.decide(&Question { principal, verb: args.str(1)?.to_owned(), target });
    decision.map(Value::opaque).ok_or(Error::Pending)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bindings, Budget, Declaration, Environment};

    /// Evaluates as a server does, allowing only `get`. Gives the outcome and the questions that were asked.
    fn resolve(source: &str) -> (Result<Option<bool>, String>, Vec<Question>) {
        let program = Environment::new().variable("authorizer", Declaration::of(AUTHORIZER)).compile(source).unwrap();
        let answers = Arc::new(Answers::default());
        let bindings = Bindings::new().value("authorizer", authorizer(answers.clone()));
        let mut asked = Vec::new();
        loop {
            let outcome = program.evaluate(&bindings, &mut Budget::default());
            let Some(question) = answers.take_open() else {
                return (outcome.map(|value| value.as_bool()).map_err(|error| error.to_string()), asked);
            };
            let decision = Decision { allowed: question.verb == "get", reason: "why".into(), error: String::new() };
            answers.record(question.clone(), decision);
            asked.push(question);
        }
    }

    #[test]
    fn a_question_has_every_part_that_was_set() {
        let (outcome, asked) = resolve(
            "authorizer.serviceAccount('n', 's').group('g').resource('r').subresource('u').namespace('x').name('y')\
            .fieldSelector('a=b').labelSelector('!!').check('get').allowed()",
        );
        let [group, resource, subresource, namespace, name, field_selector, label_selector] =
            ["g", "r", "u", "x", "y", "a=b", "!!"].map(Arc::from);
        let resource = Resource { group, resource, subresource, namespace, name, field_selector, label_selector };
        let principal = Principal::ServiceAccount { namespace: "n".into(), name: "s".into() };
        assert_eq!(asked, [Question { principal, verb: "get".into(), target: Target::Resource(resource) }]);
        assert_eq!(outcome, Ok(Some(true)));
    }

    #[test]
    fn only_the_checks_that_are_reached_are_asked_and_each_once() {
        #[rustfmt::skip]
        let cases = [
            ("P.check('get').allowed() || P.check('put').allowed()",           true,  1),
            ("P.check('put').allowed() || P.check('get').allowed()",           true,  2),
            ("P.check('put').reason() == 'why' && !P.check('put').errored()",  true,  1),
            ("P.check('put').allowed() || P.check('put').error() != ''",       false, 1),
            ("false && P.check('get').allowed()",                              false, 0),
        ];
        for (source, expected, questions) in cases {
            let (outcome, asked) = resolve(&source.replace('P', "authorizer.path('/healthz')"));
            assert_eq!((outcome, asked.len()), (Ok(Some(expected)), questions), "{source}");
        }
    }

    #[test]
    fn bad_checks_and_a_third_one_fail() {
        #[rustfmt::skip]
        let cases = [
            ("authorizer.path(' ')",                "path must not be empty"),
            ("authorizer.group('').resource('')",   "resource must not be empty"),
            ("authorizer.serviceAccount('a', 'A')", "Invalid service account name"),
            ("authorizer.serviceAccount('a.b', 'a')", "Invalid service account namespace"),
            ("['/a', '/b', '/c', '/d'].all(path, authorizer.path(path).check('get').allowed())", "cost limit"),
        ];
        for (source, phrase) in cases {
            let (outcome, asked) = resolve(source);
            assert!(outcome.as_ref().is_err_and(|error| error.contains(phrase)), "{source}: {outcome:?}");
            assert!(asked.len() <= 3, "{source}");
        }
    }
}
