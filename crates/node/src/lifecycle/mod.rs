//! A pod's life as plain data and pure functions.

pub mod plan;
pub mod recover;
pub mod report;
pub mod settings;
pub mod state;
#[cfg(test)]
mod tests;
