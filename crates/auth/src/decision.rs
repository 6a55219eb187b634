//! What an authorizer answers, and the error that a caller gets for it.

use keelson_primitives::Status;

use crate::{Access, UserInfo};

/// Whether a request may go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verdict {
    /// It may, and no further authorizer is asked.
    Allow,
    /// It may not, and no further authorizer is asked.
    Deny,
    /// The next authorizer decides. If there is none, it may not.
    #[default]
    NoOpinion,
}

/// A verdict with its explanation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    /// The answer.
    pub verdict: Verdict,
    /// Why, in words for the caller and the audit log. May be empty.
    pub reason: String,
    /// What kept an authorizer from deciding. Empty if nothing did.
    pub error: String,
}

impl Decision {
    /// An approval that needs no explanation.
    pub const ALLOW: Self = Self { verdict: Verdict::Allow, reason: String::new(), error: String::new() };

    /// Leaves the request to other authorizers, and says why.
    pub fn no_opinion(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }

    /// Whether the request may go on.
    pub fn is_allowed(&self) -> bool {
        self.verdict == Verdict::Allow
    }

    /// Takes in the answer of the next authorizer. Until one has an opinion, reasons and errors add up.
    pub fn add(&mut self, next: Self) {
        if next.verdict != Verdict::NoOpinion {
            *self = next;
            return;
        }
        for (all, more, separator) in [(&mut self.reason, next.reason, "\n"), (&mut self.error, next.error, ", ")] {
            if !all.is_empty() && !more.is_empty() {
                all.push_str(separator);
            }
            all.push_str(&more);
        }
    }

    /// 403 for a refusal, or 500 if an authorizer that might have allowed the request failed.
    pub fn into_result(self, user: &UserInfo, access: &Access<'_>) -> Result<(), Status> {
        if self.is_allowed() {
            return Ok(());
        }
        if !self.error.is_empty() {
            return Err(Status::internal(self.error));
        }
        let Access { resource, group, name, .. } = *access;
        let resource = if group.is_empty() { resource.to_owned() } else { format!("{resource}.{group}") };
        let separator = if self.reason.is_empty() { "" } else { ": " };
        Err(Status::forbidden(&resource, name, format_args!("{}{separator}{}", access.refusal(user), self.reason)))
    }
}
