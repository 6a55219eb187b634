//! The toolkit that validation is written with, and the rules that many kinds share.

mod checks;
mod cursor;
pub mod environments;
mod equality;
pub mod expression;
pub mod ip;
pub mod metadata;
mod ratchet;
pub mod selector;
pub mod tags;
pub mod webhook;

pub use checks::Seen;
pub use cursor::{Field, Walk};
pub use equality::means_the_same;
pub use ratchet::Ratchet;
