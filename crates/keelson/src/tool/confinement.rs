//! Programs that show what a container may do.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Tool {}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {}
}
