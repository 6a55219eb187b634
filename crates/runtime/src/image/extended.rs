//! Reads tar entries' extended attributes.
//!
//! The tar crate splits PAX records at newlines, which binary values such as file capabilities can hold. So the bytes
//! that it reads between entries are recorded, and parsed again here.

use std::cell::RefCell;
use std::io::{self, Read};

const BLOCK_BYTES: usize = 512;
/// The tar crate holds an entry's long names and records in memory, whatever their size.
const MAX_HEADER_BYTES: usize = 1 << 20;

/// An extended attribute's name and value.
pub type Attribute = (Vec<u8>, Vec<u8>);

/// A tar stream, read through a shared reference.
pub struct Recorder<'a>(RefCell<State<'a>>);

struct State<'a> {
    source: &'a mut dyn Read,
    headers: Option<Vec<u8>>,
}

impl<'a> Recorder<'a> {
    pub fn new(source: &'a mut dyn Read) -> Self {
        Self(RefCell::new(State { source, headers: None }))
    }

    /// Call once an entry has been read to its end, before asking for the next.
    pub fn start(&self) {
        self.0.borrow_mut().headers = Some(Vec::new());
    }

    /// The attributes of the entry whose headers have just been read.
    pub fn finish(&self) -> io::Result<Vec<Attribute>> {
        let mut state = self.0.borrow_mut();
        let recorded = state.headers.take().unwrap_or_default();
        // The recording begins with the previous entry's padding, and ends with this entry's own header.
        let padding = recorded.len() % BLOCK_BYTES;
        let extensions = recorded.get(padding..recorded.len().saturating_sub(BLOCK_BYTES)).unwrap_or_default();
        for entry in tar::Archive::new(extensions).entries()?.raw(true) {
            let mut entry = entry?;
            if entry.header().entry_type().is_pax_local_extensions() {
                let mut records = Vec::new();
                entry.read_to_end(&mut records)?;
                return attributes(&records).ok_or_else(|| io::Error::other("its PAX records are malformed"));
            }
            // What follows an entry's own header is its sparse map.
            if entry.header().entry_type().is_gnu_sparse() {
                break;
            }
        }
        Ok(Vec::new())
    }
}

impl Read for &Recorder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut state = self.0.borrow_mut();
        let count = state.source.read(buffer)?;
        if let Some(headers) = &mut state.headers {
            headers.extend_from_slice(&buffer[..count]);
            if headers.len() > MAX_HEADER_BYTES {
                return Err(io::Error::other("an entry's headers are too large"));
            }
        }
        Ok(count)
    }
}

/// Each record is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
fn attributes(mut records: &[u8]) -> Option<Vec<Attribute>> {
    let mut attributes = Vec::new();
    while records.first().is_some_and(|byte| *byte != 0) {
        let space = records.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = records.split_at_checked(str::from_utf8(&records[..space]).ok()?.parse().ok()?)?;
        if let Some(pair) = record.get(space + 1..)?.strip_suffix(b"\n")?.strip_prefix(b"SCHILY.xattr.") {
            let equals = pair.iter().position(|byte| *byte == b'=')?;
            attributes.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
        }
        records = rest;
    }
    Some(attributes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_go_by_their_length() {
        assert_eq!(attributes(b"11 mtime=1\n22 SCHILY.xattr.a=b\n=\n"), Some(vec![(b"a".into(), b"b\n=".into())]));
        for malformed in ["0 \n", "99 a=b\n", "5 a=b", "x"] {
            assert_eq!(attributes(malformed.as_bytes()), None, "{malformed:?}");
        }
    }
}
