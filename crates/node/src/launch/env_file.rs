//! Variables from a file that an earlier container wrote: lines of `NAME='value'`, as a shell would read them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

const MAX_FILE_BYTES: u64 = 1 << 20;
const BLANK: [char; 2] = [' ', '\t'];

/// Reads `path` in a volume. A container made it, so it may be a link to elsewhere, a pipe or endless.
pub fn read(volume: &Path, path: &str) -> io::Result<String> {
    let root = open(volume, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let found = File::from(openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), confined)?);
    let metadata = found.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is not a regular file of at most {MAX_FILE_BYTES} bytes")));
    }
    let file = File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&found)))?;
    io::read_to_string(file.take(MAX_FILE_BYTES))
}

/// The first value of `key`. Faults after it go unnoticed.
pub fn find<'a>(text: &'a str, key: &str) -> Result<Option<&'a str>, String> {
    let mut rest = text;
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\r', '\n']);
        if rest.is_empty() {
            return Ok(None);
        }
        if !rest.starts_with('#') {
            let (name, value, after) = assignment(rest).map_err(|fault| {
                let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
                format!("invalid environment variable format at line {line}: {fault}")
            })?;
            if name == key {
                return Ok(Some(value));
            }
            rest = after;
        }
        rest = rest.split_once('\n').map_or("", |(_, next)| next);
    }
}

/// The name and value at the start of `text`, and what follows them.
fn assignment(text: &str) -> Result<(&str, &str, &str), &'static str> {
    let (name, written) = text.split_once('=').filter(|(name, _)| !name.contains('\n')).ok_or("missing '='")?;
    if name.is_empty() || name.ends_with(BLANK) {
        return Err("a name must come right before '='");
    }
    let (value, after) = match written.strip_prefix('\'') {
        Some(quoted) => quoted.split_once('\'').ok_or("unclosed single quote")?,
        None if written.starts_with(BLANK) => ("", written),
        None => return Err("value must be enclosed in single quotes"),
    };
    let tail = after.lines().next().unwrap_or_default();
    let is_comment = tail.starts_with(BLANK) && tail.trim_start().starts_with('#');
    if is_comment || tail.trim().is_empty() {
        Ok((name, value, after))
    } else {
        Err("unexpected content after the value")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_quoted_and_literal() {
        #[rustfmt::skip]
        let cases = [
            ("# note\n\n  A='1'\nK='$x\\n' # why\nK='2'", Ok(Some("$x\\n"))),
            ("A='one\nK=two'\nK='a\nb'",                  Ok(Some("a\nb"))),
            ("K= # nothing",                              Ok(Some(""))),
            ("A='1'\n",                                   Ok(None)),
            ("\nK=1",                                     Err("line 2: value must be enclosed in single quotes")),
            ("K ='1'",                                    Err("before '='")),
            ("K= '1'",                                    Err("after the value")),
            ("K='1'#",                                    Err("after the value")),
            ("K='1",                                      Err("unclosed single quote")),
            ("A\nK='1'",                                  Err("missing '='")),
        ];
        for (text, expected) in cases {
            match (find(text, "K"), expected) {
                (Err(found), Err(ending)) => assert!(found.ends_with(ending), "{text}: {found}"),
                (found, expected) => assert_eq!(found, expected.map_err(str::to_owned), "{text}"),
            }
        }
    }

    #[test]
    fn a_link_does_not_lead_out_of_the_volume() {
        let folder = tempfile::tempdir().unwrap();
        let (volume, outside) = (folder.path().join("volume"), folder.path().join("outside"));
        std::fs::create_dir(&volume).unwrap();
        std::fs::write(&outside, "secret").unwrap();
        std::fs::write(volume.join("own"), "text").unwrap();
        for (link, target) in [("absolute", &*outside), ("relative", "../outside".as_ref()), ("near", "own".as_ref())] {
            std::os::unix::fs::symlink(target, volume.join(link)).unwrap();
        }
        let found = ["absolute", "relative", ".", "near"].map(|path| read(&volume, path).ok());
        assert_eq!(found, [None, None, None, Some("text".to_owned())]);
    }
}
