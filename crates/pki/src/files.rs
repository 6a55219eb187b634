//! Reading and writing files that hold secrets.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::PkiError;

/// Replaces `file` with mode 0600, so that a crash leaves either the old content or the new.
pub fn write_private(file: &Path, content: &[u8]) -> Result<(), PkiError> {
    let write = || -> io::Result<()> {
        let draft = file.with_added_extension("new");
        let mut out = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        out.write_all(content)?;
        out.sync_all()?;
        fs::rename(&draft, file)?;
        let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty());
        File::open(folder.unwrap_or(Path::new(".")))?.sync_all()
    };
    write().map_err(|source| PkiError::Write { file: file.to_owned(), source })
}

/// The text of `file`, or `None` if there is no such file. Bytes that are not UTF-8 are left for the parser to refuse.
pub(crate) fn read_if_present(file: &Path) -> Result<Option<String>, PkiError> {
    match fs::read(file) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(source) => Err(PkiError::Read { file: file.to_owned(), source }),
    }
}
