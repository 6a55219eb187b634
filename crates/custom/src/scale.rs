//! The fields behind the `scale` subresource must be fit for it, whatever their schema allows.

use serde_json::Value;

use crate::place::{Faults, Place};

/// Where a resource keeps what its `scale` subresource shows, each as in `.spec.replicas`.
#[derive(Clone, Copy, Debug)]
pub struct ScalePaths<'a> {
    pub spec_replicas: &'a str,
    pub status_replicas: &'a str,
    /// Empty if there is none.
    pub label_selector: &'a str,
}

impl ScalePaths<'_> {
    pub(crate) fn validate(&self, object: &Value, status_only: bool) -> Faults {
        let mut faults = Faults::default();
        let mut check = |path: &str, fault: fn(&Value) -> Option<&'static str>| match find(object, path) {
            Ok(None) => {}
            Ok(Some(value)) => {
                fault(value).into_iter().for_each(|rule| faults.invalid(&Place::Root(path), value, rule))
            }
            Err(obstacle) => faults.invalid(&Place::Root(path), obstacle, "should be inside an object"),
        };
        if !status_only {
            check(self.spec_replicas, replicas_fault);
        }
        check(self.status_replicas, replicas_fault);
        if !self.label_selector.is_empty() {
            check(self.label_selector, |selector| (!selector.is_string()).then_some("should be a string"));
        }
        faults
    }
}

/// Fails with a value on the way that cannot have members.
fn find<'a>(mut value: &'a Value, path: &str) -> Result<Option<&'a Value>, &'a Value> {
    for name in path.trim_start_matches('.').split('.') {
        match value.get(name) {
            Some(member) => value = member,
            None if value.is_object() || value.is_null() => return Ok(None),
            None => return Err(value),
        }
    }
    Ok(Some(value))
}

fn replicas_fault(replicas: &Value) -> Option<&'static str> {
    match replicas.as_i64() {
        None | Some(..0) => Some("should be a non-negative integer"),
        Some(count) => i32::try_from(count).is_err().then_some("should be less than or equal to 2147483647"),
    }
}
