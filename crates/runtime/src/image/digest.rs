//! Content digests, and checking streams against them.

use std::fmt;
use std::io::{self, Read};

use aws_lc_rs::digest::{self, SHA256};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, fail};
use crate::files::hex;

/// `sha256:` and 64 lower-case hexadecimal digits, so its digits are safe as a file name.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

const PREFIX: &str = "sha256:";

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(digest::digest(&SHA256, bytes))
    }

    fn from_hash(hash: digest::Digest) -> Self {
        Self(format!("{PREFIX}{}", hex(hash.as_ref())))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn hex(&self) -> &str {
        &self.0[PREFIX.len()..]
    }

    /// Fails unless the content that should have this digest has it.
    pub fn verify(&self, actual: &Self) -> Result<()> {
        if self != actual {
            fail!("content that should have digest {self} has digest {actual}");
        }
        Ok(())
    }
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        match text.strip_prefix(PREFIX) {
            Some(digits) if digits.len() == 64 && is_hex(digits) => Ok(Self(text)),
            _ => fail!("{text:?} is not a SHA-256 digest"),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hashes and counts what is read through it.
pub struct Hashing<'a> {
    source: &'a mut dyn Read,
    hash: digest::Context,
    bytes: u64,
}

impl<'a> Hashing<'a> {
    pub fn new(source: &'a mut dyn Read) -> Self {
        Self { source, hash: digest::Context::new(&SHA256), bytes: 0 }
    }

    /// Reads the rest, and returns the digest and size of the whole.
    pub fn finish(mut self) -> io::Result<(Digest, u64)> {
        io::copy(&mut self, &mut io::sink())?;
        Ok((Digest::from_hash(self.hash.finish()), self.bytes))
    }
}

impl Read for Hashing<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.hash.update(&buffer[..count]);
        self.bytes += count as u64;
        Ok(count)
    }
}
