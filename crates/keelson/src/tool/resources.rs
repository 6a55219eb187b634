//! Programs that use up resources and read limits.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Tool {}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {}
}
