//! Ways into the private parsers, for their fuzz targets.

use crate::api::{Security, User};
use crate::error::Result;
use crate::seccomp::Filter;

/// The program for a seccomp profile. An instruction is its operation, its two jumps and its operand.
pub fn seccomp_program(profile: &[u8]) -> Result<Vec<(u16, u8, u8, u32)>> {
    Filter::parse(profile, &["CAP_KILL".into()]).map(|filter| filter.instructions())
}

/// Who an image's `USER` is, given its `/etc/passwd` and `/etc/group`.
pub fn image_user(user: &str, passwd: &str, group: &str) -> Result<User> {
    crate::spec::resolve_user(user, &Security::default(), passwd, group).map(|(user, _)| user)
}
