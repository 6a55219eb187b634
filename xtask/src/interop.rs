//! Runs the end-to-end tests that need upstream's programs.

use std::process::Command;

use anyhow::{Context, Result, ensure};

const PROGRAMS: [&str; 4] = ["helm", "kube-controller-manager", "kube-scheduler", "kubectl"];

pub fn run() -> Result<()> {
    crate::programs::require(&PROGRAMS)?;
    // The whole workspace, so that dependencies get the same features as in `cargo test` and are not built again.
    let arguments = ["test", "--workspace", "--test", "e2e", "--", "--ignored", "--skip", "vm::"];
    let status = Command::new(env!("CARGO")).args(arguments).status().context("cannot run cargo")?;
    ensure!(status.success(), "the interoperability tests failed");
    Ok(())
}
