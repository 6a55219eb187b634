//! Programs that examine volumes and images.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::output::say;

#[derive(Subcommand)]
pub enum Tool {
    /// Prints a line for each path: its mode, its owner, and its content, or for a directory whether it is in memory
    Describe { paths: Vec<PathBuf> },
    /// Gives a file an octal mode
    SetMode { file: PathBuf, mode: String },
    /// Makes a symbolic link
    Symlink { target: PathBuf, link: PathBuf },
    /// Makes a directory and mounts a tmpfs on it
    MountTmpfs { directory: PathBuf },
}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {
        Tool::Describe { paths } => {
            for path in paths {
                say!("{}", describe(&path).unwrap_or_else(|error| format!("{:?}", error.kind())));
            }
        }
        Tool::SetMode { file, mode } => {
            fs::set_permissions(file, Permissions::from_mode(u32::from_str_radix(&mode, 8)?))?
        }
        Tool::Symlink { target, link } => symlink(target, link)?,
        Tool::MountTmpfs { directory } => {
            fs::create_dir_all(&directory)?;
            rustix::mount::mount("tmpfs", &directory, "tmpfs", rustix::mount::MountFlags::empty(), None)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(path: &Path) -> std::io::Result<String> {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    let found = fs::metadata(path)?;
    let content = match found.is_dir() {
        true if rustix::fs::statfs(path)?.f_type == TMPFS_MAGIC => "tmpfs".to_owned(),
        true => "directory".to_owned(),
        false => fs::read(path)?.escape_ascii().to_string(),
    };
    Ok(format!("{:o} {}:{} {content}", found.mode() & 0o7777, found.uid(), found.gid()))
}
