//! Lists a JSON document's unknown and duplicate fields in the order in which a reader meets them.

use std::collections::HashSet;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::path::{Path, note_once};
use crate::{MAX_DEPTH, Report, json};

impl Report {
    /// As [`strict_errors`](Self::strict_errors), but in the order of `source`, the JSON that was normalised.
    /// Nothing is said of what lies inside an unknown field.
    pub fn strict_errors_in(&self, source: &[u8], duplicates: &[String]) -> Vec<String> {
        if self.unknown.is_empty() && duplicates.len() < 2 {
            return self.strict_errors(duplicates);
        }
        let (text, mut errors) = (String::from_utf8_lossy(source), Vec::new());
        let scan = Scan { path: &Path::Root, depth: 0, unknown: &self.unknown, errors: &mut errors };
        match scan.deserialize(&mut json::deserializer(&text)) {
            Ok(()) => errors,
            // The decoder mends some text that this pass cannot read.
            Err(_) => self.strict_errors(duplicates),
        }
    }
}

/// Passes over one node of the document.
struct Scan<'a> {
    path: &'a Path<'a>,
    depth: usize,
    unknown: &'a [String],
    errors: &'a mut Vec<String>,
}

impl Scan<'_> {
    fn inner<'a>(&'a mut self, path: &'a Path<'a>) -> Scan<'a> {
        Scan { path, depth: self.depth + 1, unknown: self.unknown, errors: self.errors }
    }

    /// Reports a member if it is at fault, and says whether its type knows it.
    #[inline(never)]
    fn check(&mut self, key: &str, seen: &mut HashSet<String>) -> bool {
        let path = Path::Key(self.path, key);
        if let Some(unknown) = self.unknown.iter().find(|unknown| path.is(unknown)) {
            note_once(self.errors, || format!("unknown field {unknown:?}"));
            return false;
        }
        if !seen.insert(key.to_owned()) {
            note_once(self.errors, || format!("duplicate field {:?}", path.to_string()));
        }
        true
    }
}

impl<'de> DeserializeSeed<'de> for Scan<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        if self.depth > MAX_DEPTH {
            input.deserialize_ignored_any(IgnoredAny).map(drop)
        } else {
            input.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Scan<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut input: A) -> Result<(), A::Error> {
        let (parent, mut seen) = (self.path, HashSet::new());
        while let Some(key) = input.next_key::<String>()? {
            if self.check(&key, &mut seen) {
                input.next_value_seed(self.inner(&Path::Key(parent, &key)))?;
            } else {
                input.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut input: A) -> Result<(), A::Error> {
        let (parent, mut index) = (self.path, 0);
        while input.next_element_seed(self.inner(&Path::Index(parent, index)))?.is_some() {
            index += 1;
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}
