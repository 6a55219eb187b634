//! Tells a release binary which commit it is built from. A debug one does not know, or every commit would rebuild it.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    if std::env::var("PROFILE").as_deref() != Ok("release") {
        return None;
    }
    let output = Command::new("git").env("TZ", "UTC").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() {
    let commit = git(&["rev-parse", "HEAD"]);
    // The commit's date rather than today's, so that builds are reproducible.
    let date = git(&["log", "-1", "--no-show-signature", "--format=%cd", "--date=format-local:%Y-%m-%dT%H:%M:%SZ"]);
    println!("cargo::rustc-env=KEELSON_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
    println!("cargo::rustc-env=KEELSON_COMMIT_DATE={}", date.as_deref().unwrap_or("1970-01-01T00:00:00Z"));
    // This log grows whenever HEAD moves. Naming a file that is not there would rebuild every time.
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists());
    println!("cargo::rerun-if-changed={}", log.as_deref().unwrap_or("build.rs"));
}
