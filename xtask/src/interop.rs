//! Runs the end-to-end tests that need upstream's programs.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const PROGRAMS: [&str; 4] = ["helm", "kube-controller-manager", "kube-scheduler", "kubectl"];

pub fn run() -> Result<()> {
    let folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let is_missing = |program: &&str| !folders.iter().any(|folder| folder.join(program).is_file());
    let missing: Vec<_> = PROGRAMS.into_iter().filter(is_missing).collect();
    ensure!(missing.is_empty(), "put {} on PATH; .ci/run shows one way to install them", missing.join(", "));

    // The whole workspace, so that dependencies get the same features as in `cargo test` and are not built again.
    let arguments = ["test", "--workspace", "--test", "e2e", "--", "--ignored", "interop::"];
    let status = Command::new(env!("CARGO")).args(arguments).status().context("cannot run cargo")?;
    ensure!(status.success(), "the interoperability tests failed");
    Ok(())
}
