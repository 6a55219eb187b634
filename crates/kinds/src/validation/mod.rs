//! The toolkit that validation is written with, and the rules that many kinds share.

mod checks;
mod cursor;
pub mod ip;
pub mod metadata;
pub mod selector;

pub use checks::Seen;
pub use cursor::{Field, Walk};
