//! Why input could not be decoded, or a tree encoded.

/// The deepest nesting that any decoder accepts.
pub const MAX_DEPTH: usize = 1_000;

/// The stack that a thread needs to handle a tree of [`MAX_DEPTH`]. Unoptimised code takes about half of it.
pub const STACK_BYTES: usize = 8 << 20;

/// A fault in the input. The wording keeps the phrases of Go's decoders, which tools match on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Malformed JSON.
    #[error("json parse error: {0}")]
    Json(String),

    /// Malformed YAML, or YAML that has no JSON equivalent.
    #[error("error converting YAML to JSON: yaml: line {line}: {problem}")]
    Yaml { line: usize, problem: String },

    /// Malformed protobuf, or a tree that protobuf cannot carry.
    #[error("proto: {0}")]
    Protobuf(String),

    /// A protobuf envelope names a kind that the catalog lacks.
    #[error("no kind {kind:?} is registered for version {api_version:?}")]
    UnknownKind { api_version: String, kind: String },

    /// A JSON value of the wrong type.
    #[error("json: cannot unmarshal {found} into Go {place} of type {expected}")]
    WrongType { found: String, place: String, expected: String },

    /// A quantity, time, duration or base64 string that does not parse.
    #[error("{problem} (in field {path})")]
    BadValue { path: String, problem: String },
}
