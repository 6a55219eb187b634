//! The entries of `status.conditions`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Whether a condition holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Truth {
    True,
    False,
    #[default]
    Unknown,
}

impl Truth {
    fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

/// One condition. Those that others wrote pass through unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    /// Only Deployments have this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_update_time: Option<Timestamp>,
    /// Only Jobs have this field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_probe_time: Option<Timestamp>,
    pub last_transition_time: Option<Timestamp>,
}

impl Condition {
    /// A condition that began at `now`.
    pub fn new(kind: &str, status: Truth, reason: &str, message: impl Into<String>, now: Timestamp) -> Self {
        Self {
            kind: kind.to_owned(),
            status: status.as_str().to_owned(),
            reason: reason.to_owned(),
            message: message.into(),
            last_update_time: None,
            last_probe_time: None,
            // The server keeps whole seconds, and a stored condition must equal the one that was sent.
            last_transition_time: Timestamp::from_second(now.as_second()).ok(),
        }
    }
}

/// An object's conditions, at most one of each type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    /// The condition of this type.
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    /// The reason of the condition of this type, or `""`.
    pub fn reason(&self, kind: &str) -> &str {
        self.get(kind).map_or("", |condition| &condition.reason)
    }

    /// Sets a condition. Its transition time moves only if its status does.
    pub fn set(&mut self, mut new: Condition) {
        let Some(old) = self.0.iter_mut().find(|old| old.kind == new.kind) else { return self.0.push(new) };
        if old.status == new.status {
            new.last_transition_time = old.last_transition_time;
        }
        *old = new;
    }

    /// Sets a condition and moves it to the end, where workloads keep the one that changed last.
    pub fn set_last(&mut self, new: Condition) {
        let kind = new.kind.clone();
        self.set(new);
        self.0.sort_by_key(|condition| condition.kind == kind);
    }

    /// Sets a condition last, unless one with its status and reason is already there.
    pub fn set_reason(&mut self, new: Condition) {
        if self.get(&new.kind).is_none_or(|old| old.status != new.status || old.reason != new.reason) {
            self.set_last(new);
        }
    }

    /// Removes the condition of this type.
    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.kind != kind);
    }
}
