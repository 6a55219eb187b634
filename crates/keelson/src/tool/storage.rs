//! Programs that examine volumes and images.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Tool {}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {}
}
