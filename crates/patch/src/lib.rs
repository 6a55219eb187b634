//! The four patch kinds and managed fields.
