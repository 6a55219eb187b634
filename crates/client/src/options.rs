//! The parameters of lists, watches, patches and deletions.

use serde_json::{Value, json};

/// Narrows a list or a watch. Empty and zero fields are not sent.
#[derive(Clone, Debug, Default)]
pub struct ListOptions {
    /// A label selector, such as `app=web`.
    pub label_selector: String,
    /// A field selector, such as `spec.nodeName=a`.
    pub field_selector: String,
    /// For a watch, the revision to start after. For a list, the oldest acceptable revision.
    pub resource_version: String,
    /// The most items in a page.
    pub limit: u32,
    /// The `continue` token of the previous page.
    pub continue_token: String,
    /// Asks the server to end the request after this long.
    pub timeout_seconds: u32,
}

impl ListOptions {
    pub(crate) fn query(&self) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let texts = [
            ("labelSelector", &self.label_selector),
            ("fieldSelector", &self.field_selector),
            ("resourceVersion", &self.resource_version),
            ("continue", &self.continue_token),
        ];
        query.extend_pairs(texts.into_iter().filter(|(_, text)| !text.is_empty()));
        let numbers = [("limit", self.limit), ("timeoutSeconds", self.timeout_seconds)];
        query.extend_pairs(numbers.into_iter().filter(|(_, n)| *n != 0).map(|(name, n)| (name, n.to_string())));
        query.finish()
    }
}

/// How a patch's body is read.
#[derive(Clone, Copy, Debug)]
pub enum Patch<'a> {
    /// RFC 6902 operations.
    Json,
    /// RFC 7386: maps merge and lists are replaced.
    Merge,
    /// Like `Merge`, but lists merge by their key. Built-in kinds only.
    Strategic,
    /// Server-side apply. `force` takes over fields that another manager owns.
    Apply { manager: &'a str, force: bool },
}

impl Patch<'_> {
    pub(crate) fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json-patch+json",
            Self::Merge => "application/merge-patch+json",
            Self::Strategic => "application/strategic-merge-patch+json",
            Self::Apply { .. } => "application/apply-patch+yaml",
        }
    }

    pub(crate) fn query(self) -> String {
        let Self::Apply { manager, force } = self else { return String::new() };
        let pairs = [("fieldManager", manager), ("force", if force { "true" } else { "false" })];
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
    }
}

/// What happens to a deleted object's dependents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Propagation {
    /// They are collected after it is gone.
    Background,
    /// It stays until they are gone.
    Foreground,
    /// They stay, without the reference to it.
    Orphan,
}

/// The conditions and manner of a deletion.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeleteOptions<'a> {
    /// Deletes only the object with this uid, not a later one of the same name.
    pub uid: Option<&'a str>,
    /// Deletes only if the object is still at this revision.
    pub resource_version: Option<u64>,
    /// Overrides the object's own grace period.
    pub grace_period_seconds: Option<i64>,
    /// Overrides the kind's default.
    pub propagation: Option<Propagation>,
}

impl<'a> DeleteOptions<'a> {
    /// Deletes only the object with this uid.
    pub fn with_uid(uid: &'a str) -> Self {
        Self { uid: Some(uid), ..Self::default() }
    }

    pub(crate) fn body(&self) -> Value {
        let mut body = json!({"kind": "DeleteOptions", "apiVersion": "v1"});
        if let Some(uid) = self.uid {
            body["preconditions"]["uid"] = uid.into();
        }
        if let Some(revision) = self.resource_version {
            body["preconditions"]["resourceVersion"] = revision.to_string().into();
        }
        if let Some(seconds) = self.grace_period_seconds {
            body["gracePeriodSeconds"] = seconds.into();
        }
        if let Some(propagation) = self.propagation {
            body["propagationPolicy"] = json!(propagation);
        }
        body
    }
}
