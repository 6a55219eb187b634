//! The API catalog, and the codecs that follow from a schema alone.
