//! The harness for tests of the built binary.
