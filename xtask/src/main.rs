//! Project chores: code generation, checks and benchmarks.

fn main() {}
