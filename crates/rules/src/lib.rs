//! Rules that several components must agree on.
