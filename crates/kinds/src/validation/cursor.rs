//! A cursor over an object that knows its own path and reports faults there.

use std::cell::RefCell;

use keelson_primitives::{FieldError, FieldErrorKind, FieldErrors, FieldPath, JsonExt};
use serde_json::Value;

use super::ratchet::{Findings, Ratchet};

/// One pass over an object: the places visited, and what was found.
#[derive(Default)]
pub struct Walk {
    /// Every place that a cursor has descended from, with the index of its parent. Paths are spelled out from
    /// this only when there is something to report.
    trail: RefCell<Vec<(usize, Step<Box<str>>)>>,
    findings: RefCell<Findings>,
    warnings: RefCell<Vec<String>>,
}

#[derive(Clone, Copy)]
enum Step<Key> {
    Root,
    Field(&'static str),
    Index(usize),
    Key(Key),
    /// The key of a map, written as if it were a field.
    Member(Key),
}

impl<Key> Step<Key> {
    fn map<'a, Other>(&'a self, convert: impl FnOnce(&'a Key) -> Other) -> Step<Other> {
        match self {
            Self::Root => Step::Root,
            Self::Field(name) => Step::Field(name),
            Self::Index(index) => Step::Index(*index),
            Self::Key(key) => Step::Key(convert(key)),
            Self::Member(key) => Step::Member(convert(key)),
        }
    }
}

impl Walk {
    /// Runs rules on an object and returns their errors.
    pub fn errors(object: &Value, rules: impl FnOnce(Field)) -> FieldErrors {
        Self::findings(object, rules).errors
    }

    pub(super) fn findings(object: &Value, rules: impl FnOnce(Field)) -> Findings {
        Self::run(object, rules).findings.into_inner()
    }

    /// Runs rules on an object and returns their warnings.
    pub fn warnings(object: &Value, rules: impl FnOnce(Field)) -> Vec<String> {
        Self::run(object, rules).warnings.into_inner()
    }

    fn run(value: &Value, rules: impl FnOnce(Field)) -> Self {
        // Room for an ordinary pod, so that a valid object costs this one allocation.
        let walk = Self { trail: Vec::with_capacity(256).into(), ..Self::default() };
        rules(Field { value, walk: Some(&walk), parent: 0, step: Step::Root, ratchet: None });
        walk
    }
}

/// A place in the object that is being validated.
///
/// Checks return the cursor, so that they chain: `port.required("name").dns_label().unique(&mut names)`. A cursor
/// is *muted* when its field is optional and absent, or was just reported as missing; checks on it do nothing. It
/// dereferences to its value, for reading without a path.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    /// What is there; `null` if nothing is.
    pub value: &'a Value,
    walk: Option<&'a Walk>,
    parent: usize,
    step: Step<&'a str>,
    ratchet: Option<Ratchet>,
}

impl std::ops::Deref for Field<'_> {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.value
    }
}

/// Moving.
impl<'a> Field<'a> {
    /// The field at a dotted path, present or not.
    pub fn field(self, path: &'static str) -> Self {
        self.descend(Step::Field(path), self.value.at(path))
    }

    /// The field at a dotted path, muted if absent.
    pub fn optional(self, path: &'static str) -> Self {
        self.child(path).unwrap_or(Self { value: &Value::Null, walk: None, ..self })
    }

    /// The field at a dotted path. If it is absent or empty, that is reported and the cursor is muted.
    pub fn required(self, path: &'static str) -> Self {
        self.field(path).require("")
    }

    /// The field at a dotted path, if it is present.
    pub fn child(self, path: &'static str) -> Option<Self> {
        self.value.opt_at(path).map(|value| self.descend(Step::Field(path), value))
    }

    /// The item at an index of this list.
    pub fn index(self, index: usize) -> Self {
        self.descend(Step::Index(index), &self.value[index])
    }

    /// The entry of this map under a key.
    pub fn key(self, key: &'a str) -> Self {
        self.descend(Step::Key(key), &self.value[key])
    }

    /// The entry of this map under a key, with its faults reported at `map.key` rather than `map[key]`.
    pub fn member(self, key: &'a str) -> Self {
        self.descend(Step::Member(key), &self.value[key])
    }

    /// The items of this list.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone {
        self.value.items_at("").iter().enumerate().map(move |(index, item)| self.descend(Step::Index(index), item))
    }

    /// The items of the list at a dotted path.
    pub fn each(self, path: &'static str) -> impl Iterator<Item = Self> + Clone {
        self.optional(path).items()
    }

    /// The keys and entries of this map.
    pub fn entries(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.value.entries_at("").map(move |(key, value)| (key, self.descend(Step::Key(key), value)))
    }

    /// This value, with its faults reported at the path of `place`.
    pub fn reported_at(self, place: Self) -> Self {
        Self { value: self.value, ..place }.when(self.is_live())
    }

    /// This value, with its faults reported under another name in the same parent.
    pub fn renamed(self, name: &'static str) -> Self {
        Self { step: Step::Field(name), ..self }
    }

    /// This value, with its faults reported at a path from the root.
    pub fn rooted_at(self, path: &'static str) -> Self {
        // The first descent of a walk is from the root, so that is what the trail begins with.
        Self { parent: 0, step: Step::Field(path), ..self }
    }

    /// This place, holding another value.
    pub fn holding(self, value: &'a Value) -> Self {
        Self { value, ..self }
    }

    /// Mutes the cursor unless the condition holds.
    pub fn when(self, condition: bool) -> Self {
        Self { walk: self.walk.filter(|_| condition), ..self }
    }

    /// Mutes the cursor if its value is empty.
    pub fn unless_empty(self) -> Self {
        self.when(!self.is_empty())
    }

    /// Mutes the cursor if its value is what it was, so that an old fault does not block an update.
    pub fn if_changed(self, old: &Value) -> Self {
        self.when(self.is_live() && self.value != old)
    }

    /// Marks the faults found here and below as breaking a rule that an old object is excused from.
    pub(crate) fn ratcheted(self, rule: Ratchet) -> Self {
        Self { ratchet: Some(rule), ..self }
    }

    /// Runs rules on this value, unless the cursor is muted.
    pub fn check(self, rules: impl FnOnce(Self)) -> Self {
        if self.is_live() {
            rules(self);
        }
        self
    }

    fn descend(self, step: Step<&'a str>, value: &'a Value) -> Self {
        let Some(walk) = self.walk else { return Self { value, ..self } };
        let mut trail = walk.trail.borrow_mut();
        trail.push((self.parent, self.step.map(|&key| key.into())));
        Self { value, parent: trail.len() - 1, step, ..self }
    }
}

/// Reading.
impl<'a> Field<'a> {
    /// This string, or `""`.
    pub fn str(self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    /// The string at a dotted path, or `""`.
    pub fn str_at(self, path: &str) -> &'a str {
        self.value.str_at(path)
    }

    /// This integer, or 0.
    pub fn int(self) -> i64 {
        self.value.as_i64().unwrap_or_default()
    }

    /// The length of this string, list or map.
    pub fn len(self) -> usize {
        match self.value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.len(),
            Value::Object(entries) => entries.len(),
            _ => 0,
        }
    }

    /// Whether this is absent, or the zero value of its type.
    pub fn is_empty(self) -> bool {
        self.len() == 0 && self.int() == 0 && self.value.as_bool() != Some(true)
    }

    /// Whether checks on this cursor do anything.
    pub fn is_live(self) -> bool {
        self.walk.is_some()
    }

    /// Runs rules on this value and tells whether they found nothing.
    pub fn passes(self, rules: impl FnOnce(Self)) -> bool {
        let count = || self.walk.map(|walk| walk.findings.borrow().errors.len());
        let before = count();
        self.check(rules).is_live() && count() == before
    }

    /// Runs rules on this value and returns where they found faults.
    pub fn faulty_paths(self, rules: impl FnOnce(Self)) -> Vec<FieldPath> {
        let Some(walk) = self.walk else { return Vec::new() };
        let before = walk.findings.borrow().errors.len();
        rules(self);
        walk.findings.borrow().errors.iter().skip(before).map(|error| error.path.clone()).collect()
    }

    /// Spells out the path.
    pub fn path(self) -> FieldPath {
        let Some(walk) = self.walk else { return FieldPath::default() };
        let trail = walk.trail.borrow();
        let mut steps = vec![self.step];
        let mut parent = self.parent;
        while parent != 0 {
            let (next, step) = &trail[parent];
            steps.push(step.map(AsRef::as_ref));
            parent = *next;
        }
        steps.iter().rev().fold(FieldPath::default(), |path, step| match step {
            Step::Root => path,
            Step::Field(name) => path.field(name),
            Step::Member(key) => path.field(key),
            Step::Index(index) => path.index(*index),
            Step::Key(key) => path.key(key),
        })
    }
}

/// Reporting.
impl Field<'_> {
    /// The field must be set.
    pub fn missing(self, detail: &str) {
        self.report(|errors, path| errors.required(path, detail));
    }

    /// The value is malformed.
    pub fn invalid(self, detail: &str) {
        // Go shows an unset string as empty, and most fields that can be both unset and invalid are strings.
        self.report(|errors, path| errors.invalid(path, self.value.opt_at("").cloned().unwrap_or("".into()), detail));
    }

    /// Part of the value, or something derived from it, is malformed.
    pub fn invalid_value(self, shown: &str, detail: &str) {
        self.report(|errors, path| errors.invalid(path, shown, detail));
    }

    /// The value has another type or format than its schema asks for.
    pub fn wrong_type(self, detail: &str) {
        let (kind, value) = (FieldErrorKind::TypeInvalid, Some(self.value.clone()));
        self.report(|errors, path| errors.push(FieldError { path, kind, value, detail: detail.to_owned() }));
    }

    /// The value is not allowed here.
    pub fn forbidden(self, detail: &str) {
        self.report(|errors, path| errors.forbidden(path, detail));
    }

    /// The value must be unique and is not.
    pub fn duplicate(self) {
        self.report(|errors, path| errors.duplicate(path, self.value.clone()));
    }

    /// The value refers to nothing.
    pub fn not_found(self) {
        self.report(|errors, path| errors.not_found(path, self.str()));
    }

    /// The value refers to nothing, and `detail` says what it could refer to.
    pub fn not_among(self, detail: &str) {
        self.report_as(FieldErrorKind::NotFound, Some(self.value), detail);
    }

    /// The value is not among `supported`.
    pub fn not_supported(self, supported: &[&str]) {
        self.report(|errors, path| errors.not_supported(path, self.str(), supported));
    }

    /// The value is longer than `max_bytes`.
    pub fn too_long(self, max_bytes: usize) {
        self.report(|errors, path| errors.too_long(path, max_bytes));
    }

    /// The list has more than `max` items.
    pub fn too_many(self, max: usize) {
        self.report(|errors, path| errors.too_many(path, self.len(), max));
    }

    /// The value is too malformed for a rule to be checked.
    pub fn internal(self, detail: &str) {
        self.report_as(FieldErrorKind::Internal, None, detail);
    }

    /// Reports what was found without a cursor, at the paths that the errors have.
    pub fn adopt(self, found: impl IntoIterator<Item = FieldError>) {
        found.into_iter().for_each(|error| self.report(|errors, _| errors.push(error)));
    }

    /// The value is allowed, but probably a mistake.
    pub fn warn(self, message: &str) {
        if let Some(walk) = self.walk {
            let path = self.path();
            let warning = if path.as_str().is_empty() { message.to_owned() } else { format!("{path}: {message}") };
            walk.warnings.borrow_mut().push(warning);
        }
    }

    fn report_as(self, kind: FieldErrorKind, value: Option<&Value>, detail: &str) {
        self.report(|errors, path| {
            errors.push(FieldError { path, kind, value: value.cloned(), detail: detail.into() })
        });
    }

    fn report(self, add: impl FnOnce(&mut FieldErrors, FieldPath)) {
        if let Some(walk) = self.walk {
            let Findings { errors, ratcheted } = &mut *walk.findings.borrow_mut();
            ratcheted.extend(self.ratchet.map(|rule| (errors.len(), rule)));
            add(errors, self.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn faults_carry_their_path_and_muted_cursors_report_nothing() {
        let object = json!({"spec": {"list": [{}, {"map": {"a.b": {"n": -1}}}]}});
        let errors = Walk::errors(&object, |root| {
            for item in root.each("spec.list") {
                item.optional("absent").required("inner");
                item.required("map").entries().for_each(|(_, entry)| entry.field("n").invalid("bad"));
            }
            root.field("spec").field("list").rooted_at("elsewhere").index(0).forbidden("");
        });
        let expected = "[spec.list[0].map: Required value, spec.list[1].map[a.b].n: Invalid value: -1: bad, \
            elsewhere[0]: Forbidden]";
        assert_eq!(errors.to_string(), expected);
    }
}
