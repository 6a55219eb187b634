//! Why a request failed.

use std::io;

use keelson_primitives::Status;

/// The result of a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed request. Each message is complete, as most end up in an event or a condition.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The server answered with a failure.
    #[error("{0}")]
    Status(Box<Status>),
    /// No complete answer arrived. A write may or may not have been applied.
    #[error("cannot reach the API server: {0}")]
    Transport(io::Error),
    /// A body was not the JSON that was expected.
    #[error("unexpected JSON: {0}")]
    Json(serde_json::Error),
    /// The request could not be sent as given.
    #[error("{0}")]
    Request(String),
}

impl Error {
    /// The server's answer, if it gave one.
    pub fn status(&self) -> Option<&Status> {
        match self {
            Self::Status(status) => Some(status),
            _ => None,
        }
    }

    /// The HTTP status code, if the server answered.
    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// The object, or its namespace, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// The server says that this very object does not exist. A path that is no longer served gives a 404 too.
    pub fn is_absence_of(&self, name: &str) -> bool {
        let details = self.status().and_then(|status| status.details.as_ref());
        self.is_not_found() && details.is_some_and(|details| details.name == name)
    }

    /// The object changed since it was read, or a precondition failed.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409) && !self.is_already_exists()
    }

    /// The name is taken.
    pub fn is_already_exists(&self) -> bool {
        self.status().is_some_and(Status::is_already_exists)
    }

    /// The server no longer has the revision that was asked for.
    pub fn is_expired(&self) -> bool {
        self.code() == Some(410)
    }

    /// A create was refused because its namespace is being deleted.
    pub fn is_namespace_terminating(&self) -> bool {
        self.status().is_some_and(|status| status.has_cause("NamespaceTerminating"))
    }

    /// Reads a failure's body, which a proxy in between may have written in any format.
    pub(crate) fn from_body(code: u16, body: &[u8]) -> Self {
        let status = serde_json::from_slice::<Status>(body).ok().filter(|status| status.code != 0);
        Self::from(status.unwrap_or_else(|| {
            let text = String::from_utf8_lossy(&body[..body.len().min(1024)]);
            Status::from_code(code, format!("the server answered {code}: {}", text.trim()))
        }))
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Status(Box::new(status))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Transport(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Json(error)
    }
}
