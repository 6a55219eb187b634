//! Loads the file that `--scheduler-config` names.

use std::path::Path;

use anyhow::{Context, Result, bail};
use keelson_scheduler::Config;

pub fn load(file: &Path) -> Result<Config> {
    let read = || match keelson_schema::yaml::decode_all(&std::fs::read(file)?)?.as_slice() {
        [document] if document.duplicates.is_empty() => Ok(Config::from_json(&document.value)?),
        [document] => bail!("{:?} is set twice", document.duplicates[0]),
        _ => bail!("there must be one YAML document"),
    };
    read().with_context(|| format!("cannot use --scheduler-config {}", file.display()))
}
