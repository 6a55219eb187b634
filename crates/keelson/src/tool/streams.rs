//! Programs that talk to terminals and streams.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Tool {}

pub fn run(tool: Tool) -> Result<ExitCode> {
    match tool {}
}
