//! Programs that show what a container may do.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use rustix::fs::{CWD, FileType, Mode};

use crate::output::say;

/// Set aside for local experiments, so that no driver answers and only a device rule can refuse.
const UNUSED_MAJOR: u32 = 60;

#[derive(Subcommand)]
pub enum Tool {
    /// Prints fields of its own /proc/self/status, one to a line
    ProcessStatus { fields: Vec<String> },
    /// Makes a device node that has no driver, and prints why it cannot be opened
    TryDevice { path: PathBuf },
}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {
        Tool::ProcessStatus { fields } => {
            let status = fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status")?;
            for field in fields {
                let value = status.lines().find_map(|line| line.strip_prefix(&field)?.strip_prefix(':'));
                let value = value.with_context(|| format!("a process's status has no field {field}"))?;
                say!("{}", Vec::from_iter(value.split_whitespace()).join(" "));
            }
        }
        Tool::TryDevice { path } => {
            rustix::fs::mknodat(
                CWD,
                &path,
                FileType::CharacterDevice,
                Mode::RUSR,
                rustix::fs::makedev(UNUSED_MAJOR, 0),
            )
            .with_context(|| format!("cannot make {}", path.display()))?;
            say!("{}", File::open(&path).map_or_else(|error| error.to_string(), |_| "opened".to_owned()));
        }
    }
    Ok(ExitCode::SUCCESS)
}
