//! The four patch kinds and managed fields.
//!
//! Everything here edits a JSON tree and does no I/O. The caller normalises and defaults the result.

mod json;
pub mod managed;
mod merge;
mod strategic;
#[cfg(test)]
mod tests;
mod tree;

pub use json::{JsonPatchError, json_patch, try_json_patch};
pub use merge::merge_patch;
pub use strategic::strategic_patch;
