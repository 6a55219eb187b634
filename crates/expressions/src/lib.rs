//! CEL as Kubernetes has it.
//!
//! An [`Environment`] declares variables and compiles an expression into a [`Program`], whose type and estimated cost
//! are then known. The program runs over [`Bindings`], within a [`Budget`], and gives a [`Value`].

mod check;
mod declaration;
mod environment;
mod error;
mod estimate;
mod evaluate;
pub mod function;
pub mod library;
mod operators;
mod program;
mod syntax;
mod tree;
mod types;
mod value;
mod work;

pub use declaration::{Declaration, Object, escape};
pub use environment::Environment;
pub use error::{CompileError, Error};
pub use evaluate::{Bindings, Budget};
pub use program::Program;
pub use types::Type;
pub use value::{List, Map, Opaque, Text, Value, schema_duration};

/// The most bytes or items that a function may return.
pub(crate) const MAX_SIZE: usize = 10 << 20;

/// The most that one function call may cost.
pub(crate) const CALL_LIMIT: u64 = Budget::PER_EXPRESSION;
