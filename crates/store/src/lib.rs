//! Revisions, compare-and-swap, and lists and watches from memory.
