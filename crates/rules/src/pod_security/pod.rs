//! A pod as the checks read it, and the phrases that name its parts.

use std::borrow::Borrow;
use std::collections::BTreeSet;

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::Violation;

pub struct Pod<'a> {
    pub metadata: &'a Value,
    pub spec: &'a Value,
    /// The minor version that it is judged by.
    pub minor: u64,
}

impl<'a> Pod<'a> {
    pub fn new(pod: &'a Value, minor: u64) -> Self {
        Self { metadata: pod.at("metadata"), spec: pod.at("spec"), minor }
    }

    pub fn containers(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        let spec = self.spec;
        ["initContainers", "containers", "ephemeralContainers"].into_iter().flat_map(move |list| spec.items_at(list))
    }

    /// The containers whose security context is at fault.
    pub fn containers_where(&self, mut is_at_fault: impl FnMut(&'a Value) -> bool) -> Culprits<'a> {
        let at_fault = self.containers().filter(|container| is_at_fault(container.at("securityContext")));
        Culprits { pod: false, containers: at_fault.map(|container| container.str_at("name")).collect() }
    }

    /// The same, for a field that the pod's own security context has too.
    pub fn contexts_where(&self, mut is_at_fault: impl FnMut(&'a Value) -> bool) -> Culprits<'a> {
        Culprits { pod: is_at_fault(self.spec.at("securityContext")), ..self.containers_where(is_at_fault) }
    }

    /// The containers that leave `path` of their security context to a pod that does not set it either.
    pub fn containers_without(&self, path: &str) -> Culprits<'a> {
        let is_inherited = !self.spec.at("securityContext").at(path).is_null();
        self.containers_where(|context| !is_inherited && context.at(path).is_null())
    }

    /// Whether root in this pod is not root on its node, and the version allows for that.
    pub fn is_excused_by_user_namespace(&self) -> bool {
        self.minor >= 35 && self.spec.at("hostUsers") == false
    }

    /// Whether this pod cannot set Linux's fields, and the version allows for that.
    pub fn is_excused_as_windows(&self) -> bool {
        self.minor >= 25 && self.spec.str_at("os.name") == "windows"
    }
}

/// The parts of a pod that break a rule.
#[derive(Default)]
pub struct Culprits<'a> {
    pub pod: bool,
    pub containers: Vec<&'a str>,
}

impl Culprits<'_> {
    /// `pod and containers "a", "b"`, or `None` if nothing is at fault.
    pub fn phrase(&self) -> Option<String> {
        match (self.pod, self.containers.is_empty()) {
            (false, true) => None,
            (true, true) => Some("pod".to_owned()),
            (false, false) => Some(named("container", &self.containers)),
            (true, false) => Some(format!("pod and {}", named("container", &self.containers))),
        }
    }

    /// A violation whose detail is the culprits, followed by `complaint`.
    pub fn blame(&self, reason: &'static str, complaint: impl std::fmt::Display) -> Option<Violation> {
        Some(Violation { reason, detail: format!("{} {complaint}", self.phrase()?) })
    }
}

/// Adds `value` to `found` unless it is allowed, and tells whether it did.
pub fn note_unless<'a>(allowed: &[&str], value: &'a str, found: &mut BTreeSet<&'a str>) -> bool {
    let is_forbidden = !allowed.contains(&value);
    if is_forbidden {
        found.insert(value);
    }
    is_forbidden
}

pub fn plural(noun: &str, count: usize) -> String {
    if count == 1 { noun.to_owned() } else { format!("{noun}s") }
}

pub fn uses(subjects: usize) -> &'static str {
    if subjects == 1 { "uses" } else { "use" }
}

pub fn quoted<'a, T: Borrow<str> + 'a>(items: impl IntoIterator<Item = &'a T>) -> String {
    items.into_iter().map(|item| format!("\"{}\"", item.borrow())).collect::<Vec<_>>().join(", ")
}

/// `volumes "a", "b"`.
pub fn named<'a, T: Borrow<str> + 'a>(noun: &str, items: impl IntoIterator<Item = &'a T> + Copy) -> String {
    format!("{} {}", plural(noun, items.into_iter().count()), quoted(items))
}
