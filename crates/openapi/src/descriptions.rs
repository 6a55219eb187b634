//! The descriptions that the build script packed. They are unpacked for one document and then dropped.

use std::collections::HashMap;

static PACKED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptions.zst"));

/// Descriptions by `MODEL` and by `MODEL.FIELD`.
pub(crate) type Descriptions<'a> = HashMap<&'a str, &'a str>;

/// Lends the descriptions to `read`.
pub(crate) fn with<T>(read: impl FnOnce(&Descriptions<'_>) -> T) -> T {
    let unpacked = zstd::decode_all(PACKED).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let text = unpacked.expect("the build script packed UTF-8");
    let mut parts = text.split('\0');
    read(&std::iter::from_fn(|| parts.next().zip(parts.next())).collect())
}
