//! The embedded backend: one SQLite file, read once at start and from then on only written.
//!
//! Format 1 has a row per live object, keyed by revision, so that a commit appends and dirties few pages. No index on
//! the key is needed, because memory knows which row a change replaces. `summary` holds the latest revision, which a
//! deletion leaves in no row, and the number of rows, which shows if any were lost.

mod open;
mod reencrypt;

use std::path::PathBuf;

use rusqlite::{Connection, ErrorCode, params};

use crate::backend::Backend;
use crate::codec::Codec;
use crate::state::Change;
use crate::{Encryption, Revision};

pub(crate) struct Sqlite {
    file: PathBuf,
    connection: Connection,
    codec: Codec,
    encryption: Encryption,
    is_failing: bool,
}

/// SQLite checks the structure of its pages, but not their content.
fn checksum(revision: Revision, key: &str, codec: u8, value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for part in [&revision.to_le_bytes(), key.as_bytes(), &[codec], value] {
        hasher.update(part);
    }
    hasher.finalize()
}

impl Sqlite {
    fn write(&mut self, changes: &[Change]) -> rusqlite::Result<()> {
        let connection = &self.connection;
        connection.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        let mut delete = connection.prepare_cached("DELETE FROM objects WHERE revision = ?")?;
        let mut insert = connection.prepare_cached("INSERT INTO objects VALUES (?, ?, ?, ?, ?)")?;
        let (mut latest, mut added) = (0, 0i64);
        for change in changes {
            latest = change.revision;
            if let Some(old) = &change.old {
                delete.execute([old.revision.cast_signed()])?;
                added -= 1;
            }
            if let Some(new) = &change.new {
                let key = [new.header.layout.prefix(), new.key()].concat();
                let (codec, value) = self
                    .codec
                    .encode(&self.encryption, &key, &new.json)
                    .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?;
                insert.execute(params![
                    latest.cast_signed(),
                    key,
                    codec,
                    checksum(latest, &key, codec, value),
                    value
                ])?;
                added += 1;
            }
        }
        let mut summarize = connection.prepare_cached("UPDATE summary SET revision = ?, objects = objects + ?")?;
        summarize.execute([latest.cast_signed(), added])?;
        connection.prepare_cached("COMMIT")?.execute([])?;
        Ok(())
    }

    fn roll_back(&self) {
        // After some errors SQLite has already rolled back, and this fails harmlessly.
        self.connection.execute_batch("ROLLBACK").ok();
        // Emptying the log lets the next commit reuse its space, which may be all that a full disk has.
        self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)").ok();
    }

    /// Makes the database refuse to grow past `pages`, as a full disk would.
    #[cfg(test)]
    pub fn limit_pages(&self, pages: u32) {
        self.connection.pragma_update(None, "max_page_count", pages).unwrap();
    }
}

impl Backend for Sqlite {
    fn commit(&mut self, changes: &[Change]) -> Result<(), String> {
        let result = self.write(changes).map_err(|error| {
            self.roll_back();
            let file = self.file.display();
            match error.sqlite_error_code() {
                Some(ErrorCode::DiskFull) => {
                    format!("no space left on the disk that holds {file}; writes resume once some is freed")
                }
                _ => format!("cannot write to {file}: {error}"),
            }
        });
        // Said once, not for each of the writes that fail meanwhile.
        match (&result, std::mem::replace(&mut self.is_failing, result.is_err())) {
            (Err(fault), false) => tracing::error!("{fault}"),
            (Ok(()), true) => tracing::warn!("writes to {} succeed again", self.file.display()),
            _ => {}
        }
        result
    }

    fn reencrypt(&mut self, encryption: Encryption) -> Result<(), String> {
        self.adopt(encryption, false).map_err(|error| format!("cannot re-encrypt {}: {error}", self.file.display()))
    }
}
